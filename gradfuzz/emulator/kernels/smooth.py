"""The smooth relatives of relu, and their piecewise stand-ins."""

import functools
import math

import numpy as np
from numpy.polynomial import Chebyshev

from gradfuzz.emulator.errors import require
from gradfuzz.emulator.kernels.common import Values, joint_shape, like, log_sigmoid, sigmoid, wide
from gradfuzz.emulator.registry import aclnn, aclop

_GELU_TANH_SCALE = math.sqrt(2 / math.pi)
_GELU_TANH_CUBIC = 0.044715
_ERFC_UNDERFLOW = 26.0
_FAST_GELU_SCALE = 1.702

_FORWARD = "tensor out"
_BACKWARD = "tensor tensor out"


def _chain(grad: Values, slopes: Values) -> Values:
    joint_shape(grad, slopes)
    return grad * slopes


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


@aclnn("GeluV2", "tensor int out")
def gelu(x: Values, approximate: int) -> Values:
    x = wide(x)
    return x * (sigmoid(_gelu_logit(x)) if approximate else _normal_cdf(x))


def gelu_slope(x: Values, approximate: int) -> Values:
    if not approximate:
        return _normal_cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    logit = _gelu_logit(x)
    logit_slope = 2 * _GELU_TANH_SCALE * (1 + 3 * _GELU_TANH_CUBIC * x * x)
    return sigmoid(logit) * (1 + x * sigmoid(-logit) * logit_slope)


@aclnn("GeluBackwardV2", "tensor tensor string out")
def gelu_backward(grad: Values, x: Values, approximate: str) -> Values:
    require(approximate in ("none", "tanh"), f"{approximate!r} is not a form of gelu")
    return _chain(grad, gelu_slope(wide(x), approximate == "tanh"))


@aclnn("Gelu", _FORWARD)
@aclop("Gelu")
def gelu_tanh(x: Values) -> Values:
    """CANN's kernel without an option is the tanh form."""
    return gelu(x, approximate=True)


@aclnn("GeluBackward", _BACKWARD)
@aclop("GeluGrad")
def gelu_tanh_backward(grad: Values, x: Values, _unused: Values = None) -> Values:
    return gelu_backward(grad, x, "tanh")


@aclnn("Silu", _FORWARD)
@aclop("Swish")
def silu(x: Values, scale: float = 1) -> Values:
    return x * sigmoid(wide(x) * scale)


@aclnn("SiluBackward", _BACKWARD)
@aclop("SiluGrad")
def silu_backward(grad: Values, x: Values) -> Values:
    return _chain(grad, sigmoid(x) * (1 + x * sigmoid(-x)))


@aclnn("FastGelu", _FORWARD)
@aclop("FastGelu")
def fast_gelu(x: Values) -> Values:
    return silu(x, _FAST_GELU_SCALE)


@aclnn("FastGeluBackward", _BACKWARD)
@aclop("FastGeluGrad")
def fast_gelu_backward(grad: Values, x: Values) -> Values:
    return silu_backward(grad, wide(x) * _FAST_GELU_SCALE)


def _is_linear(x: Values, beta: float, threshold: float) -> Values:
    return x * like(beta, x) > like(threshold, x)


@aclnn("Softplus", "tensor scalar scalar out")
@aclop("SoftplusV2")
def softplus(x: Values, beta: float, threshold: float) -> Values:
    return np.where(_is_linear(x, beta, threshold), x, -log_sigmoid(-wide(x) * beta) / beta)


@aclnn("SoftplusBackward", "tensor tensor scalar scalar out")
@aclop("SoftplusV2Grad")
def softplus_backward(grad: Values, x: Values, beta: float, threshold: float) -> Values:
    return _chain(grad, np.where(_is_linear(x, beta, threshold), 1.0, sigmoid(wide(x) * beta)))


@aclnn("Mish", _FORWARD, inplace=True)
@aclop("Mish")
def mish(x: Values) -> Values:
    return x * np.tanh(-log_sigmoid(-x))


@aclnn("MishBackward", _BACKWARD)
@aclop("MishGrad")
def mish_backward(grad: Values, x: Values) -> Values:
    gate = np.tanh(-log_sigmoid(-x))
    return _chain(grad, gate + x * sigmoid(x) * (1 - gate * gate))


@aclnn("Hardsigmoid", _FORWARD, inplace=True)
@aclop("HardSigmoid")
def hardsigmoid(x: Values) -> Values:
    return np.clip(wide(x) + 3, 0, 6) / 6


@aclnn("HardsigmoidBackward", _BACKWARD)
@aclop("HardSigmoidGrad")
def hardsigmoid_backward(grad: Values, x: Values) -> Values:
    joint_shape(grad, x)
    return np.where(np.abs(x) < 3, wide(grad) / 6, 0.0)


@aclnn("Hardswish", _FORWARD, inplace=True)
@aclop("HardSwish")
def hardswish(x: Values) -> Values:
    return x * hardsigmoid(x)


@aclnn("HardswishBackwardV2", _BACKWARD)
def hardswish_backward(grad: Values, x: Values) -> Values:
    ramp = _chain(grad, wide(x) / 3 + 0.5)
    return np.where(x <= -3, 0.0, np.where(x < 3, ramp, grad))


@aclnn("HardswishBackward", _BACKWARD)
@aclop("HardSwishGrad")
def hardswish_backward_closed(grad: Values, x: Values) -> Values:
    """The older kernel counts both kinks as part of the ramp."""
    ramp = _chain(grad, wide(x) / 3 + 0.5)
    return np.where(np.abs(x) == 3, ramp, hardswish_backward(grad, x))
