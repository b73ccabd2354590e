"""Asking whether a case fails as a finding does, even if it does so only now and then."""

import math
from enum import Enum, auto

from gradfuzz.engine.check import Checker
from gradfuzz.engine.findings import Finding, to_report
from gradfuzz.engine.purposes import EXAMINE, RETRY, Purpose
from gradfuzz.engine.verdict import Verdict
from gradfuzz.model.case import CHEAP_ELEMENTS, Case
from gradfuzz.model.failure import FATAL, FLAKY_TRIES, NUMERIC, Failure
from gradfuzz.model.giant import is_slow
from gradfuzz.strategies.calls import InvalidCallError
from gradfuzz.strategies.draft import Draft

# How many runs a case gets to fail again. It gets fewer if each run is costly.
_COSTLY_ATTEMPTS = 6
_ATTEMPTS_OF_A_GIANT = 2
# How many more runs it then gets, to show whether it is flaky.
_RUNS_FOR_FLAKINESS = 4
_COSTLY_RUNS_FOR_FLAKINESS = 1
# How many runs each edit of a flaky case gets.
_FLAKY_RUNS = 12
_COSTLY_FLAKY_RUNS = 3
# A fault is called fixed once it would have escaped less than one time in this many.
_ESCAPE_ODDS = 3000
MOST_TRIES = 200


class Answer(Enum):
    FAILS = auto()
    PASSES = auto()
    # The case is invalid, was refused, or failed in a way that would hide this failure.
    UNCLEAR = auto()


class Reproducer:
    def __init__(self, checker: Checker, finding: Finding) -> None:
        self._checker = checker
        self._workers = checker.workers
        self._first_case = finding.case
        self._failure = finding.failure
        self._ran_out_of_memory = finding.verdict.out_of_memory
        self._costs_a_worker = finding.costs_a_worker
        self._fails_slowly = finding.fails_slowly
        self._is_warning = checker.findings.is_warning(finding.failure)
        # How many passes it takes to call the failure fixed.
        self.tries = 1

    @property
    def is_flaky(self) -> bool:
        return self.tries > 1

    def failure_in(self, verdict: Verdict) -> Failure | None:
        """The verdict's failure that is the same as the finding's, if it has one."""
        # What an earlier call leaves behind spoils the plain call too, so that rules nothing out.
        failures = verdict.unexcused if verdict.case.companions else to_report(verdict)
        return next((f for f in failures if f.signature == self._failure.signature), None)

    def confirm(
        self, case: Case, draft: Draft | None, *, whole_timeout: bool = False
    ) -> Verdict | None:
        """Its verdict if it fails again in a fresh worker. This also learns whether it is flaky."""
        # A warning is not worth a card's restart.
        if self._workers.restarts_are_cheap or not self._is_warning:
            self._workers.refresh(case)
        purpose = RETRY if case is self._first_case else EXAMINE
        timeout = None if whole_timeout else self._timeout
        for attempt in range(1, self._attempts_to_confirm(case) + 1):
            verdict = self._checker.check(case, purpose, draft=draft, timeout=timeout)
            if self.failure_in(verdict):
                more_runs = 0 if whole_timeout else self._runs_for_flakiness(case)
                again = [self._fails_once(case, purpose) for _ in range(more_runs)]
                self._note_rate((1 + sum(again)) / (attempt + more_runs))
                return verdict
            self._forget_earlier_calls(case)
        return None

    def run(self, draft: Draft, purpose: Purpose = EXAMINE) -> Verdict | None:
        """The first verdict that shows the failure, or else the last. None if it is not run."""
        try:
            case = draft.case
        except InvalidCallError:
            return None
        if not self._is_worth_running(draft):
            return None
        self._forget_earlier_calls(case)
        for _ in range(self._runs_of(case)):
            verdict = self._checker.check(case, purpose, draft=draft, timeout=self._timeout)
            if self.failure_in(verdict):
                break
        return verdict

    def ask(self, draft: Draft, purpose: Purpose = EXAMINE) -> Answer:
        verdict = self.run(draft, purpose)
        if verdict is None:
            return Answer.UNCLEAR
        if self.failure_in(verdict):
            return Answer.FAILS
        is_numeric = self._failure.kind in NUMERIC
        for failure in verdict.failures:
            # A wrong value that turns merely imprecise has not gone away.
            if is_numeric and failure.kind in NUMERIC and failure.result == self._failure.result:
                return Answer.UNCLEAR if failure in verdict.shown_by_plain else Answer.FAILS
        if any(failure.signature == self._failure.signature for failure in verdict.failures):
            # It is there, but a known issue or the plain call accounts for it.
            return Answer.UNCLEAR
        was_stopped = any(failure.kind in ("error", *FATAL) for failure in verdict.failures)
        if was_stopped or verdict.shown_by_plain or verdict.gap or verdict.reply.downgraded:
            return Answer.UNCLEAR
        # An invented call may only have made the result all zeros.
        if is_numeric and not purpose.records and not verdict.informative:
            return Answer.UNCLEAR
        return Answer.PASSES

    @property
    def _timeout(self) -> float | None:
        if self._failure.kind == "hang":
            return self._checker.health.short_timeout(self._first_case.op)
        return None

    def _fails_once(self, case: Case, purpose: Purpose) -> bool:
        self._forget_earlier_calls(case)
        verdict = self._checker.check(case, purpose, timeout=self._timeout)
        return self.failure_in(verdict) is not None

    def _forget_earlier_calls(self, case: Case) -> None:
        """Where a failure is a matter of what ran before, nothing else may have."""
        if case.companions and self._workers.restarts_are_cheap:
            self._workers.refresh(case)

    def _is_worth_running(self, draft: Draft) -> bool:
        case = draft.case
        if not (
            draft.call.op.base_formats or self._checker.source_of(case.op).support.allows(case)
        ):
            return False
        pace = self._workers.pace
        # A warning is not worth a slow compilation.
        return not (self._is_warning and pace.compiles_slowly and pace.may_compile(case))

    def _is_costly(self, case: Case) -> bool:
        restarts_slowly = self._costs_a_worker and not self._workers.restarts_are_cheap
        return self._fails_slowly or restarts_slowly or case.elements > CHEAP_ELEMENTS

    def _attempts_to_confirm(self, case: Case) -> int:
        if self._ran_out_of_memory:
            # Memory that runs out only after more calls is a leak, which is traced in another way.
            return 1
        if is_slow(case):
            return _ATTEMPTS_OF_A_GIANT
        return _COSTLY_ATTEMPTS if self._is_costly(case) else FLAKY_TRIES

    def _runs_for_flakiness(self, case: Case) -> int:
        if not self._is_costly(case):
            return _RUNS_FOR_FLAKINESS
        return 0 if is_slow(case) or self._costs_a_worker else _COSTLY_RUNS_FOR_FLAKINESS

    def _runs_of(self, case: Case) -> int:
        if not self.is_flaky:
            return 1
        return _COSTLY_FLAKY_RUNS if self._is_costly(case) else _FLAKY_RUNS

    def _note_rate(self, rate: float) -> None:
        """`rate` is the share of the runs that failed."""
        if rate < 1:
            needed = math.ceil(math.log(_ESCAPE_ODDS) / -math.log1p(-rate))
            self.tries = min(max(self.tries, FLAKY_TRIES, needed), MOST_TRIES)
