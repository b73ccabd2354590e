"""Each test's part of a run that has ended: it passes, fails, is expected to, or is skipped."""

from pathlib import Path

import pytest

from gradfuzz.model.case import GRADIENTS
from gradfuzz.reports.wording import finding_text, why_not_compared
from gradfuzz.run.plan import Plan
from gradfuzz.store.exit_status import unaccounted_ops
from gradfuzz.store.summary import COMPARED, FindingSummary, Summary


class Outcomes:
    def __init__(self, summary: Summary, plan: Plan) -> None:
        self.summary, self._plan = summary, plan
        self._ops = {op.op: op for op in summary.ops}
        self._unprinted, self._unshown_errors = summary.new_findings, summary.errors

    def report(self, property_name: str, op: str) -> None:
        # A finding under a property that was not collected goes to the op's first test.
        collected = self._plan.searches[op]
        self._fail_on(
            [
                f
                for f in self._unprinted
                if f.op == op and f.property_name not in {*collected} - {property_name}
            ]
        )
        if self._unshown_errors and not self.summary.cases:
            # Tests that are all skipped would look green in a test viewer.
            errors, self._unshown_errors = self._unshown_errors, []
            pytest.fail("\n".join(errors), pytrace=False)
        for finding in self.summary.new_findings:
            if property_name == GRADIENTS and any(f.op == op for f in finding.same_cause or ()):
                pytest.fail(f"by the same cause as {finding.title}", pytrace=False)
        summary = self._ops[op]
        if not any(summary.properties.get(property_name, {}).get(outcome) for outcome in COMPARED):
            is_missed = op in unaccounted_ops(self.summary)
            if is_missed and property_name == collected[0] and self.summary.cases:
                pytest.fail(f"{op} was not compared ({why_not_compared(summary)})", pytrace=False)
            pytest.skip("nothing compared: it does not apply, or see Gaps")

    def replay(self, case: Path) -> None:
        entries = [entry for entry in self.summary.replayed if entry.path == str(case)]
        for error in self.summary.errors:
            if error.startswith(f"{case}:"):
                pytest.fail(error, pytrace=False)
        if not entries:
            pytest.skip("not reached in the time; `gradfuzz replay` runs the whole corpus")
        entry = entries[0]
        if entry.status == "cannot run":
            pytest.skip(f"cannot run on this target: {entry.detail}")
        if entry.status == "passes":
            return
        if entry.known or entry.warning:
            pytest.xfail(entry.detail)
        self._fail_on([finding for finding in self._unprinted if finding.op == entry.op])
        pytest.fail(
            f"{entry.status} by a finding that is shown above: {entry.detail}", pytrace=False
        )

    def unprinted(self) -> list[str]:
        """The findings that no test has shown, as when -x ended the tests."""
        return [f"{self._text(finding)}\n" for finding in self._unprinted]

    def _fail_on(self, findings: list[FindingSummary]) -> None:
        if findings:
            self._unprinted = [finding for finding in self._unprinted if finding not in findings]
            pytest.fail("\n\n".join(map(self._text, findings)), pytrace=False)

    def _text(self, finding: FindingSummary) -> str:
        return finding_text(finding, self._plan.settings.out)
