"""Tables of odds. A draw from a table that was built beforehand is the cheapest there is."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import TypeVar

from hypothesis import strategies as st

T = TypeVar("T")


def weighted(odds: Mapping[T, int]) -> st.SearchStrategy[T]:
    """Picks keys in proportion to their values, and shrinks toward the first."""
    return st.sampled_from([value for value, weight in odds.items() for _ in range(weight)])


@cache
def one_of(values: tuple[T, ...]) -> st.SearchStrategy[T]:
    """`st.sampled_from`, built once for each tuple."""
    return st.sampled_from(values)


@cache
def below(count: int) -> st.SearchStrategy[int]:
    # Ranges start at 0: the last Hypothesis for Python 3.10 draws only part of any other range.
    return st.integers(0, count - 1)


def draw_subset(draw: st.DrawFn, items: Sequence[T]) -> list[T]:
    """Each item with even odds, in one draw. Shrinks toward none."""
    bits = draw(below(2 ** len(items)))
    return [item for position, item in enumerate(items) if bits >> position & 1]
