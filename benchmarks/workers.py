"""Judging single cases in gradfuzz's own workers, without a search around them."""

import contextlib
from collections.abc import Iterator
from typing import NoReturn

from gradfuzz.engine.judge import Judge
from gradfuzz.targets.nursery import Nursery
from gradfuzz.targets.spec import TargetSpec
from gradfuzz.targets.target import Target

_TIMEOUT = 120.0


@contextlib.contextmanager
def judge_on(name: str, handle: type[Target] = Target) -> Iterator[Judge]:
    """The worker has no preload."""
    spec = TargetSpec(name).resolved()
    with contextlib.closing(Nursery(spec)) as nursery:
        yield Judge(handle(spec, nursery, lambda: None), _no_second_target, _TIMEOUT, lambda: None)


def _no_second_target(name: str) -> NoReturn:
    raise RuntimeError("the benchmarks never ask for the CPU's opinion of a failure")
