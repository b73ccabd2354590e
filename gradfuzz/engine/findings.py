"""A run's findings. A failure becomes one at once, and leaves only to be merged with its like."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gradfuzz.engine.references import References
from gradfuzz.engine.verdict import Verdict
from gradfuzz.model.case import GRADIENTS, Case, is_output
from gradfuzz.model.failure import FATAL, NUMERIC, Failure
from gradfuzz.store.known import KnownIssue
from gradfuzz.store.symptom import Symptom
from gradfuzz.strategies.draft import Draft

# Once this many examinations have led back to the same findings, their like counts as a repeat.
_MOST_MERGES = 18
_MUCH_LARGER = 8


@dataclass(eq=False)
class Finding:
    # The smallest case that is known to show it, and how that fails.
    verdict: Verdict
    failure: Failure
    symptom: Symptom
    # How it failed when it was first met.
    first_failure: Failure
    first_symptom: Symptom
    # The known issue that excuses it. Such a finding is reported as it was met.
    issue: KnownIssue | None = None

    # Where to look if its case does not fail again alone: the cases that its worker had run, the
    # latest last; the ops that had kept memory, the most first; a call after another call.
    earlier_cases: list[Case] = field(default_factory=list)
    memory_keepers: list[str] = field(default_factory=list)
    suspect: Draft | None = None

    # The modules of a model whose own calls show it, and those of a call whose neighbour does.
    modules: list[str] = field(default_factory=list)
    near_modules: list[str] = field(default_factory=list)

    # What examining it has shown.
    is_pending: bool = True
    is_being_examined: bool = False
    is_confirmed: bool = False
    # How many passes it takes to call it fixed. More than 1 means that it is flaky.
    tries: int = 1
    needs_in_words: list[str] = field(default_factory=list)

    # What it costs to meet it again.
    spoils_the_worker: bool = False
    fails_slowly: bool = False
    # By dtype: the fewest elements that it has been met with.
    smallest: dict[str, int] = field(default_factory=dict)

    # How many counted cases ran into it, and how far into the op's search the first did.
    hits: int = 0
    after_cases: int = 0
    after_seconds: float = 0.0
    # How many other findings have turned out to be this one, and which one this turned out to be.
    merges: int = 0
    merged_into: "Finding | None" = None

    @property
    def case(self) -> Case:
        return self.verdict.case

    @property
    def costs_a_worker(self) -> bool:
        return self.spoils_the_worker or self.failure.kind in (*FATAL, "leak")

    @property
    def is_costly(self) -> bool:
        return self.costs_a_worker or self.fails_slowly

    @property
    def final(self) -> "Finding":
        return self.merged_into.final if self.merged_into else self

    def note_modules(self, own: Sequence[str], near: Sequence[str]) -> None:
        self.modules = list(dict.fromkeys([*self.modules, *own]))
        self.near_modules = self.near_modules or list(near)

    def looks_like(self, symptom: Symptom) -> bool:
        return self.symptom.looks_like(symptom) or self.first_symptom.looks_like(symptom)

    def was_met_in_the_like_of(self, case: Case) -> bool:
        """Whether a case of that dtype has shown it that was smaller, or not much larger."""
        return self.smallest.get(case.dtype, math.inf) <= _MUCH_LARGER * case.elements


class Findings:
    def __init__(
        self,
        references: References,
        progress_of: Callable[[str], tuple[int, float]],
        on_change: Callable[[set[str]], None],
        *,
        imprecise_warns: bool,
    ) -> None:
        """`on_change` gets the ops whose findings are no longer as they were last reported."""
        self.new: list[Finding] = []
        # By op and by the issue's id: each known issue has one finding for each op that meets it.
        self._known: defaultdict[str, dict[str, Finding]] = defaultdict(dict)
        self._references = references
        self._progress_of = progress_of
        self._on_change = on_change
        self._imprecise_warns = imprecise_warns

    def is_warning(self, failure: Failure) -> bool:
        return self._imprecise_warns and failure.kind == "imprecise"

    def of_op(self, op: str) -> list[Finding]:
        """The new ones, then those that a known issue excuses."""
        new = [finding for finding in self.new if finding.case.op == op]
        return [*new, *self._known[op].values()]

    def are_pending(self, op: str) -> bool:
        return any(finding.is_pending and finding.case.op == op for finding in self.new)

    def has_flaky_gradients(self, op: str) -> bool:
        return any(
            finding.tries > 1 and finding.case.property_name == GRADIENTS
            for finding in self.new
            if finding.case.op == op and finding.is_confirmed
        )

    def meets_needs(self, case: Case, finding: Finding) -> bool:
        """Every case does, for as long as they are not known."""
        needs = finding.symptom.needs
        return needs is None or not any(needs.unmet(case, lambda: self._references.extremes(case)))

    def record(self, verdict: Verdict) -> dict[Failure, Finding]:
        """Gives each failure its finding: one that accounts for it already, or else a new one."""
        recorded = {}
        for failure in to_report(verdict):
            finding = self.accounting_for(verdict, failure)
            if finding is None:
                finding = self.open(verdict, failure)
            recorded[failure] = finding
        for failure, issue in verdict.issues.items():
            recorded[failure] = self._known_finding(verdict, failure, issue)
        case = verdict.case
        for finding in recorded.values():
            finding.note_modules(*_modules_of(verdict))
            smallest = finding.smallest.get(case.dtype, case.elements)
            finding.smallest[case.dtype] = min(smallest, case.elements)
        return recorded

    def accounting_for(self, verdict: Verdict, failure: Failure) -> Finding | None:
        symptom = self.symptom_of(verdict, failure)
        alike = [finding for finding in self.new if finding.looks_like(symptom)]
        if sum(finding.merges for finding in alike) > _MOST_MERGES:
            return alike[0]
        return next((finding for finding in alike if not finding.symptom.unmet_by(symptom)), None)

    def open(self, verdict: Verdict, failure: Failure) -> Finding:
        finding = self.new_finding(verdict, failure)
        self.new.append(finding)
        self._on_change({verdict.case.op})
        return finding

    def new_finding(self, verdict: Verdict, failure: Failure) -> Finding:
        """One that is not among the run's findings yet."""
        symptom = self.symptom_of(verdict, failure)
        finding = Finding(verdict.without_arrays(), failure, symptom, failure, symptom)
        finding.note_modules(*_modules_of(verdict))
        history = verdict.history
        finding.earlier_cases = list(history.cases)[:-1]
        finding.memory_keepers = [op for op, kept in history.bytes_kept.most_common() if kept > 0]
        reply = verdict.reply
        finding.spoils_the_worker = reply.faulted or reply.failed_in_queue or verdict.out_of_memory
        finding.after_cases, finding.after_seconds = self._progress_of(verdict.case.op)
        return finding

    def note_suspect(self, plain: Verdict, cause: Failure, verdict: Verdict) -> None:
        """A plain call may have failed only because of the earlier call that `verdict` made."""
        finding = self.accounting_for(plain, cause)
        if finding and finding.is_pending and verdict.case.companions:
            finding.suspect = finding.suspect or verdict.draft

    def refine(self, finding: Finding, verdict: Verdict, failure: Failure) -> None:
        """Takes a better case for the same finding. What that needs is not known yet."""
        ops = {finding.case.op, verdict.case.op}
        finding.verdict = verdict.without_arrays()
        finding.failure = failure
        finding.symptom = self.symptom_of(verdict, failure)
        self._on_change(ops)

    def settle(self, finding: Finding) -> None:
        """Once examined, a finding may prove to be an earlier one. The better report stays."""
        finding.is_pending = False
        finding.is_being_examined = False
        finding.earlier_cases = []
        ops = {finding.case.op}
        others = [other for other in self.new if other is not finding]
        same = [other for other in others if other.symptom.is_same_finding(finding.symptom)]
        for other in same:
            if not other.is_being_examined:
                ops.add(other.case.op)
                kept, dropped = sorted((other, finding), key=_preference)
                self._merge(kept, dropped)
                finding = kept
        self._on_change(ops)

    def symptom_of(self, verdict: Verdict, failure: Failure) -> Symptom:
        symptom = Symptom.of(verdict.case, failure, self._references.extremes(verdict.case))
        if failure.kind in NUMERIC:
            others = [other for other in verdict.unexcused if other is not failure]
            symptom.also = [other.result for other in others if other.kind in NUMERIC]
        return symptom

    def _known_finding(self, verdict: Verdict, failure: Failure, issue: KnownIssue) -> Finding:
        met = self._known[verdict.case.op]
        if issue.id not in met:
            symptom = self.symptom_of(verdict, failure)
            kept = verdict.without_arrays()
            finding = Finding(kept, failure, symptom, failure, symptom, issue, is_pending=False)
            met[issue.id] = finding
        return met[issue.id]

    def _merge(self, kept: Finding, dropped: Finding) -> None:
        symptom = _widened(kept.symptom, dropped.first_symptom)
        symptom = _widened(symptom, dropped.symptom)
        also = sorted({*symptom.also, dropped.symptom.result} - {symptom.result})
        kept.symptom = symptom.model_copy(update={"also": also})
        kept.note_modules(dropped.modules, dropped.near_modules)
        kept.hits += dropped.hits
        kept.merges += dropped.merges + 1
        kept.after_cases = min(kept.after_cases, dropped.after_cases)
        kept.after_seconds = min(kept.after_seconds, dropped.after_seconds)
        dropped.merged_into = kept
        self.new.remove(dropped)


