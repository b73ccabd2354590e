"""Asking whether a case fails in one particular way, on a device that may be flaky or poisoned."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from gradfuzz.case import Case
from gradfuzz.engine.cells import Cells
from gradfuzz.engine.excuses import Excuses
from gradfuzz.engine.judge import Judge, Verdict
from gradfuzz.engine.sample import Sample
from gradfuzz.failure import FLAKY_TRIES, NUMERIC, Failure
from gradfuzz.strategies.calls import InvalidCallError
from gradfuzz.targets.messages import Reply

_CHEAP_ELEMENTS = 2**16


class DeadlineError(Exception):
    """The time for shrinking or for experiments is spent."""


@dataclass(frozen=True)
class Hit:
    sample: Sample
    verdict: Verdict
    failure: Failure


class Bench:
    """One op on the target: runs its cases, and keeps the worker trustworthy in between."""

    def __init__(self, judge: Judge, cells: Cells, excuses: Excuses) -> None:
        self.judge, self.cells, self.excuses = judge, cells, excuses
        # A small case that has passed. If it fails later, the device has been poisoned.
        self._canary: Case | None = None
        self._slowest = 0.0

    @property
    def short_timeout(self) -> float:
        """Enough to tell a hang that is already known from a case that passes."""
        return min(self.judge.timeout, max(0.25, 10 * self._slowest))

    def check(
        self, case: Case, *, timeout: float | None = None, even_if_avoided: bool = False
    ) -> Verdict:
        if not even_if_avoided and (issue := self.excuses.to_avoid(case)):
            return Verdict(case, Reply(excuse="avoided", detail=issue.id))
        verdict = self.cells.check(case, timeout=timeout)
        if verdict.passed and case.elements <= _CHEAP_ELEMENTS:
            self._slowest = max(self._slowest, verdict.reply.seconds)
            smaller = self._canary is None or case.elements < self._canary.elements
            if smaller and verdict.informative and case.elements > 1:
                self._canary = case
        return verdict

    def recover(self, verdict: Verdict) -> bool:
        """After a failure, replaces the worker if it has gone bad. Returns whether it had."""
        if not self.judge.target.is_running:
            return verdict.reply.faulted
        if self._canary is None:
            # Nothing vouches for the worker, and it is errors that tend to stick.
            if any(failure.kind == "error" for failure in verdict.failures):
                self.judge.target.retire()
            return False
        if self.judge.check(self._canary, timeout=self.short_timeout).passed:
            return False
        self.judge.target.retire()
        return True


class Reproducer:
    def __init__(self, bench: Bench, failure: Failure) -> None:
        self._bench, self._signature = bench, failure.signature
        self._hangs = failure.kind == "hang"
        self.flaky = False
        self.deadline = float("inf")
        # Cases to treat as passing, because another finding accounts for them.
        self.spoken_for: Callable[[Case], bool] = lambda case: False

    def confirm(self, sample: Sample, *, patiently: bool = False) -> Hit | None:
        """Runs the case in a fresh worker, a few times over to learn whether it is flaky."""
        self._bench.judge.target.retire()
        cheap = sample.case.elements <= _CHEAP_ELEMENTS
        for attempt in range(FLAKY_TRIES if cheap else 6):
            if hit := self._once(sample, patiently=patiently)[0]:
                again = 0 if patiently else 4 if cheap else 1
                self.flaky |= attempt > 0 or not all(self._once(sample)[0] for _ in range(again))
                return hit
        return None

    def hit(self, sample: Sample) -> Hit | None:
        try:
            return None if self.spoken_for(sample.case) else self._try(sample)[0]
        except InvalidCallError:
            return None

    def passes(self, sample: Sample) -> bool | None:
        """Whether the failure goes away. None where the case cannot tell."""
        try:
            hit, verdict = self._try(sample)
        except InvalidCallError:
            return None
        if hit is not None:
            return False
        # A wrong value that turns merely imprecise has not gone away.
        kind, result, _ = self._signature
        if kind in NUMERIC and any(
            f.kind in NUMERIC and f.result == result for f in verdict.failures
        ):
            return False
        blocked = any(failure.kind in ("error", "crash", "hang") for failure in verdict.failures)
        return None if blocked or verdict.reply.excuse or verdict.reply.downgraded else True

    def _try(self, sample: Sample) -> tuple[Hit | None, Verdict]:
        tries = 12 if self.flaky and sample.case.elements <= _CHEAP_ELEMENTS else 1 + 2 * self.flaky
        while True:
            if time.monotonic() > self.deadline:
                raise DeadlineError
            hit, verdict = self._once(sample)
            tries -= 1
            if hit or not tries:
                return hit, verdict

    def _once(self, sample: Sample, *, patiently: bool = False) -> tuple[Hit | None, Verdict]:
        bench = self._bench
        timeout = bench.short_timeout if self._hangs and not patiently else None
        verdict = bench.check(sample.case, timeout=timeout)
        hit = None
        for failure in verdict.failures:
            if failure.signature == self._signature and not bench.excuses.issue_for(
                verdict, failure
            ):
                hit = Hit(sample, verdict, failure)
        if verdict.failures:
            bench.recover(verdict)
        return hit, verdict
