"""Kernels driven by indices or masks, max-unpooling among them."""

import math
from collections.abc import Sequence

import numpy as np

from gradfuzz.emulator.errors import InconsistentCall, NotEmulated, require
from gradfuzz.emulator.kernels.common import (
    Values,
    axis_of,
    expand,
    expect_indices,
    expect_shape,
    joint_shape,
    wide,
)
from gradfuzz.emulator.registry import Kind, aclnn, aclop

# The scatter kernels' codes for what happens to the value that is already there.
_REPLACE, _ADD, _MULTIPLY = 0, 1, 2


def _written(x: Values, where: tuple[Values, ...], values: Values, accumulate: bool) -> Values:
    result = wide(x).copy() if accumulate and x.dtype.kind == "f" else x.copy()
    if accumulate:
        np.add.at(result, where, values)
    else:
        result[where] = values
    return result


def _positions(x: Values, dim: int, index: Values) -> tuple[Values, ...]:
    """The elements of `x` that gather and scatter pair with those of `index`."""
    axis = axis_of(dim, x.ndim)
    if index.ndim != x.ndim or any(
        index.shape[other] > x.shape[other] for other in range(x.ndim) if other != axis
    ):
        raise InconsistentCall(f"indices of shape {index.shape} do not fit shape {x.shape}")
    expect_indices(index, x.shape[axis])
    positions = list(np.indices(index.shape, sparse=True))
    positions[axis] = index
    return tuple(positions)


@aclnn("Gather", "tensor int tensor out")
def gather(x: Values, dim: int, index: Values) -> Values:
    x, index = np.atleast_1d(x, index)
    return x[_positions(x, dim, index)]


@aclop("GatherElements")
def gather_aclop(x: Values, index: Values, *, dim: int) -> Values:
    return gather(x, dim, index)


@aclnn("Scatter", "tensor int tensor tensor int out", inplace=True)
def scatter(x: Values, dim: int, index: Values, source: Values, reduction: int = 0) -> Values:
    if reduction not in (_REPLACE, _ADD):
        raise NotEmulated("a reduction other than a sum")
    x, index, source = np.atleast_1d(x, index, source)
    if source.ndim != index.ndim or any(np.less(source.shape, index.shape)):
        raise InconsistentCall(f"indices of shape {index.shape} exceed the source {source.shape}")
    used = source[tuple(map(slice, index.shape))]
    return _written(x, _positions(x, dim, index), used, accumulate=reduction == _ADD)


@aclnn("ScatterAdd", "tensor int tensor tensor out")
def scatter_add(x: Values, dim: int, index: Values, source: Values) -> Values:
    return scatter(x, dim, index, source, _ADD)


@aclnn("ScatterValue", "tensor int tensor scalar int out", inplace=True)
def scatter_value(x: Values, dim: int, index: Values, value: float, reduction: int) -> Values:
    return scatter(x, dim, index, expand(value, index.shape), reduction)


@aclop("ScatterElements")
def scatter_aclop(
    x: Values, index: Values, source: Values, *, axis: int, reduction: str = "none"
) -> Values:
    return scatter(
        x, axis, index, source, {"none": _REPLACE, "add": _ADD}.get(reduction, _MULTIPLY)
    )


@aclnn("MaxUnpool2d", "tensor tensor ints out")
@aclnn("MaxUnpool3d", "tensor tensor ints ints ints out")
def max_unpool(
    x: Values, indices: Values, size: Sequence[int], *_stride_and_padding: int
) -> Values:
    require(x.ndim - len(size) in (1, 2), f"shape {x.shape} does not suit output size {size}")
    require(min(size) >= 0, f"the output size {size} is negative")
    expect_shape(indices, x.shape, "index tensor")
    planes = x.shape[: -len(size)]
    flat = (math.prod(planes), math.prod(x.shape[-len(size) :]))
    zeros = np.zeros((flat[0], math.prod(size)), x.dtype)
    return scatter(zeros, 1, indices.reshape(flat), x.reshape(flat)).reshape(*planes, *size)


@aclnn("SWhere", "tensor tensor tensor out", Kind.MOVE)
@aclop("Select", Kind.MOVE)
@aclop("SelectV2", Kind.MOVE)
def where(condition: Values, chosen: Values, otherwise: Values) -> Values:
    joint_shape(condition, chosen, otherwise)
    return np.where(condition, chosen, otherwise)


