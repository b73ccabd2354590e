"""Shapes and dims.

Every size is looked up in a sorted table whose repeats set the odds, so a smaller choice always
gives a smaller tensor and Hypothesis shrinks it well.
"""

from collections.abc import Mapping
from contextvars import ContextVar
from functools import cache
from math import prod
from typing import NamedTuple, TypeVar

from hypothesis import strategies as st

from gradfuzz.model.errors import UsageError

T = TypeVar("T")
Shape = tuple[int, ...]

MAX_RANK = 8
# Kernels switch code paths above this size. Such cases are costly, so the engine schedules them.
LARGE = 2**21
_SMALL = 2048


class Wanted(NamedTuple):
    most_elements: int = 2**30
    # Makes shapes above LARGE the rule. Smaller ones stay possible, so that they can shrink.
    large: bool = False


ANY_SIZE = Wanted()
# Set by the engine, so that few draws are wasted on shapes that it would not run.
wanted: ContextVar[Wanted] = ContextVar("wanted", default=ANY_SIZE)


def weighted(odds: Mapping[T, int]) -> st.SearchStrategy[T]:
    """Picks keys in proportion to their values, and shrinks toward the first."""
    return st.sampled_from([value for value, weight in odds.items() for _ in range(weight)])


def _around_powers_of_two(exponents: range, weight: int) -> dict[int, int]:
    sizes = (s for e in exponents for s in (2**e - 1, 2**e, 2**e + 1, 3 * 2 ** (e - 1)))
    return dict.fromkeys(sizes, weight)


_RANK_ODDS = {0: 2, 1: 10, 2: 20, 3: 14, 4: 14, 5: 5, 6: 2, 7: 2, 8: 2}
_SIZES = weighted(
    {1: 7, 2: 13, 3: 12, 4: 6, 5: 5, 6: 2, 7: 3, 8: 3, 9: 2, 12: 1, 15: 2, 16: 4, 17: 5, 18: 1}
    | {24: 1, 31: 1, 32: 2, 33: 2}
)
# The length of one long axis, on both sides of vector, tile and buffer limits. 0 is no such axis.
_LENGTHS = weighted(
    {0: 150, 2: 1, 3: 1, 5: 1, 9: 1, 12: 1}
    | _around_powers_of_two(range(4, 11), 2)
    | _around_powers_of_two(range(11, 16), 1)
    | {65535: 1, 65536: 1, 65537: 5, 70000: 3, 98304: 1, 131073: 1}
)
_JITTER = st.sampled_from([0] * 24 + list(range(1, 32)))
# The number of elements to reach by stretching a second axis. 0 leaves the shape alone.
_MIDDLING = {2**e + 1: 1 for e in range(5, 21)}
_ABOVE_LARGE = {LARGE + 1: 5, LARGE + 2**16 + 3: 3, LARGE + 2**19: 1}
_VOLUMES = weighted({0: 168} | _MIDDLING | _ABOVE_LARGE)
_LARGE_VOLUMES = weighted({0: 1} | _MIDDLING | {v: 20 * odds for v, odds in _ABOVE_LARGE.items()})
_EMPTY = weighted({False: 40, True: 1})


@cache
def _axes(rank: int) -> st.SearchStrategy[int]:
    # Counted from the end, so that an axis stays itself when shrinking drops a leading one.
    return st.sampled_from([-1, *range(-1, -rank - 1, -1)])


@cache
def shapes(
    *, min_rank: int = 0, max_rank: int = MAX_RANK, min_size: int = 0, scale: int = 1
) -> st.SearchStrategy[Shape]:
    """Shapes that are mostly small, sometimes empty, long on one axis, or above 2**21 elements.

    Args:
        min_size: 1 rules out empty tensors.
        scale: how many times larger than this shape the call's largest tensor is.
    """
    if not 0 <= min_rank <= max_rank <= MAX_RANK:
        raise UsageError(f"shapes({min_rank=}, {max_rank=}): ranks must rise from 0 to {MAX_RANK}")
    if min_size not in (0, 1) or scale < 1:
        raise UsageError(f"shapes({min_size=}, {scale=}): min_size is 0 or 1, and scale at least 1")
    ranks = weighted({r: odds for r, odds in _RANK_ODDS.items() if min_rank <= r <= max_rank})
    return _shapes(ranks, min_size, scale)