def to_report(verdict: Verdict) -> list[Failure]:
    """The failures that have no excuse, less those that another failure's finding will show."""
    failures = verdict.unexcused
    output_kinds = {failure.kind for failure in failures if is_output(failure.result)}

    def follows_from_an_output(failure: Failure) -> bool:
        if failure.kind not in NUMERIC or is_output(failure.result):
            return False
        # An imprecise output is no reason for a wrong gradient.
        return "wrong-value" in output_kinds or failure.kind in output_kinds

    own = [failure for failure in failures if failure not in verdict.shown_by_plain]
    return [failure for failure in own if not follows_from_an_output(failure)]


def _modules_of(verdict: Verdict) -> tuple[Sequence[str], Sequence[str]]:
    return verdict.case.made_in, verdict.draft.made_in if verdict.draft else ()


def _preference(finding: Finding) -> tuple[object, ...]:
    """The lowest is kept. Even unconfirmed, a wrong value never gives way to a near miss."""
    return finding.failure.kind != "wrong-value", not finding.is_confirmed, finding.symptom.rank


def _widened(symptom: Symptom, other: Symptom) -> Symptom:
    """With needs that the case of `other` meets too."""
    if symptom.needs is None or not symptom.looks_like(other):
        return symptom
    needs = symptom.needs.widened(other.outline, lambda: other.extremes)
    return symptom.model_copy(update={"needs": needs})
