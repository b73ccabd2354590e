"""Layer and RMS normalisation over the trailing dims."""

import math
from collections.abc import Sequence

import numpy as np

from gradfuzz.emulator import dtypes
from gradfuzz.emulator.errors import NotEmulated, require
from gradfuzz.emulator.kernels.common import Values, expect_shape, wide
from gradfuzz.emulator.layouts import Shape
from gradfuzz.emulator.registry import aclnn, aclop

# LayerNormGrad has no attribute for epsilon. CANN picks one by the dtype.
_GRAD_EPSILON_FP32, _GRAD_EPSILON_16_BIT = 1e-12, 1e-5

_LAYER_NORM = "tensor ints tensor tensor double out out? out?"


class _Rows:
    """A tensor as rows, each of which has the shape `normalized`."""

    def __init__(self, x: Values, normalized: Sequence[int]) -> None:
        first = x.ndim - len(normalized)
        fits = first >= 0 and x.shape[first:] == tuple(normalized)
        require(fits, f"shape {x.shape} does not end in {tuple(normalized)}")
        self.shape: Shape = x.shape[first:]
        self._outer, self._inner = tuple(range(first)), tuple(range(first, x.ndim))
        self._statistic_shape = x.shape[:first] + (1,) * len(normalized)

    def mean(self, values: Values) -> Values:
        return values.sum(self._inner, keepdims=True) / np.float64(math.prod(self.shape))

    def total(self, values: Values) -> Values:
        """The sum of all rows."""
        return values.sum(self._outer)

    def statistic(self, saved: Values) -> Values:
        require(saved.size == math.prod(self._statistic_shape), "a statistic does not fit the rows")
        return wide(saved).reshape(self._statistic_shape)

    def parameter(self, values: Values, default: float) -> Values:
        if values is None:
            return default
        expect_shape(values, self.shape, "weight or bias")
        return wide(values)


def _written(statistic: Values) -> Values:
    """For no rows, the host describes a statistic by a shape of its own."""
    return statistic if statistic.size else None


def _standardise(
    x: Values, normalized: Sequence[int], weight: Values, bias: Values, epsilon: float
) -> tuple[Values, Values, Values]:
    """The result, the mean and the variance."""
    rows = _Rows(x, normalized)
    mean = rows.mean(wide(x))
    variance = rows.mean(np.square(x - mean))
    scaled = (x - mean) / np.sqrt(variance + epsilon)
    return scaled * rows.parameter(weight, 1) + rows.parameter(bias, 0), mean, variance


@aclnn("LayerNorm", _LAYER_NORM)
@aclnn("FastLayerNorm", _LAYER_NORM)
def layer_norm(
    x: Values, normalized: Sequence[int], weight: Values, bias: Values, epsilon: float
) -> tuple[Values, Values, Values]:
    result, mean, variance = _standardise(x, normalized, weight, bias, epsilon)
    return result, _written(mean), _written(1 / np.sqrt(variance + epsilon))


@aclop("LayerNorm")
def layer_norm_aclop(
    x: Values,
    weight: Values,
    bias: Values,
    *,
    begin_norm_axis: int,
    begin_params_axis: int,
    epsilon: float,
) -> tuple[Values, Values, Values]:
    """Unlike the aclnn kernel, this one saves the variance."""
    if begin_params_axis != begin_norm_axis:
        raise NotEmulated("parameters for other dims than the normalised ones")
    require(begin_norm_axis < x.ndim, f"dim {begin_norm_axis} is out of range for rank {x.ndim}")
    return _standardise(x, x.shape[begin_norm_axis:], weight, bias, epsilon)


@aclnn("LayerNormBackward", "tensor tensor ints tensor tensor tensor tensor bools out? out? out?")
def layer_norm_backward(
    grad: Values,
    x: Values,
    normalized: Sequence[int],
    mean: Values,
    rstd: Values,
    weight: Values,
    *_bias_and_mask: Values,
) -> tuple[Values, Values, Values]:
    expect_shape(grad, x.shape, "gradient")
    rows, grad = _Rows(x, normalized), wide(grad)
    rstd = rows.statistic(rstd)
    scaled = (x - rows.statistic(mean)) * rstd
    weighted = grad * rows.parameter(weight, 1)
    x_grad = rstd * (weighted - rows.mean(weighted) - scaled * rows.mean(weighted * scaled))
    return x_grad, rows.total(grad * scaled), rows.total(grad)


@aclop("LayerNormGrad", takes_dtype=True)
def layer_norm_backward_aclop(
    grad: Values, x: Values, variance: Values, mean: Values, weight: Values, dtype: dtypes.Dtype
) -> tuple[Values, Values, Values]:
    is_16_bit = dtype in (dtypes.FLOAT16, dtypes.BFLOAT16)
    epsilon = _GRAD_EPSILON_16_BIT if is_16_bit else _GRAD_EPSILON_FP32
    rstd = 1 / np.sqrt(wide(variance) + epsilon)
    return layer_norm_backward(grad, x, weight.shape, mean, rstd, weight)


@aclnn("RmsNorm", "tensor tensor double out out")
@aclop("RmsNorm")
def rms_norm(x: Values, weight: Values, epsilon: float) -> tuple[Values, Values]:
    x = wide(x)
    rstd = 1 / np.sqrt(_Rows(x, weight.shape).mean(x * x) + epsilon)
    return x * rstd * weight, _written(rstd)


@aclnn("RmsNormGrad", "tensor tensor tensor tensor out out")
@aclop("RmsNormGrad")
def rms_norm_backward(
    grad: Values, x: Values, rstd: Values, weight: Values
) -> tuple[Values, Values]:
    expect_shape(grad, x.shape, "gradient")
    rows = _Rows(x, weight.shape)
    rstd = rows.statistic(rstd)
    scaled, weighted = x * rstd, wide(grad) * weight
    return rstd * (weighted - scaled * rows.mean(weighted * scaled)), rows.total(grad * scaled)


@aclnn("AddRmsNorm", "tensor tensor tensor double out out out")
@aclop("AddRmsNorm")
def add_rms_norm(
    x: Values, residual: Values, weight: Values, epsilon: float
) -> tuple[Values, Values, Values]:
    expect_shape(residual, x.shape, "second input")
    total = wide(x) + residual
    return *rms_norm(total, weight, epsilon), total
