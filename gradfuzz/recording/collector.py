"""Keeping one of each distinct call, and count of the rest."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from gradfuzz.model import formats
from gradfuzz.recording.apis import bind, op_of
from gradfuzz.recording.recorded import NO_MODULE, RecordedCall, Recording
from gradfuzz.recording.seen import (
    SeenCall,
    UnusableCallError,
    layout_of,
    magnitude_of,
    special_values_of,
    tensors_in,
)
from gradfuzz.store.merging import merge_left_out
from gradfuzz.store.summary import LeftOutCalls

UNKNOWN = "no op has this name"

# Sorts calls from the earliest to the latest, in whatever order they are read.
Position = tuple[int | str, ...]


@dataclass
class _Distinct:
    op: str
    call: SeenCall
    # The place of the call that is kept, and of the earliest like it.
    place: Position
    first_place: Position
    modules: Counter[str] = field(default_factory=Counter)


class Collector:
    """Of calls that differ only in their values it keeps the earliest with the largest."""

    def __init__(self) -> None:
        self._distinct: dict[Hashable, _Distinct] = {}
        self._left_out: Counter[tuple[str, str]] = Counter()

    def leave_out(self, api: str, reason: str = UNKNOWN, calls: int = 1) -> None:
        self._left_out[api, reason] += calls

    def add(
        self,
        call: SeenCall,
        place: Position,
        modules: Mapping[str, int] | None = None,
        *,
        exact: bool = False,
    ) -> Hashable | None:
        """Returns what the call is kept under, if it is. It may be filled in afterwards.

        `modules` says how often each module made it. By default it was made once. An `exact` call
        is a test case, whose values are its point, so one with other values cannot stand for it.
        """
        modules = modules or {NO_MODULE: 1}
        if (op := op_of(call.api)) is None:
            self.leave_out(call.api, UNKNOWN, sum(modules.values()))
            return None
        try:
            arguments = bind(op, call)
        except UnusableCallError as error:
            self.leave_out(op.name, str(error), sum(modules.values()))
            return None
        # Under autocast, the same arguments give outputs of another dtype.
        output_dtypes = tuple(output.dtype for output in call.outputs.values())
        values = repr(call) if exact else special_values_of(arguments)
        key = op.name, layout_of(arguments), values, output_dtypes
        kept = self._distinct.setdefault(key, _Distinct(op.name, call, place, place))
        kept.modules.update(modules)
        kept.first_place = min(kept.first_place, place)
        if (magnitude_of(call), kept.place) > (magnitude_of(kept.call), place):
            kept.call = call
            kept.place = place
        return key if kept.call is call else None

    def recording(self) -> Recording:
        """Its calls have no cases yet."""
        in_order = sorted(self._distinct.values(), key=lambda kept: kept.first_place)
        distinct = (RecordedCall(kept.op, kept.call, kept.modules) for kept in in_order)
        left_out = (
            LeftOutCalls(op=op, calls=calls, reason=reason)
            for (op, reason), calls in self._left_out.items()
        )
        strange_formats = {
            (kept.op, tensor.format)
            for kept in in_order
            for tensor in tensors_in((kept.call.args, kept.call.kwargs))
            if tensor.format not in formats.ALL
        }
        notes = (
            f"{op} had a tensor in format {format}, which its case has in a base format"
            for op, format in sorted(strange_formats)
        )
        return Recording(tuple(distinct), merge_left_out(left_out), tuple(notes))
