"""The one way in which an op's cases reach the target.

Whoever asks, and however the asking ends, a failure that has no excuse is in the ledger afterwards.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from gradfuzz.engine.bugs import Bug, Bugs, Hit
from gradfuzz.engine.bystanders import Bystanders
from gradfuzz.engine.cells import CastRefusals, Cells
from gradfuzz.engine.clock import Clock
from gradfuzz.engine.device import Judge
from gradfuzz.engine.known import KnownIssues
from gradfuzz.engine.sample import Sample
from gradfuzz.engine.sampler import Sampler
from gradfuzz.engine.tally import Tally
from gradfuzz.engine.verdict import Verdict
from gradfuzz.model.case import GRADIENTS, Case, is_output
from gradfuzz.model.failure import FATAL, FLAKY_TRIES, NUMERIC, Failure
from gradfuzz.model.giant import is_giant
from gradfuzz.store.symptom import Symptom
from gradfuzz.strategies.shapes import LARGE
from gradfuzz.targets.limits import documented_limit

# Up to this size a case takes milliseconds, and may be run many times.
CHEAP_ELEMENTS = 2**16
# A fault that fires one time in three fails the canary this often in a row once in 81.
_CANARY_TRIES = 4
# A known hang is told from a pass in ten times the slowest pass, and no less than this.
_SHORTEST_TIMEOUT = 0.25


@dataclass(frozen=True)
class Shared:
    """What the benches of all ops have in common."""

    clock: Clock
    judge: Judge
    known: KnownIssues
    bugs: Bugs
    casts: CastRefusals
    imprecise_warns: bool
    # How many loops may each want this host's memory for a giant case at the same time.
    host_workers: int = 1
    # Only where other loops use the same card.
    bystanders: Bystanders | None = None

    def is_warning(self, failure: Failure) -> bool:
        return self.imprecise_warns and failure.kind == "imprecise"


@dataclass(frozen=True)
class Checked:
    verdict: Verdict
    # The failures that have no excuse, each with the bug that it was put down to.
    hits: dict[Hit, Bug | None]


class Bench:
    def __init__(self, shared: Shared, sampler: Sampler, tally: Tally) -> None:
        self.shared, self.sampler, self.tally = shared, sampler, tally
        self.cells = Cells(sampler, self._probe, shared.casts)
        # A small case that has passed. If it fails later, the device has been poisoned.
        self._canary: Case | None = None
        self._slowest = 0.0
        # How long a giant case has taken at most, with its reference and its excuses.
        self.giant_seconds = 0.0

    @property
    def short_timeout(self) -> float:
        """Enough to tell a hang that is already known from a case that passes."""
        return min(self.shared.judge.workers.timeout, max(_SHORTEST_TIMEOUT, 10 * self._slowest))

    def check(
        self,
        subject: Sample | Case,
        *,
        timeout: float | None = None,
        even_if_avoided: bool = False,
        made_up: bool = False,
        probing: bool = False,
    ) -> Checked:
        """`made_up` marks an experiment that no strategy vouches for: its failures are no bugs."""
        sample, case = (subject, subject.case) if isinstance(subject, Sample) else (None, subject)
        shared, seen = self.shared, list[Verdict]()
        avoided = (lambda case: None) if even_if_avoided else shared.known.to_avoid
        if issue := case.property_name != GRADIENTS and avoided(case):
            return Checked(Verdict(case, excuse="avoided", detail=issue), {})
        began = shared.clock.now()
        try:
            verdict = shared.judge.check(
                case, timeout=timeout, avoided=avoided, on_verdict=seen.append
            )
            history = shared.judge.workers.history, shared.judge.workers.growth
            if verdict.failures:
                with shared.clock.finishing():
                    seen[0] = verdict = self._explained(verdict, probing=probing)
                if shared.bystanders and not probing:
                    verdict = self._own_verdict(shared.bystanders, verdict, history[0], timeout)
        except BaseException:
            if seen and not made_up:
                self._witness(seen[0], sample)
            raise
        finally:
            if shared.bystanders and not probing:
                shared.bystanders.card.settle()
        if is_giant(case.elements):
            self.giant_seconds = max(self.giant_seconds, shared.clock.now() - began)
        if verdict.passed:
            self._note_pass(verdict)
        if not verdict.unexcused:
            return Checked(verdict, {})
        hits = self._witness(verdict, sample, *history, record=not made_up)
        if not all(map(shared.is_warning, verdict.unexcused)) and self._recover(verdict):
            for bug in filter(None, hits.values()):
                bug.first = replace(bug.first, spoilt=True) if bug.pending else bug.first
        return Checked(verdict, hits)

    def _own_verdict(
        self, bystanders: Bystanders, verdict: Verdict, history: Sequence[Case], wait: float | None
    ) -> Verdict:
        """What a failure on a shared card comes to without the neighbours."""
        case, shared = verdict.case, self.shared
        hits = (self._hit(verdict, failure, None) for failure in verdict.unexcused)
        if not bystanders.may_be_one(verdict) or any(map(shared.bugs.explaining, hits)):
            bystanders.own_up(verdict)
            return verdict

        def rerun() -> Verdict:
            again = shared.judge.check(case, timeout=wait)
            return self._explained(again, probing=False) if again.failures else again

        tries = FLAKY_TRIES if case.elements <= CHEAP_ELEMENTS else 1
        return bystanders.weigh(verdict, history, tries, rerun)

    def _probe(self, sample: Sample) -> Verdict:
        return self.check(sample, probing=True).verdict

    def _note_pass(self, verdict: Verdict) -> None:
        case = verdict.case
        if case.property_name != GRADIENTS:
            return
        self.cells.note_pass(case)
        if case.elements <= CHEAP_ELEMENTS and not case.private_formats:
            self._slowest = max(self._slowest, verdict.seconds)
        smaller = case.elements < (self._canary.elements if self._canary else CHEAP_ELEMENTS)
        if smaller and verdict.informative and case.elements > 1:
            self._canary = case

    def _explained(self, verdict: Verdict, *, probing: bool) -> Verdict:
        """Looks for an excuse for each failure. Each needs evidence."""
        case, shared, info = verdict.case, self.shared, self.shared.judge.workers.info
        error = next((failure for failure in verdict.failures if failure.kind == "error"), None)
        refused = error is not None and verdict.reply.refusal is not None
        if error and verdict.out_of_memory and case.elements > LARGE:
            verdict.excuse_as("out-of-memory", error.message)
        elif (
            error
            and refused
            and (limit := documented_limit(case, info, error.result, error.message))
        ):
            verdict.excuse_as("unsupported", limit)
        for failure in verdict.failures:
            if issue := shared.known.issue_for(verdict, failure):
                verdict.known[failure] = issue
        for equivalent in verdict.equivalents:
            self._borrow_issues(verdict, equivalent)
        if case.property_name != GRADIENTS:
            return self._as_plain(verdict) if verdict.unexcused else verdict
        if error and error in verdict.unexcused and refused:
            # A probe's own refusal is weighed by whoever asked for it.
            reason = error.message if probing else self.cells.refusal(verdict)
            if reason is not None:
                verdict.excuse_as("unsupported", reason)
        return verdict

    def _borrow_issues(self, verdict: Verdict, equivalent: Case) -> None:
        if not verdict.unexcused or any(f.kind in FATAL for f in verdict.failures):
            return
        other = self.shared.judge.check(equivalent, avoided=self.shared.known.to_avoid)
        for theirs in other.failures:
            if issue := self.shared.known.issue_for(other, theirs):
                alike = (f for f in verdict.unexcused if f.result == theirs.result)
                verdict.known |= {f: issue for f in alike if issue.describes(f, verdict.failures)}

    def _as_plain(self, verdict: Verdict) -> Verdict:
        """What also goes wrong in one forward and backward pass is not this property's finding."""
        if verdict.out_of_memory or any(f.kind in (*FATAL, "leak") for f in verdict.failures):
            return verdict
        case, shared = verdict.case.plain, self.shared
        # A fault that is known to come and go may spare one plain pass by chance.
        flaky = any(
            b.tries > 1 and b.hit.case.property_name == GRADIENTS
            for b in shared.bugs.of_op(case.op)
        )
        runs = (
            shared.judge.check(case, avoided=shared.known.to_avoid)
            for _ in range(FLAKY_TRIES if flaky else 1)
        )
        if (plain := next((run for run in runs if run.failures), None)) is None:
            return verdict
        plain = self._explained(plain, probing=False)
        if not verdict.case.companions or all(map(self.shared.is_warning, plain.unexcused)):
            return plain
        # An earlier call may have left something behind, which only a fresh worker can rule out.
        known = {failure.signature: issue for failure, issue in plain.known.items()}
        verdict.known |= {f: known[f.signature] for f in verdict.failures if f.signature in known}
        return verdict

    def _witness(
        self,
        verdict: Verdict,
        sample: Sample | None,
        history: Iterable[Case] = (),
        growth: Counter[str] | None = None,
        *,
        record: bool = True,
    ) -> dict[Hit, Bug | None]:
        if sample is not None and sample.property_name != verdict.case.property_name:
            sample = replace(sample, property_name=GRADIENTS, extras={})
        hits: dict[Hit, Bug | None] = {}
        for failure in _causes(verdict.unexcused):
            hit = self._hit(verdict, failure, sample)
            hits[hit] = bug = self.shared.bugs.explaining(hit)
            if bug is None and record:
                hoarders = tuple(
                    op for op, grown in (growth or Counter()).most_common() if grown > 0
                )
                bug = Bug(hit, hit, hit.symptom, tuple(history)[:-1], hoarders, hits=0)
                bug.after_cases, bug.after_seconds = self.tally.progress
                hits[hit] = self.shared.bugs.open(bug)
        return hits

    def _hit(self, verdict: Verdict, failure: Failure, sample: Sample | None) -> Hit:
        case, others = verdict.case, tuple(f for f in verdict.unexcused if f is not failure)
        symptom = Symptom.of(case, failure, self.shared.judge.references.extremes(case))
        if failure.kind in NUMERIC:
            symptom.also = [other.result for other in others if other.kind in NUMERIC]
        request = verdict.request and replace(verdict.request, arrays={})
        spoilt = verdict.reply.faulted or verdict.out_of_memory
        return Hit(case, failure, symptom, sample, request, others, spoilt, verdict.out_of_memory)

    def _recover(self, verdict: Verdict) -> bool:
        """Replaces the worker if a failure has left it bad. Returns whether it was poisoned."""
        judge = self.shared.judge
        if verdict.out_of_memory:
            judge.workers.refresh()
        if judge.workers.target("main").is_fresh:
            return False
        if self._canary is None:
            # Nothing vouches for the worker, and it is errors that tend to stick.
            errors = any(failure.kind == "error" for failure in verdict.failures)
            if errors and judge.workers.restarts_are_cheap:
                judge.workers.refresh()
            return False
        for _ in range(_CANARY_TRIES):
            if judge.check(self._canary, timeout=self.short_timeout).passed:
                return False
            if judge.workers.target("main").is_fresh:
                break
        judge.workers.refresh()
        return True


def _causes(failures: list[Failure]) -> list[Failure]:
    """A wrong output is reason enough for wrong gradients, unless it is only a near miss."""
    outputs = {f.kind for f in failures if f.kind in NUMERIC and is_output(f.result)}
    return [
        failure
        for failure in failures
        if failure.kind not in NUMERIC
        or is_output(failure.result)
        or outputs.isdisjoint((failure.kind, "wrong-value"))
    ]
