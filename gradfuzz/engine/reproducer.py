"""Asking whether a case fails in one particular way, even if only now and then."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from gradfuzz.engine.bench import CHEAP_ELEMENTS, Bench
from gradfuzz.engine.judge import Verdict
from gradfuzz.engine.sample import Sample
from gradfuzz.model.case import Case
from gradfuzz.model.failure import FLAKY_TRIES, NUMERIC, Failure
from gradfuzz.strategies.calls import InvalidCallError


class DeadlineError(Exception):
    """The time for shrinking or for experiments is spent."""


@dataclass(frozen=True)
class Hit:
    sample: Sample
    verdict: Verdict
    failure: Failure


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
        cheap = sample.case.elements <= CHEAP_ELEMENTS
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
        tries = 12 if self.flaky and sample.case.elements <= CHEAP_ELEMENTS else 1 + 2 * self.flaky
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
