"""The fuzzer's handle on a target: hands cases to a worker, and replaces it when needed."""

import contextlib
import fcntl
import os
import re
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from gradfuzz.case import Case
from gradfuzz.errors import GradfuzzError, TargetError
from gradfuzz.failure import Failure
from gradfuzz.targets.messages import Reply, receive, send
from gradfuzz.targets.spec import TargetInfo, TargetSpec
from gradfuzz.values import Arrays

# Called while waiting. It raises to abandon the wait.
Pulse = Callable[[], None]

# Starting includes CANN's compiler, which takes minutes on a cold cache.
_START_SECONDS = 900.0
# A card may need a moment to release a killed process.
_PAUSES_BEFORE_RESTART = (0.0, 1.0, 3.0)
_ANSWER_SECONDS = 30.0


class Nursery:
    """The process that workers are forked from."""

    def __init__(self, spec: TargetSpec) -> None:
        self._spec = spec
        self._launch()

    def _launch(self) -> None:
        self._control, theirs = socket.socketpair()
        self._log = _log_file()
        environment = {
            **os.environ,
            "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
            # The modules that this process can see, and no others from the working folder.
            "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),
        }
        boot = "import sys; del sys.path[0]; from gradfuzz.targets.nursery import main; main()"
        # A session of its own keeps Ctrl-C from the workers, where it would look like a crash.
        self._process = subprocess.Popen(
            [sys.executable, "-c", boot, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[theirs.fileno()],
            env=environment,
            start_new_session=True,
        )
        theirs.close()
        send(self._control, self._spec)

    def fork(self, spec: TargetSpec, cache: str, fds: list[int], pulse: Pulse) -> int:
        if self._process.poll() is not None:
            self.close()
            self._launch()
        try:
            send(self._control, ("fork", spec, cache))
            socket.send_fds(self._control, [b"."], fds)
            if _readable(self._control, _START_SECONDS, pulse):
                return int(receive(self._control))
        except (EOFError, OSError):
            pass
        except BaseException:
            # The answer would otherwise be taken for that of the next request.
            self.close()
            raise
        printed = _last_words(self._log)
        self.close()
        raise TargetError(f"no worker process could be started: {printed or 'no reason given'}")

    def end(self, pid: int) -> int:
        with contextlib.suppress(EOFError, OSError, ValueError):
            send(self._control, ("end", pid, ""))
            if _readable(self._control, _ANSWER_SECONDS, lambda: None):
                return int(receive(self._control))
        # It is gone, or waits for a worker that is stuck in the driver.
        self.close()
        return -signal.SIGKILL

    def close(self) -> None:
        self._control.close()
        try:
            self._process.wait(3)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._log.close()


class Target:
    def __init__(self, spec: TargetSpec, nursery: Nursery, pulse: Pulse) -> None:
        self.spec, self._nursery, self._pulse = spec, nursery, pulse
        self._pid: int | None = None
        self._busy = False
        self._interruptions = 0
        self._fell_back: str | None = None
        self._start()

    def _start(self) -> None:
        self._connection, theirs = socket.socketpair()
        self._connection.settimeout(_ANSWER_SECONDS)
        self._log = _log_file()
        self._fell_back, self._oom_kills = None, _oom_kills()
        with theirs:
            fds = [theirs.fileno(), self._log.fileno()]
            self._pid = self._nursery.fork(self.spec, str(self._interruptions), fds, self._pulse)
        try:
            if not _readable(self._connection, _START_SECONDS, self._pulse):
                raise TargetError(f"{self.spec.name} did not start in {_START_SECONDS:.0f} seconds")
            self.info: TargetInfo = self._receive()
        except (EOFError, OSError):
            raise TargetError(f"{self.spec.name} did not start: {self._obituary()}") from None
        except BaseException:
            self.retire()
            raise

    @property
    def is_running(self) -> bool:
        return self._pid is not None

    def _restart(self) -> None:
        for pause in _PAUSES_BEFORE_RESTART:
            time.sleep(pause)
            try:
                self._start()
                return
            except TargetError as error:
                cause = error
        raise TargetError(f"{self.spec.name} did not come back after a restart: {cause}")

    def submit(self, case: Case, arrays: Arrays) -> None:
        # A fallback is announced once per process, so another op needs a new one to hear it.
        if self._busy or self._fell_back not in (None, case.op):
            self.retire()
        if self._pid is None:
            self._restart()
        self._busy, self._op = True, case.op
        # If the worker has died, `collect` finds out.
        with contextlib.suppress(OSError):
            send(self._connection, (case, arrays))

    def collect(self, timeout: float) -> Reply:
        try:
            if not _readable(self._connection, timeout, self._pulse):
                self.retire()
                hang = Failure("hang", "call", f"no answer after {timeout:.3g} seconds")
                return Reply(failures=[hang], seconds=timeout)
            reply: Reply = self._receive()
        except (EOFError, OSError):
            killed_for_memory = _oom_kills() > self._oom_kills
            obituary = self._obituary()
            if killed_for_memory and "SIGKILL" in obituary:
                return Reply(excuse="out-of-memory", detail="the worker was killed for memory")
            return Reply(failures=[Failure("crash", "call", obituary)])
        self._busy = False
        if reply.fallback and self.info.kind != "inductor":
            self._fell_back = self._op
        if reply.spoilt:
            self.retire()
        return reply

    def retire(self) -> int:
        """Ends the worker, if any; the next case gets a fresh one. Returns its exit code."""
        if self._pid is None:
            return 0
        pid, self._pid = self._pid, None
        self._interruptions += self._busy
        self._busy = False
        code = self._nursery.end(pid)
        self._connection.close()
        self._log.close()
        return code

    def _receive(self) -> Any:
        message = receive(self._connection)
        if isinstance(message, GradfuzzError):
            raise message
        return message

    def _obituary(self) -> str:
        printed = _last_words(self._log)
        code = self.retire()
        named = -code in set(signal.Signals)
        how = (
            f"was killed by {signal.Signals(-code).name}" if named else f"exited with status {code}"
        )
        return f"the worker {how}" + (f": {printed}" if printed else "")


def _readable(connection: socket.socket, seconds: float, pulse: Pulse) -> bool:
    deadline = time.monotonic() + seconds
    while not select.select([connection], [], [], min(0.1, seconds))[0]:
        pulse()
        if time.monotonic() >= deadline:
            return False
    return True


def _log_file() -> IO[bytes]:
    """In memory where possible, so that a full disk cannot make a worker fail."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("gradfuzz-log")
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
        return open(descriptor, "a+b")
    return tempfile.TemporaryFile("a+b")


def _last_words(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - 2**15))
    text = log.read().decode(errors="replace")
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return lines[-1][:200] if lines else ""


def _oom_kills() -> int:
    with contextlib.suppress(OSError):
        if count := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(count[1])
    return 0
