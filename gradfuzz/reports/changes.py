"""What is new, fixed, still there and no longer supported, against an earlier run."""

from collections.abc import Iterator
from dataclasses import dataclass

from gradfuzz.reports.wording import versions
from gradfuzz.store.merging import merge_summaries
from gradfuzz.store.retest import Retest, retest
from gradfuzz.store.summary import FindingSummary, OpSummary, Outcome, Summary

_LOSSES: dict[Outcome, str] = {
    "unsupported": "refused",
    "fallback": "falls back",
    "downgraded": "downgraded",
    "not-emulated": "not emulated",
}


@dataclass(frozen=True)
class Changes:
    against: str
    # Those of the earlier runs, and of the later ones.
    versions: tuple[str, str]
    new: list[FindingSummary]
    still_there: list[FindingSummary]
    fixed: list[FindingSummary]
    not_retested: list[FindingSummary]
    no_longer_supported: list[str]

    @property
    def sections(self) -> dict[str, list[str]]:
        sections = {
            "new": self.new,
            "still there": self.still_there,
            "fixed": self.fixed,
            "not retested": self.not_retested,
        }
        lines = {name: list(map(_change_line, findings)) for name, findings in sections.items()}
        return lines | {"no longer supported": self.no_longer_supported}

    @property
    def entries(self) -> list[str]:
        return [f"{name}: {line}" for name, lines in self.sections.items() for line in lines]

    @property
    def tally(self) -> str:
        counts = ", ".join(f"{len(lines)} {name}" for name, lines in self.sections.items())
        return f"Against {self.against}: {counts}"

    @property
    def upgrade(self) -> str:
        before, now = (text or "unknown versions" for text in self.versions)
        return f"then: {before}; now: {now}"


def changes_between(earlier: list[Summary], later: list[Summary], against: str) -> Changes:
    then = merge_summaries(earlier)
    now = merge_summaries(later)
    # Merging keeps one case of each finding, and any of the others may be the one that matches.
    all_before = [finding for run in earlier for finding in run.findings + run.still_open]
    all_now = [finding for run in later for finding in run.findings]
    new = []
    found_again = []
    for finding in now.findings:
        if any(_continues(old, finding) for old in all_before):
            found_again.append(finding)
        else:
            new.append(finding)
    others: dict[Retest, list[FindingSummary]] = {answer: [] for answer in Retest}
    for old in then.findings + then.still_open:
        if not any(_continues(old, finding) for finding in all_now):
            others[retest(old, later)].append(old)
    return Changes(
        against,
        (versions(then), versions(now)),
        new=new,
        still_there=found_again + others[Retest.STILL_FAILS],
        fixed=others[Retest.FIXED],
        not_retested=others[Retest.NOT_RETESTED],
        no_longer_supported=lost_cells(earlier, later),
    )


def _continues(old: FindingSummary, finding: FindingSummary) -> bool:
    """A failure that no known issue excuses is new, however much it looks like one that was."""
    was_accepted_since = old.status == "new" and finding.status == "known"
    if was_accepted_since:
        return old.is_same_failure(finding)
    return old.is_same_finding(finding)


def lost_cells(earlier: list[Summary], later: list[Summary]) -> list[str]:
    """The dtype and format pairs that passed, and that the same kind of target no longer runs."""
    then = merge_summaries(earlier)
    now = merge_summaries(later)
    if then.target.kind != now.target.kind:
        return []
    ops = {op.op: op for op in now.ops}
    return [loss for old in then.ops if old.op in ops for loss in _losses(old, ops[old.op])]


def _losses(old: OpSummary, op: OpSummary) -> Iterator[str]:
    if old.compared and op.outcomes.get("absent"):
        yield f"{op.op}: absent"
    for cell in op.cells:
        old_cell = old.cell(cell.dtype, cell.format)
        used_to_pass = old_cell is not None and old_cell.outcomes.get("passed")
        # These cases prove nothing, but they did run, so the pair is still supported.
        ran_in_vain = cell.outcomes.get("uninformative") or cell.outcomes.get("garbage")
        still_runs = cell.compared or ran_in_vain
        reasons = [word for outcome, word in _LOSSES.items() if cell.outcomes.get(outcome)]
        if used_to_pass and reasons and not still_runs:
            yield f"{op.op} in {cell.dtype}, format {cell.format}: {reasons[0]}"


def _change_line(finding: FindingSummary) -> str:
    # Two findings in one op may share a title, so the case tells them apart.
    name = finding.case if finding.status == "new" else f"known: {finding.issue or finding.kind}"
    if finding.flaky:
        name += ", flaky"
    return f"{finding.title} [{name}]"
