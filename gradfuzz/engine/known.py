"""Matching failures against the known issues."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from gradfuzz.catalog import find_op, find_steps
from gradfuzz.engine.purposes import EVIDENCE, Check
from gradfuzz.engine.references import References
from gradfuzz.engine.verdict import Excuse, Verdict
from gradfuzz.engine.workers import Workers
from gradfuzz.model.case import FROM_BACKWARD_KERNELS, GRADIENTS, Case, Option
from gradfuzz.model.dtypes import FLOAT_INFO
from gradfuzz.model.errors import UsageError
from gradfuzz.model.failure import FATAL, NUMERIC, Failure
from gradfuzz.model.steps import Steps, forward_and_backward
from gradfuzz.oracle.expectation import Expectation
from gradfuzz.oracle.formulas import FORMULAS
from gradfuzz.oracle.reference import NoReferenceError
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.conditions import CONDITIONS
from gradfuzz.store.known import KnownIssue
from gradfuzz.store.validation import load_case
from gradfuzz.targets.messages import SUSPECT, Request

# How many roundings apart two targets' answers may be, and still be the same answer.
_SAME_ANSWER = 4
_GRADIENT = ".grad"

# Values are compared only where the call returns them, in the right shape and dtype.
_LEAVE_NO_VALUES = ("error", *FATAL, "wrong-shape", "wrong-dtype")


class KnownIssues:
    def __init__(
        self,
        issues: list[KnownIssue],
        check: Check,
        workers: Workers,
        references: References,
        say: Callable[[str], None],
    ) -> None:
        self._check = check
        self._workers = workers
        self._info = workers.info
        self._references = references
        self._say = say
        self.use(issue for issue in issues if issue.applies_to(self._info))
        # By id: why an issue that was seen on another release does not hold here, or None.
        self._doubts: dict[str, str | None] = {}
        # The latest verdict of another target, since each failure of a case asks for the same one.
        self._second_opinion: tuple[str, Verdict] | None = None
        # Likewise the latest formula, a verdict's own failures, and those against that formula.
        self._formula_tried: tuple[str, tuple[Failure, ...], list[Failure]] | None = None

    def use(self, issues: Iterable[KnownIssue]) -> None:
        """These take the place of the issues that it has."""
        self.issues = tuple(issues)
        # Filled as ops come up, since every case asks which issues are about its op.
        self._by_op: dict[str, list[KnownIssue]] = {}

    def issue_for(self, verdict: Verdict, failure: Failure) -> KnownIssue | None:
        """A match excuses this one failure, and no other of the same case."""
        doubted = []
        for issue in self._about(verdict.case.op):
            if self._matches(issue, verdict, failure):
                if self.holds(issue):
                    return issue
                doubted.append(issue)
        for issue in doubted:
            release = issue.other_release(self._info)
            doubt = self._doubts[issue.id]
            self._say(f"known issue {issue.id} excuses nothing on {release}: {doubt}")
        return None

    def cases_of(self, op: str, wanted: Callable[[Case], bool]) -> list[Path]:
        """The files of the issues' own cases. One that cannot be read is only remarked on."""
        paths = []
        for issue in self._about(op):
            if issue.case is None:
                continue
            try:
                case = CaseFile.read(issue.case).case
            except UsageError as error:
                self._say(f"known issue {issue.id}: {error}")
                continue
            if case.op == op and wanted(case) and self.is_on_its_route(issue, case):
                paths.append(issue.case)
        return paths

    def why_avoided(self, case: Case) -> Excuse | None:
        """What is avoided cannot be retested by the way, so it holds on newer releases too."""
        for issue in self._about(case.op):
            if issue.avoid and case.property_name in issue.properties and self.covers(issue, case):
                return Excuse("avoided", issue.id)
        return None

    def leeway_for(self, verdict: Verdict) -> float:
        """The largest relative error that the issues would have excused in this case."""
        if verdict.outcome not in ("passed", "known"):
            return 0.0
        for failure, issue in verdict.issues.items():
            if issue.garbage or failure.kind in _LEAVE_NO_VALUES:
                return math.inf
            # An excuse may be borrowed from another call, and then says nothing of this answer.
            if failure.kind in NUMERIC and not self._is_its_answer(issue, verdict, failure):
                return math.inf
        if verdict.comparison is None:
            return 0.0
        case = verdict.case
        # What spoils one forward and backward pass spoils every property that makes one.
        properties = {GRADIENTS, case.property_name}
        leeways = [
            issue.leeway
            for issue in self._about(case.op)
            if issue.leeway and properties.intersection(issue.properties)
            if not _lacks_its_suspect(issue, verdict)
            if self.covers(issue, case) and self.holds(issue)
        ]
        return max(leeways, default=0.0)

    def covers(self, issue: KnownIssue, case: Case) -> bool:
        if not (_is_about(issue, case.op) and self.is_on_its_route(issue, case)):
            return False
        if any(issue.unmet(case, lambda: self._references.extremes(case))):
            return False
        if issue.condition is None:
            return True
        return CONDITIONS[issue.condition].holds(case, lambda: self._references.of(case).arrays)

    def is_on_its_route(self, issue: KnownIssue, case: Case) -> bool:
        """A case that shows an aclop bug only under JIT passes without, and is not mended."""
        return not issue.aclop or self._workers.pace.may_compile(case)

    def holds(self, issue: KnownIssue) -> bool:
        """On another release an entry holds while its stored case fails in the same way."""
        if issue.avoid or not issue.other_release(self._info):
            return True
        if issue.id not in self._doubts:
            self._doubts[issue.id] = self._doubt(issue)
        return self._doubts[issue.id] is None

    def _about(self, op: str) -> list[KnownIssue]:
        if op not in self._by_op:
            self._by_op[op] = [issue for issue in self.issues if _is_about(issue, op)]
        return self._by_op[op]

    def _doubt(self, issue: KnownIssue) -> str | None:
        """Where its case says nothing, an entry is believed up to its last release."""
        is_newer = issue.newer_release(self._info) is not None
        try:
            case = load_case(issue.case).case if issue.case else None
        except UsageError as error:
            return str(error)
        if case is None:
            return "it has no case to try there" if is_newer else None
        verdict = self._check(case, EVIDENCE)
        if verdict.passed and self._workers.restarts_are_cheap:
            # A result that is never written is right by chance if an earlier case left it behind.
            self._workers.refresh()
            verdict = self._check(case, EVIDENCE)
        if any(self._matches(issue, verdict, failure) for failure in verdict.failures):
            return None
        if verdict.gap and not is_newer:
            return None
        return "its case passes" if verdict.passed else "its case no longer fails in that way"

    def _matches(self, issue: KnownIssue, verdict: Verdict, failure: Failure) -> bool:
        forms = _causes_in_gradients(issue, failure)
        # Every property makes the call, and so meets what kills it or changes its inputs.
        is_inherited = failure.kind in (*FATAL, "mutated-input") and GRADIENTS in issue.properties
        if is_inherited or verdict.case.property_name in issue.properties:
            forms.append(failure)
        return (
            any(issue.describes(form, verdict.failures) for form in forms)
            and self.covers(issue, verdict.case)
            and (verdict.reply.fallback is not None or not issue.fallback)
            and self._is_its_answer(issue, verdict, failure)
        )

    def _is_its_answer(self, issue: KnownIssue, verdict: Verdict, failure: Failure) -> bool:
        """Whether the wrong answer is the one that the issue describes."""
        if not _observed(issue, verdict, failure):
            return False
        if issue.within is not None and failure.off_by > issue.within:
            return False
        if issue.formula is not None and not self._fits_formula(issue.formula, verdict, failure):
            return False
        if isinstance(issue.same_as, dict):
            return self._is_right_with(issue.same_as, verdict, failure)
        return issue.same_as is None or self._is_same_as(issue.same_as, verdict, failure)

    def _fits_formula(self, formula: str, verdict: Verdict, failure: Failure) -> bool:
        """Whether the wrong elements are within the bound of that formula."""
        results = verdict.reply.results
        if verdict.request is None or results.get(failure.result) is None:
            return False
        try:
            if failure.kind == "biased":
                leans = self._by_formula(formula, verdict).leans(results)
                return all(lean.result != failure.result for lean in leans or ())
            theirs = self._failures_against(formula, verdict)
        except NoReferenceError:
            return False
        return not any(_overlap(failure, other) for other in theirs)

    def _failures_against(self, formula: str, verdict: Verdict) -> list[Failure]:
        if self._formula_tried is not None:
            tried, ours, theirs = self._formula_tried
            if tried == formula and ours is verdict.failures:
                return theirs
        expected = self._by_formula(formula, verdict)
        theirs = expected.compare(verdict.reply.results, saturates=self._info.saturates).failures
        self._formula_tried = formula, verdict.failures, theirs
        return theirs

    def _by_formula(self, formula: str, verdict: Verdict) -> Expectation:
        assert verdict.request is not None
        steps = _steps_of(verdict.request)
        return self._references.by_formula(verdict.case, steps, FORMULAS[formula].function)

    def _is_right_with(
        self, options: dict[str, Option], verdict: Verdict, failure: Failure
    ) -> bool:
        """Whether the target gives this very answer with those options, and there it is right."""
        case = replace(verdict.case, options={**verdict.case.options, **options})
        other = self._verdict_on("main", case)
        # A near miss there is reported by the cases that are drawn with those options.
        kinds = {theirs.kind for theirs in other.failures if theirs.result == failure.result}
        return kinds <= {"imprecise"} and _same_values(verdict, other, failure)

    def _is_same_as(self, target: str, verdict: Verdict, failure: Failure) -> bool:
        spec = self._workers.spec
        if spec.name == target and not spec.preload and not spec.op_files:
            return True
        if _fails_alike(verdict, self._verdict_on(target, verdict.case), failure):
            return True
        if not verdict.reply.fallback:
            return False
        # A fallback copies views to the CPU as dense tensors, which may take other code there.
        return _fails_alike(verdict, self._verdict_on(target, self._dense(verdict.case)), failure)

    def _dense(self, case: Case) -> Case:
        arrays = self._references.of(case).arrays
        for operand in case.operands:
            # An expanded operand's values come partly from its strides.
            if operand.expanded_axes:
                values = tuple(arrays[operand.name].ravel().tolist())
                case = case.with_operand(operand.name, values=values)
            case = case.with_operand(operand.name, strides=None)
        return case

    def _verdict_on(self, target: str, case: Case) -> Verdict:
        if self._second_opinion is not None:
            asked, verdict = self._second_opinion
            if asked == target and verdict.case == case:
                return verdict
        verdict = self._check(case, EVIDENCE, role=target)
        self._second_opinion = target, verdict
        return verdict


