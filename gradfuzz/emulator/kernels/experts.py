"""The kernels of a mixture of experts: sorting tokens by expert, the products, and back."""

from collections.abc import Sequence

import numpy as np

from gradfuzz.emulator.errors import NotEmulated, Refused, require
from gradfuzz.emulator.kernels.common import Values, expect_indices, expect_shape, wide
from gradfuzz.emulator.registry import aclnn

_UNCUT, _BY_ROWS, _BY_DEPTH = -1, 0, 2
_ENDS, _SIZES = 0, 1
_JOINED = 2


def _refuse_padding(padded: bool) -> None:
    if padded:
        raise Refused("Currently only support padded_mode is false")


def _unsorted(rows: Values, places: Values, choices: int) -> Values:
    """As (token, choice, width). A copy whose place is past the last row was dropped."""
    require(rows.ndim == 2 and places.ndim == 1, "the rows or their places have the wrong rank")
    require(choices > 0 and places.size % choices == 0, f"there are not {choices} places a token")
    expect_indices(places, max(places.size, len(rows)))
    padded = np.pad(wide(rows), ((0, 1), (0, 0)))
    copies = padded[np.minimum(places, len(rows))]
    return copies.reshape(places.size // choices, choices, rows.shape[1])


@aclnn("MoeTokenPermute", "tensor tensor int bool out out")
def permute(tokens: Values, experts: Values, kept: int, padded: bool) -> tuple[Values, Values]:
    _refuse_padding(padded)
    require(experts.shape[:1] == tokens.shape[:1], "there is not one row of indices for each token")
    order = np.argsort(experts, axis=None, kind="stable")
    choices = experts.shape[1] if experts.ndim > 1 else 1
    return tokens[order[: kept or None] // choices], order.argsort()


@aclnn("MoeTokenPermuteGrad", "tensor tensor int bool out")
def permute_backward(grad: Values, places: Values, choices: int, padded: bool) -> Values:
    _refuse_padding(padded)
    return _unsorted(grad, places, choices).sum(1)


def _weights(probs: Values, places: Values) -> Values:
    """As (token, choice, 1)."""
    if probs is None:
        return np.ones((places.size, 1, 1))
    require(probs.ndim == 2 and probs.size == places.size, "there is not one weight for each copy")
    return wide(probs)[..., None]


@aclnn("MoeTokenUnpermute", "tensor tensor tensor bool ints out")
def unpermute(rows: Values, places: Values, probs: Values, padded: bool, _shape: Values) -> Values:
    _refuse_padding(padded)
    weights = _weights(probs, places)
    return (_unsorted(rows, places, weights.shape[1]) * weights).sum(1)


@aclnn("MoeTokenUnpermuteGrad", "tensor tensor tensor tensor bool ints out out")
def unpermute_backward(
    rows: Values, grad: Values, places: Values, probs: Values, padded: bool, _shape: Values
) -> tuple[Values, Values]:
    _refuse_padding(padded)
    weights = _weights(probs, places)
    copies = _unsorted(rows, places, weights.shape[1])
    expect_shape(grad, (len(weights), rows.shape[1]), "gradient")
    rows_grad = np.zeros((max(len(rows), places.size), rows.shape[1]))
    rows_grad[places] = (grad[:, None] * weights).reshape(places.size, rows.shape[1])
    probs_grad = None if probs is None else (grad[:, None] * copies).sum(2)
    return rows_grad[: len(rows)], probs_grad


def _product(x: Values, weight: Values, bias: Values) -> Values:
    fits = x.ndim > 1 and weight.ndim == 2 and x.shape[-1] == len(weight)
    require(fits, f"shapes {x.shape} and {weight.shape} have no product")
    if bias is None:
        return wide(x) @ wide(weight)
    expect_shape(bias, weight.shape[1:], "bias")
    return wide(x) @ wide(weight) + bias


def _cut(x: Values, ends: Sequence[int], axis: int) -> list[Values]:
    rise = (np.diff(ends, prepend=0) >= 0).all() and ends[-1] <= x.shape[axis]
    require(rise, f"the groups do not fit an axis of {x.shape[axis]}")
    if ends[-1] < x.shape[axis]:
        raise NotEmulated("rows that are in no group")
    return np.split(x, ends[:-1], axis)


def _grouped_products(
    xs: list[Values],
    weights: list[Values],
    biases: list[Values],
    ends: Sequence[int],
    split_item: int,
) -> list[Values]:
    if len(xs) == 1 and len(ends):
        xs = _cut(xs[0], ends, 0)
    if weights[0].ndim == 3:
        weights, biases = list(weights[0]), list(biases[0]) if biases else []
    biases = biases or [None] * len(weights)
    require(len(xs) == len(weights) == len(biases), "the lists differ in their number of groups")
    products = list(map(_product, xs, weights, biases))
    if split_item < _JOINED:
        return products
    require(len({product.shape[1:] for product in products}) == 1, "the products differ in width")
    return [np.concatenate(products)]


@aclnn("GroupedMatmul", "tensors " * 7 + "ints int outs")
def grouped_matmul_of_listed_ends(
    xs: list[Values], weights: list[Values], biases: list[Values], *rest: Values
) -> list[Values]:
    *quantisation, ends, split_item = rest
    if any(quantisation):
        raise NotEmulated("quantisation")
    return _grouped_products(xs, weights, biases, ends or (), split_item)


_GROUPED = "tensors " * 8 + "tensor tensors tensors tensors int int int int"


@aclnn("GroupedMatmulV4", f"{_GROUPED} outs tensors tensors")
@aclnn("GroupedMatmulV5", f"{_GROUPED} ints outs tensors tensors")
def grouped_matmul(
    xs: list[Values], weights: list[Values], biases: list[Values], *rest: Values
) -> list[Values]:
    quantisation, groups = rest[:5], rest[5]
    split_item, group_type, list_type, activation = rest[9:13]
    if any(quantisation) or activation or list_type not in (_ENDS, _SIZES):
        raise NotEmulated("quantisation")
    require(groups is None or groups.ndim == 1, "the list of groups is no vector")
    ends = () if groups is None else groups.cumsum() if list_type == _SIZES else groups
    if group_type != _BY_DEPTH:
        return _grouped_products(xs, weights, biases, ends, split_item)
    if len(weights) > 1 or biases or split_item < _JOINED:
        raise NotEmulated("lists or a bias for groups along the depth")
    require(xs[0].shape[1:] == weights[0].shape[:1], "x and weight differ in depth")
    pairs = zip(_cut(xs[0], ends, 1), _cut(weights[0], ends, 0), strict=True)
    return [np.stack([_product(x, weight, None) for x, weight in pairs])]
