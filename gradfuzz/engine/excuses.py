"""Matching failures against the known issues."""

from gradfuzz.case import Case
from gradfuzz.engine.judge import Judge, Verdict
from gradfuzz.failure import Failure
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
                and (not issue.same_as_cpu or self._judge.cpu_does_the_same(verdict, failure))
            ):
                return issue
        return None

    def covers(self, issue: KnownIssue, case: Case) -> bool:
        return case.op in issue.ops and issue.matches(case, self._judge.arrays)

    def unexcused(self, verdict: Verdict) -> list[Failure]:
        return [f for f in verdict.failures if self.issue_for(verdict, f) is None]
