"""Which of several tied elements a maximum, a sort or a pooling picks. Any of them is right.

Where the target returns its indices, the reference is run again with those that are valid. Where
it keeps them to itself, nothing is known of a gradient at a tied element.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradfuzz.model.dtypes import Array
from gradfuzz.oracle import branches
from gradfuzz.oracle.approx import Approx
from gradfuzz.oracle.branches import Tie


def largest(
    x: Approx, count: int, offer: Array | None, *, ordered: bool = True
) -> tuple[Approx, Array]:
    """The largest along the last axis, NaN first, and their indices: those of `offer` if valid."""
    own = np.argmax(x.value, -1, keepdims=True) if count == 1 else _descending(x.value)[..., :count]
    if offer is not None:
        own = np.where(_is_valid(x, own, offer, ordered), offer, own)
    value = np.take_along_axis(x.value, own, -1)
    if x.error is None:
        return Approx(value), own
    # Each rank lies between that rank of the lowest, and of the highest, possible values.
    lowest, highest = (
        np.sort(x.value + side * x.error)[..., ::-1][..., :count] for side in (-1, 1)
    )
    ranks = np.argsort(_descending(value), -1)
    lowest, highest = (np.take_along_axis(limit, ranks, -1) for limit in (lowest, highest))
    error = np.where(np.isfinite(value), np.maximum(highest - value, value - lowest), 0)
    return Approx(value, np.where(np.isfinite(x.error).all(-1, keepdims=True), error, np.inf)), own


def offered(shape: tuple[int, ...]) -> Array | None:
    """The target's indices for the selection at hand, which has results of this shape."""
    run = branches.current.get()
    run.selected = True
    sizes = [size for size in shape if size != 1]
    for position, offer in enumerate(run.offers):
        if [size for size in offer.shape if size != 1] == sizes:
            # Two selections of one shape are matched with the outputs in order.
            return run.offers.pop(position).astype(np.int64).reshape(shape)
    return None


def tied(x: Approx, picked: Array) -> tuple[Array, Array]:
    """Along the last axis: the elements that are in a tie for some pick, and those picks."""
    order = _descending(x.value)
    ranked = x.moved(lambda array: np.take_along_axis(array, order, -1))
    with_next = _may_be_equal(ranked[..., :-1], ranked[..., 1:])
    edge = np.zeros((*x.shape[:-1], 1), bool)
    with_previous = np.concatenate([edge, with_next], -1)
    groups = np.cumsum(~with_previous, -1)
    within_reach = groups <= groups[..., picked.shape[-1] - 1, None]
    elements = np.zeros(x.shape, bool)
    in_tie = with_previous | np.concatenate([with_next, edge], -1)
    np.put_along_axis(elements, order, in_tie & within_reach, -1)
    return elements, np.take_along_axis(elements, picked, -1)


def note_ties(indices: Array, find: Callable[[], tuple[Array, Array]]) -> None:
    """Remembers the ties behind `indices`, on the runs that look for doubts."""
    run = branches.current.get()
    run.compared = True
    if run.earlier is not None and indices.size:
        elements, picks = find()
        run.doubtful |= bool(picks.any())
        run.ties.append(Tie(indices, elements, picks))


def routed(result: Approx, arguments: Any, *, gathers: bool) -> Approx:
    """The result of an op that moves elements by index, unknown wherever a tie decides it."""
    for tie in branches.current.get().ties:
        unknown = tie.picks if gathers else tie.elements
        by_tie = any(
            isinstance(a, np.ndarray) and np.shares_memory(a, tie.indices) for a in arguments
        )
        if by_tie and unknown.size == result.value.size:
            result = Approx(
                result.value, np.where(unknown.reshape(result.shape), np.inf, result.errors)
            )
    return result


def _descending(values: Array) -> Array:
    """The order from largest to smallest, with NaN first and ties as they come."""
    return np.asarray(np.lexsort((-values, ~np.isnan(values))))


def _may_be_equal(a: Approx, b: Approx) -> Array:
    slack = a.errors + b.errors
    same = (a.value == b.value) | (np.isnan(a.value) & np.isnan(b.value))
    return np.asarray(same | (np.abs(a.value - b.value) <= slack) | ~np.isfinite(slack))


def _is_valid(x: Approx, own: Array, offer: Array, ordered: bool) -> Array:
    """By row: whether `offer` names distinct elements that tie with those that `own` names."""

    def at(indices: Array) -> Approx:
        return x.moved(lambda array: np.take_along_axis(array, indices, -1))

    inside = (offer >= 0) & (offer < x.shape[-1])
    offer = np.where(inside, offer, 0)
    if not ordered:
        offer = np.take_along_axis(offer, _descending(at(offer).value), -1)
    distinct = (np.diff(np.sort(offer)) != 0).all(-1, keepdims=True)
    return np.asarray(
        distinct & (inside & _may_be_equal(at(offer), at(own))).all(-1, keepdims=True)
    )
