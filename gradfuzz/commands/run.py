"""`gradfuzz run`: in this process, or on xdist's workers."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from gradfuzz.catalog import load_op_files, select_ops
from gradfuzz.engine.clock import Clock, StoppedError
from gradfuzz.engine.session import Session
from gradfuzz.model.errors import GradfuzzError, UsageError
from gradfuzz.reports.terminal import closing_lines
from gradfuzz.run import schedule
from gradfuzz.run.progress import stop_on_signals, watching
from gradfuzz.run.recorder import Recorder
from gradfuzz.run.settings import Settings
from gradfuzz.store.corpus import known_issues
from gradfuzz.store.update import Update
from gradfuzz.targets.nursery import Nursery


def run(given: Mapping[str, Any], gateways: list[str], nursery: Nursery | None) -> int:
    settings = Settings.parse(given)
    if gateways and settings.workers > 1:
        raise UsageError("--tx lists the workers already: add --tx 'N*popen' in place of --workers")
    load_op_files(settings.target.op_files)
    ops = select_ops(settings.ops, settings.target.op_files)
    known_issues(settings)
    heading = settings.heading()
    recorder = Recorder(settings.out, settings.target.name, [settings.seed])
    print(f"gradfuzz: {heading}", flush=True)
    if gateways or settings.workers > 1:
        interrupted = _distribute(
            given, settings, recorder, gateways or ["popen"] * settings.workers
        )
        return conclude(recorder, interrupted=interrupted)
    clock = Clock()
    with (
        watching(recorder, settings.seconds, sys.stdout),
        started(settings, clock, recorder, nursery) as session,
    ):
        if session is not None:
            session.survey(ops)
            turns = schedule.turns(ops, settings.seconds)
            for index, op in enumerate(turns):
                session.search(op, cases=settings.cases, later=turns[index + 1 :])
    return conclude(recorder, interrupted=clock.stop_requested)


@contextlib.contextmanager
def started(
    settings: Settings, clock: Clock, recorder: Recorder, nursery: Nursery | None
) -> Iterator[Session | None]:
    """A session whose ending, however it comes, is recorded. None if the target did not start."""
    session = Session(settings, clock, recorder.absorb)

    @contextlib.contextmanager
    def recording() -> Iterator[None]:
        try:
            yield
        except StoppedError:
            pass
        except GradfuzzError as error:
            recorder.absorb(Update.of_error(error))

    with stop_on_signals(clock.request_stop), contextlib.closing(session):
        with recording():
            session.start(settings.target.resolved(), nursery)
        with recording():
            yield session if recorder.elapsed is not None else None


def conclude(recorder: Recorder, *, interrupted: bool) -> int:
    # A second Ctrl-C must not cost the reports.
    with stop_on_signals(lambda: None):
        summary = recorder.finish(interrupted=interrupted)
    print("\n".join(closing_lines(summary, recorder.folder, with_findings=True)))
    return summary.exit_status


def _distribute(
    given: Mapping[str, Any], settings: Settings, recorder: Recorder, gateways: list[str]
) -> bool:
    """Returns whether the run was interrupted."""
    import pytest

    from gradfuzz.pytest_run.distributor import Distributor

    distributor = Distributor(given, settings, recorder)
    # The user's own pytest configuration has no part in this. Paths are joined to their options,
    # as xdist would otherwise look for them on the other host.
    arguments = [
        f"--config-file={os.devnull}",
        "--rootdir=.",
        "--noconftest",
        "-s",
        "-p",
        "no:cacheprovider",
    ]
    arguments += ["--dist=each", "--max-worker-restart=0", *(f"--tx={spec}" for spec in gateways)]
    arguments += ["--pyargs", "gradfuzz.properties.test_gradients"]
    os.environ.pop("PYTEST_ADDOPTS", None)
    printed = io.StringIO()
    with (
        stop_on_signals(distributor.request_stop),
        watching(recorder, settings.seconds, sys.stdout, on_tick=distributor.relay_stop),
        contextlib.redirect_stdout(printed),
    ):
        status = pytest.main(arguments, plugins=[distributor])
    summary = recorder.summary()
    explained = (
        summary.errors or distributor.stop_requested or (status == 1 and summary.new_findings)
    )
    if status != pytest.ExitCode.OK and not explained:
        lines = [
            line
            for line in printed.getvalue().splitlines()
            if "Error" in line or "HostNotFound" in line
        ]
        cause = (
            lines[-1].removeprefix("INTERNALERROR> ") if lines else f"pytest ended with {status}"
        )
        recorder.absorb(
            Update(error=f"the workers failed: {cause}. Each host needs this gradfuzz installed")
        )
    return distributor.stop_requested
