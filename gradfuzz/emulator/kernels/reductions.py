"""Sums, scans, moments, norms, extremes and truth tests over some or all dims."""

import math

import numpy as np

from gradfuzz.emulator.errors import require
from gradfuzz.emulator.kernels.common import Values, axis_of, wide
from gradfuzz.emulator.layouts import Shape
from gradfuzz.emulator.registry import Kind, aclnn, aclop
from gradfuzz.emulator.rows import aten, row
from gradfuzz.model.pytorch import Tensor, torch


def _axes(x: Values, dims: Values) -> Shape:
    """No dims means all of them."""
    if dims is None or np.size(dims) == 0 or x.ndim == 0:
        return tuple(range(x.ndim))
    axes = tuple(axis_of(dim, x.ndim) for dim in np.ravel(dims))
    require(len(set(axes)) == len(axes), "a dim is repeated")
    return axes


def _filled_axes(x: Values, dims: Values) -> Shape:
    axes = _axes(x, dims)
    require(all(x.shape[axis] for axis in axes), "the input is empty")
    return axes


@aclnn("ReduceSum", "tensor ints bool dtype out")
@aclop("ReduceSum")
def total(x: Values, dims: Values, keep_dims: bool, _dtype: int | None = None) -> Values:
    accumulator = np.float64 if x.dtype.kind == "f" else np.int64
    return x.sum(_axes(x, dims), dtype=accumulator, keepdims=keep_dims)


@aclnn("Mean", "tensor ints bool dtype out")
@aclop("ReduceMean")
def mean(x: Values, dims: Values, keep_dims: bool, _dtype: int | None = None) -> Values:
    count = math.prod(x.shape[axis] for axis in _axes(x, dims))
    return np.true_divide(total(x, dims, keep_dims), count)


@aclnn("Amax", "tensor ints bool out")
@aclnn("Max", "tensor out")
@aclop("ReduceMax")
def largest(x: Values, dims: Values = None, keep_dims: bool = False) -> Values:
    return x.max(_filled_axes(x, dims), keepdims=keep_dims)


@aclnn("Amin", "tensor ints bool out")
@aclnn("Min", "tensor out")
@aclop("ReduceMin")
def smallest(x: Values, dims: Values = None, keep_dims: bool = False) -> Values:
    return x.min(_filled_axes(x, dims), keepdims=keep_dims)


@aclnn("All", "tensor ints bool out")
@aclop("ReduceAll")
def all_true(x: Values, dims: Values, keep_dims: bool) -> Values:
    return x.all(_axes(x, dims), keepdims=keep_dims)


@aclnn("Any", "tensor ints bool out")
@aclop("ReduceAny")
def any_true(x: Values, dims: Values, keep_dims: bool) -> Values:
    return x.any(_axes(x, dims), keepdims=keep_dims)


@aclnn("Equal", "tensor tensor out", Kind.MOVE)
def all_equal(x: Values, y: Values) -> Values:
    return np.array_equal(x, y)


@aclnn("LinalgVectorNorm", "tensor scalar ints bool dtype out")
@aclnn("Norm", "tensor scalar ints bool out")
def vector_norm(
    x: Values, order: float, dims: Values, keep_dims: bool, _dtype: int | None = None
) -> Values:
    magnitudes, axes = np.abs(wide(x)), _axes(x, dims)
    if order == 0:
        return (magnitudes != 0).sum(axes, keepdims=keep_dims)
    if math.isinf(order):
        return (largest if order > 0 else smallest)(magnitudes, dims, keep_dims)
    return (magnitudes**order).sum(axes, keepdims=keep_dims) ** (1 / order)


def _variance(
    x: Tensor, dims: list[int], correction: int, keep_dims: bool
) -> tuple[Tensor, Tensor]:
    return torch.var_mean(x, dims or None, correction=correction, keepdim=keep_dims)


def _deviation(
    x: Tensor, dims: list[int], correction: int, keep_dims: bool
) -> tuple[Tensor, Tensor]:
    return torch.std_mean(x, dims or None, correction=correction, keepdim=keep_dims)


def _extremes(x: Tensor, dims: Values = (), keep_dims: bool = False) -> tuple[Tensor, Tensor]:
    return x.amin(dims, keep_dims), x.amax(dims, keep_dims)


_MOMENT = "tensor ints int bool out"

row("VarMean", f"{_MOMENT} out", _variance)
row("VarCorrection", _MOMENT, lambda *arguments: _variance(*arguments)[0])
row("StdMeanCorrection", f"{_MOMENT} out", _deviation)
row("Std", _MOMENT, lambda *arguments: _deviation(*arguments)[0])
row("Aminmax", "tensor ints bool out out", _extremes)
row("AminmaxAll", "tensor out out", _extremes)
row("AminmaxDim", "tensor int bool out out", _extremes)
row("Cumprod", "tensor scalar _dtype out", torch.cumprod)
row("InplaceCumprod", "inout scalar", torch.cumprod)
row("Cumsum", "tensor int _dtype out", torch.cumsum)
row("LogSumExp", "tensor ints bool out", torch.logsumexp)
row("Prod", "tensor _dtype out", torch.prod)
row("ProdDim", "tensor int bool _dtype out", torch.prod)
row("ReduceNansum", "tensor ints bool _dtype out", aten.nansum)
row("Renorm", "tensor scalar int scalar out", torch.renorm, inplace=True)
