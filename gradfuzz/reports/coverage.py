"""The table of what was compared, by op and then by format and dtype, and by property."""

from collections.abc import Mapping
from dataclasses import dataclass

from gradfuzz.model import formats
from gradfuzz.model.case import GRADIENTS
from gradfuzz.reports.sensitivity import error_text, is_loose
from gradfuzz.reports.wording import (
    FLAGS,
    MARKS,
    OUTCOME_WORDS,
    SHORT_DTYPES,
    Mark,
    grouped,
    obstacle,
    only_replayed,
    total,
)
from gradfuzz.store.summary import COMPARED, OpSummary, Outcome, Summary, TargetSummary

_DETECTABLE = "smallest detectable error"


@dataclass(frozen=True)
class Square:
    # "passed", "loose", a key of `FLAGS` or `MARKS`, or "blank".
    state: str = "blank"
    text: str = ""
    flag: str = ""
    detail: str = ""


@dataclass(frozen=True)
class Column:
    heading: str
    # One for each row.
    squares: list[Square]


@dataclass(frozen=True)
class Group:
    name: str
    columns: list[Column]
    route: str = ""


@dataclass(frozen=True)
class Coverage:
    # The names of ops, or of families.
    rows: list[str]
    # There is a group for each format. The other three are one group each, or none.
    by_format: list[Group]
    sensitivity: list[Group]
    margin: list[Group]
    # By family, each of its columns has one square, for the whole run.
    properties: list[Group]
    # What the headings leave unsaid.
    remarks: list[str]

    @property
    def tables(self) -> list[list[Group]]:
        return [self.by_format + self.sensitivity, self.properties]

    @property
    def legend(self) -> dict[str, Mark]:
        """The flags and marks that occur, by state."""
        columns = [column for group in self.by_format + self.properties for column in group.columns]
        states = {square.state for column in columns for square in column.squares}
        return {state: mark for state, mark in (*FLAGS.items(), *MARKS.items()) if state in states}


def coverage_of(summary: Summary, *, by_family: bool = False) -> Coverage | None:
    """There is none for replays alone, which cover too little to be worth a table."""
    target = summary.target
    ops = sorted(summary.ops, key=lambda op: op.op)
    cells = [cell for op in ops for cell in op.cells]
    dtypes = list(dict.fromkeys([*target.dtypes, *(cell.dtype for cell in cells)]))
    if only_replayed(summary) or not ops or not dtypes:
        return None
    named = _families(ops) if by_family else {op.op: [op] for op in ops}
    rows = list(named.values())
    headings = {dtype: SHORT_DTYPES.get(dtype, dtype) for dtype in dtypes}
    private = sorted({*target.formats, *(cell.format for cell in cells)} - {formats.BASE})
    on_aclop = [op.op for op in ops if target.jit or op.op in target.always_aclop]
    base_route = ""
    # Only an Ascend target has routes.
    if private or target.chip:
        base_route = "aclop" if len(on_aclop) == len(ops) else "aclnn"

    def in_format(format: int) -> list[Column]:
        return [
            Column(heading, [_cell(row, target, dtype, format) for row in rows])
            for dtype, heading in headings.items()
        ]

    by_format = [Group("base formats", in_format(formats.BASE), base_route)]
    for format in private:
        name = f"{format} {formats.NAMES.get(format, '')}".strip()
        by_format.append(Group(name, in_format(format), "aclop"))
    sensitivity = []
    remarks = []
    if any(op.detectable for op in ops):
        columns = [
            Column(heading, [_detectable(row, dtype) for row in rows])
            for dtype, heading in headings.items()
        ]
        sensitivity.append(Group(_DETECTABLE, columns))
        remarks.append(f"{_DETECTABLE}: the least uniform error in any one gradient that shows")
    if on_aclop and base_route == "aclnn":
        remarks.append(f"on aclop in base formats too: {', '.join(on_aclop)}")
    margin = Column("of its bound", [_worst(row) for row in rows])
    return Coverage(
        rows=list(named),
        by_format=by_format,
        sensitivity=sensitivity,
        margin=[Group("worst passing error", [margin])],
        properties=_by_property([ops] if by_family else rows),
        remarks=remarks,
    )


