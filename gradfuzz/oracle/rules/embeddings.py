"""Embeddings and bags of them. Only the rows that the indices name are worked on."""

from typing import Any

import numpy as np

from gradfuzz.model.dtypes import FLOAT_INFO, Array
from gradfuzz.model.pytorch import torch
from gradfuzz.oracle import choices
from gradfuzz.oracle import functions as fn
from gradfuzz.oracle.approx import STEP, Approx, Number, lift, one_more_step
from gradfuzz.oracle.elementary import minimum, monotone, where
from gradfuzz.oracle.movement import on_arrays
from gradfuzz.oracle.rules.table import PLAIN, rule
from gradfuzz.oracle.summation import summation_error

SUM, MEAN, MAX = range(3)
# What PyTorch adds to a norm before it divides by it.
_RENORM_EPS = 1e-7


def added_into(count: int, places: Array, rows: Approx) -> Approx:
    """`count` rows, each the sum of those of `rows` whose place it is."""
    named, slots = np.unique(places, return_inverse=True)

    def total(array: Array) -> Array:
        return on_arrays(torch.index_add, np.zeros((len(named), *rows.shape[1:])), 0, slots, array)

    def spread(array: Array) -> Array:
        whole = np.zeros((count, *rows.shape[1:]))
        whole[named] = array
        return whole

    sizes = np.abs(rows.value)
    magnitude = total(np.where(np.isfinite(sizes), sizes, 0))
    terms = total(np.sign(sizes + rows.errors))
    error = total(rows.errors) + magnitude * summation_error(np.nan_to_num(terms))
    # Partial sums of fp32 can overflow even where the whole does not.
    error = np.where(magnitude <= FLOAT_INFO["float32"].largest, error, np.inf)
    return one_more_step(Approx(total(rows.value), error)).moved(spread)


def _frequencies(indices: Array) -> Array:
    """As a column: how often each index occurs."""
    _, slots, counts = np.unique(indices, return_inverse=True, return_counts=True)
    return np.asarray(counts[slots, None])


@rule("embedding_dense_backward", roundings=PLAIN)
def _embedding_backward(
    grad: Approx, indices: Array, count: int, padding_idx: int, by_frequency: bool
) -> Approx:
    indices = indices.ravel()
    counted = indices != padding_idx
    rows, indices = grad.reshape((len(indices), grad.shape[-1]))[counted], indices[counted]
    return added_into(count, indices, rows / _frequencies(indices) if by_frequency else rows)


@rule("embedding_renorm", exact_options=True)
def _renorm(weight: Approx, indices: Array, max_norm: float, norm_type: float) -> Approx:
    if not 0 < norm_type < np.inf:
        raise NotImplementedError(f"with norm_type={norm_type}")
    named = np.unique(indices % len(weight.value))
    rows = weight[named]
    powers = monotone(lambda value: np.abs(value) ** norm_type, abs(rows), steps=3)
    total = powers.sum(1, keepdims=True)
    norm = monotone(lambda value: np.abs(value) ** (1 / norm_type), total, steps=3)
    # The root's exponent is rounded too.
    norm = Approx(norm.value, norm.errors + np.nan_to_num(abs(norm * fn.log(norm)).value) * STEP)
    # A row just over the limit shrinks by as much as the epsilon.
    factor = where(norm > max_norm, minimum(max_norm / (norm + _RENORM_EPS), 1), 1)
    scaled = rows * factor
    value, error = weight.value.copy(), weight.errors.copy()
    value[named], error[named] = scaled.value, scaled.errors
    return Approx(value, error)


def _bags_of(indices: Array, offsets: Array) -> Array:
    return np.asarray(np.searchsorted(offsets, np.arange(len(indices)), "right") - 1)


