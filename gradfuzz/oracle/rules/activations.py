"""Fused activation kernels, each in its numerically stable form."""

from math import pi, sqrt
from typing import Any

import numpy as np

from gradfuzz.model.dtypes import Array
from gradfuzz.oracle import functions as fn
from gradfuzz.oracle.approx import STEP, Approx, Number, compare, kept_in_fp32, lift
from gradfuzz.oracle.elementary import distributed, exp, maximum, where
from gradfuzz.oracle.lossy import in_any_order, or_textbook
from gradfuzz.oracle.rules.masks import masked
from gradfuzz.oracle.rules.primitives import clamp
from gradfuzz.oracle.rules.table import EXACT, rule

rule("relu", roundings=EXACT)(lambda x: maximum(x, 0))
rule("silu")(lambda x: x * fn.sigmoid(x))
rule("sigmoid_backward")(lambda grad, y: grad * (1 - y) * y)
rule("tanh_backward")(lambda grad, y: grad * (1 - y * y))
rule("_log_softmax")(lambda x, dim, half_to_float: fn.log_softmax(x, dim))


@rule("_softmax")
def _softmax(x: Approx, dim: int, half_to_float: bool) -> Approx:
    powers = exp(fn.shifted_by_max(x, dim)[0])
    return powers / powers.sum(dim, keepdims=True)


@rule("_softmax_backward_data")
def _softmax_backward(grad: Approx, y: Approx, dim: int, input_dtype: Any) -> Approx:
    weighted = grad * y
    result = y * (grad - weighted.sum(dim, keepdims=True))
    # Kernels also compute it as y * grad - y * sum, which rounds more and turns Inf into NaN.
    finite = np.isfinite(result.value)
    rounding = np.where(finite, np.abs(weighted.value) * (2 * STEP), 0)
    return Approx(np.where(finite, result.value, np.nan), result.errors + rounding)


@rule("_log_softmax_backward_data")
def _log_softmax_backward(grad: Approx, y: Approx, dim: int, input_dtype: Any) -> Approx:
    given, p = Approx(grad.value), exp(y)
    result = given - p * given.sum(dim, keepdims=True)
    if grad.error is None:
        return result
    # An element's own error enters twice, and cancels as its probability nears 1. Counting it twice
    # would hide a cross entropy that rounds that probability.
    others = np.sum(grad.error, dim if y.shape else None, keepdims=True) - grad.error
    carried = grad.error * (np.abs(1 - p.value) + p.errors) + others * (p.value + p.errors)
    settled = ~np.isfinite(result.value) & np.isfinite(others)
    return Approx(result.value, result.errors + np.where(settled, 0, carried))


def _halves(x: Approx, dim: int) -> tuple[Approx, Approx]:
    before, half = (slice(None),) * (dim % len(x.shape)), x.shape[dim] // 2
    return x[(*before, slice(half))], x[(*before, slice(half, None))]


@rule("glu")
def _glu(x: Approx, dim: int = -1) -> Approx:
    value, gate = _halves(x, dim)
    return value * fn.sigmoid(gate)


@rule("glu_backward")
def _glu_backward(grad: Approx, x: Approx, dim: int) -> Approx:
    value, gate = _halves(x, dim)
    opening = fn.sigmoid(gate)
    parts = (opening * grad, distributed(in_any_order(1 - opening, opening, value, grad)))
    return Approx(
        np.concatenate([part.value for part in parts], dim),
        np.concatenate([part.errors for part in parts], dim),
    )


@rule("silu_backward")
def _silu_backward(grad: Approx, x: Approx) -> Approx:
    opening = fn.sigmoid(x)
    return grad * opening * (1 + x * (1 - opening))


def _gelu_tanh(x: Approx) -> Approx:
    return fn.tanh(sqrt(2 / pi) * (x + 0.044715 * (x * x * x)))


@rule("gelu")
def _gelu(x: Approx, approximate: str = "none") -> Approx:
    return (
        0.5
        * x
        * (1 + (_gelu_tanh(x) if approximate == "tanh" else fn.polynomial_erf(x * sqrt(0.5))))
    )


@rule("gelu_backward")
def _gelu_backward(grad: Approx, x: Approx, approximate: str = "none") -> Approx:
    if approximate == "tanh":
        curve = _gelu_tanh(x)
        density = 0.5 * (1 - curve * curve) * sqrt(2 / pi) * (1 + 3 * 0.044715 * (x * x))
    else:
        curve = fn.polynomial_erf(x * sqrt(0.5))
        density = exp(-0.5 * (x * x)) * sqrt(0.5 / pi)
    return grad * (0.5 * (1 + curve) + x * density)


@rule("log_sigmoid_forward")
def _log_sigmoid(x: Approx) -> tuple[Approx, Approx]:
    return -fn.softplus(-x), exp(-abs(x))


