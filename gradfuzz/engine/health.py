"""What failures cost: spoilt workers, and the time of meeting a crash or a hang over and over."""

from collections import defaultdict

from gradfuzz.engine.findings import Finding, Findings
from gradfuzz.engine.known import KnownIssues
from gradfuzz.engine.purposes import EVIDENCE, Check
from gradfuzz.engine.schedule import Schedule
from gradfuzz.engine.verdict import Excuse, Verdict
from gradfuzz.engine.workers import Workers
from gradfuzz.model.case import CHEAP_ELEMENTS, GRADIENTS, Case

# The canary gets several tries, so that a flaky fault is seldom taken for a spoilt worker.
_CANARY_TRIES = 4
# A known hang is told from a pass in this many times the slowest pass, or in the least time.
_SLOWEST_PASSES = 10
_SHORTEST_TIMEOUT = 0.25
# How often a costly finding is met again before the cases that would show it are left out.
_MOST_HITS = 30
_MOST_HITS_OF_A_HANG = 6
_LEFT_OUT = Excuse("avoided", "a crash, hang, leak, device fault or slow failure already found")


class Health:
    def __init__(
        self,
        check: Check,
        workers: Workers,
        schedule: Schedule,
        findings: Findings,
        known: KnownIssues,
    ) -> None:
        self._check = check
        self._workers = workers
        self._schedule = schedule
        self._findings = findings
        self._known = known
        # A small case that has passed. If it fails later, the worker has been spoilt.
        self._canaries: dict[tuple[str, int], Case] = {}
        # By op: the seconds of the slowest small case that has passed without compiling.
        self._slowest: defaultdict[str, float] = defaultdict(float)

    def note_pass(self, verdict: Verdict) -> None:
        case = verdict.case
        if case.elements > CHEAP_ELEMENTS:
            return
        if not case.private_formats:
            self._slowest[case.op] = max(self._slowest[case.op], verdict.seconds)
        canary = self._canaries.get(_op_and_worker(case))
        is_smaller = canary is None or case.elements < canary.elements
        if is_smaller and verdict.informative and case.elements > 1:
            self._canaries[_op_and_worker(case)] = case

    def short_timeout(self, op: str) -> float:
        """Enough to tell a hang that is already known from a case that passes."""
        seconds = max(_SHORTEST_TIMEOUT, _SLOWEST_PASSES * self._slowest[op])
        return min(seconds, self._workers.timeout)

    def timeout_for(self, case: Case) -> float | None:
        """None stands for the whole timeout."""
        may_hang = any(finding.failure.kind == "hang" for finding in self._costly_in(case))
        return self.short_timeout(case.op) if may_hang else None

    def why_to_skip(self, case: Case) -> Excuse | None:
        for finding in self._costly_in(case):
            if finding.hits > self._hits_allowed(finding):
                return _LEFT_OUT
            # The findings' time is better spent on examining it than on meeting it again.
            is_wasteful = finding.is_pending or not self._schedule.findings_have_time
            if (
                self._workers.clock.is_timed
                and is_wasteful
                and finding.was_met_in_the_like_of(case)
            ):
                return _LEFT_OUT
        return None

    def recover(self, verdict: Verdict, findings: list[Finding]) -> None:
        """Replaces the worker if the verdict's failures have left it bad."""
        if all(map(self._findings.is_warning, verdict.unexcused)):
            return
        workers = self._workers
        case = verdict.case
        if verdict.out_of_memory:
            workers.refresh(case)
        if workers.is_fresh_for(case):
            return
        canary = self._canaries.get(_op_and_worker(case))
        if canary is None:
            # Nothing vouches for the worker, and it is errors that tend to stick.
            if verdict.error and workers.restarts_are_cheap:
                workers.refresh(case)
        elif not self._still_passes(canary):
            workers.refresh(case)
            for finding in findings:
                if finding.is_pending and not finding.is_being_examined:
                    finding.spoils_the_worker = True

    def charge(self, verdict: Verdict, findings: list[Finding], began: float) -> None:
        """The time that a case has lost to a costly finding comes out of the findings' share."""
        clock = self._workers.clock
        if not (findings and clock.is_timed):
            return
        case = verdict.case
        was_slow = case.elements <= CHEAP_ELEMENTS and verdict.seconds > self.short_timeout(case.op)
        for finding in findings:
            if finding.failure.kind == "hang":
                self._schedule.make_up_for_a_hang(self._workers.timeout)
            elif was_slow and not (finding.issue or self._findings.is_warning(finding.failure)):
                finding.fails_slowly = True
        if any(finding.is_costly for finding in findings):
            self._workers.wait_for_restart()
            self._schedule.charge_to_findings(case.op, clock.now() - began)

    def _still_passes(self, canary: Case) -> bool:
        for _ in range(_CANARY_TRIES):
            if self._check(canary, EVIDENCE, timeout=self.short_timeout(canary.op)).passed:
                return True
            if self._workers.is_fresh_for(canary):
                # The canary itself has ended the worker.
                break
        return False

    def _costly_in(self, case: Case) -> list[Finding]:
        """The costly findings that the case may run into."""
        costly = [finding for finding in self._findings.of_op(case.op) if finding.is_costly]
        return [finding for finding in costly if self._may_show(finding, case)]

    def _may_show(self, finding: Finding, case: Case) -> bool:
        # Every property makes the plain call, and any call may leak.
        is_in_reach = finding.case.property_name in (GRADIENTS, case.property_name)
        if not (is_in_reach or finding.failure.kind == "leak"):
            return False
        if finding.issue:
            return self._known.covers(finding.issue, case)
        return self._findings.meets_needs(case, finding)

    def _hits_allowed(self, finding: Finding) -> int:
        if finding.costs_a_worker and not self._workers.restarts_are_cheap:
            return 0
        return _MOST_HITS_OF_A_HANG if finding.failure.kind == "hang" else _MOST_HITS


def _op_and_worker(case: Case) -> tuple[str, int]:
    """Each level of the task queue has a worker of its own."""
    return case.op, case.settings.task_queue
