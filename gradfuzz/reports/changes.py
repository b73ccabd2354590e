"""What is new, fixed, still there and no longer supported, against an earlier run."""

from dataclasses import dataclass
from pathlib import Path

from gradfuzz.reports.wording import versions
from gradfuzz.store.summary import FindingSummary, Outcome, Summary, merge_summaries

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
    then, now = merge_summaries(earlier), merge_summaries(later)
    # Merging keeps one case of each bug, and any of the others may be the one that matches.
    all_before = [finding for run in earlier for finding in run.findings + run.still_open]
    all_now = [finding for run in later for finding in run.findings]
    gone = [f for f in then.findings + then.still_open if not _is_among(f, all_now)]
    outcomes = [(finding, _retest(finding, earlier, later)) for finding in gone]
    return Changes(
        against,
        (versions(then), versions(now)),
        new=[finding for finding in now.findings if not _is_among(finding, all_before)],
        still_there=[finding for finding in now.findings if _is_among(finding, all_before)]
        + [finding for finding, outcome in outcomes if outcome is False],
        fixed=[finding for finding, outcome in outcomes if outcome],
        not_retested=[finding for finding, outcome in outcomes if outcome is None],
        no_longer_supported=lost_cells(earlier, later),
    )


def lost_cells(earlier: list[Summary], later: list[Summary]) -> list[str]:
    """The cells that were compared, and in which the same kind of target now runs nothing."""
    then, now = merge_summaries(earlier), merge_summaries(later)
    ops, lost = {op.op: op for op in now.ops}, []
    for before in then.ops if _kind(then) == _kind(now) else ():
        if (op := ops.get(before.op)) and before.compared and op.outcomes.get("absent"):
            lost.append(f"{op.op}: absent")
        for cell in op.cells if op else ():
            old = before.cell(cell.dtype, cell.format)
            why = [word for outcome, word in _LOSSES.items() if cell.outcomes.get(outcome)]
            # An uninformative case ran, and one odd case that was compared is no support.
            runs = cell.compared or cell.outcomes.get("uninformative")
            if old and old.outcomes.get("passed") and why and not runs:
                lost.append(f"{before.op} in {cell.dtype}, format {cell.format}: {why[0]}")
    return lost


def _retest(finding: FindingSummary, earlier: list[Summary], later: list[Summary]) -> bool | None:
    """Whether its very case passed on the same kind of target. None if that was not run."""
    kind = finding.target_kind or _kind(merge_summaries(earlier))
    runs = [run for run in later if _kind(run) == kind]
    if finding.issue and any(finding.issue in run.no_longer_failing for run in runs):
        return True
    entries = [e for run in runs for e in run.replayed if Path(e.path).name == finding.case]
    statuses = {entry.status for entry in entries} - {"cannot run"}
    return statuses == {"passes"} if statuses else None


def _is_among(finding: FindingSummary, others: list[FindingSummary]) -> bool:
    # Accepting a bug as a known issue, or running with --no-known, does not fix it.
    return any(
        finding.is_same_bug(other)
        or (finding.status != other.status and _unlisted(finding).is_same_bug(_unlisted(other)))
        for other in others
    )


def _unlisted(finding: FindingSummary) -> FindingSummary:
    return finding.model_copy(update={"issue": None})


def _kind(run: Summary) -> str:
    return run.target.name.partition(":")[0]


def _change_line(finding: FindingSummary) -> str:
    # Two bugs in one op may share a title, so the case tells them apart.
    name = finding.case if finding.status == "new" else f"known: {finding.issue or finding.kind}"
    return f"{finding.title} [{name}{', flaky' if finding.flaky else ''}]"