@aclnn("InplaceMaskedFillScalar", "inout tensor scalar", Kind.MOVE)
@aclnn("InplaceMaskedFillTensor", "inout tensor tensor", Kind.MOVE)
@aclop("MaskedFill", Kind.MOVE)
def masked_fill(x: Values, mask: Values, value: Values) -> Values:
    return where(mask, value, x)


@aclnn("MaskedSelect", "tensor tensor out", Kind.MOVE, sets_shape=True)
@aclop("MaskedSelect", Kind.MOVE, sets_shape=True)
def masked_select(x: Values, mask: Values) -> Values:
    shape = joint_shape(x, mask)
    return expand(x, shape)[expand(mask, shape).astype(bool)]


@aclnn("Nonzero", "tensor out", Kind.MOVE, sets_shape=True)
@aclop("NonZero", Kind.MOVE, sets_shape=True)
def nonzero(x: Values, transpose: bool = False) -> Values:
    positions = np.argwhere(x)
    return positions.T if transpose else positions


@aclnn("NonzeroV2", "tensor out", Kind.MOVE, sets_shape=True)
def nonzero_by_dim(x: Values) -> Values:
    return nonzero(x, transpose=True)


def _subscript(x: Values, indices: Sequence[Values]) -> tuple[Values, ...]:
    """A NumPy subscript. None stands for a dim that is taken whole."""
    subscript = tuple(slice(None) if index is None else index for index in indices)
    try:
        expand(False, x.shape)[subscript]
    except IndexError as error:
        raise InconsistentCall(str(error)) from None
    return subscript


def _gaps_as_none(indices: Sequence[Values]) -> list[Values]:
    """On the aclnn route, an empty vector among other indices marks a dim without one."""
    if all(index is not None and index.size == 0 for index in indices):
        return list(indices)
    return [None if index is None or index.shape == (0,) else index for index in indices]


@aclnn("Index", "tensor tensors out", Kind.MOVE)
def take(x: Values, indices: Sequence[Values]) -> Values:
    return x[_subscript(x, _gaps_as_none(indices))]


def _put(x: Values, indices: Sequence[Values], values: Values, accumulate: bool) -> Values:
    subscript = _subscript(x, indices)
    values = expand(values.reshape(()) if values.size == 1 else values, x[subscript].shape)
    return _written(x, subscript, values, accumulate)


@aclnn("IndexPutImpl", "inout tensors tensor bool bool", Kind.MOVE)
def put(
    x: Values, indices: Sequence[Values], values: Values, accumulate: bool, _unsafe: bool
) -> Values:
    return _put(x, _gaps_as_none(indices), values, accumulate)


@aclop("IndexPutV2", Kind.MOVE)
def put_aclop(
    x: Values, values: Values, indexed: Values, _strides: Values, *indices: Values, accumulate: bool
) -> Values:
    """`indexed` says which of the leading dims have an index."""
    require(np.count_nonzero(indexed) == len(indices), "the indices do not match their dims")
    given = iter(indices)
    return _put(x, [next(given) if flag else None for flag in indexed], values, accumulate)


@aclnn("IndexSelect", "tensor int tensor out", Kind.MOVE)
def select(x: Values, dim: int, index: Values) -> Values:
    x = np.atleast_1d(x)
    axis = axis_of(dim, x.ndim)
    expect_indices(index, x.shape[axis])
    return x.take(index, axis)


@aclnn("Embedding", "tensor tensor out", Kind.MOVE)
def embedding(table: Values, index: Values) -> Values:
    return select(table, 0, index)


@aclnn("EmbeddingDenseBackward", "tensor tensor int int bool out")
def embedding_backward(
    grad: Values, index: Values, rows: int, padding_row: int, scale_by_frequency: bool
) -> Values:
    if scale_by_frequency:
        raise NotEmulated("scale_grad_by_freq")
    expect_indices(index, rows)
    table = _put(np.zeros((rows, grad.shape[-1])), [index], grad, accumulate=True)
    table[np.arange(rows) == padding_row] = 0
    return table
