"""Argument checks and formulas shared between kernel families."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradfuzz.emulator.errors import InconsistentCall, require
from gradfuzz.emulator.layouts import Shape

# An array, or the NumPy scalar that arithmetic on rank-0 arrays yields. NumPy's type stubs
# lose track of both after a few operations.
Values = Any


def wide(x: Values) -> Values:
    """float64, so that a formula of several steps is rounded once, when it is stored."""
    return np.asarray(x, dtype=np.float64)


def like(scalar: float, x: Values) -> Values:
    """A scalar at the precision of `x`, which decides on which side of a kink `x` lies."""
    return x.dtype.type(scalar) if x.dtype.kind == "f" else scalar


def joint_shape(*operands: Values) -> Shape:
    """The shape the operands broadcast to; absent ones are skipped."""
    shapes = [np.shape(operand) for operand in operands if operand is not None]
    if len(set(shapes)) == 1:
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise InconsistentCall(f"shapes {', '.join(map(str, shapes))} do not broadcast") from None


def expand(x: Values, shape: Sequence[int]) -> Values:
    if np.shape(x) == tuple(shape):
        return x
    try:
        return np.broadcast_to(x, shape)
    except ValueError:
        raise InconsistentCall(
            f"shape {np.shape(x)} does not broadcast to {tuple(shape)}"
        ) from None


def expect_shape(x: Values, shape: Sequence[int], role: str) -> None:
    if x.shape != tuple(shape):
        raise InconsistentCall(f"the {role} has shape {x.shape}, not {tuple(shape)}")


def expect_indices(indices: Values, limit: int) -> None:
    require(indices.dtype.kind in "iu", "the indices are not integers")
    if indices.size and (indices.min() < 0 or indices.max() >= limit):
        stray = indices[(indices < 0) | (indices >= limit)][0]
        raise InconsistentCall(f"index {stray} is out of range for size {limit}")


def axis_of(dim: int, rank: int) -> int:
    """A non-negative axis. As in PyTorch, rank 0 accepts the dims of rank 1."""
    rank = max(rank, 1)
    require(-rank <= dim < rank, f"dim {dim} is out of range for rank {rank}")
    return int(dim) % rank


def sum_to_shape(x: Values, shape: Shape) -> Values:
    """Undo the broadcasting of an operand of `shape` in its gradient."""
    aligned = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(aligned) if size != x.shape[axis])
    return x.sum(axes, dtype=np.float64).reshape(shape) if axes else x.reshape(shape)


def divisor(shape: Shape, reduction: str) -> float:
    """What a reduction divides the sum of losses of this shape by."""
    if reduction == "mean":
        return float(np.prod(shape))
    if reduction == "batchmean":
        return float(shape[0]) if shape else 1.0
    require(reduction in ("none", "sum"), f"{reduction!r} is not a reduction")
    return 1.0


def reduce_loss(losses: Values, reduction: str) -> Values:
    if reduction == "none":
        return losses
    return np.sum(losses, dtype=np.float64) / divisor(np.shape(losses), reduction)


def sign(x: Values) -> Values:
    """Unlike NumPy's, PyTorch's sign of NaN is 0."""
    return (x > 0).astype(np.int8) - (x < 0).astype(np.int8)


def sigmoid(x: Values) -> Values:
    return 1 / (1 + np.exp(-wide(x)))


def log_sigmoid(x: Values) -> Values:
    x = wide(x)
    return np.minimum(x, 0) - np.log1p(np.exp(-np.abs(x)))


def xlogy(x: Values, y: Values) -> Values:
    return np.where((x == 0) & ~np.isnan(y), 0.0, x * np.log(wide(y)))