def _is_about(issue: KnownIssue, op: str) -> bool:
    """A user's op can have a built-in op's name, and shares none of its issues."""
    return issue.names(op) and issue.own_op != find_op(op).built_in


def _lacks_its_suspect(issue: KnownIssue, verdict: Verdict) -> bool:
    """An issue that names a kernel's line can excuse nothing where that line left no poison."""
    words = issue.error or ""
    return words.startswith(SUSPECT) and all(words not in s for s in verdict.reply.suspicions)


def _steps_of(request: Request) -> Steps:
    """A reference can take only the steps that have no arguments. The others vary a plain pass."""
    if request.steps is None or request.arguments:
        return forward_and_backward
    return find_steps(*request.steps)


def _overlap(failure: Failure, other: Failure) -> bool:
    if failure.result != other.result:
        return False
    if failure.wrong is None or other.wrong is None:
        return True
    return bool((failure.wrong & other.wrong).any())


def _causes_in_gradients(issue: KnownIssue, failure: Failure) -> list[Failure]:
    """The failures of `gradients` that this one could follow from, though that property passes."""
    if GRADIENTS not in issue.properties:
        return []
    if failure.kind == "biased":
        # Errors that are known to leave the bound in some cases lean within it in others.
        return [replace(failure, kind="imprecise")]
    if failure.kind in NUMERIC and failure.result.endswith(FROM_BACKWARD_KERNELS):
        gradients = [name for name in issue.results or [_GRADIENT] if name.endswith(_GRADIENT)]
        return [replace(failure, result=name) for name in gradients]
    return []


