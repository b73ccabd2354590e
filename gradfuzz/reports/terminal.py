"""The plain text that ends a run."""

import textwrap
from pathlib import Path

from gradfuzz.reports import wording
from gradfuzz.reports.changes import Changes
from gradfuzz.reports.coverage import Coverage, coverage_of
from gradfuzz.reports.html import HTML_FILE
from gradfuzz.reports.wording import one_line, printable
from gradfuzz.store.summary import Summary

_WIDTH = 100


def closing_lines(
    summary: Summary, folder: Path, *, with_findings: bool, changes: Changes | None = None
) -> list[str]:
    coverage = coverage_of(summary)
    place = [wording.seeds(summary), f"reports in {folder} (open {HTML_FILE})"]
    paragraphs = [
        _table(coverage) if coverage else [],
        [line for total in wording.totals(summary) for line in _wrapped(total)],
        _section("Notes", wording.notes(summary)),
        _section("Known issues", [known.line for known in wording.known_issues(summary)]),
        _section("Known issues that no longer fail", wording.no_longer_failing(summary)),
        *_findings(summary, folder, in_full=with_findings),
        _changes(changes) if changes else [],
        _section("Gaps", wording.gaps(summary)),
        # An error may hold a command to copy, so it is not wrapped.
        [line for error in summary.errors for line in printable(f"Error: {error}").splitlines()],
        [printable("; ".join(filter(None, place))), wording.headline(summary)],
    ]
    return [line for paragraph in paragraphs if paragraph for line in ("", *paragraph)][1:]


def _findings(summary: Summary, folder: Path, *, in_full: bool) -> list[list[str]]:
    # Nothing else prints a warning, as it fails no test.
    shown = [*summary.new_findings * in_full, *summary.warnings]
    texts = [wording.finding_text(finding, folder).split("\n") for finding in shown]
    titles = [] if in_full else [finding.title for finding in summary.new_findings]
    return [*texts, _section("New findings", titles)]


def _changes(changes: Changes) -> list[str]:
    entries = [f"{name}: {line}" for name, lines in changes.sections.items() for line in lines]
    return _section(changes.tally, [changes.upgrade, *entries])


def _table(coverage: Coverage) -> list[str]:
    roomy = _grid(coverage, column_width=6)
    grid = roomy if max(map(len, roomy)) <= _WIDTH else _grid(coverage, column_width=4)
    legend = ["numbers are cases compared"]
    legend += [f"{mark.sign} = {mark.meaning}" for mark in coverage.legend.values()]
    # Lines break between entries only.
    unbroken = "; ".join(entry.replace(" ", "\xa0") for entry in legend)
    return grid + [line.replace("\xa0", " ") for line in textwrap.wrap(unbroken, _WIDTH)]


def _grid(coverage: Coverage, *, column_width: int) -> list[str]:
    def columns(entries: list[tuple[str, str]]) -> str:
        return "".join(f"{text:>{column_width}}{flag:1}" for text, flag in entries)

    dtypes = columns([(one_line(dtype), "") for dtype in coverage.dtypes])
    rows = [("", [f" {group.route}" for group in coverage.groups])]
    rows += [("", [f" {group.name}" for group in coverage.groups])]
    rows = rows if len(coverage.groups) > 1 else []
    rows += [("op", [dtypes] * len(coverage.groups))]
    rows += [
        (one_line(op), [columns([(s.text, s.flag) for s in group]) for group in row])
        for op, row in coverage.rows.items()
    ]
    name_width = max(len(name) for name, _ in rows) + 1
    group_width = max(len(group) for _, groups in rows for group in groups)
    return [
        "|".join([name.ljust(name_width), *(group.ljust(group_width) for group in groups)]).rstrip()
        for name, groups in rows
    ]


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
