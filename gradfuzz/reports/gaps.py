"""The ops, dtypes, formats and properties for which a run is no evidence, each with its reason."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gradfuzz.model import formats
from gradfuzz.model.case import LARGE
from gradfuzz.reports.coverage import cell_state, property_state, wanted_cells
from gradfuzz.reports.kernels import kernel_gaps
from gradfuzz.reports.wording import (
    MARKS,
    MOST_OPS_LISTED,
    SHORT_DTYPES,
    OpNames,
    counted,
    grouped,
    listed,
    untested_ops,
)
from gradfuzz.store.summary import OpSummary, Summary, TargetSummary

# In brief, more ops or properties than this are counted.
_MOST_NAMED = 2
# A longer list than this is not read, but skipped.
_MOST_SKIMMED = 5
# A corpus can hold thousands of cases. summary.json has them all.
_MOST_UNREACHED_NAMED = 100


class _Gap(NamedTuple):
    op: str
    reason: str
    # A property, or dtypes and formats such as "format 4, bf16". It is empty for the whole op.
    where: str = ""
    # How many dtype and format pairs that comes to.
    pairs: int = 0

    @property
    def place(self) -> str:
        if not self.where:
            return ""
        return f" in {self.where}" if self.pairs else f" under {self.where}"


def gaps(summary: Summary, *, brief: bool = False) -> list[str]:
    """`brief` gives each reason one entry, and counts what would take long to name."""
    if summary.errors and not (summary.cases or summary.replayed):
        # Nothing ran, and the error says why.
        return []
    names = OpNames(summary, brief=brief)
    ops = [op for op in summary.ops if op.compared]
    found = [_Gap(op, reason) for op, reason in untested_ops(summary).items()]
    searched = [op for op in summary.searched_ops if op.compared]
    found += [gap for op in searched for gap in _pair_gaps(op, summary)]
    found += [gap for op in searched for gap in _property_gaps(op)]
    lines = list(_by_reason(found, names) if brief else _by_place(found, names))
    # The user asked for these by name, so even a brief list names them.
    lines += _by_place([gap for op in ops for gap in _lacking(op, summary.target)], names)
    lines += _garbage_gap(ops, names)
    lines += _size_gap(ops, names)
    lines += _settings_gap(searched, names)
    lines += kernel_gaps(summary)
    if summary.unreached:
        named = listed(summary.unreached, brief=brief, most=_MOST_UNREACHED_NAMED)
        lines.append(f"not run ({counted(len(summary.unreached), 'case')}): {named}")
    return lines


def gaps_to_skim(summary: Summary) -> list[str]:
    """One entry for each reason, unless the whole list is short."""
    whole = gaps(summary)
    if len(whole) <= _MOST_SKIMMED and len(summary.ops) <= MOST_OPS_LISTED:
        return whole
    return gaps(summary, brief=True)


def _garbage_gap(ops: list[OpSummary], names: OpNames) -> list[str]:
    """A known issue cuts across dtypes and formats, so its cases seldom empty a whole pair."""
    counts = {
        op.op: sum(outcomes.get("garbage", 0) for outcomes in op.properties.values()) for op in ops
    }
    affected = [op for op, count in counts.items() if count]
    if not affected:
        return []
    cases = counted(sum(counts.values()), "case")
    return [f"not compared in {cases} ({MARKS['garbage'].meaning}): {names.of(affected)}"]


def _settings_gap(ops: list[OpSummary], names: OpNames) -> list[str]:
    lacking = {op.op: set(op.wanted_settings) - op.settings.keys() for op in ops}
    affected = [op for op, settings in lacking.items() if settings]
    if not affected:
        return []
    settings = ", ".join(sorted(set().union(*lacking.values())))
    return [f"not compared in every setting (not reached: {settings}): {names.of(affected)}"]


def _size_gap(ops: list[OpSummary], names: OpNames) -> list[str]:
    lacking = [op.op for op in ops if op.wants_large and op.largest <= LARGE]
    if not lacking:
        return []
    return [f"not compared above {LARGE:,} elements (no large case ran): {names.of(lacking)}"]


def _by_place(found: list[_Gap], names: OpNames) -> Iterator[str]:
    for reason, alike in grouped((gap.reason, gap) for gap in found).items():
        for place, ops in grouped((gap.place, gap.op) for gap in alike).items():
            yield f"not compared{place} ({reason}): {names.of(ops)}"


def _by_reason(found: list[_Gap], names: OpNames) -> Iterator[str]:
    for reason, alike in grouped((gap.reason, gap) for gap in found).items():
        parts = [names.of(gap.op for gap in alike if not gap.where)]
        if in_pairs := [gap for gap in alike if gap.pairs]:
            pairs = counted(sum(gap.pairs for gap in in_pairs), "dtype and format pair")
            parts.append(f"{pairs} of {_few((gap.op for gap in in_pairs), 'ops')}")
        if under := [gap for gap in alike if gap.where and not gap.pairs]:
            properties = _few((gap.where for gap in under), "properties")
            parts.append(f"{properties} of {_few((gap.op for gap in under), 'ops')}")
        yield f"not compared ({reason}): {'; '.join(filter(None, parts))}"


def _few(names: Iterable[str], plural: str) -> str:
    distinct = list(dict.fromkeys(names))
    return " and ".join(distinct) if len(distinct) <= _MOST_NAMED else f"{len(distinct)} {plural}"


def _pair_gaps(op: OpSummary, summary: Summary) -> Iterator[_Gap]:
    """Whole dtypes first, and then the formats that lack the same dtypes together."""
    dtypes, wanted = wanted_cells(op, summary.target)
    states = grouped((cell_state(op, d, f), (d, f)) for f in wanted for d in dtypes)
    for state, pairs in states.items():
        if state not in MARKS:
            continue
        reason = MARKS[state].meaning
        whole = [dtype for dtype in dtypes if all((dtype, f) in pairs for f in wanted)]
        if whole:
            yield _Gap(op.op, reason, _dtypes(whole), len(whole) * len(wanted))
        by_format = grouped((f, dtype) for dtype, f in pairs if dtype not in whole)
        by_dtypes = grouped((tuple(lacking), f) for f, lacking in by_format.items())
        for lacking, numbers in by_dtypes.items():
            where = _formats(numbers)
            in_every_dtype = all((dtype, f) in pairs for dtype in dtypes for f in numbers)
            if not in_every_dtype:
                where += f", {_dtypes(lacking)}"
            yield _Gap(op.op, reason, where, len(lacking) * len(numbers))


def _lacking(op: OpSummary, target: TargetSummary) -> Iterator[_Gap]:
    """What --dtypes and --formats named, and the op could not be searched in."""
    for dtype in op.named_dtypes:
        if dtype not in op.dtypes:
            whose = "op" if dtype in target.dtypes else "target"
            yield _Gap(op.op, f"the {whose} lacks it", _dtypes([dtype]), len(op.formats))
    for format in op.named_formats:
        if format not in op.formats:
            whose = "op" if format in (formats.BASE, *target.formats) else "target"
            yield _Gap(op.op, f"the {whose} lacks it", _formats([format]), len(op.dtypes))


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