def _fails_alike(verdict: Verdict, other: Verdict, failure: Failure) -> bool:
    have_values = all(each.reply.results.get(failure.result) for each in (verdict, other))
    if failure.wrong is not None and have_values:
        return _same_values(verdict, other, failure)
    return any(failure.signature == theirs.signature for theirs in other.failures)


def _same_values(verdict: Verdict, other: Verdict, failure: Failure) -> bool:
    """In the wrong elements, or in all of them for a failure that names none, such as a lean."""
    ours = verdict.reply.results.get(failure.result)
    theirs = other.reply.results.get(failure.result)
    if ours is None or theirs is None:
        return False
    dtype, our_values = ours
    _, their_values = theirs
    if our_values.shape != their_values.shape or dtype not in FLOAT_INFO:
        return False
    chosen = ... if failure.wrong is None else failure.wrong
    return np.allclose(
        our_values[chosen],
        their_values[chosen],
        rtol=_SAME_ANSWER * FLOAT_INFO[dtype].roundoff,
        atol=FLOAT_INFO[dtype].underflow,
        equal_nan=True,
    )


def _observed(issue: KnownIssue, verdict: Verdict, failure: Failure) -> bool:
    """Whether the wrong elements are what the issue says: finite, not finite, or one number."""
    if issue.observed is None:
        return True
    result = verdict.reply.results.get(failure.result)
    if failure.wrong is None or result is None:
        return False
    values = result[1][failure.wrong]
    if isinstance(issue.observed, float):
        return bool((values == issue.observed).all())
    is_finite = np.isfinite(values)
    return bool(is_finite.all() if issue.observed == "finite" else not is_finite.any())
