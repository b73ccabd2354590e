"""Running one op's cases on a device that an earlier case may have poisoned."""

from gradfuzz.engine.cells import Cells
from gradfuzz.engine.excuses import Excuses
from gradfuzz.engine.judge import Judge, Verdict
from gradfuzz.model.case import Case
from gradfuzz.targets.messages import Reply

# Up to this size a case takes milliseconds, and may be run many times.
CHEAP_ELEMENTS = 2**16


class Bench:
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
        if verdict.passed and case.elements <= CHEAP_ELEMENTS:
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
