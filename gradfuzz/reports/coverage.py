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

_CAUGHT = "error caught"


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
    # A group for each format. The other three are one group each, or none.
    cells: list[Group]
    sensitivity: list[Group]
    margin: list[Group]
    # By family, each of its columns has one square, for the whole run.
    properties: list[Group]
    # What the headings leave unsaid.
    remarks: list[str]

    @property
    def tables(self) -> list[list[Group]]:
        return [self.cells + self.sensitivity, self.properties]

    @property
    def legend(self) -> dict[str, Mark]:
        """The flags and marks that occur, by state."""
        columns = [column for group in self.cells + self.properties for column in group.columns]
        states = {square.state for column in columns for square in column.squares}
        return {state: mark for state, mark in (*FLAGS.items(), *MARKS.items()) if state in states}


def coverage_of(summary: Summary, *, by_family: bool = False) -> Coverage | None:
    """None for replays alone, which cover too little to be worth a table."""
    target, ops = summary.target, sorted(summary.ops, key=lambda op: op.op)
    cells = [cell for op in ops for cell in op.cells]
    dtypes = list(dict.fromkeys([*target.dtypes, *(cell.dtype for cell in cells)]))
    if only_replayed(summary) or not ops or not dtypes:
        return None
    named = _families(ops) if by_family else {op.op: [op] for op in ops}
    rows, headings = list(named.values()), {d: SHORT_DTYPES.get(d, d) for d in dtypes}
    private = sorted({*target.formats, *(cell.format for cell in cells)} - {formats.BASE})
    on_aclop = [op.op for op in ops if target.jit or op.op in target.always_aclop]
    # Only an Ascend target has routes.
    base_route = (
        ("aclop" if len(on_aclop) == len(ops) else "aclnn") if private or target.chip else ""
    )

    def in_format(format: int) -> list[Column]:
        return [
            Column(heading, [_cell(row, target, dtype, format) for row in rows])
            for dtype, heading in headings.items()
        ]

    groups = [Group("base formats", in_format(formats.BASE), base_route)]
    groups += [
        Group(f"{f} {formats.NAMES.get(f, '')}".strip(), in_format(f), "aclop") for f in private
    ]
    caught = [
        Column(text, [_caught(row, dtype) for row in rows]) for dtype, text in headings.items()
    ]
    margin = Column("of its bound", [_worst(row) for row in rows])
    names = {name for op in ops for name in op.properties}
    properties = [
        Column(name, [_property(row, name) for row in ([ops] if by_family else rows)])
        for name in sorted(names, key=lambda name: (name != GRADIENTS, name))
    ]
    is_measured, remarks = any(op.detectable for op in ops), []
    if is_measured:
        remarks.append(f"{_CAUGHT}: the smallest uniform error in any one gradient that would show")
    if on_aclop and base_route == "aclnn":
        remarks.append(f"on aclop in base formats too: {', '.join(on_aclop)}")
    return Coverage(
        list(named),
        groups,
        [Group(_CAUGHT, caught)] if is_measured else [],
        [Group("worst passing error", [margin])],
        [Group("by property", properties)] if properties else [],
        remarks,
    )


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
    at_once = ("absent", "not-applicable", "unfit-shape")
    return {outcome: n for outcome, n in op.outcomes.items() if outcome in at_once}


def _cell(ops: list[OpSummary], target: TargetSummary, dtype: str, format: int) -> Square:
    parts = []
    for op in ops:
        (dtypes, wanted), cell = wanted_cells(op, target), op.cell(dtype, format)
        # A stored case may lie in a cell that was not asked for.
        if (dtype in dtypes and format in wanted) or (cell and cell.compared):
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


def _caught(ops: list[OpSummary], dtype: str) -> Square:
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
    """At most four characters, rounded down so as never to claim too much."""
    if count < 10**4:
        return str(count)
    return f"{count // 10**3}k" if count < 10**6 else f"{count // 10**6}M"
