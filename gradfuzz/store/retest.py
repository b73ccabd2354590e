"""What became of an earlier finding. `retest` alone decides that one is fixed."""

from collections.abc import Iterable
from enum import Enum, auto
from pathlib import Path

from gradfuzz.model.errors import UsageError
from gradfuzz.store.files import file_within
from gradfuzz.store.summary import SUMMARY_FILE, FindingSummary, Replayed, Summary


class Retest(Enum):
    FIXED = auto()
    # The later run has a finding of its own for the failure, or a known issue.
    STILL_FAILS = auto()
    NOT_RETESTED = auto()


def retest(finding: FindingSummary, later: list[Summary]) -> Retest:
    """Only its own case counts, on its own platform, passing as often as its `tries` demands."""
    findings = [other for run in later for other in run.findings if _is_own(finding, other)]
    found_again = any(other.fails_the_run or finding.is_same_failure(other) for other in findings)
    replays = [entry for run in later for entry in run.replayed if _is_own(finding, entry)]
    if found_again or any(_failed_again(finding, entry) for entry in replays):
        return Retest.STILL_FAILS
    if any(entry.status == "passes" and entry.passes >= finding.tries for entry in replays):
        return Retest.FIXED
    return Retest.NOT_RETESTED


def _is_own(finding: FindingSummary, evidence: FindingSummary | Replayed) -> bool:
    if not finding.digest or finding.platform is None:
        return False
    return finding.digest == evidence.digest and finding.platform == evidence.platform


def _failed_again(finding: FindingSummary, entry: Replayed) -> bool:
    if entry.warning and finding.kind != "imprecise":
        # A warning is not kept open, so it cannot take the place of something worse.
        return False
    if entry.status == "fails differently":
        # Another failure may hide the finding's own. If the run does not fail for that one either,
        # nothing would take the finding's place.
        return not (entry.known or entry.warning)
    return entry.status in ("fails", "still fails")


def still_open(findings: Iterable[FindingSummary], later: list[Summary]) -> list[FindingSummary]:
    """Those to keep for a run that can retest them. A warning is not kept."""
    failing = [finding for finding in findings if finding.fails_the_run]
    return [finding for finding in failing if retest(finding, later) is Retest.NOT_RETESTED]


def summary_to_replace(folder: Path) -> Summary | None:
    """What an output folder holds, read before a run or a report writes over it."""
    if not (folder / SUMMARY_FILE).is_file():
        return None
    try:
        return Summary.read(folder / SUMMARY_FILE)
    except UsageError as error:
        raise UsageError(
            f"{error}. It may list open findings: remove it, or use another --out"
        ) from None


def open_findings(summary: Summary, folder: Path) -> list[FindingSummary]:
    """A user drops a finding by deleting its case file, so only those that have one count."""
    findings = [f for f in summary.findings + summary.still_open if f.status == "new"]
    return [finding for finding in findings if file_within(folder, finding.case)]