@rule("log_sigmoid_backward")
def _log_sigmoid_backward(grad: Approx, x: Approx, tail: Approx) -> Approx:
    # The forward kernel hands exp(-|x|) on in the storage dtype.
    slope = where(x.value < 0, 1, tail) / (1 + tail)
    return grad * or_textbook(slope, lambda: fn.sigmoid_of_minus(x))


def _is_cut_off(x: Approx, threshold: Number) -> Array:
    """NaN is not, on any of PyTorch's code paths. They differ for hardtanh and elu."""
    return compare(np.less_equal, x, kept_in_fp32(threshold), either_at_nan=False)


def _is_positive(x: Approx) -> Array:
    return compare(np.greater, x, 0, either_at_nan=False)


@rule("threshold", roundings=EXACT)
def _threshold(x: Approx, threshold: Number, value: Number) -> Approx:
    return where(_is_cut_off(x, threshold), value, x)


@rule("threshold_backward", roundings=EXACT)
def _threshold_backward(grad: Approx, x: Approx, threshold: Number) -> Approx:
    is_relu = lift(threshold).value == 0
    return where(_is_cut_off(x, threshold), masked(grad, "relu") if is_relu else 0, grad)


@rule("hardtanh", roundings=EXACT)
def _hardtanh(x: Approx, min_val: Number = -1, max_val: Number = 1) -> Approx:
    return clamp(x, min_val, max_val)


@rule("hardtanh_backward", roundings=EXACT)
def _hardtanh_backward(grad: Approx, x: Approx, min_val: Number, max_val: Number) -> Approx:
    is_clamped = (x <= kept_in_fp32(min_val)) | (x >= kept_in_fp32(max_val))
    return where(is_clamped, masked(grad, "hardtanh"), grad)


@rule("leaky_relu", "_prelu_kernel")
def _leaky_relu(x: Approx, negative_slope: Number = 0.01) -> Approx:
    return where(_is_positive(x), x, x * negative_slope)


@rule("leaky_relu_backward")
def _leaky_relu_backward(grad: Approx, x: Approx, slope: Number, is_result: bool) -> Approx:
    return where(_is_positive(x), grad, grad * slope)


@rule("_prelu_kernel_backward")
def _prelu_backward(grad: Approx, x: Approx, weight: Approx) -> tuple[Approx, Approx]:
    positive = _is_positive(x)
    return where(positive, grad, grad * weight), where(positive, 0, grad * x)


def _rrelu_slope(lower: Number, upper: Number, training: bool) -> Approx:
    lower, upper = lift(lower), lift(upper)
    if training and lower.value != upper.value:
        raise NotImplementedError("with random slopes")
    return (lower + upper) * 0.5


@rule("rrelu_with_noise")
def _rrelu(
    x: Approx, noise: Any, lower: Number = 1 / 8, upper: Number = 1 / 3, training: bool = False
) -> Approx:
    return _leaky_relu(x, _rrelu_slope(lower, upper, training))


@rule("rrelu_with_noise_backward")
def _rrelu_backward(
    grad: Approx, x: Approx, noise: Any, lower: Number, upper: Number, training: bool, result: bool
) -> Approx:
    slope = _rrelu_slope(lower, upper, training)
    # In training, the slope at NaN is 1 or the drawn one, by how the noise was kept.
    return where(x > 0 if training else _is_positive(x), grad, grad * slope)


@rule("elu")
def _elu(x: Approx, alpha: Number = 1, scale: Number = 1, input_scale: Number = 1) -> Approx:
    return where(x > 0, x * scale, fn.expm1(x * input_scale) * alpha * scale)


@rule("celu")
def _celu(x: Approx, alpha: Number = 1) -> Approx:
    return _elu(x, alpha, 1, 1 / lift(alpha))


@rule("elu_backward")
def _elu_backward(
    grad: Approx, alpha: Number, scale: Number, input_scale: Number, is_result: bool, x: Approx
) -> Approx:
    floor = lift(alpha) * scale
    slope_factors = (x + floor,) if is_result else (exp(x * input_scale), floor)
    negative: Array = x <= 0
    return where(negative, in_any_order(*slope_factors, input_scale, grad), grad * scale)


@rule("hardshrink", roundings=EXACT)
def _hardshrink(x: Approx, lambd: Number = 0.5) -> Approx:
    return where(abs(x) <= lambd, 0, x)


@rule("softshrink")
def _softshrink(x: Approx, lambd: Number = 0.5) -> Approx:
    return where(abs(x) <= lambd, 0, x - lift(lambd) * np.sign(x.value))


@rule("hardshrink_backward", "softshrink_backward", roundings=EXACT)
def _shrink_backward(grad: Approx, x: Approx, lambd: Number) -> Approx:
    """PyTorch's kernels round `lambd` to the dtype, as those of hardtanh do not."""
    return where(abs(x) <= lambd, 0, grad)
