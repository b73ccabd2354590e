"""Matching failures against the known issues."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from gradfuzz.catalog import find_op
from gradfuzz.engine.device import Judge
from gradfuzz.engine.verdict import Verdict
from gradfuzz.model.case import GRADIENTS, Case
from gradfuzz.model.dtypes import FLOAT_INFO
from gradfuzz.model.errors import UsageError
from gradfuzz.model.failure import FATAL, NUMERIC, Failure
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.known import KnownIssue
from gradfuzz.store.validation import load_case

# How many roundings apart two targets' answers may be, and still be the same answer.
_SAME_ANSWER = 4
_GRADIENT = ".grad"
# PyTorch's formulas for these results call an op's backward kernel, with other upstream gradients.
_FROM_BACKWARD_KERNELS = (".grad2", ".tangent")


class KnownIssues:
    def __init__(self, issues: list[KnownIssue], judge: Judge, say: Callable[[str], None]) -> None:
        self._judge, self._info, self._say = judge, judge.workers.info, say
        self.issues = [issue for issue in issues if issue.applies_to(self._info)]
        # By id, why an issue that was seen on another release does not hold here; None if it does.
        self._doubts: dict[str, str | None] = {}
        self._second: tuple[str, Case, Verdict] | None = None

    def issue_for(self, verdict: Verdict, failure: Failure) -> KnownIssue | None:
        """A match excuses this one failure, and no other of the same case."""
        doubted = []
        for issue in self.issues:
            if self._matches(issue, verdict, failure):
                if self.holds(issue):
                    return issue
                doubted.append(issue)
        for issue in doubted:
            release, doubt = issue.other_release(self._info), self._doubts[issue.id]
            self._say(f"known issue {issue.id} excuses nothing on {release}: {doubt}")
        return None

    def cases_of(self, op: str, wanted: Callable[[Case], bool]) -> list[Path]:
        """The files of the issues' own cases. One that cannot be read is only remarked on."""
        paths = []
        for issue in self.issues:
            if issue.case and op in issue.ops and issue.own_op != find_op(op).built_in:
                try:
                    case = CaseFile.read(issue.case).case
                except UsageError as error:
                    self._say(f"known issue {issue.id}: {error}")
                    continue
                if case.op == op and wanted(case) and self.is_on_its_route(issue, case):
                    paths.append(issue.case)
        return paths

    def to_avoid(self, case: Case) -> str | None:
        """What is avoided cannot be retested by the way, so it holds on newer releases too."""
        avoided = (i for i in self.issues if i.avoid and case.property_name in i.properties)
        return next((issue.id for issue in avoided if self.covers(issue, case)), None)

    def covers(self, issue: KnownIssue, case: Case) -> bool:
        # A user's op can have a built-in op's name, and shares none of its issues.
        if case.op not in issue.ops or issue.own_op == find_op(case.op).built_in:
            return False
        if not self.is_on_its_route(issue, case):
            return False
        return not any(issue.unmet(case, lambda: self._judge.references.extremes(case)))

    def is_on_its_route(self, issue: KnownIssue, case: Case) -> bool:
        """A case that shows an aclop bug only under JIT passes without, and is not mended."""
        return not issue.aclop or self._judge.workers.pace.may_compile(case)

    def holds(self, issue: KnownIssue) -> bool:
        """On another release an entry holds while its stored case fails in the same way."""
        if issue.avoid or not issue.other_release(self._info):
            return True
        if issue.id not in self._doubts:
            self._doubts[issue.id] = self._doubt(issue)
        return self._doubts[issue.id] is None

    def _doubt(self, issue: KnownIssue) -> str | None:
        """Where its case says nothing, an entry is believed up to its last release."""
        is_newer = issue.newer_release(self._info) is not None
        try:
            case = load_case(issue.case).case if issue.case else None
        except UsageError as error:
            return str(error)
        if case is None:
            return "it has no case to try there" if is_newer else None
        verdict = self._judge.check(case)
        if verdict.passed and self._judge.workers.restarts_are_cheap:
            # A result that is never written is right by chance if an earlier case left it behind.
            self._judge.workers.refresh()
            verdict = self._judge.check(case)
        if any(self._matches(issue, verdict, failure) for failure in verdict.failures):
            return None
        if verdict.excuse and not is_newer:
            return None
        return "its case passes" if verdict.passed else "its case no longer fails in that way"

    def _matches(self, issue: KnownIssue, verdict: Verdict, failure: Failure) -> bool:
        # What kills one forward and backward pass kills every property that makes one.
        inherited = failure.kind in FATAL and GRADIENTS in issue.properties
        forms = [failure] if inherited or verdict.case.property_name in issue.properties else []
        forms += _causes_in_gradients(issue, failure)
        return (
            any(issue.describes(form, verdict.failures) for form in forms)
            and self.covers(issue, verdict.case)
            and _observed(issue, verdict, failure)
            and (issue.same_as is None or self._is_same_as(issue.same_as, verdict, failure))
        )

    def _is_same_as(self, target: str, verdict: Verdict, failure: Failure) -> bool:
        spec = self._judge.workers.spec
        if spec.name == target and not spec.preload and not spec.op_files:
            return True
        if self._agrees(target, verdict.case, verdict, failure):
            return True
        # A fallback copies views to the CPU as dense tensors, which may take other code there.
        return bool(verdict.reply.fallback) and self._agrees(
            target, self._dense(verdict.case), verdict, failure
        )

    def _dense(self, case: Case) -> Case:
        arrays = self._judge.references.of(case).arrays
        for operand in case.operands:
            # An expanded operand's values come partly from its strides.
            if operand.expanded_axes:
                values = tuple(arrays[operand.name].ravel().tolist())
                case = case.with_operand(operand.name, values=values)
            case = case.with_operand(operand.name, strides=None)
        return case

    def _agrees(self, target: str, case: Case, verdict: Verdict, failure: Failure) -> bool:
        if self._second is None or self._second[0] != target or self._second[1] is not case:
            self._second = target, case, self._judge.check(case, role=target)
        other = self._second[2]
        ours, theirs = (v.reply.results.get(failure.result) for v in (verdict, other))
        if failure.wrong is None or ours is None or theirs is None:
            return failure.signature in [f.signature for f in other.failures]
        if ours[1].shape != theirs[1].shape or ours[0] not in FLOAT_INFO:
            return False
        info = FLOAT_INFO[ours[0]]
        got, their_got = ours[1][failure.wrong], theirs[1][failure.wrong]
        tolerance = _SAME_ANSWER * info.roundoff
        return np.allclose(got, their_got, tolerance, info.underflow, equal_nan=True)


def _causes_in_gradients(issue: KnownIssue, failure: Failure) -> list[Failure]:
    """The failures of `gradients` that this one could follow from, though that property passes."""
    if GRADIENTS not in issue.properties:
        return []
    if failure.kind == "biased":
        # Errors that are known to leave the bound in some cases lean within it in others.
        return [replace(failure, kind="imprecise")]
    if failure.kind in NUMERIC and failure.result.endswith(_FROM_BACKWARD_KERNELS):
        gradients = [name for name in issue.results or [_GRADIENT] if name.endswith(_GRADIENT)]
        return [replace(failure, result=name) for name in gradients]
    return []


def _observed(issue: KnownIssue, verdict: Verdict, failure: Failure) -> bool:
    result = verdict.reply.results.get(failure.result)
    if issue.observed is None or failure.wrong is None or result is None:
        return issue.observed is None
    return bool((np.isfinite(result[1][failure.wrong]) == (issue.observed == "finite")).all())
