"""A recording: a model's distinct calls, who made each and how often, and what is left out."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import prod

from gradfuzz.catalog import find_op
from gradfuzz.model.case import Case
from gradfuzz.model.errors import UsageError
from gradfuzz.recording.apis import bind, op_of
from gradfuzz.recording.cases import MOST_ELEMENTS_COMPUTED, case_of
from gradfuzz.recording.seen import Pass, SeenCall, UnusableCallError, tensors_in
from gradfuzz.store.merging import merge_left_out
from gradfuzz.store.summary import LeftOutCalls
from gradfuzz.store.validation import check_case

# In place of a module's name, for a call that no module is known to have made.
NO_MODULE = ""


@dataclass(frozen=True)
class RecordedCall:
    """One distinct call. Making and checking its case takes time, so that waits for its turn."""

    op: str
    source: Case | SeenCall
    # How often each module made it.
    modules: Mapping[str, int] = field(default_factory=lambda: {NO_MODULE: 1})

    @classmethod
    def of(cls, case: Case) -> "RecordedCall":
        """For a call that was made once."""
        return cls(case.op, case)

    @property
    def calls(self) -> int:
        return sum(self.modules.values())

    @property
    def elements(self) -> int:
        """The size of its largest tensor."""
        if isinstance(self.source, Case):
            return self.source.elements
        seen = self.source
        tensors = tensors_in((seen.args, seen.kwargs, seen.outputs))
        return max((prod(tensor.shape) for tensor in tensors), default=0)

    @property
    def written_for(self) -> Pass | None:
        """None for a call that a program made, as against a case in ATK's or TTK's files."""
        return self.source.written_for if isinstance(self.source, SeenCall) else None

    def case(self) -> Case:
        """Raises `UnusableCallError` unless its op takes it."""
        try:
            op = find_op(self.op)
            if isinstance(self.source, SeenCall):
                return case_of(op, bind(op, self.source), self.source)
            check_case(op, self.source, most_computed=MOST_ELEMENTS_COMPUTED)
        except UsageError as error:
            raise UnusableCallError(str(error)) from None
        return self.source

    def other_readings(self) -> Iterator["RecordedCall"]:
        """Calls of the same op that may stand for this one. A model's call has none."""
        if isinstance(self.source, SeenCall):
            for other in self.source.other_readings():
                if op_of(other.api) is op_of(self.source.api):
                    yield replace(self, source=other)


@dataclass(frozen=True)
class Recording:
    # In the order in which they first came.
    distinct: tuple[RecordedCall, ...]
    # The most frequent first.
    left_out: list[LeftOutCalls] = field(default_factory=list)
    # Where a case is not quite the call that was made.
    notes: tuple[str, ...] = ()
    # Whether all its calls are cases from ATK's or TTK's files, so that no model made them.
    is_written: bool = False
    # The error of each broken file in a folder. Nothing tells how many cases it was to hold.
    unreadable: list[str] = field(default_factory=list)

    @property
    def calls(self) -> int:
        """All that were made, whether or not they are left out."""
        kept = sum(call.calls for call in self.distinct)
        return kept + sum(left.calls for left in self.left_out)

    @property
    def cases(self) -> tuple[Case, ...]:
        """Those that have been made. After `checked`, every distinct call has one."""
        return tuple(call.source for call in self.distinct if isinstance(call.source, Case))

    def checked(self) -> "Recording":
        """With a valid case for each call. Those that have none are left out."""
        distinct = []
        left_out = list(self.left_out)
        for call in self.distinct:
            try:
                distinct.append(replace(call, source=call.case()))
            except UnusableCallError as error:
                left_out.append(LeftOutCalls(op=call.op, calls=call.calls, reason=str(error)))
        return replace(self, distinct=tuple(distinct), left_out=merge_left_out(left_out))


def joined(parts: list[Recording]) -> Recording:
    """As one, in which a call that several of them have is counted for all."""
    if len(parts) == 1:
        return parts[0]
    distinct: dict[str, RecordedCall] = {}
    for call in (call for part in parts for call in part.distinct):
        # Calls are told apart by their text, in which NaN equals NaN.
        text = repr(call.source)
        earlier = distinct[text].modules if text in distinct else {}
        distinct[text] = replace(call, modules=Counter(earlier) + Counter(call.modules))
    left_out = merge_left_out(entry for part in parts for entry in part.left_out)
    notes = dict.fromkeys(note for part in parts for note in part.notes)
    return Recording(tuple(distinct.values()), left_out, tuple(notes))