@st.composite
def _shapes(draw: st.DrawFn, ranks: st.SearchStrategy[int], min_size: int, scale: int) -> Shape:
    rank = draw(ranks)
    if rank == 0:
        return ()
    most_elements, large = wanted.get()
    volumes = _LARGE_VOLUMES if large else _VOLUMES
    # Drawn before the sizes, so that lowering the rank does not shift these choices.
    length, volume, empty = draw(_LENGTHS), draw(volumes), min_size == 0 and draw(_EMPTY)
    long_axis, other_axis = draw(_axes(rank)), draw(_axes(rank))
    if length:
        length += draw(_JITTER)
    sizes = [draw(_SIZES) for _ in range(rank)][::-1]
    limit = max(1, most_elements // scale)
    length, volume = _halved(length, limit), _halved(volume, limit * scale)
    if length:
        sizes[long_axis] = 1
    _fit(
        sizes, min(max(3, 2**15 // length), 128, limit // length) if length else min(_SMALL, limit)
    )
    if length:
        sizes[long_axis] = length
    if volume:
        rest = prod(sizes) // sizes[other_axis]
        sizes[other_axis] = max(sizes[other_axis], min(-(-volume // (rest * scale)), limit // rest))
    if empty:
        sizes[other_axis] = 0
    return tuple(sizes)


def _halved(size: int, limit: int) -> int:
    """Rounds up, so that one past a power of two stays one past a power of two."""
    while size > limit:
        size = (size + 1) // 2
    return size


def _fit(sizes: list[int], limit: int) -> None:
    while prod(sizes) > limit:
        largest = sizes.index(max(sizes))
        sizes[largest] = (sizes[largest] + 1) // 2


def dims(shape: Shape) -> st.SearchStrategy[int]:
    """An axis of `shape`, as a positive or a negative number. Long axes are favoured."""
    # An axis of length 1 makes most gradients zero, which proves little.
    odds = [1 if size < 2 else 16 if size == max(shape) else 8 for size in shape or (1,)]
    return _dims(tuple(odds))


@cache
def _dims(odds: tuple[int, ...]) -> st.SearchStrategy[int]:
    rank = len(odds)
    every = [dim for axis in range(rank) for dim in (-1 - axis, rank - 1 - axis)]
    # Each dim keeps its place whatever the sizes, so that it stays put while they shrink.
    return st.sampled_from(every + [dim for dim in every for _ in range(odds[dim] - 1)])


def broadcastable_shapes(shape: Shape) -> st.SearchStrategy[Shape]:
    """Shapes that broadcast to `shape`; most often `shape` itself."""
    return _broadcastable(shape) if shape else st.just(shape)


_BROADCAST = weighted({"same": 12, "ones": 4, "shorter": 3, "scalar": 1})


@st.composite
def _broadcastable(draw: st.DrawFn, shape: Shape) -> Shape:
    # Ranges start at 0: the last Hypothesis for Python 3.10 draws only part of any other range.
    how = draw(_BROADCAST)
    if how == "same":
        return shape
    if how == "scalar":
        return ()
    # Axes are counted from the end, so that the choice holds when shrinking drops a leading one.
    if how == "shorter":
        return shape[len(shape) - draw(st.integers(0, len(shape) - 1)) :]
    ones = 1 + draw(st.integers(0, 2 ** len(shape) - 2))
    return tuple(1 if ones >> axis & 1 else size for axis, size in enumerate(shape[::-1]))[::-1]
