"""Ops that pick elements by their size, and say which."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gradfuzz.model.dtypes import Array
from gradfuzz.model.pytorch import torch
from gradfuzz.oracle import choices
from gradfuzz.oracle.approx import Approx
from gradfuzz.oracle.movement import on_arrays
from gradfuzz.oracle.rules.table import EXACT, rule


def _pick(
    x: Approx, k: int, dim: int, largest: bool, *, nan_first: bool, ordered: bool = True
) -> tuple[Approx, Array]:
    if not x.shape:
        return x, np.zeros((), np.int64)

    def last(array: Array) -> Array:
        return np.swapaxes(array, dim, -1)

    ranking, shape = choices.Ranking((x if largest else -x).moved(last), nan_first), list(x.shape)
    shape[dim] = k
    offer = choices.offered(tuple(shape))
    values, picked = ranking.first(k, None if offer is None else last(offer), ordered)
    indices = np.ascontiguousarray(last(picked))

    def ties() -> tuple[Array, Array]:
        elements, picks = ranking.tied(picked)
        return last(elements), last(picks)

    if offer is None:
        choices.note_ties(indices, ties)
    return (values if largest else -values).moved(last), indices


@rule("topk", roundings=EXACT)
def _topk(
    x: Approx, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Approx, Array]:
    return _pick(x, k, dim, largest, nan_first=largest, ordered=sorted)


@rule("sort", roundings=EXACT)
def _sort(
    x: Approx, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Approx, Array]:
    if not (stable and x.shape and x.error is None):
        return _topk(x, x.shape[dim] if x.shape else 1, dim, descending)
    # A stable sort of exact values leaves no choice.
    keys = (-x.value, ~np.isnan(x.value)) if descending else (x.value,)
    indices = np.lexsort(keys, dim)
    return Approx(np.take_along_axis(x.value, indices, dim)), indices


def _extreme(x: Approx, dim: int | None, keepdim: bool, largest: bool) -> tuple[Approx, Array]:
    rows = x.reshape((-1,)) if dim is None else x
    values, indices = _pick(rows, 1, dim or 0, largest, nan_first=True)
    if dim is None or not x.shape:
        shape = (1,) * len(x.shape) if keepdim else ()
    else:
        shape = indices.shape if keepdim else indices.squeeze(dim).shape
    return values.reshape(shape), indices.reshape(shape)


@rule("max", roundings=EXACT)
def _max(x: Approx, dim: int | None = None, keepdim: bool = False) -> Any:
    return (
        x.moved(lambda a: np.asarray(a.max())) if dim is None else _extreme(x, dim, keepdim, True)
    )


@rule("min", roundings=EXACT)
def _min(x: Approx, dim: int | None = None, keepdim: bool = False) -> Any:
    return -_max(-x) if dim is None else _extreme(x, dim, keepdim, False)


rule("argmax")(lambda x, dim=None, keepdim=False: _extreme(x, dim, keepdim, True)[1])
rule("argmin")(lambda x, dim=None, keepdim=False: _extreme(x, dim, keepdim, False)[1])


def _chosen(x: Approx, dim: int, own: Array, last_allowed: Array | int) -> tuple[Approx, Array]:
    """The elements that `own` names along `dim`, or any that tie with them and are not too late.

    No rank, and no running extreme, moves further than the furthest of the elements.
    """

    def at(indices: Array) -> Approx:
        return x.moved(lambda array: np.take_along_axis(array, indices, dim))

    offer = choices.offered(own.shape)
    if offer is None:
        choices.note_ties(own, lambda: _ties(x, dim, own))
    else:
        inside = (offer >= 0) & (offer <= last_allowed)
        offer = np.where(inside, offer, own)
        own = np.where(choices.may_be_equal(at(offer), at(own)), offer, own)
    value = at(own).value
    if x.error is None:
        return Approx(value), own
    # Twice, since the element that is taken may itself only tie with the right one.
    return Approx(value, np.broadcast_to(2 * x.error.max(dim, keepdims=True), value.shape)), own


def _ties(x: Approx, dim: int, picked: Array) -> tuple[Array, Array]:
    """Masks of the elements that tie with another, and of the picks among them."""
    ranking = choices.Ranking(x.moved(lambda array: np.swapaxes(array, dim, -1)))
    elements = np.swapaxes(ranking.tied(ranking.order(ranking.x.value))[0], dim, -1)
    picks = np.take_along_axis(elements, picked, dim)
    return elements & picks.any(dim, keepdims=True), picks


def _by_rank(
    kernel: Callable[..., Any], x: Approx, dim: int | None = None, keepdim: bool = False
) -> Any:
    """An op that picks one element of each row. With no `dim`, it gives only the value."""
    if dim is None:
        value = on_arrays(kernel, x.value)
        return Approx(value, None if x.error is None else np.asarray(x.error.max(initial=0)))
    if not x.shape:
        return x, np.zeros((), np.int64)
    own = on_arrays(lambda array: kernel(array, dim=dim, keepdim=True)[1], x.value)
    values, indices = _chosen(x, dim, own, x.shape[dim] - 1)
    shape = indices.shape if keepdim else indices.squeeze(dim).shape
    return values.reshape(shape), indices.reshape(shape)


rule("median", roundings=EXACT)(partial(_by_rank, torch.median))
rule("nanmedian", roundings=EXACT)(partial(_by_rank, torch.nanmedian))


@rule("kthvalue", roundings=EXACT)
def _kthvalue(x: Approx, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    return _by_rank(partial(torch.kthvalue, k=k), x, dim, keepdim)


@rule("mode", roundings=EXACT)
def _mode(x: Approx, dim: int = -1, keepdim: bool = False) -> Any:
    if x.errors.any() or np.isnan(x.value).any():
        raise NotImplementedError("of NaN, or of values that rounding may make equal")
    return _by_rank(torch.mode, x, dim, keepdim)


def _running(kernel: Callable[..., Any], x: Approx, dim: int) -> tuple[Approx, Array]:
    if not (x.shape and x.value.size):
        return x, np.zeros(x.shape, np.int64)
    own = on_arrays(lambda array: kernel(array, dim)[1], x.value)
    return _chosen(x, dim, own, np.indices(x.shape, sparse=True)[dim])


rule("cummax", roundings=EXACT)(partial(_running, torch.cummax))
rule("cummin", roundings=EXACT)(partial(_running, torch.cummin))
