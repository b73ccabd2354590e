"""report.html: one page that needs no network and no JavaScript."""

import re
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import cache
from math import prod
from pathlib import Path

import jinja2

from gradfuzz.model.errors import UsageError
from gradfuzz.reports import wording
from gradfuzz.reports.changes import Changes
from gradfuzz.reports.coverage import coverage_of
from gradfuzz.reports.gaps import gaps, gaps_to_skim
from gradfuzz.reports.model import calls_left_out, share_compared
from gradfuzz.reports.sensitivity import loose_bounds
from gradfuzz.store.files import file_within, read_text
from gradfuzz.store.summary import FindingSummary, Picture, Summary

HTML_FILE = "report.html"

_LONGEST_SCRIPT = 100_000
_TILE = 16
# The rest are in pixels.
_PLOT_WIDTH = 288
_PLOT_HEIGHT = 160
_LARGEST_ELEMENT = 16
_THINNEST = 1.5
_LINE_SPACING = 6
_LABEL_SPACING = 34


@dataclass(frozen=True)
class Axis:
    name: str
    length: float
    # The size of one character of the picture.
    block: float
    # Every how many elements a line is drawn, and where.
    step: int
    lines: list[float]
    labels: list[tuple[float, int]]


@dataclass(frozen=True)
class Plot:
    shape: tuple[int, ...]
    across: Axis
    down: Axis
    # SVG path data for the wrong elements.
    path: str


def render_html(summary: Summary, folder: Path, changes: Changes | None = None) -> str:
    page = _template().render(
        summary=summary,
        folder=folder,
        changes=changes,
        say=wording,
        coverage=coverage_of(summary),
        share_compared=share_compared(summary),
        calls_left_out=calls_left_out(summary),
        gaps=gaps_to_skim(summary),
        every_gap=gaps(summary),
        loose_bounds=loose_bounds(summary),
        started=_date(summary.started) if summary.started > 0 else "",
        script_of=_script,
        plot_of=_plot,
    )
    return wording.printable(page)


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html.jinja")


def _date(seconds: float) -> str:
    try:
        return f"{datetime.fromtimestamp(seconds, timezone.utc):%Y-%m-%d %H:%M} UTC"
    except (OverflowError, OSError, ValueError):
        return ""


def _script(finding: FindingSummary, folder: Path) -> str | None:
    path = file_within(folder, finding.script)
    try:
        script = read_text(path) if path else None
    except UsageError:
        return None
    if script and len(script) > _LONGEST_SCRIPT:
        return f"{script[:_LONGEST_SCRIPT]}\n# Cut short here; the file has the rest."
    return script


def _plot(picture: Picture | None) -> Plot | None:
    if picture is None or not any(picture.rows) or min(*picture.shape, *picture.block) < 1:
        return None
    *leading, columns = picture.shape or [1]
    rows = min(prod(leading), len(picture.rows) * picture.block[0])
    last = len(leading)
    row_name = {0: "", 1: "axis 0"}.get(last, f"axes 0\u2013{last - 1}")
    # Tiles start afresh in each matrix of a stack.
    period = leading[-1] if leading and leading[-1] > _TILE else rows
    across = _axis(f"axis {last}", columns, columns, picture.block[1], _PLOT_WIDTH)
    down = _axis(row_name, rows, period, picture.block[0], _PLOT_HEIGHT)
    boxes = []
    for number, row in enumerate(picture.rows):
        top = min(number * down.block, down.length)
        bottom = min((number + 1) * down.block, down.length)
        for run in re.finditer("#+", row):
            left = min(run.start() * across.block, across.length)
            right = min(run.end() * across.block, across.length)
            # A last, partial block may be thinner than a pixel, and it is the likeliest to matter.
            left = min(left, right - _THINNEST)
            top = min(top, bottom - _THINNEST)
            boxes.append(f"M{left:.1f} {top:.1f}H{right:.1f}V{bottom:.1f}H{left:.1f}z")
    return Plot(tuple(picture.shape), across, down, "".join(boxes))


def _axis(name: str, size: int, period: int, block: int, room: int) -> Axis:
    length = min(room, size * _LARGEST_ELEMENT)
    scale = length / size
    step = _step(scale, _LINE_SPACING)
    label_step = _step(scale, _LABEL_SPACING)
    if period * scale < _LINE_SPACING:
        # Lines at the start of each matrix would run together.
        period = size
    edges = [
        start + offset
        for start in range(0, size, period)
        for offset in range(0, min(period, size - start), step)
    ]
    labels = [(0.0, 0)]
    for edge in edges:
        clearance = min(edge * scale - labels[-1][0], length - edge * scale)
        if edge % period % label_step == 0 and clearance >= _LABEL_SPACING:
            labels.append((round(edge * scale, 1), edge))
    lines = [round(edge * scale, 1) for edge in edges[1:]]
    return Axis(name, length, block * scale, step, lines, [*labels, (length, size)])


def _step(scale: float, spacing: int) -> int:
    """The fewest elements, a tile times a power of two, that span `spacing` pixels."""
    step = _TILE
    while step * scale < spacing:
        step *= 2
    return step
