"""Checking single cases in gradfuzz's own workers, without a search around them."""

import contextlib
from collections.abc import Iterator

from gradfuzz.engine.check import Checker
from gradfuzz.engine.schedule import Clock
from gradfuzz.engine.workers import Workers
from gradfuzz.targets.nursery import Nursery
from gradfuzz.targets.spec import TargetSpec
from gradfuzz.targets.target import Target

_TIMEOUT = 120.0


@contextlib.contextmanager
def checker_on(name: str, handle: type[Target] = Target) -> Iterator[Checker]:
    """The worker has no preload."""
    spec, clock = TargetSpec(name).resolved(), Clock()
    with contextlib.closing(Nursery(spec)) as nursery:
        workers = Workers(spec, lambda s: handle(s, nursery, clock.pulse), clock, timeout=_TIMEOUT)
        with contextlib.closing(workers):
            yield Checker(workers, [])
