"""Examining a finding: confirm it, shrink it, and learn what it needs.

The finding is saved already, so any step may be cut short. Each only improves the report.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice

from gradfuzz.engine.check import Checker
from gradfuzz.engine.explain import Explainer
from gradfuzz.engine.findings import Finding
from gradfuzz.engine.leaks import trace_leak
from gradfuzz.engine.reproducer import MOST_TRIES, Reproducer
from gradfuzz.engine.schedule import Task, Work, until
from gradfuzz.engine.shrink import Shrinker
from gradfuzz.engine.sources import Source
from gradfuzz.engine.verdict import Verdict
from gradfuzz.model.case import CHEAP_ELEMENTS, GRADIENTS, REPEATABLE, Case
from gradfuzz.model.failure import FATAL, Failure
from gradfuzz.model.giant import is_giant, is_slow
from gradfuzz.strategies.draft import Draft

# The most that one finding gets: in a run of --cases, in a timed run, and if it is a warning.
_SECONDS = 180.0
_SECONDS_IF_TIMED = 900.0
_SECONDS_FOR_A_WARNING = 5.0
_PART_OF_THE_RUN_FOR_A_WARNING = 1 / 100
# A giant case gets more than that if need be: enough for the 16 or so runs that bisect it.
_SECONDS_PER_GIANT_ELEMENT = 4e-7
# Shrinking gets this part of a finding's time. The rest is kept for learning what it needs.
_PART_FOR_SHRINKING = 0.75
# If a failure does not recur alone, this many earlier cases are tried in its place, and before it.
_SUSPECTS = 8
_EARLIER_CALLS = 3


class Examinations:
    """Turns pending findings into tasks, one at a time for each op."""

    def __init__(
        self, checker: Checker, *, shrinks: bool, guard: Callable[[Work[None], str], Work[None]]
    ) -> None:
        """`guard` wraps the work for an op, so that an error in it leaves the rest to run."""
        self._checker = checker
        self._shrinks = shrinks
        self._guard = guard
        self._tasks: dict[str, Task] = {}

    def unfinished(self) -> list[Task]:
        findings = self._checker.findings
        self._tasks = {op: task for op, task in self._tasks.items() if not task.is_done}
        pending = [each for each in findings.new if each.is_pending and not each.is_being_examined]
        for finding in sorted(pending, key=lambda finding: findings.is_warning(finding.failure)):
            op = finding.case.op
            if op not in self._tasks:
                finding.is_being_examined = True
                task = Examination(self._checker, finding, shrinks=self._shrinks).task
                task.work = self._guard(task.work, op)
                self._tasks[op] = task
        return list(self._tasks.values())

    def cut_short(self) -> None:
        """Has each examination put into its finding what it has learnt so far."""
        for task in self._tasks.values():
            task.work.close()


class Examination:
    def __init__(self, checker: Checker, finding: Finding, *, shrinks: bool) -> None:
        self._checker = checker
        self._findings = checker.findings
        self._finding = finding
        self._reproducer = Reproducer(checker, finding)
        self._is_warning = checker.findings.is_warning(finding.failure)
        self._most_seconds = self._seconds_allowed()
        # The verdict of the shrinker's best case.
        self._smallest = finding.verdict
        self.task = Task(self._examine(shrinks), finding.case.op, during_a_turn=self._a_turn)

    def _examine(self, shrinks: bool) -> Work[None]:
        try:
            yield from self._confirm()
            # Every try at a leak would have to use up the memory again.
            if shrinks and self._finding.is_confirmed and self._finding.failure.kind != "leak":
                yield from self._shrink()
                yield from self._explain()
        finally:
            self._findings.settle(self._finding)

    def _confirm(self) -> Work[None]:
        finding = self._finding
        # Until more is known, only many passes can say that it is gone.
        finding.tries = MOST_TRIES if finding.case.elements <= CHEAP_ELEMENTS else 1
        for case, draft in self._suspects():
            if verdict := self._reproducer.confirm(case, draft):
                finding.is_confirmed = True
                finding.tries = self._reproducer.tries
                # The first sighting is kept where it can be, as a hang's had the whole timeout.
                if case != finding.case:
                    self._refine(verdict)
                return
            yield
            if self._is_out_of_time():
                return
        finding.needs_in_words = ["seen once; did not recur in a fresh worker"]
        if finding.verdict.out_of_memory:
            began = self._checker.workers.clock.now()
            trace_leak(self._checker, finding, began + self._seconds_left())

    def _suspects(self) -> Iterator[tuple[Case, Draft | None]]:
        """The case itself and, if that does not fail again, what ran before it."""
        finding = self._finding
        verdict = finding.verdict
        case = finding.case
        # For these the checker could not tell whether the plain call fails too.
        may_be_plain = verdict.is_fatal or verdict.out_of_memory or case.companions
        if may_be_plain and case.property_name != GRADIENTS:
            yield case.plain, verdict.draft and verdict.draft.plain
        yield case, verdict.draft
        if finding.suspect is not None:
            yield finding.suspect.case, finding.suspect
        if verdict.out_of_memory or self._is_warning or is_giant(case.elements):
            return
        earlier = [other for other in finding.earlier_cases if other.op == case.op]
        earlier = [other for other in earlier if other != case.plain]
        if finding.spoils_the_worker or finding.failure.kind in (*FATAL, "error"):
            for other in islice(reversed(earlier), _SUSPECTS):
                yield other, None
        for draft in _after_earlier_calls(verdict.editable, earlier):
            yield draft.case, draft

    def _shrink(self) -> Work[None]:
        finding = self._finding
        confirmed = finding.verdict
        # While it is shrunk, every failure that looks like it is put down to it.
        finding.symptom = finding.symptom.model_copy(update={"needs": None})
        self._smallest = confirmed
        source = self._checker.source_of(finding.case.op)
        shrinker = Shrinker(
            # A source of its own, so that how far shrinking gets does not steer the search's draws.
            Source(source.op, replace(source.support, shapes=())),
            confirmed.editable,
            finding.failure,
            self._fails,
            is_flaky=self._reproducer.is_flaky,
            turn_is_over=self._checker.schedule.turn_is_over,
        )
        # Shrinking waits only briefly for a hang, so its result counts only once it is confirmed.
        is_hang = finding.failure.kind == "hang"
        try:
            is_shrunk = yield from until(self._shrinking_is_out_of_time, shrinker.shrink())
        finally:
            smallest = replace(self._smallest, draft=shrinker.best)
            if not is_hang:
                self._refine(smallest)
        is_worth_a_run = is_hang or not (self._is_warning or is_slow(smallest.case))
        if smallest.case != confirmed.case and is_worth_a_run:
            again = self._reproducer.confirm(smallest.case, smallest.draft, whole_timeout=is_hang)
            is_shrunk = is_shrunk and again is not None
            self._refine(again or confirmed)
        finding.tries = self._reproducer.tries
        finding.symptom = finding.symptom.model_copy(update={"shrunk": is_shrunk})

    def _fails(self, draft: Draft) -> Failure | None:
        verdict = self._reproducer.run(draft)
        if verdict is None:
            return None
        failure = self._reproducer.failure_in(verdict)
        if failure is None or self._is_another_finding(verdict, failure):
            return None
        self._smallest = verdict.without_arrays()
        return failure

    def _is_another_finding(self, verdict: Verdict, failure: Failure) -> bool:
        """Shrinking must not slip over to an earlier finding that is known to differ from ours."""
        ours = self._finding.symptom
        others = [other for other in self._findings.new if other is not self._finding]
        rivals = [o.symptom for o in others if o.looks_like(ours) and o.symptom.rules_out(ours)]
        if not rivals:
            return False
        symptom = self._findings.symptom_of(verdict, failure)
        return any(not rival.unmet_by(symptom) for rival in rivals)

    def _explain(self) -> Work[None]:
        finding = self._finding
        explainer = Explainer(self._checker, self._reproducer, finding)
        try:
            yield from until(self._is_out_of_time, explainer.explain())
        finally:
            finding.symptom = explainer.symptom
            finding.needs_in_words = explainer.in_words

    def _refine(self, verdict: Verdict) -> None:
        failure = self._reproducer.failure_in(verdict)
        assert failure is not None
        self._findings.refine(self._finding, verdict, failure)

    @contextmanager
    def _a_turn(self) -> Iterator[None]:
        workers = self._checker.workers
        finding = self._finding
        # Each try at such a finding could upset the other processes on a shared card.
        is_harmful = finding.costs_a_worker and finding.failure.kind != "hang"
        with workers.card.alone() if is_harmful else nullcontext():
            yield
        workers.wait_for_restart()

    def _seconds_allowed(self) -> float:
        clock = self._checker.workers.clock
        if self._is_warning:
            return min(_SECONDS_FOR_A_WARNING, clock.remaining * _PART_OF_THE_RUN_FOR_A_WARNING)
        seconds = _SECONDS_IF_TIMED if clock.is_timed else _SECONDS
        return max(seconds, self._finding.case.elements * _SECONDS_PER_GIANT_ELEMENT)

    def _seconds_left(self) -> float:
        own = self._most_seconds - self.task.seconds
        return min(own, self._checker.schedule.seconds_left_for_findings)

    def _is_out_of_time(self) -> bool:
        return self._seconds_left() <= 0

    def _shrinking_is_out_of_time(self) -> bool:
        return self.task.seconds > _PART_FOR_SHRINKING * (self.task.seconds + self._seconds_left())


def _after_earlier_calls(draft: Draft, earlier: list[Case]) -> Iterator[Draft]:
    """A cache that is keyed by too little serves a call what it made for an earlier one."""
    case = draft.case
    shapes = [operand.shape for operand in case.inputs]
    alike = [other for other in earlier if [operand.shape for operand in other.inputs] == shapes]
    for other in islice((*alike[:2], *reversed(earlier)), _EARLIER_CALLS):
        if other.options != case.options and other in alike:
            # As a function, the earlier call shrinks together with the case.
            yield draft.under(REPEATABLE, {"neighbour": partial(replace, options=other.options)})
        yield draft.under(REPEATABLE, {"neighbour": other})
