"""Counting a running script's calls, and choosing the few whose values are read and kept."""

import itertools
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from gradfuzz.recording.journal import Called, Counted, Differentiated, Ended, Event, Withdrawn
from gradfuzz.recording.seen import SeenCall, SeenTensor, magnitude_of, special_values_of

# Reading values waits for the device. After this many like calls, only the 16th, 32nd... is read.
_CALLS_ALWAYS_READ = 8
# Above this size a read also takes long, and only the 1st, 16th, 256th... call is read.
_MOST_ELEMENTS_READ_OFTEN = 2**20
_READS_APART = 16
# A call that has had this many different scalars, such as a learning rate's, may have thousands.
# From then on they count as its values do.
_MOST_VARIANTS = 8
# This keeps the memory and the recording bounded where every batch has another shape.
_MOST_GROUPS = 20_000
# A crash loses the count of this many repeated calls at most.
_CALLS_PER_WRITE = 1000


@dataclass(eq=False)
class Kept:
    """The call that stands for its like in the journal."""

    number: int
    magnitude: tuple[bool, float]
    is_replaced: bool = False


@dataclass(eq=False)
class LikeCalls:
    """The calls that differ only in their values."""

    is_read_rarely: bool
    calls: int = 0
    # These two are None until one of the calls has returned. The second is for Python functions.
    returns_floats: bool | None = None
    is_composite: bool | None = None
    # One for each set of special values. A call that is not read counts with the latest that was.
    kept: dict[Hashable, Kept] = field(default_factory=dict)
    latest: Kept | None = None

    def note_call(self) -> bool:
        """Returns whether this one's values are to be read."""
        self.calls += 1
        if self.returns_floats is False or self.is_composite:
            return False
        if self.latest is None:
            return True
        if self.is_read_rarely:
            return _is_power(self.calls, _READS_APART)
        return self.calls <= _CALLS_ALWAYS_READ or _is_power(self.calls, 2)


class Ledger:
    def __init__(self, write: Callable[[Event], None]) -> None:
        self._write = write
        self._numbers = itertools.count()
        self._groups: defaultdict[Hashable, dict[Hashable, LikeCalls]] = defaultdict(dict)
        self._group_count = 0
        self._counted = Counted(Counter(), Counter())
        self._unwritten = 0
        self._reasons: set[tuple[str, str]] = set()
        # Backward passes run on threads of their own.
        self._lock = threading.RLock()

    def calls_like(self, form: Hashable, numbers: list[object], elements: int) -> LikeCalls | None:
        """None for a new one, once there are too many."""
        variants = self._groups.get(form, {})
        variant: Hashable = tuple(numbers)
        is_one_of_many = variant not in variants and len(variants) >= _MOST_VARIANTS
        if is_one_of_many:
            variant = None
        if variant not in variants:
            if self._group_count >= _MOST_GROUPS:
                return None
            self._group_count += 1
            is_large = elements > _MOST_ELEMENTS_READ_OFTEN
            self._groups[form][variant] = LikeCalls(is_read_rarely=is_large)
        return self._groups[form][variant]

    def write_pending(self, call: SeenCall, module: str) -> int:
        """For a call that may end the process. Returns the number to withdraw it by."""
        number = next(self._numbers)
        self._write(Called(number, call, module))
        return number

    def withdraw(self, number: int) -> None:
        self._write(Withdrawn(number))

    def count(self, like: LikeCalls, call: SeenCall | None, module: str) -> Kept | None:
        """`call` is there if it was read. Returns it as it is kept, if it is."""
        with self._lock:
            kept = None if call is None else self._keep_if_larger(like, call, module)
            assert like.latest is not None
            self._counted.made[like.latest.number, module] += 1
            self._note_unwritten(is_news=kept is not None)
            return kept

    def leave_out(self, api: str, reason: str, calls: int = 1) -> None:
        with self._lock:
            self._counted.left_out[api, reason] += calls
            self._note_unwritten(is_news=(api, reason) not in self._reasons)
            self._reasons.add((api, reason))

    def write_upstream(self, kept: Kept, output: int, upstream: SeenTensor) -> None:
        self._write(Differentiated(kept.number, output, upstream))

    def write_counts(self) -> None:
        with self._lock:
            self._write(self._counted)
            self._counted = Counted(Counter(), Counter())
            self._unwritten = 0

    def close(self) -> None:
        self.write_counts()
        self._write(Ended())

    def _keep_if_larger(self, like: LikeCalls, call: SeenCall, module: str) -> Kept | None:
        special_values = special_values_of((call.args, call.kwargs))
        magnitude = magnitude_of(call)
        earlier = like.kept.get(special_values)
        if earlier is not None and magnitude <= earlier.magnitude:
            like.latest = earlier
            return None
        if earlier is not None:
            earlier.is_replaced = True
        kept = Kept(earlier.number if earlier else next(self._numbers), magnitude)
        self._write(Called(kept.number, call, module))
        like.kept[special_values] = like.latest = kept
        return kept

    def _note_unwritten(self, *, is_news: bool) -> None:
        self._unwritten += 1
        if is_news or self._unwritten >= _CALLS_PER_WRITE:
            self.write_counts()


def _is_power(count: int, base: int) -> bool:
    while count % base == 0:
        count //= base
    return count == 1
