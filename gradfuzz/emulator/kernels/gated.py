"""Gated linear units: one half of the input times an activation of the other."""

import functools
import math

import numpy as np
from numpy.polynomial import Chebyshev

from gradfuzz.emulator.errors import require
from gradfuzz.emulator.kernels.common import Values, axis_of, expect_shape, sigmoid, wide
from gradfuzz.emulator.registry import aclnn, aclop

_GELU_TANH_SCALE = math.sqrt(2 / math.pi)
_GELU_TANH_CUBIC = 0.044715
_ERFC_UNDERFLOW = 26.0


def halves(x: Values, dim: int) -> list[Values]:
    axis = axis_of(dim, x.ndim)
    require(x.ndim and x.shape[axis] % 2 == 0, f"dim {dim} of shape {x.shape} cannot be halved")
    return list(np.split(wide(x), 2, axis))


@aclnn("Glu", "tensor int out")
@aclop("GLU")
def glu(x: Values, dim: int) -> Values:
    value, gate = halves(x, dim)
    return value * sigmoid(gate)


@aclnn("GluBackward", "tensor tensor int out")
@aclop("GLUGrad")
def glu_backward(grad: Values, x: Values, dim: int) -> Values:
    value, gate = halves(x, dim)
    expect_shape(grad, value.shape, "gradient")
    value_grad = grad * sigmoid(gate)
    return np.concatenate([value_grad, value_grad * sigmoid(-gate) * value], dim)


@aclnn("SwiGlu", "tensor int out")
def swiglu(x: Values, dim: int) -> Values:
    gate, value = halves(x, dim)
    return gate * sigmoid(gate) * value


@aclnn("SwiGluGrad", "tensor tensor int out")
def swiglu_backward(grad: Values, x: Values, dim: int) -> Values:
    gate, value = halves(x, dim)
    expect_shape(grad, value.shape, "gradient")
    opened = grad * sigmoid(gate)
    return np.concatenate([opened * value * (1 + gate * sigmoid(-gate)), opened * gate], dim)


@functools.cache
def _scaled_erfc() -> Chebyshev:
    """NumPy lacks erfc. erfc(z) exp(z^2) is smooth in t = 2 / (2 + z), so interpolate that."""

    def exact(points: Values) -> Values:
        return np.array([math.erfc(z) * math.exp(z * z) for z in 2 / points - 2])

    return Chebyshev.interpolate(exact, 16, domain=[2 / (2 + _ERFC_UNDERFLOW), 1])


def _normal_cdf(x: Values) -> Values:
    z = np.abs(x) / math.sqrt(2)
    tail = _scaled_erfc()(2 / (2 + np.minimum(z, _ERFC_UNDERFLOW))) * np.exp(-z * z) / 2
    return np.where(x < 0, tail, 1 - tail)


def _gelu_logit(x: Values) -> Values:
    """The tanh form, written as a sigmoid to keep its accuracy in the left tail."""
    return 2 * _GELU_TANH_SCALE * x * (1 + _GELU_TANH_CUBIC * x * x)


def _gelu(x: Values, approximate: int) -> Values:
    return x * (sigmoid(_gelu_logit(x)) if approximate else _normal_cdf(x))


def _gelu_slope(x: Values, approximate: int) -> Values:
    if not approximate:
        return _normal_cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    logit = _gelu_logit(x)
    logit_slope = 2 * _GELU_TANH_SCALE * (1 + 3 * _GELU_TANH_CUBIC * x * x)
    return sigmoid(logit) * (1 + x * sigmoid(-logit) * logit_slope)


@aclnn("GeGluV3", "tensor int int bool out out")
def geglu(x: Values, dim: int, approximate: int, activate_left: bool) -> tuple[Values, Values]:
    left, right = halves(x, dim)
    gate, value = (left, right) if activate_left else (right, left)
    activated = _gelu(gate, approximate)
    return value * activated, activated


@aclnn("GeGluV3Backward", "tensor tensor tensor int int bool out")
def geglu_backward(
    grad: Values, x: Values, activated: Values, dim: int, approximate: int, activate_left: bool
) -> Values:
    left, right = halves(x, dim)
    gate, value = (left, right) if activate_left else (right, left)
    expect_shape(grad, value.shape, "gradient")
    expect_shape(activated, value.shape, "saved activation")
    gate_grad = grad * value * _gelu_slope(gate, approximate)
    value_grad = grad * wide(activated)
    parts = [gate_grad, value_grad] if activate_left else [value_grad, gate_grad]
    return np.concatenate(parts, dim)
