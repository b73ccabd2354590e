"""Ops that pick elements by their size, and say which."""

from typing import Any

import numpy as np

from gradfuzz.model.dtypes import Array
from gradfuzz.oracle import choices
from gradfuzz.oracle.approx import Approx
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