def _by_property(rows: list[list[OpSummary]]) -> list[Group]:
    names = {name for row in rows for op in row for name in op.properties}
    columns = [
        Column(name, [_property(row, name) for row in rows])
        for name in sorted(names, key=lambda name: (name != GRADIENTS, name))
    ]
    return [Group("by property", columns)] if columns else []


def wanted_cells(op: OpSummary, target: TargetSummary) -> tuple[list[str], list[int]]:
    """The dtypes and formats to compare it in. An op that was never begun has not said."""
    return op.dtypes or target.dtypes, op.formats or [formats.BASE]


def cell_state(op: OpSummary, dtype: str, format: int) -> str:
    return _square(_cell_outcomes(op, dtype, format)).state


def property_state(op: OpSummary, name: str) -> str:
    return _square(op.properties[name]).state


def _families(ops: list[OpSummary]) -> dict[str, list[OpSummary]]:
    families = grouped((op.family or "other", op) for op in ops)
    return {f"{name} ({len(members)})": members for name, members in sorted(families.items())}


def _cell_outcomes(op: OpSummary, dtype: str, format: int) -> Mapping[Outcome, int]:
    if cell := op.cell(dtype, format):
        return cell.outcomes
    # An op that is given up at once has no cells, and that explains them all.
    at_once = ("absent", "not-applicable", "unfit-shape", "not-recorded")
    return {outcome: n for outcome, n in op.outcomes.items() if outcome in at_once}


def _cell(ops: list[OpSummary], target: TargetSummary, dtype: str, format: int) -> Square:
    parts = []
    for op in ops:
        wanted_dtypes, wanted_formats = wanted_cells(op, target)
        is_wanted = dtype in wanted_dtypes and format in wanted_formats
        # A stored case may have a dtype or a format that was not asked for.
        cell = op.cell(dtype, format)
        if is_wanted or (cell and cell.compared):
            parts.append(_cell_outcomes(op, dtype, format))
    return _square(total(parts)) if parts else Square()


def _property(ops: list[OpSummary], name: str) -> Square:
    parts = [op.properties[name] for op in ops if name in op.properties]
    return _square(total(parts)) if parts else Square()


def _square(outcomes: Mapping[Outcome, int]) -> Square:
    applied: dict[Outcome, int] = {o: n for o, n in outcomes.items() if n and o != "not-applicable"}
    detail = ", ".join(f"{n:,} {OUTCOME_WORDS.get(o, o)}" for o, n in applied.items())
    if compared := sum(outcomes.get(outcome, 0) for outcome in COMPARED):
        flagged = next((outcome for outcome in FLAGS if outcomes.get(outcome)), None)
        flag = FLAGS[flagged].sign if flagged else ""
        return Square(flagged or "passed", _short_count(compared), flag, detail)
    state = obstacle(applied or outcomes)
    return Square(state, MARKS[state].sign, detail=detail or MARKS[state].meaning)


def _detectable(ops: list[OpSummary], dtype: str) -> Square:
    """A family is as sensitive as its least sensitive op."""
    errors = [op.detectable[dtype] for op in ops if dtype in op.detectable]
    if not errors:
        return Square()
    state = "loose" if any(is_loose(op, dtype) for op in ops) else "blank"
    return Square(state, error_text(max(errors)))


def _worst(ops: list[OpSummary]) -> Square:
    worst = [op.worst for op in ops if op.outcomes.get("passed")]
    return Square(text=f"{max(worst):.2f}") if worst else Square()


def _short_count(count: int) -> str:
    """At most four characters, rounded down so as never to overstate the evidence."""
    if count < 10**4:
        return str(count)
    return f"{count // 10**3}k" if count < 10**6 else f"{count // 10**6}M"
