"""The plain text that ends a run. For a green run it fits one screen, unless it is verbose."""

import textwrap
from dataclasses import replace
from pathlib import Path

from gradfuzz.reports import wording
from gradfuzz.reports.changes import Changes
from gradfuzz.reports.coverage import coverage_of
from gradfuzz.reports.gaps import gaps, gaps_to_skim
from gradfuzz.reports.grid import grids
from gradfuzz.reports.html import HTML_FILE
from gradfuzz.reports.model import calls_left_out, share_compared
from gradfuzz.reports.sensitivity import loose_bounds
from gradfuzz.reports.wording import one_line, printable
from gradfuzz.store.summary import Summary

_WIDTH = 100
_MOST_GAPS_BELOW_A_FINDING = 5


def closing_lines(
    summary: Summary,
    folder: Path,
    *,
    with_findings: bool,
    changes: Changes | None = None,
    verbose: bool = False,
) -> list[str]:
    brief = not verbose and len(summary.ops) > wording.MOST_OPS_LISTED
    known = [known.line for known in wording.known_issues(summary)]
    notes = wording.notes(summary, brief=not verbose)
    has_more_gaps = gaps_to_skim(summary) != gaps(summary)
    has_more_notes = notes != wording.notes(summary)
    held_back = not verbose and (brief or known or has_more_gaps or has_more_notes)
    place = [
        wording.seeds(summary),
        wording.busy(summary),
        wording.cost_of_findings(summary),
        f"reports in {folder} (open {HTML_FILE})",
    ]
    if held_back or calls_left_out(summary, brief=not verbose) != calls_left_out(summary):
        place.append("-v shows more")
    facts = [wording.compared(summary), wording.known_in_one_line(summary, folder)]
    ending = [line for fact in facts for line in _wrapped(fact)]
    paragraphs = [
        _model(summary, brief=not verbose),
        *_coverage(summary, by_family=brief),
        _section("Notes", notes),
        _section("Known issues", known if verbose else []),
        _section("Known issues that no longer fail", wording.no_longer_failing(summary)),
        *_findings(summary, folder, in_full=with_findings),
        _section("Not new", wording.in_base(summary)),
        _still_open(summary, folder),
        _changes(changes) if changes else _section("No longer supported", summary.lost_cells),
        _section("Gaps", _gaps(summary, brief=brief, verbose=verbose)),
        # An error may hold a command to copy, so it is not wrapped.
        [line for error in summary.errors for line in printable(f"Error: {error}").splitlines()],
        [*ending, printable("; ".join(filter(None, place))), wording.headline(summary)],
    ]
    lines: list[str] = []
    for paragraph in filter(None, paragraphs):
        if lines:
            lines.append("")
        lines += paragraph
    return lines


def _gaps(summary: Summary, *, brief: bool, verbose: bool) -> list[str]:
    """A finding must not scroll off the last screen."""
    entries = gaps(summary) if verbose else gaps_to_skim(summary)
    entries += loose_bounds(summary, brief=brief)
    if verbose or not summary.new_findings:
        return entries
    return wording.first_of(entries, _MOST_GAPS_BELOW_A_FINDING, HTML_FILE)


def _model(summary: Summary, *, brief: bool) -> list[str]:
    if summary.model is None:
        return []
    return [share_compared(summary), *_section("Left out", calls_left_out(summary, brief=brief))]


def _findings(summary: Summary, folder: Path, *, in_full: bool) -> list[list[str]]:
    # Nothing else prints a warning, as it fails no test.
    shown = [*summary.new_findings, *summary.warnings] if in_full else summary.warnings
    texts = [wording.finding_text(finding, folder).split("\n") for finding in shown]
    titles = [] if in_full else list(map(wording.finding_title, summary.new_findings))
    return [*texts, _section("New findings", titles)]


def _still_open(summary: Summary, folder: Path) -> list[str]:
    """Each line ends in a command to copy, so it is not wrapped."""
    lines = [f"  {printable(line)}" for line in wording.still_open(summary, folder)]
    return ["Earlier findings, not retested", *lines] if lines else []


def _changes(changes: Changes) -> list[str]:
    return _section(changes.tally, [changes.upgrade, *changes.entries])


def _coverage(summary: Summary, *, by_family: bool) -> list[list[str]]:
    totals = [line for total in wording.totals(summary) for line in _wrapped(total)]
    coverage = coverage_of(summary, by_family=by_family)
    if coverage is None:
        return [totals]
    legend = ["counts are cases compared"]
    legend += [f"{mark.sign} = {mark.meaning}" for mark in coverage.legend.values()]
    below = _in_lines(legend)
    if by_family:
        columns = [column for group in coverage.properties for column in group.columns]
        counts = [f"{c.heading} {c.squares[0].text}{c.squares[0].flag}" for c in columns]
        below = _in_lines(counts) + below
        coverage = replace(coverage, properties=[])
    below += [line for remark in coverage.remarks for line in _wrapped(remark)]
    *first, last = grids(coverage, "family" if by_family else "op", _WIDTH)
    return [*first, last + below + totals]


def _in_lines(entries: list[str]) -> list[str]:
    """Lines break between entries only."""
    unbroken = "; ".join(one_line(entry).replace(" ", "\xa0") for entry in entries)
    return [line.replace("\xa0", " ") for line in textwrap.wrap(unbroken, _WIDTH)]


def _section(title: str, entries: list[str]) -> list[str]:
    lines = [line for entry in entries for line in _wrapped(entry, indent="  ")]
    return [one_line(title), *lines] if lines else []


def _wrapped(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(
        one_line(text),
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent + "    ",
        break_long_words=False,
        break_on_hyphens=False,
    )
