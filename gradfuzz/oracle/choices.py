"""Which of several tied elements a maximum, a sort or a pooling picks. Any of them is right, as is
either sign of an eigenvector.

Where the target returns its indices, the reference is run again with those that are valid. Where
it keeps them to itself, nothing is known of a gradient at a tied element.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradfuzz.model.dtypes import Array
from gradfuzz.oracle import branches
from gradfuzz.oracle.approx import Approx
from gradfuzz.oracle.branches import Tie


class Ranking(NamedTuple):
    """Elements that compete along the last axis, where the largest come first."""

    x: Approx
    # NaN wins a maximum and a minimum alike, but comes last in an ascending sort.
    nan_first: bool = True

    def order(self, values: Array) -> Array:
        """Ties stay as they come."""
        return np.asarray(np.lexsort((-values, np.isnan(values) != self.nan_first)))

    def at(self, indices: Array) -> Approx:
        return self.x.moved(lambda array: np.take_along_axis(array, indices, -1))

    def first(self, count: int, offer: Array | None, ordered: bool = True) -> tuple[Approx, Array]:
        """The first `count` elements and their indices, which are those of `offer` if valid."""
        x = self.x
        if count == 1 and self.nan_first:
            own = np.argmax(x.value, -1, keepdims=True)
        else:
            own = self.order(x.value)[..., :count]
        if offer is not None:
            own = np.where(self._is_valid(own, offer, ordered), offer, own)
        value = self.at(own).value
        if x.error is None:
            return Approx(value), own
        # Each rank lies between that rank of the lowest, and of the highest, possible values.
        ranks, error = np.argsort(self.order(value), -1), np.zeros(value.shape)
        for limits in (x.value - x.error, x.value + x.error):
            holders = np.take_along_axis(self.order(limits), ranks, -1)
            error = np.fmax(error, np.abs(np.take_along_axis(limits, holders, -1) - value))
        known = np.isfinite(x.error).all(-1, keepdims=True)
        return Approx(value, np.where(known, error, np.inf)), own

    def tied(self, picked: Array) -> tuple[Array, Array]:
        """Masks of the elements that are in a tie for some pick, and of those picks."""
        order = self.order(self.x.value)
        with_next = may_be_equal(self.at(order[..., :-1]), self.at(order[..., 1:]))
        edge = np.zeros((*order.shape[:-1], 1), bool)
        with_previous = np.concatenate([edge, with_next], -1)
        groups = np.cumsum(~with_previous, -1)
        within_reach = groups <= groups[..., picked.shape[-1] - 1, None]
        in_tie = with_previous | np.concatenate([with_next, edge], -1)
        elements = np.zeros(order.shape, bool)
        np.put_along_axis(elements, order, in_tie & within_reach, -1)
        return elements, np.take_along_axis(elements, picked, -1)

    def _is_valid(self, own: Array, offer: Array, ordered: bool) -> Array:
        """By row: whether `offer` names distinct elements that tie with those that `own` names."""
        inside = (offer >= 0) & (offer < self.x.shape[-1])
        offer = np.where(inside, offer, 0)
        if not ordered:
            offer = np.take_along_axis(offer, self.order(self.at(offer).value), -1)
        distinct = (np.diff(np.sort(offer)) != 0).all(-1, keepdims=True)
        ties = inside & may_be_equal(self.at(offer), self.at(own))
        return np.asarray(distinct & ties.all(-1, keepdims=True))


def offered(shape: tuple[int, ...]) -> Array | None:
    """The target's indices for the selection at hand, which has results of this shape."""
    run = branches.current.get()
    run.selected = True
    sizes = [size for size in shape if size != 1]
    for position, offer in enumerate(run.offers):
        if offer.dtype.kind != "f" and [size for size in offer.shape if size != 1] == sizes:
            # Two selections of one shape are matched with the outputs in order.
            return run.offers.pop(position).astype(np.int64).reshape(shape)
    return None


def shown_vectors(own: Array) -> Array | None:
    """The target's output that looks most like the columns of `own`, whose signs are open."""
    run = branches.current.get()
    run.has_open_signs = True
    outputs = [output for output in run.offers if output.ndim == own.ndim]
    outputs += [output.swapaxes(-1, -2) for output in outputs]
    alike = [output for output in outputs if output.shape == own.shape]
    distances = [np.nan_to_num(np.abs(np.abs(each) - np.abs(own))).sum() for each in alike]
    return alike[np.argmin(distances)] if alike else None


def note_ties(indices: Array, find: Callable[[], tuple[Array, Array]]) -> None:
    """Remembers the ties behind `indices`, on the runs that look for doubts."""
    run = branches.current.get()
    run.compared = True
    if run.earlier is not None and indices.size:
        elements, picks = find()
        run.doubtful |= bool(picks.any())
        run.ties.append(Tie(indices, elements, picks))


def routed(result: Approx, indices: Array, *, gathers: bool) -> Approx:
    """The result of an op that moves elements by `indices`, unknown wherever a tie decides it."""
    for tie in branches.current.get().ties:
        unknown = tie.picks if gathers else tie.elements
        if unknown.size == result.value.size and np.shares_memory(indices, tie.indices):
            error = np.where(unknown.reshape(result.shape), np.inf, result.errors)
            result = Approx(result.value, error)
    return result


def may_be_equal(a: Approx, b: Approx) -> Array:
    slack = a.errors + b.errors
    same = (a.value == b.value) | (np.isnan(a.value) & np.isnan(b.value))
    return np.asarray(same | (np.abs(a.value - b.value) <= slack) | ~np.isfinite(slack))
