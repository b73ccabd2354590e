"""Which of a pull request's findings its base has too."""

from pathlib import Path

from gradfuzz.store.summary import FindingSummary, Replayed, Summary


def mark_those_in_base(summary: Summary, base: list[Summary]) -> None:
    """The evidence is the finding's very case, replayed on the base and failing in the same way.

    That two findings look alike is not enough, since a new bug may look like an old one.
    """
    on_base = [entry for run in base for entry in run.replayed if _fails_the_run(entry)]
    failing_on_base = {(entry.digest, entry.platform) for entry in on_base}
    # One finding stands for every stored case of its op that fails in that way.
    ops_with_a_regression = {
        entry.op
        for entry in summary.replayed
        if _fails_the_run(entry) and (entry.digest, entry.platform) not in failing_on_base
    }
    for finding in summary.findings:
        # An earlier report may have had another base.
        finding.in_base = None
        if finding.fails_the_run and finding.op not in ops_with_a_regression:
            finding.in_base = any(_shows(entry, finding) for entry in on_base) or None


def _fails_the_run(entry: Replayed) -> bool:
    return entry.status not in ("passes", "cannot run") and not (entry.known or entry.warning)


def _shows(entry: Replayed, finding: FindingSummary) -> bool:
    """The entry must be of the finding's own file, which says how the case failed here."""
    is_its_file = Path(entry.path).name == Path(finding.case).name
    is_its_case = (entry.digest, entry.platform) == (finding.digest, finding.platform)
    return is_its_file and is_its_case and entry.status == "still fails" and not entry.milder
