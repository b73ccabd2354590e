"""Keeping one of each distinct call, and count of the rest."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from operator import itemgetter

from gradfuzz.model import formats
from gradfuzz.model.case import Case
from gradfuzz.model.dtypes import FLOATS
from gradfuzz.model.op import Op
from gradfuzz.recording.apis import Arguments, bind, op_of
from gradfuzz.recording.cases import case_of
from gradfuzz.recording.seen import SeenCall, UnusableCallError, layout_of, tensors_in

UNKNOWN = "no op has this name"
_APIS_SHOWN = 20

# Sorts calls from the earliest to the latest, in whatever order they are read.
Place = tuple[int | str, ...]


@dataclass(frozen=True)
class LeftOut:
    api: str
    why: str
    calls: int


@dataclass(frozen=True)
class Recording:
    """The distinct calls of known ops, in the order in which they first came."""

    cases: tuple[Case, ...]
    # The most frequent first.
    left_out: tuple[LeftOut, ...] = ()
    # Where a case is not quite the call that was made.
    notes: tuple[str, ...] = ()

    def lines(self) -> list[str]:
        """What to tell the user."""
        counts = Counter(case.op for case in self.cases)
        ops = ", ".join(f"{op} {count:,}" for op, count in counts.most_common())
        lines = [f"Distinct calls: {ops or 'none of an op that gradfuzz knows'}"]
        unknown = [f"{left.api} {left.calls:,}" for left in self.left_out if left.why == UNKNOWN]
        if len(unknown) > _APIS_SHOWN:
            unknown[_APIS_SHOWN:] = [f"and {len(unknown) - _APIS_SHOWN} rarer APIs"]
        if unknown:
            lines.append(f"Left out, as no op has the name: {', '.join(unknown)}")
        others = [left for left in self.left_out if left.why != UNKNOWN]
        lines += [f"Left out: {o.api} {o.calls:,}: {o.why}" for o in others[:_APIS_SHOWN]]
        if rest := others[_APIS_SHOWN:]:
            lines.append(f"Left out for rarer reasons: {sum(left.calls for left in rest):,}")
        return [*lines, *self.notes]


def tallied(entries: Iterable[LeftOut]) -> tuple[LeftOut, ...]:
    counts: Counter[tuple[str, str]] = Counter()
    for entry in entries:
        counts[entry.api, entry.why] += entry.calls
    return tuple(LeftOut(api, why, calls) for (api, why), calls in counts.most_common())


@dataclass
class _Distinct:
    op: Op
    arguments: Arguments
    call: SeenCall
    # The place of the call that is kept, and of the earliest like it.
    place: Place
    first_place: Place
    calls: int = 0


class Collector:
    """Of calls that differ only in their values it keeps the earliest with the largest."""

    def __init__(self) -> None:
        self._distinct: dict[Hashable, _Distinct] = {}
        self._left_out: Counter[tuple[str, str]] = Counter()

    def leave_out(self, api: str, why: str = UNKNOWN, calls: int = 1) -> None:
        self._left_out[api, why] += calls

    def add(self, call: SeenCall, place: Place) -> Hashable | None:
        """Returns what the call is kept under, if it is. It may be filled in afterwards."""
        if (op := op_of(call.api)) is None:
            self.leave_out(call.api)
            return None
        try:
            arguments = bind(op, call)
        except UnusableCallError as error:
            self.leave_out(call.api, str(error))
            return None
        key = op.name, layout_of(arguments), _special_values(arguments)
        kept = self._distinct.setdefault(key, _Distinct(op, arguments, call, place, place))
        kept.calls += 1
        kept.first_place = min(kept.first_place, place)
        if (-_magnitude(arguments), place) < (-_magnitude(kept.arguments), kept.place):
            kept.arguments, kept.call, kept.place = arguments, call, place
        return key if kept.call is call else None

    def recording(self) -> Recording:
        placed: list[tuple[Place, Case]] = []
        strange_formats = set()
        left_out = [LeftOut(api, why, calls) for (api, why), calls in self._left_out.items()]
        for kept in self._distinct.values():
            try:
                placed.append((kept.first_place, case_of(kept.op, kept.arguments, kept.call)))
            except UnusableCallError as error:
                left_out.append(LeftOut(kept.call.api, str(error), kept.calls))
            else:
                used = {tensor.format for tensor in tensors_in(kept.arguments)}
                strange_formats |= {(kept.op.name, format) for format in used - set(formats.ALL)}
        notes = (
            f"{op} had a tensor in format {format}, which its case has in a base format"
            for op, format in sorted(strange_formats)
        )
        cases = (case for _, case in sorted(placed, key=itemgetter(0)))
        return Recording(tuple(cases), tallied(left_out), tuple(notes))


def _special_values(arguments: Arguments) -> Hashable:
    """A call with a mask, a NaN or an ignored label is another call than one without."""
    return tuple(
        repr(tensor.statistics.specials)
        if tensor.dtype in FLOATS
        else (tensor.statistics.low or 0) < 0
        for tensor in tensors_in(arguments)
    )


def _magnitude(arguments: Arguments) -> float:
    floats = [tensor.statistics for tensor in tensors_in(arguments) if tensor.dtype in FLOATS]
    ends = (end for seen in floats for end in (seen.low, seen.high) if end is not None)
    return max(map(abs, ends), default=-math.inf)
