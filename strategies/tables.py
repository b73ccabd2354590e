"""Tables of odds. A draw from a table that was built beforehand is the cheapest there is."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

from hypothesis import strategies as st

T = TypeVar("T")

# What each of the strategies below picks from, every entry with the same odds.
_ENTRIES: WeakKeyDictionary[st.SearchStrategy[Any], Sequence[Any]] = WeakKeyDictionary()
# Enough for the few dozen picks of one call's styles.
_PACKED_BITS = 512
_PACKED = st.integers(0, 2**_PACKED_BITS - 1)
# With this many bits to spare, no entry is noticeably likelier than another.
_SPARE_BITS = 16


def weighted(odds: Mapping[T, int]) -> st.SearchStrategy[T]:
    """Picks keys in proportion to their values, and shrinks toward the first."""
    entries = [value for value, weight in odds.items() for _ in range(weight)]
    return _table(st.sampled_from(entries), entries)


@cache
def one_of(values: tuple[T, ...]) -> st.SearchStrategy[T]:
    """`st.sampled_from`, built once for each tuple."""
    return _table(st.sampled_from(values), values)


@cache
def below(count: int) -> st.SearchStrategy[int]:
    # Ranges start at 0: the last Hypothesis for Python 3.10 draws only part of any other range.
    return _table(st.integers(0, count - 1), range(count))


def _table(strategy: st.SearchStrategy[T], entries: Sequence[T]) -> st.SearchStrategy[T]:
    _ENTRIES[strategy] = entries
    return strategy


def draw_subset(draw: st.DrawFn, items: Sequence[T]) -> list[T]:
    """Each item with even odds. Shrinks toward none."""
    return [item for item in items if draw(below(2))]


def draw_parts(draw: st.DrawFn, total: int, count: int) -> list[int]:
    """`count` numbers, any of which may be 0, that add up to `total`."""
    cuts = sorted(draw(below(total + 1)) for _ in range(count - 1))
    return [end - start for start, end in pairwise((0, *cuts, total))]


def packed(draw: st.DrawFn) -> st.DrawFn:
    """A `draw` that has Hypothesis choose one long number, whose digits then pick from tables.

    The odds are the same and it is many times cheaper, but Hypothesis could not shrink the picks
    one by one. So it serves the engine, which makes styles plain by itself, and not `cases()`.
    """
    digits, left = 0, 0

    def pick(strategy: st.SearchStrategy[Any]) -> Any:
        nonlocal digits, left
        entries = _ENTRIES.get(strategy)
        if entries is None:
            return draw(strategy)
        if left >> _SPARE_BITS < len(entries):
            digits, left = draw(_PACKED), 2**_PACKED_BITS
        digits, index = divmod(digits, len(entries))
        left //= len(entries)
        return entries[index]

    return cast("st.DrawFn", pick)
