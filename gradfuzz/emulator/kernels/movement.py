"""Copies, casts, fills and the kernels that materialise views."""

import math
from functools import partial

import numpy as np

from gradfuzz.emulator import dtypes, layouts
from gradfuzz.emulator.errors import InconsistentCall, NotEmulated, require
from gradfuzz.emulator.kernels.common import Values, axis_of, expand
from gradfuzz.emulator.operands import Operand
from gradfuzz.emulator.registry import Kind, aclnn, aclop
from gradfuzz.emulator.rows import aclop_row, aten, row
from gradfuzz.model.pytorch import Tensor, torch


def _converted(elements: Values, source: Operand, out: Operand) -> Values:
    """Elements of `source` in the dtype of `out`; bit for bit when the two agree."""
    if source.dtype is out.dtype:
        return elements
    values = dtypes.decode(elements, source.dtype)
    if out.saturates:
        values = np.where(np.isfinite(values), dtypes.saturate(values, out.dtype), values)
    return dtypes.encode(values, out.dtype)


def _integers(operand: Operand) -> list[int]:
    return [int(value) for value in operand.read().ravel()]


def _strided(operand: Operand, sizes: Operand, strides: Operand, offset: Operand) -> Values:
    """Only this window may be touched: the rest of the claimed buffer may not exist."""
    require(
        operand.format in layouts.BASE_FORMATS,
        f"strides cannot address a tensor in format {operand.format}",
    )
    return operand.window(_integers(sizes), _integers(strides), _integers(offset)[0])


@aclop("Identity", Kind.RAW)
def identity(source: Operand, out: Operand) -> None:
    """Format casts arrive as an Identity whose two descs differ."""
    if out.format not in layouts.BASE_FORMATS and 0 not in out.shape:
        # A cast converts whole storages, even when the output desc gives the shape of a view.
        out.shape = source.shape
    out.store(_converted(source.elements(), source, out))


@aclop("Cast", Kind.RAW)
def cast_aclop(source: Operand, out: Operand, *, dst_type: int) -> None:
    cast(source, dst_type, out)


@aclnn("Cast", "tensor dtype out", Kind.RAW)
def cast(source: Operand, dtype: int, out: Operand) -> None:
    require(dtype == out.dtype_code, f"the output has dtype {out.dtype_code}, not {dtype}")
    out.store(_converted(source.elements(), source, out))


@aclnn("InplaceCopy", "out tensor", Kind.RAW)
def copy(source: Operand, out: Operand) -> None:
    out.store(expand(_converted(source.elements(), source, out), out.shape))


@aclop("AsStrided", Kind.RAW)
def as_strided(
    source: Operand, sizes: Operand, strides: Operand, offset: Operand, out: Operand
) -> None:
    out.store(_converted(_strided(source, sizes, strides, offset), source, out))


@aclop("ViewCopy", Kind.RAW)
def view_copy(
    _destination: Operand,
    sizes: Operand,
    strides: Operand,
    offset: Operand,
    source: Operand,
    source_sizes: Operand,
    source_strides: Operand,
    source_offset: Operand,
    out: Operand,
) -> None:
    window = _strided(out, sizes, strides, offset)
    elements = _strided(source, source_sizes, source_strides, source_offset)
    if elements.size != window.size:
        raise InconsistentCall(f"cannot copy shape {elements.shape} to shape {window.shape}")
    window[...] = _converted(elements, source, out).reshape(window.shape)


@aclnn("InplaceFillScalar", "out scalar", Kind.RAW)
def fill(value: Values, out: Operand) -> None:
    out.store(expand(dtypes.encode(np.asarray(value), out.dtype), out.shape))


@aclnn("InplaceFillTensor", "out tensor", Kind.RAW)
def fill_from_tensor(value: Operand, out: Operand) -> None:
    require(math.prod(value.shape) == 1, f"the fill value has shape {value.shape}")
    fill(value.read().reshape(()), out)


@aclnn("InplaceZero", "out", Kind.RAW)
def fill_zeros(out: Operand) -> None:
    fill(0, out)


@aclnn("InplaceOne", "out", Kind.RAW)
def fill_ones(out: Operand) -> None:
    fill(1, out)


@aclop("Fill", Kind.MOVE)
def full(shape: Values, value: Values) -> Values:
    return expand(value, shape.tolist())


@aclnn("Arange", "scalar scalar scalar out", Kind.MOVE)
def arange(start: float, end: float, step: float) -> Values:
    require(step != 0, "the step is zero")
    return np.arange(start, end, step)


