"""Sums, means, extremes and truth tests over some or all dims."""

import math

import numpy as np

from gradfuzz.emulator.errors import require
from gradfuzz.emulator.kernels.common import Values, axis_of
from gradfuzz.emulator.layouts import Shape
from gradfuzz.emulator.registry import aclnn, aclop


def _axes(x: Values, dims: Values) -> Shape:
    """No dims means all of them."""
    if dims is None or np.size(dims) == 0 or x.ndim == 0:
        return tuple(range(x.ndim))
    axes = tuple(axis_of(dim, x.ndim) for dim in np.ravel(dims))
    require(len(set(axes)) == len(axes), "a dim is repeated")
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


@aclnn("Max", "tensor out")
@aclop("ReduceMax")
def largest(x: Values, dims: Values = None, keep_dims: bool = False) -> Values:
    require(x.size, "the input is empty")
    return x.max(_axes(x, dims), keepdims=keep_dims)


@aclnn("Min", "tensor out")
@aclop("ReduceMin")
def smallest(x: Values, dims: Values = None, keep_dims: bool = False) -> Values:
    require(x.size, "the input is empty")
    return x.min(_axes(x, dims), keepdims=keep_dims)


@aclnn("All", "tensor ints bool out")
@aclop("ReduceAll")
def all_true(x: Values, dims: Values, keep_dims: bool) -> Values:
    return x.all(_axes(x, dims), keepdims=keep_dims)


@aclnn("Any", "tensor ints bool out")
@aclop("ReduceAny")
def any_true(x: Values, dims: Values, keep_dims: bool) -> Values:
    return x.any(_axes(x, dims), keepdims=keep_dims)
