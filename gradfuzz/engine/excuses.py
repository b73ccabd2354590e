"""Matching failures against the known issues."""

import numpy as np

from gradfuzz.engine.judge import Judge, Verdict
from gradfuzz.model.case import Case
from gradfuzz.model.dtypes import FLOAT_INFO
from gradfuzz.model.failure import Failure
from gradfuzz.store.known import KnownIssue


class Excuses:
    def __init__(self, issues: list[KnownIssue], judge: Judge) -> None:
        self.issues = [issue for issue in issues if issue.applies_to(judge.target.info)]
        self._judge = judge

    def issue_for(self, verdict: Verdict, failure: Failure) -> KnownIssue | None:
        """A match excuses this one failure, and no other of the same case."""
        for issue in self.issues:
            if (
                self.covers(issue, verdict.case)
                and issue.describes(failure, verdict.failures)
                and _observed(issue, verdict, failure)
                and (issue.same_as is None or self._is_same_as(issue.same_as, verdict, failure))
            ):
                return issue
        return None

    def _is_same_as(self, target: str, verdict: Verdict, failure: Failure) -> bool:
        spec = self._judge.target.spec
        if spec.name == target and not spec.preload and not spec.op_files:
            return True
        if self._agrees(target, verdict.case, verdict, failure):
            return True
        # A fallback copies views to the CPU as dense tensors, which may take other code there.
        return bool(verdict.reply.fallback) and self._agrees(
            target, self._dense(verdict.case), verdict, failure
        )

    def _dense(self, case: Case) -> Case:
        arrays = self._judge.arrays(case)
        for operand in case.operands:
            # An expanded operand's values come partly from its strides.
            values = (
                tuple(arrays[operand.name].ravel().tolist())
                if operand.expanded_axes
                else operand.values
            )
            case = case.with_operand(operand.name, strides=None, values=values)
        return case

    def _agrees(self, target: str, case: Case, verdict: Verdict, failure: Failure) -> bool:
        other = self._judge.check_untouched(target, case)
        ours, theirs = (v.reply.results.get(failure.result) for v in (verdict, other))
        if failure.wrong is None or ours is None or theirs is None:
            return failure.signature in [f.signature for f in other.failures]
        if ours[1].shape != theirs[1].shape:
            return False
        info = FLOAT_INFO[ours[0]]
        got, their_got = ours[1][failure.wrong], theirs[1][failure.wrong]
        return np.allclose(got, their_got, 4 * info.roundoff, info.underflow, equal_nan=True)

    def covers(self, issue: KnownIssue, case: Case) -> bool:
        if case.op not in issue.ops:
            return False
        routed = not issue.aclop or self._judge.target.info.jit or bool(case.private_formats)
        return routed and issue.matches(case, self._judge.arrays)

    def to_avoid(self, case: Case) -> KnownIssue | None:
        return next((i for i in self.issues if i.avoid and self.covers(i, case)), None)

    def unexcused(self, verdict: Verdict) -> list[Failure]:
        return [f for f in verdict.failures if self.issue_for(verdict, f) is None]


def _observed(issue: KnownIssue, verdict: Verdict, failure: Failure) -> bool:
    result = verdict.reply.results.get(failure.result)
    if issue.observed is None or failure.wrong is None or result is None:
        return issue.observed is None
    return bool((np.isfinite(result[1][failure.wrong]) == (issue.observed == "finite")).all())