@aclnn("Range", "scalar scalar scalar out", Kind.MOVE)
def closed_range(start: float, end: float, step: float) -> Values:
    require(step != 0, "the step is zero")
    return start + step * np.arange((end - start) // step + 1)


@aclop("ZerosLike", Kind.RAW)
def zeros_like(x: Operand, out: Operand) -> None:
    out.write(expand(np.zeros((), out.dtype.stored_as), x.shape))


@aclop("OnesLike", Kind.RAW)
def ones_like(x: Operand, out: Operand) -> None:
    out.write(expand(np.ones((), out.dtype.stored_as), x.shape))


@aclop("BroadcastTo", Kind.MOVE)
def broadcast_to(x: Values, shape: Values) -> Values:
    return expand(x, shape.tolist())


@aclop("Transpose", Kind.MOVE)
def transpose(x: Values, permutation: Values) -> Values:
    axes = [axis_of(dim, x.ndim) for dim in permutation]
    require(sorted(axes) == list(range(x.ndim)), f"{axes} does not permute shape {x.shape}")
    return x.transpose(axes)


@aclop("Slice", Kind.MOVE)
def slice_block(x: Values, offsets: Values, sizes: Values) -> Values:
    require(len(offsets) == len(sizes) == x.ndim, f"the slice does not have rank {x.ndim}")
    ends = np.where(sizes == -1, x.shape, offsets + sizes)
    if not np.all((offsets >= 0) & (offsets <= ends) & (ends <= x.shape)):
        raise InconsistentCall(f"{offsets.tolist()} to {ends.tolist()} leaves shape {x.shape}")
    return x[tuple(map(slice, offsets, ends))]


@aclop("StridedSlice", Kind.MOVE)
def strided_slice(
    x: Values, begins: Values, ends: Values, steps: Values, shrink_axis_mask: int, **masks: int
) -> Values:
    if any(masks.values()):
        raise NotEmulated("a mask other than shrink_axis_mask")
    require(len(begins) == len(ends) == len(steps) <= x.ndim, f"the slice exceeds rank {x.ndim}")
    require(steps.all(), "a step is zero")
    index: list[Values] = list(map(slice, begins, ends, steps))
    for axis, begin in enumerate(begins):
        if shrink_axis_mask >> axis & 1:
            require(-x.shape[axis] <= begin < x.shape[axis], f"index {begin} is out of range")
            index[axis] = begin
    return x[tuple(index)]


@aclnn("Cat", "tensors int out", Kind.MOVE)
def concatenate(parts: list[Values], dim: int) -> Values:
    # PyTorch lets an empty vector join tensors of any rank.
    parts = [part for part in parts if part.shape != (0,)] or parts
    axis = axis_of(dim, parts[0].ndim)
    others = {(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}
    require(len(others) == 1, f"the inputs differ outside dim {axis}")
    return np.concatenate(parts, axis)


@aclop("ConcatD", Kind.MOVE)
def concatenate_aclop(*parts: Values, N: int, concat_dim: int) -> Values:
    require(len(parts) == N, f"{len(parts)} inputs were announced as {N}")
    require(parts, "there is nothing to join")
    return concatenate(list(parts), concat_dim)


@aclnn("Stack", "tensors int out", Kind.MOVE)
def stack(parts: list[Values], dim: int) -> Values:
    require(len({part.shape for part in parts}) == 1, "the inputs differ in shape")
    return np.stack(parts, axis_of(dim, parts[0].ndim + 1))


@aclop("Pack", Kind.MOVE)
def stack_aclop(*parts: Values, N: int, axis: int) -> Values:
    require(len(parts) == N, f"{len(parts)} inputs were announced as {N}")
    return stack(list(parts), axis)


row("ChannelShuffle", "tensor int out", torch.channel_shuffle, Kind.MOVE)
row("Eye", "int int out", torch.eye, Kind.MOVE)
row("Flip", "tensor ints out", torch.flip, Kind.MOVE)
row("InplaceFillDiagonal", "inout scalar bool", Tensor.fill_diagonal_, Kind.MOVE)
row("Repeat", "tensor ints out", aten.repeat, Kind.MOVE)
row("Roll", "tensor ints ints out", torch.roll, Kind.MOVE, aclop="Roll")
row("SplitWithSize", "tensor ints int outs", aten.split_with_sizes, Kind.MOVE)
row("Tril", "tensor int out", torch.tril, Kind.MOVE, aclop="Tril", inplace=True)
row("Triu", "tensor int out", torch.triu, Kind.MOVE, aclop="Triu", inplace=True)
row("Linspace", "scalar scalar int out", partial(torch.linspace, dtype=torch.float64))
row("LogSpace", "scalar scalar int double out", partial(torch.logspace, dtype=torch.float64))
aclop_row("ReverseV2", lambda x, dims: x.flip(dims.tolist()), Kind.MOVE)
aclop_row("Tile", lambda x, repeats: x.repeat(repeats.tolist()), Kind.MOVE)
