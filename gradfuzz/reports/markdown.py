"""summary.md, for the page of a CI job or a comment on a pull request."""

import re
from pathlib import Path

from gradfuzz.reports import wording
from gradfuzz.reports.changes import Changes
from gradfuzz.reports.gaps import gaps_to_skim
from gradfuzz.reports.html import HTML_FILE
from gradfuzz.reports.model import calls_left_out, share_compared
from gradfuzz.reports.sensitivity import loose_bounds
from gradfuzz.reports.wording import clipped, one_line, printable
from gradfuzz.store.summary import Summary

MARKDOWN_FILE = "summary.md"

# With one finding or none. Each further finding adds its own lines.
_MOST_LINES = 45
_MOST_ENTRIES = 20
# GitHub drops a job summary of over 1 MB, so each section has its share of that.
_FINDINGS_BYTES = 300_000
_SECTION_BYTES = 40_000
_LONGEST_LINE = 2_000
_LONGEST_BLOCK = 8_000
# An underscore inside a word is not markup, and op names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]|~#$]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=\d)[.)](?= |$)")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def render_markdown(summary: Summary, folder: Path, changes: Changes | None = None) -> str:
    """The findings are whole. The lists below them get what room is left."""
    shown = [*summary.new_findings, *summary.warnings]
    findings = [fenced(wording.finding_text(finding, folder)) for finding in shown]
    top = [
        f"## gradfuzz: {escaped(wording.verdict(summary))}",
        "\n".join(_bullets(_facts(summary, folder))),
        _section("Errors", [fenced(error) for error in summary.errors]),
        _section("New findings", findings, _FINDINGS_BYTES),
    ]
    lists = _lists(summary, folder, changes)
    most_lines = _MOST_LINES + sum(text.count("\n") + 1 for text in findings[1:])
    for entries in range(_MOST_ENTRIES, 0, -1):
        sections = [
            _section(escaped(title), _bullets(wording.first_of(lines, entries, HTML_FILE)))
            for title, lines in lists.items()
        ]
        text = "\n\n".join(filter(None, [*top, *sections])) + "\n"
        if text.count("\n") <= most_lines:
            break
    return text


def _facts(summary: Summary, folder: Path) -> list[str]:
    run = [wording.extent(summary), wording.versions(summary), wording.seeds(summary)]
    facts = [
        share_compared(summary),
        wording.compared(summary),
        "; ".join(wording.totals(summary)),
        wording.known_in_one_line(summary, folder),
        "; ".join(filter(None, run)),
    ]
    return list(filter(None, facts))


def _lists(summary: Summary, folder: Path, changes: Changes | None) -> dict[str, list[str]]:
    """By their titles."""
    lists = {"No longer supported": summary.lost_cells}
    if changes is not None:
        lists = {changes.tally: [changes.upgrade, *changes.entries]}
    left_out = [f"left out {line}" for line in calls_left_out(summary, brief=True)]
    brief = len(summary.ops) > wording.MOST_OPS_LISTED
    lists["Gaps"] = [*left_out, *gaps_to_skim(summary), *loose_bounds(summary, brief=brief)]
    lists["Notes"] = [
        *wording.in_base(summary),
        *(f"not retested: {line}" for line in wording.still_open(summary, folder)),
        *(f"known issue {line}" for line in wording.no_longer_failing(summary)),
        *wording.notes(summary, brief=True),
    ]
    return lists


def _section(title: str, blocks: list[str], room: int = _SECTION_BYTES) -> str:
    if not blocks:
        return ""
    lines = [f"### {title}", ""]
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