def _largest_in_bags(weight: Approx, indices: Array, bags: Array, count: int) -> Any:
    """By bag and column: the largest element and its row, or zeros for an empty bag."""
    # A row that is named twice does not tie with itself.
    bags, indices = np.unique(np.stack([bags, indices]), axis=1)
    sizes = np.bincount(bags, minlength=count)
    inside = np.arange(sizes.max(initial=1)) < sizes[:, None]
    members = np.zeros(inside.shape, np.int64)
    members[inside] = indices
    rows = weight[members].moved(lambda array: array.swapaxes(1, 2))
    ranking = choices.Ranking(where(inside[:, None], rows, np.array(-np.inf)))
    values, slots = ranking.first(1, None)
    winners = np.take_along_axis(members, slots[..., 0], 1)

    def ties() -> tuple[Array, Array]:
        in_bags, picks = ranking.tied(slots)
        elements = np.zeros(weight.shape, bool)
        # Kernels differ on whether NaN wins.
        in_bags |= np.isnan(values.value)
        bag, column, slot = np.nonzero(in_bags & inside[:, None])
        elements[members[bag, slot], column] = True
        return elements, picks | np.isnan(values.value)

    choices.note_ties(winners, ties)
    values = Approx(values.value, np.where(np.isnan(values.value), np.inf, values.errors))
    return where(sizes[:, None] > 0, values[..., 0], 0), winners


@rule("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(
    weight: Approx,
    indices: Array,
    offsets: Array,
    by_frequency: bool = False,
    mode: int = SUM,
    sparse: bool = False,
    factors: Approx | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Approx, Array, Array, Array]:
    count, all_bags = len(offsets) - include_last_offset, _bags_of(indices, offsets)
    if (all_bags >= count).any():
        raise NotImplementedError("with indices past the last offset, on which kernels differ")
    counted = indices != padding_idx
    indices, bags = indices[counted].astype(np.int64), all_bags[counted]
    sizes = np.bincount(bags, minlength=count)
    if mode == MAX:
        result, winners = _largest_in_bags(weight, indices, bags, count)
        return result, all_bags, sizes, winners
    rows = weight[indices] if factors is None else weight[indices] * factors[counted, None]
    result = added_into(count, bags, rows)
    return (
        result / np.maximum(sizes, 1)[:, None] if mode == MEAN else result,
        all_bags,
        sizes,
        sizes,
    )


@rule("_embedding_bag_dense_backward")
def _bag_backward(
    grad: Approx,
    indices: Array,
    bags: Array,
    sizes: Array,
    winners: Array,
    count: int,
    by_frequency: bool,
    mode: int,
    factors: Approx | None,
    padding_idx: int = -1,
) -> Approx:
    if mode == MAX:
        width = grad.shape[1]
        places = (winners * width + np.arange(width))[sizes > 0].ravel()
        slopes = added_into(count * width, places, grad[sizes > 0].reshape((-1,)))
        return choices.routed(slopes.reshape((count, width)), winners, gathers=False)
    counted = indices != padding_idx
    indices, bags = indices[counted], bags[counted]
    scale: Number = 1 if factors is None else factors[counted, None]
    if mode == MEAN:
        scale = lift(scale) / sizes[bags, None]
    if by_frequency:
        scale = lift(scale) / _frequencies(indices)
    return added_into(count, indices, grad[bags] * scale)


@rule("_embedding_bag_backward")
def _any_bag_backward(grad: Approx, indices: Array, offsets: Array, *rest: Any) -> Approx:
    bags, sizes, winners, count, by_frequency, mode, sparse, *others = rest
    if sparse:
        raise NotImplementedError("with a sparse gradient")
    return _bag_backward(grad, indices, bags, sizes, winners, count, by_frequency, mode, *others)


@rule("_embedding_bag_per_sample_weights_backward")
def _factors_backward(
    grad: Approx,
    weight: Approx,
    indices: Array,
    offsets: Array,
    bags: Array,
    mode: int,
    padding_idx: int = -1,
) -> Approx:
    return where(indices != padding_idx, (grad[bags] * weight[indices]).sum(1), 0)
