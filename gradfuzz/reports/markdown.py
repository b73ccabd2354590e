"""summary.md, for the page of a CI job."""

import re
from pathlib import Path

from gradfuzz.reports import wording
from gradfuzz.reports.changes import Changes
from gradfuzz.reports.coverage import Coverage, coverage_of
from gradfuzz.reports.gaps import gaps
from gradfuzz.reports.html import HTML_FILE
from gradfuzz.reports.model import calls_left_out, share_compared
from gradfuzz.reports.sensitivity import loose_bounds
from gradfuzz.reports.wording import clipped, one_line, printable
from gradfuzz.store.summary import Summary

MARKDOWN_FILE = "summary.md"

# GitHub drops a job summary of over 1 MB, so each section has its share of that.
_FINDINGS_BYTES = 300_000
_SECTION_BYTES = 40_000
_LONGEST_LINE = 2_000
_LONGEST_BLOCK = 8_000
# An underscore inside a word is not markup, and op names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]|~#$]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=\d)[.)](?= |$)")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def render_markdown(summary: Summary, folder: Path, changes: Changes | None = None) -> str:
    facts = [
        share_compared(summary),
        wording.extent(summary),
        wording.versions(summary),
        wording.seeds(summary),
        wording.busy(summary),
        wording.cost_of_findings(summary),
    ]
    findings = [
        fenced(wording.finding_text(f, folder)) for f in (*summary.new_findings, *summary.warnings)
    ]
    known = [
        hit.line + (f" ({hit.reason})" if hit.reason else "")
        for hit in wording.known_issues(summary)
    ]
    replays = [
        f"{entry.path}: {wording.replay_result(entry)}"
        for entry in summary.replayed
        if entry.status != "passes"
    ]
    coverage = coverage_of(summary)
    parts = [
        f"## gradfuzz: {escaped(wording.verdict(summary))}",
        "\n".join(_bullets([*filter(None, facts), *wording.totals(summary)])),
        _section("Calls left out", _bullets(calls_left_out(summary))),
        _section("Errors", [fenced(error) for error in summary.errors]),
        _changes(changes) if changes else "",
        _section("New findings", findings, _FINDINGS_BYTES),
        _section("No longer supported", _bullets([] if changes else summary.lost_cells)),
        _section("Earlier findings, not retested", _bullets(wording.still_open(summary, folder))),
        _section("Known issues that no longer fail", _bullets(wording.no_longer_failing(summary))),
        _section("Gaps", _bullets(gaps(summary))),
        _section("Loose bounds", _bullets(loose_bounds(summary))),
        _section("Coverage", _tables(coverage) if coverage else []),
        _section("Known issues", _bullets(known)),
        _section("Replayed cases that did not pass", _bullets(replays)),
        _section("Notes", _bullets(wording.notes(summary))),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _changes(changes: Changes) -> str:
    parts = [f"### {escaped(changes.tally)}", escaped(changes.upgrade)]
    for name, lines in changes.sections.items():
        if lines:
            parts.append(_section(name.capitalize(), _bullets(lines), level=4))
    return "\n\n".join(parts)


def _tables(coverage: Coverage) -> list[str]:
    legend = [f"`{mark.sign}` {mark.meaning}" for mark in coverage.legend.values()]
    lines = ["; ".join(["Counts are cases compared", *legend]) + ".", ""]
    lines += [*_bullets(coverage.remarks), ""]
    for groups in filter(None, coverage.tables):
        headings = [
            "<br>".join(map(escaped, filter(None, (group.route, group.name, column.heading))))
            for group in groups
            for column in group.columns
        ]
        columns = [column for group in groups for column in group.columns]
        rows = [["op", *headings], [":--", *["--:"] * len(headings)]]
        for number, name in enumerate(coverage.rows):
            squares = [column.squares[number] for column in columns]
            rows.append([escaped(name), *(each.text + escaped(each.flag) for each in squares)])
        lines += [*(f"| {' | '.join(row)} |" for row in rows), ""]
    return lines


def _section(title: str, blocks: list[str], room: int = _SECTION_BYTES, level: int = 3) -> str:
    if not blocks:
        return ""
    lines = [f"{'#' * level} {title}", ""]
    for shown, block in enumerate(blocks):
        room -= len(block.encode()) + 1
        if room < 0:
            lines.append(f"\n{len(blocks) - shown:,} more in {HTML_FILE}.")
            break
        lines.append(block)
    return "\n".join(lines).rstrip()


def _bullets(lines: list[str]) -> list[str]:
    return [f"- {escaped(line)}" for line in lines]


def fenced(text: str, language: str = "text") -> str:
    text = clipped(printable(text), _LONGEST_BLOCK)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}\n"


def escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", clipped(one_line(text), _LONGEST_LINE)).translate(_ENTITIES)
