"""A run from its plan to its reports: in this process, or on several cards and hosts."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TextIO

from gradfuzz.engine.schedule import Clock
from gradfuzz.model.errors import GradfuzzError, own_error
from gradfuzz.run.hosts import distribute
from gradfuzz.run.local import run_here
from gradfuzz.run.plan import Plan
from gradfuzz.run.progress import stop_on_signals, watching
from gradfuzz.run.recorder import Recorder
from gradfuzz.run.seats import Seat
from gradfuzz.store.summary import Summary
from gradfuzz.store.update import Update
from gradfuzz.targets.nursery import Nursery


def conduct(
    plan: Plan,
    recorder: Recorder,
    *,
    gateways: list[str] | None = None,
    nursery: Nursery | None = None,
    progress: TextIO | None = None,
) -> Summary:
    """Whatever happens in between, the reports are written and say what happened."""
    clock = Clock()
    settings = plan.settings
    if not gateways and settings.workers > 1:
        gateways = ["popen"] * settings.workers
    with stop_on_signals(clock.request_stop):
        with _recording_errors(recorder.absorb), watching(recorder, settings.seconds, progress):
            if gateways:
                distribute(plan, gateways, recorder, lambda: clock.stop_requested)
            else:
                run_here(plan, clock, recorder.absorb, Seat(), nursery)
        return recorder.finish(interrupted=clock.stop_requested)


@contextlib.contextmanager
def _recording_errors(emit: Callable[[Update], None]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        emit(Update.of_error(error if isinstance(error, GradfuzzError) else own_error(error)))
