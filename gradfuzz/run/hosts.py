"""Running the loop on several cards and hosts, through execnet gateways as pytest-xdist does."""

import contextlib
import pickle
import re
import secrets
import tempfile
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gradfuzz.engine.schedule import Clock
from gradfuzz.model.errors import TargetError, UsageError
from gradfuzz.run.local import run_here
from gradfuzz.run.plan import Plan
from gradfuzz.run.progress import stop_on_signals
from gradfuzz.run.recorder import Recorder
from gradfuzz.run.seats import Seat
from gradfuzz.run.settings import MOST_WORKERS
from gradfuzz.store.corpus import OLDER_RELEASES, SHIPPED, is_shipped, known_files
from gradfuzz.store.known import read_known
from gradfuzz.store.update import Update

_STOP = "stop"
_ENDED = None
_POLL_SECONDS = 0.1
_GOODBYE_SECONDS = 5.0
_SERVE = """
from gradfuzz.model.imports import keep_autoload_off
keep_autoload_off()
from gradfuzz.run.hosts import serve
serve(channel)
"""


def distribute(
    plan: Plan, gateways: list[str], recorder: Recorder, stop_requested: Callable[[], bool]
) -> None:
    import execnet

    specs = [execnet.XSpec(spec) for gateway in gateways for spec in _repeated(gateway)]
    orders = pickle.dumps((replace(plan, against=None, inherited=[]), _files(plan), SHIPPED))
    group = execnet.Group()
    links = []
    # By host: how many workers it is to have, and how many it has so far.
    peers = Counter(map(_remote_host, specs))
    places = Counter[str]()
    run = secrets.token_hex(8)
    try:
        for worker, spec in enumerate(specs):
            host = _remote_host(spec)
            try:
                channel = group.makegateway(spec).remote_exec(_SERVE)
            except Exception as error:
                cause = f"{type(error).__name__}: {error}".strip()
                recorder.absorb(Update.of_error(TargetError(f"--tx {spec} failed: {cause}")))
                continue
            ended = threading.Event()
            channel.setcallback(partial(_hear, recorder, worker, host, ended), endmarker=_ENDED)
            with contextlib.suppress(OSError):
                channel.send((orders, worker, len(specs), places[host], peers[host], run))
            links.append((worker, channel, ended))
            places[host] += 1
        _wait(links, recorder, stop_requested)
    finally:
        group.terminate(_GOODBYE_SECONDS)


def _wait(links: list[Any], recorder: Recorder, stop_requested: Callable[[], bool]) -> None:
    unstopped = [channel for _, channel, _ in links]
    for worker, channel, ended in links:
        while not ended.wait(_POLL_SECONDS):
            while stop_requested() and unstopped:
                to_stop = unstopped.pop()
                with contextlib.suppress(OSError):
                    to_stop.send(_STOP)
        try:
            channel.waitclose()
        except Exception as error:
            cause = str(error).strip().rpartition("\n")[2] or "its connection closed"
            hint = ". Each host needs this gradfuzz installed" if "Module" in cause else ""
            if not stop_requested():
                recorder.absorb(Update(error=f"worker {worker} was lost: {cause}{hint}"))


def _hear(recorder: Recorder, worker: int, host: str, ended: threading.Event, data: Any) -> None:
    if data is _ENDED:
        ended.set()
        return
    try:
        update = Update.from_wire(data)
    except ValueError:
        update = Update(error=f"worker {worker} was not understood: has it another gradfuzz?")
    # Every host has a card 0, so the target alone does not say where to replay.
    if host:
        for finding in update.findings:
            finding.report = f"{finding.report.rstrip()}\n  host     {host}"
    recorder.absorb(update, worker)


def serve(channel: Any) -> None:
    """The other end: runs the loop for a controller, which may be on another host."""
    orders, *seat = channel.receive()
    plan, files, their_corpus = pickle.loads(orders)
    clock = Clock()
    # The end of the channel is a request to stop too: the controller has died.
    channel.setcallback(lambda message: clock.request_stop(), endmarker=_STOP)

    def emit(update: Update) -> None:
        with contextlib.suppress(OSError):
            channel.send(update.to_wire())

    with tempfile.TemporaryDirectory(prefix="gradfuzz-") as folder:
        places = _placed(files, Path(folder))

        def locate(path: Path) -> Path:
            return places.get(path) or SHIPPED / path.relative_to(their_corpus)

        with stop_on_signals(clock.request_stop):
            run_here(plan, clock, emit, replace(Seat(*seat), locate=locate))


def _files(plan: Plan) -> dict[Path, tuple[Path, bytes]]:
    """The user's files, each with its full path, in case a worker cannot see them."""
    target = plan.settings.target
    shipped = known_files([SHIPPED, OLDER_RELEASES])
    known = [path for path in plan.known_files if path not in shipped]
    cases = [issue.case for issue in read_known(known) if issue.case and issue.case.is_file()]
    cases += [*plan.open_cases, *plan.owed_cases, *plan.optional_cases]
    own = [path for path in cases if not (is_shipped(path) and path.is_relative_to(SHIPPED))]
    paths = [*target.preload, *target.op_files, *known, *own]
    return {path: (path.absolute(), path.read_bytes()) for path in paths}


def _placed(files: dict[Path, tuple[Path, bytes]], root: Path) -> dict[Path, Path]:
    """Where each file is here: where it was, if all are, and otherwise a copy under `root`."""
    if all(full.is_file() and full.read_bytes() == content for full, content in files.values()):
        return {path: full for path, (full, _) in files.items()}
    places = {}
    for path, (full, content) in files.items():
        places[path] = root.joinpath(*(part.replace("..", "_") for part in full.parts[1:]))
        places[path].parent.mkdir(parents=True, exist_ok=True)
        places[path].write_bytes(content)
    return places


def _repeated(gateway: str) -> list[str]:
    """ "8*popen" stands for eight."""
    repeated = re.fullmatch(r"(\d{1,9})\*(.*)", gateway)
    if repeated is None:
        return [gateway]
    count = int(repeated[1])
    if not 0 < count <= MOST_WORKERS:
        raise UsageError(f"--tx {gateway!r}: expected from 1 to {MOST_WORKERS} workers")
    return [repeated[2]] * count


def _remote_host(spec: Any) -> str:
    """Empty for a worker on this host."""
    if spec.ssh:
        return str(spec.ssh.rpartition(" ")[2].rpartition("@")[2])
    return str((spec.socket or "").rpartition(":")[0])
