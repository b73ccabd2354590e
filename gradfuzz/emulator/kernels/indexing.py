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
from gradfuzz.emulator.rows import aclop_row, aten, row
from gradfuzz.model.pytorch import Tensor, torch

# The scatter kernels' codes for what happens to the value that is already there.
_REPLACE, _ADD, _MULTIPLY = 0, 1, 2
_REDUCTIONS = {_ADD: "sum", _MULTIPLY: "prod", 3: "amax", 4: "amin", 5: "mean"}
_BAG_SUM, _BAG_MAX = 0, 2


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
    if index.size == 0:
        return np.empty(index.shape, x.dtype)
    x, index = np.atleast_1d(x, index)
    return x[_positions(x, dim, index)]


@aclop("GatherElements")
def gather_aclop(x: Values, index: Values, *, dim: int) -> Values:
    return gather(x, dim, index)


@aclnn("Scatter", "tensor int tensor tensor int out", inplace=True)
def scatter(x: Values, dim: int, index: Values, source: Values, reduction: int = 0) -> Values:
    if reduction not in (_REPLACE, _ADD):
        raise NotEmulated("a reduction other than a sum")
    if index.size == 0:
        return x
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


@aclop("UnsortedSegmentSum")
def segment_sum(x: Values, ids: Values, count: Values, *, check_ids: bool = False) -> Values:
    """An id that is out of range is dropped."""
    sums = np.zeros((count.item(), *x.shape[ids.ndim :]), x.dtype)
    is_kept = (ids >= 0) & (ids < len(sums))
    return _written(sums, (ids[is_kept],), x[is_kept], accumulate=True)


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


def _select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """The index may have any rank."""
    x = x if x.ndim else x.reshape(1)
    axis = axis_of(dim, x.ndim)
    chosen = x.index_select(axis, index.flatten())
    return chosen.reshape(x.shape[:axis] + index.shape + x.shape[axis + 1 :])


def _index_fill(x: Tensor, dim: int, index: Tensor | list[int], value: float) -> Tensor:
    return x.index_fill(dim, torch.as_tensor(index, dtype=torch.int64), value)


def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduction: int, include_self: bool
) -> Tensor:
    if reduction == _REPLACE:
        return x.scatter(dim, index, source)
    return x.scatter_reduce(dim, index, source, _REDUCTIONS[reduction], include_self=include_self)


def _one_hot(labels: Tensor, classes: int, on: Tensor, off: Tensor, axis: int) -> Tensor:
    matches = labels.unsqueeze(-1) == torch.arange(classes)
    return torch.where(matches, on, off).movedim(-1, axis)


def _repeat_interleave_backward(grad: Tensor, repeats: Tensor, dim: int) -> Tensor:
    shape = list(grad.shape)
    shape[dim] = len(repeats)
    return grad.new_zeros(shape).index_add(dim, torch.repeat_interleave(repeats), grad)


row("IndexSelect", "tensor int tensor out", _select, Kind.MOVE)
row("Take", "tensor tensor out", lambda x, index: x.take(index.long()), Kind.MOVE)
row("InplacePut", "inout tensor tensor bool", Tensor.put_)
row("IndexCopy", "tensor int tensor tensor out", torch.index_copy, Kind.MOVE, inplace=True)
row("IndexFill", "tensor int tensor scalar out", _index_fill, Kind.MOVE, inplace=True)
row("IndexFillTensor", "tensor int ints scalar out", _index_fill, Kind.MOVE, inplace=True)
row(
    "IndexAdd",
    "tensor int tensor tensor scalar out",
    lambda x, dim, index, source, alpha: x.index_add(dim, index, source, alpha=alpha),
)
row("InplaceMaskedScatter", "inout tensor tensor", Tensor.masked_scatter_, Kind.MOVE)
row("ScatterReduce", "tensor int tensor tensor int bool out", _scatter_reduce, inplace=True)
row("OneHot", "tensor int tensor tensor int out", _one_hot, Kind.MOVE)

row("RepeatInterleave", "tensor tensor _int out", torch.repeat_interleave, Kind.MOVE)
row("RepeatInterleaveInt", "tensor int _int out", torch.repeat_interleave, Kind.MOVE)
row("RepeatInterleaveWithDim", "tensor tensor int _int out", torch.repeat_interleave, Kind.MOVE)
row("RepeatInterleaveIntWithDim", "tensor int int _int out", torch.repeat_interleave, Kind.MOVE)
row("RepeatInterleaveTensor", "tensor _int out", torch.repeat_interleave, Kind.MOVE)
row("RepeatInterleaveGrad", "tensor tensor int out", _repeat_interleave_backward)

row("Embedding", "tensor tensor out", aten.embedding, Kind.MOVE)
row("EmbeddingRenorm", "inout tensor double double", aten.embedding_renorm_)


def _embedding_backward(grad: Tensor, index: Tensor, rows: int, *options: Values) -> Values:
    # PyTorch's function does not check this.
    expect_indices(index.numpy(), rows)
    return aten.embedding_dense_backward(grad, index, rows, *options)


row("EmbeddingDenseBackward", "tensor tensor int int bool out", _embedding_backward)
aclop_row(
    "EmbeddingDenseGrad",
    lambda grad, index, num_weights, padding_idx, scale_grad_by_freq: _embedding_backward(
        grad, index, num_weights, padding_idx, scale_grad_by_freq
    ),
)
aclop_row("GatherV2", lambda x, index, dim, batch_dims: _select(x, int(dim), index), Kind.MOVE)
aclop_row("GatherV2D", lambda x, index, axis: _select(x, axis, index), Kind.MOVE)


def _embedding_bag(
    table: Tensor,
    index: Tensor,
    offsets: Tensor,
    mode: int,
    weights: Tensor | None,
    has_last_offset: bool,
    padding_row: int,
) -> tuple[Tensor, Tensor | None, Tensor, Tensor | None]:
    """The sums, each index's bag, the bags' sizes, and where the maxima lie."""
    result, _, _, maxima = aten._embedding_bag(
        table, index, offsets, False, mode, False, weights, has_last_offset, padding_row
    )
    starts = offsets[: len(result)]
    bags = torch.bucketize(torch.arange(len(index)), starts, right=True) - 1
    sizes = bags[index != padding_row].bincount(minlength=len(result))
    # For a plain sum, the host leaves no room for the bags.
    is_plain_sum = mode == _BAG_SUM and padding_row < 0
    return result, None if is_plain_sum else bags, sizes, maxima if mode == _BAG_MAX else None


row(
    "EmbeddingBag",
    "tensor tensor tensor _bool int _bool tensor bool int out out out out",
    _embedding_bag,
)
