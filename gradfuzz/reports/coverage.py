"""The table of what was compared, by op, format and dtype."""

from dataclasses import dataclass
from typing import Literal

from gradfuzz.model import formats
from gradfuzz.reports.wording import FLAGS, MARKS, OUTCOME_WORDS, Mark, obstacle, only_replayed
from gradfuzz.store.summary import OpSummary, Summary

_SHORT_DTYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


@dataclass(frozen=True)
class Square:
    """One op in one dtype and format."""

    # "passed", a key of `FLAGS` or `MARKS`, or "blank" where the op does not take the format.
    state: str
    text: str = ""
    flag: str = ""
    detail: str = ""


@dataclass(frozen=True)
class FormatColumns:
    route: Literal["aclnn", "aclop", ""]
    name: str


@dataclass(frozen=True)
class Coverage:
    groups: list[FormatColumns]
    dtypes: list[str]
    # By op, then by format, then by dtype.
    rows: dict[str, list[list[Square]]]
    # The flags and marks that occur, by state.
    legend: dict[str, Mark]


def coverage_of(summary: Summary) -> Coverage | None:
    """The table of what was compared. Replays alone cover too little to be worth one."""
    cells = [cell for op in summary.ops for cell in op.cells]
    dtypes = list(dict.fromkeys([*summary.target.dtypes, *(cell.dtype for cell in cells)]))
    if only_replayed(summary) or not summary.ops or not dtypes:
        return None
    private = sorted({*summary.target.formats, *(cell.format for cell in cells)} - {formats.BASE})
    groups = [FormatColumns("aclnn" if private else "", "base formats")]
    groups += [FormatColumns("aclop", f"{f} {formats.NAMES.get(f, '')}".strip()) for f in private]
    rows = {
        op.op: [[_square(op, dtype, f) for dtype in dtypes] for f in (formats.BASE, *private)]
        for op in sorted(summary.ops, key=lambda op: op.op)
    }
    states = {square.state for row in rows.values() for group in row for square in group}
    legend = {state: mark for state, mark in (*FLAGS.items(), *MARKS.items()) if state in states}
    return Coverage(groups, [_SHORT_DTYPES.get(dtype, dtype) for dtype in dtypes], rows, legend)


def _square(op: OpSummary, dtype: str, format: int) -> Square:
    cell = op.cell(dtype, format)
    if cell is None and format != formats.BASE and format not in op.formats:
        return Square("blank")
    outcomes = cell.outcomes if cell else {}
    detail = ", ".join(f"{n:,} {OUTCOME_WORDS.get(o, o)}" for o, n in outcomes.items() if n)
    if cell and cell.compared:
        flagged = next((outcome for outcome in FLAGS if outcomes.get(outcome)), None)
        flag = FLAGS[flagged].sign if flagged else ""
        return Square(flagged or "passed", _short_count(cell.compared), flag, detail)
    # An absent op is given up at once, and that explains its other cells too.
    given_up = cell is None and obstacle(op.outcomes) == "absent"
    state = "absent" if given_up else obstacle(outcomes)
    return Square(state, MARKS[state].sign, detail=detail or MARKS[state].meaning)


def _short_count(count: int) -> str:
    """At most four characters, rounded down so as never to claim too much."""
    if count < 10**4:
        return str(count)
    return f"{count // 10**3}k" if count < 10**6 else f"{count // 10**6}M"
