"""The ops, cells and properties for which a run is no evidence, each with its reason."""

from collections.abc import Iterator
from typing import NamedTuple

from gradfuzz.model import formats
from gradfuzz.reports.coverage import cell_state, property_state, wanted_cells
from gradfuzz.reports.wording import (
    MARKS,
    SHORT_DTYPES,
    OpNames,
    counted,
    grouped,
    listed,
    only_replayed,
    untested_ops,
)
from gradfuzz.store.summary import OpSummary, Summary

# In brief, a reason with more lines than this gets one line that counts them.
_LINES_PER_REASON = 2
# A dump can hold thousands of calls. summary.json has them all.
_MOST_UNREACHED_NAMED = 100


class _Gap(NamedTuple):
    op: str
    reason: str
    # A property, or cells such as "format 4, bf16".
    where: str
    cells: int = 0


def gaps(summary: Summary, *, brief: bool = False) -> list[str]:
    """`brief` counts what would take many lines to name."""
    names = OpNames(summary, brief=brief)
    by_reason = grouped((why, op) for op, why in untested_ops(summary).items())
    lines = [f"not compared ({why}): {names.of(ops)}" for why, ops in by_reason.items()]
    ops = [] if only_replayed(summary) else [op for op in summary.ops if op.compared]
    lines += _lines([gap for op in ops for gap in _cell_gaps(op, summary)], "in", names)
    lines += _lines([gap for op in ops for gap in _property_gaps(op)], "under", names)
    if summary.unreached:
        named = listed(summary.unreached, brief=brief, most=_MOST_UNREACHED_NAMED)
        lines.append(f"not run ({counted(len(summary.unreached), 'case')}): {named}")
    return lines


def _lines(found: list[_Gap], preposition: str, names: OpNames) -> Iterator[str]:
    for reason, alike in grouped((gap.reason, gap) for gap in found).items():
        places = grouped((gap.where, gap.op) for gap in alike)
        if names.brief and len(places) > _LINES_PER_REASON:
            cells = sum(gap.cells for gap in alike)
            where = counted(cells, "cell") if cells else f"some of {', '.join(places)}"
            places = {where: [gap.op for gap in alike]}
        for where, ops in places.items():
            yield f"not compared {preposition} {where} ({reason}): {names.of(ops)}"


def _cell_gaps(op: OpSummary, summary: Summary) -> Iterator[_Gap]:
    """Whole dtypes first, and then the formats that lack the same dtypes together."""
    dtypes, wanted = wanted_cells(op, summary.target)
    states = grouped((cell_state(op, d, f), (d, f)) for f in wanted for d in dtypes)
    for state in (state for state in states if state in MARKS):
        cells, reason = states[state], MARKS[state].meaning
        whole = [dtype for dtype in dtypes if all((dtype, f) in cells for f in wanted)]
        if whole:
            yield _Gap(op.op, reason, _dtypes(whole), len(whole) * len(wanted))
        by_format = grouped((f, dtype) for dtype, f in cells if dtype not in whole)
        for lacking, numbers in grouped((tuple(ds), f) for f, ds in by_format.items()).items():
            everywhere = all((dtype, f) in cells for dtype in dtypes for f in numbers)
            where = _formats(numbers) if everywhere else f"{_formats(numbers)}, {_dtypes(lacking)}"
            yield _Gap(op.op, reason, where, len(lacking) * len(numbers))


def _property_gaps(op: OpSummary) -> Iterator[_Gap]:
    for name in op.properties:
        state = property_state(op, name)
        if state in MARKS and state != "not-applicable":
            yield _Gap(op.op, MARKS[state].meaning, name)


def _dtypes(dtypes: list[str] | tuple[str, ...]) -> str:
    return " and ".join(SHORT_DTYPES.get(dtype, dtype) for dtype in dtypes)


def _formats(numbers: list[int]) -> str:
    if numbers == [formats.BASE]:
        return "base formats"
    return f"{'formats' if len(numbers) > 1 else 'format'} {', '.join(map(str, numbers))}"
