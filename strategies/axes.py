"""What follows from a shape: one of its axes, and the shapes that broadcast to it."""

from functools import cache

from hypothesis import strategies as st

from gradfuzz.strategies.shapes import Shape
from gradfuzz.strategies.tables import below, weighted

# From here on an axis was made long on purpose, which is wasted unless the op works along it.
_LONG = 64
_BROADCAST = weighted({"same": 12, "ones": 4, "shorter": 3, "scalar": 1})


def dims(shape: Shape) -> st.SearchStrategy[int]:
    """An axis of `shape`, as a positive or a negative number. Long axes are favoured."""
    return _dims(tuple(_odds(size, shape) for size in shape or (1,)))


def _odds(size: int, shape: Shape) -> int:
    if size < 2:
        # Along an axis of length 1 most gradients are zero, which proves little.
        return 1
    if size < max(shape):
        return 8
    return 40 if size >= _LONG else 16


@cache
def _dims(odds: tuple[int, ...]) -> st.SearchStrategy[int]:
    rank = len(odds)
    every = [dim for axis in range(rank) for dim in (-1 - axis, rank - 1 - axis)]
    # Each dim keeps its place whatever the sizes, so that it stays put while they shrink.
    return st.sampled_from(every + [dim for dim in every for _ in range(odds[dim] - 1)])


def broadcastable_shapes(shape: Shape) -> st.SearchStrategy[Shape]:
    """Shapes that broadcast to `shape`; most often `shape` itself."""
    return _broadcastable(shape)


@st.composite
def _broadcastable(draw: st.DrawFn, shape: Shape) -> Shape:
    return draw_broadcastable(draw, shape)


def draw_broadcastable(draw: st.DrawFn, shape: Shape) -> Shape:
    """`draw(broadcastable_shapes(shape))`, without the cost of building a strategy each time."""
    how = draw(_BROADCAST) if shape else "same"
    if how == "same":
        return shape
    if how == "scalar":
        return ()
    # Axes are counted from the end, so that the choice holds when shrinking drops a leading one.
    if how == "shorter":
        return shape[len(shape) - draw(below(len(shape))) :]
    ones = 1 + draw(below(2 ** len(shape) - 1))
    return tuple(1 if ones >> axis & 1 else size for axis, size in enumerate(shape[::-1]))[::-1]
