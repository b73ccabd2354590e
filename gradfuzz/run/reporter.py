"""Telling the recorder, which may be on another host, what a loop has found so far."""

import os
import socket
from collections.abc import Callable
from pathlib import Path

from gradfuzz.engine.check import Checker
from gradfuzz.engine.findings import Finding
from gradfuzz.model.case import Case
from gradfuzz.run.finding_files import summary_and_files
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.corpus import is_shipped
from gradfuzz.store.summary import FindingSummary, OpSummary, Replayed, TargetSummary
from gradfuzz.store.update import Update
from gradfuzz.targets.spec import ASCEND, TargetSpec


class Reporter:
    def __init__(self, checker: Checker, spec: TargetSpec, emit: Callable[[Update], None]) -> None:
        self._checker = checker
        self._spec = spec
        self._emit = emit
        self._info = checker.workers.info
        # Without cards, each loop has a process of its own to keep busy.
        self._card = f"{socket.gethostname()} {spec.name if spec.has_cards else os.getpid()}"
        # The ops of which the user's own calls have run, recorded or stored.
        self.ops_with_own_cases: set[str] = set()
        # For each finding: the state that its files were last written in, and its summary then.
        self._written: dict[Finding, tuple[object, FindingSummary]] = {}

    def announce_target(self) -> None:
        info = self._info
        target = TargetSummary(
            name=info.name,
            hardware=info.hardware and not info.interpreted,
            interpreted=info.interpreted,
            label=info.label,
            chip=info.chip,
            versions=info.versions,
            dtypes=list(info.dtypes),
            formats=list(info.formats),
            jit=info.jit,
            always_aclop=list(info.always_aclop),
            options=info.options,
        )
        self._emit(Update(target=target, notes=[self._spec.remark] if self._spec.remark else []))

    def replayed(self, entry: Replayed, path: Path, case: Case, *, listed: bool) -> None:
        """A case that is not `listed` is a known issue's own, and gets no line in the reports."""
        mended = self._issues_shown_by(path, case) if entry.status == "passes" else []
        entry.own_values = not is_shipped(path)
        shown = entry if listed else None
        self._emit(Update(replayed=shown, settled=[entry.path], no_longer_failing=mended))

    def report(self, op: str) -> None:
        update = Update(op=self._summary_of(op), card=self._card)
        for finding in self._checker.findings.of_op(op):
            update.files |= self._rewrite_if_changed(finding)
            update.findings.append(self._with_counts(finding))
        spans = self._checker.workers.busy_spans
        update.busy_spans = list(spans)
        spans.clear()
        self._emit(update)

    def _issues_shown_by(self, path: Path, case: Case) -> list[str]:
        """The ids of the known issues that the file should fail by on this target."""
        known = self._checker.known
        return [
            issue.id
            for issue in known.issues
            if issue.case and issue.case.resolve() == path.resolve()
            if known.is_on_its_route(issue, case) and issue.is_expected_on(self._info)
            if self._runs_the_kernels_of(path)
        ]

    def _runs_the_kernels_of(self, path: Path) -> bool:
        """A CPU bug may reach an NPU through a fallback that the CPU's own case does not take."""
        recorded = CaseFile.read(path).finding
        return recorded is None or (recorded.target in ASCEND) == (self._info.kind in ASCEND)

    def _summary_of(self, op: str) -> OpSummary:
        tally = self._checker.tallies[op]
        tally.has_changed = False
        summary = tally.snapshot()
        summary.seconds = self._checker.schedule.seconds_on(op)
        summary.finding_seconds = self._checker.schedule.seconds_on_findings_of(op)
        if op in self._info.caveats:
            summary.notes.append(self._info.caveats[op])
        return summary

    def _rewrite_if_changed(self, finding: Finding) -> dict[str, str]:
        """The texts of its files by name, or none if those that were last sent still hold."""
        progress = finding.is_confirmed, finding.tries, list(finding.needs_in_words)
        state = finding.verdict, finding.symptom, progress, finding.modules, finding.near_modules
        if finding in self._written and self._written[finding][0] == state:
            return {}
        ops = {call.op for call in (finding.case, *finding.case.companions)}
        from_own_cases = not ops.isdisjoint(self.ops_with_own_cases)
        summary, files = summary_and_files(
            finding, self._spec, self._info, from_own_cases=from_own_cases
        )
        self._written[finding] = state, summary
        return files

    def _with_counts(self, finding: Finding) -> FindingSummary:
        _, written = self._written[finding]
        summary = written.model_copy(update={"hits": max(finding.hits, 1)})
        if not finding.issue:
            summary.confirmed = finding.is_confirmed
            summary.warning = self._checker.findings.is_warning(finding.failure)
            summary.after_cases = finding.after_cases
            summary.after_seconds = finding.after_seconds
        return summary
