"""The relu family. Kinks and NaN follow CPU PyTorch."""

import numpy as np

from gradfuzz.emulator.errors import InconsistentCall, require
from gradfuzz.emulator.kernels.common import (
    Values,
    expect_shape,
    joint_shape,
    like,
    sum_to_shape,
    wide,
)
from gradfuzz.emulator.kernels.random import generator
from gradfuzz.emulator.registry import aclnn, aclop

SELU_ALPHA = 1.6732632423543772
SELU_SCALE = 1.0507009873554805


@aclnn("Relu", "tensor out", inplace=True)
@aclop("Relu")
def relu(x: Values) -> Values:
    return np.maximum(x, 0)


@aclnn("Threshold", "tensor scalar scalar out", inplace=True)
@aclop("ThresholdV2D")
def threshold_forward(x: Values, threshold: float, value: float) -> Values:
    return np.where(x <= like(threshold, x), like(value, x), x)


@aclnn("ThresholdBackward", "tensor tensor scalar out")
@aclop("ThresholdGradV2D")
@aclop("ReluGrad")
def threshold_backward(grad: Values, x: Values, threshold: float = 0) -> Values:
    joint_shape(grad, x)
    return np.where(x <= like(threshold, x), like(0, grad), grad)


@aclnn("HardtanhBackward", "tensor tensor scalar scalar out")
def hardtanh_backward(grad: Values, x: Values, low: float, high: float) -> Values:
    joint_shape(grad, x)
    return np.where((x <= like(low, x)) | (x >= like(high, x)), like(0, grad), grad)


@aclop("HardtanhGrad")
def hardtanh_backward_aclop(x: Values, grad: Values, *, min_val: float, max_val: float) -> Values:
    return hardtanh_backward(grad, x, min_val, max_val)


@aclnn("LeakyRelu", "tensor scalar out", inplace=True)
@aclop("LeakyRelu")
def leaky_relu(x: Values, negative_slope: Values) -> Values:
    return np.where(x > 0, x, x * negative_slope)


@aclnn("LeakyReluBackward", "tensor tensor scalar bool out")
@aclop("LeakyReluGrad")
def leaky_relu_backward(
    grad: Values, x: Values, negative_slope: Values, is_result: bool = False
) -> Values:
    joint_shape(grad, x)
    require(not (is_result and negative_slope < 0), "a negative slope cannot use the result")
    return np.where(x > 0, grad, grad * negative_slope)


def _channel_slopes(x: Values, weight: Values) -> Values:
    """The weight arrives flat or already aligned; either way it runs along dim 1."""
    channels = x.shape[1] if x.ndim > 1 else 1
    if weight.size not in (1, channels):
        raise InconsistentCall(f"{weight.size} weights do not suit {channels} channels")
    return weight.reshape([weight.size if axis == 1 else 1 for axis in range(x.ndim)])


@aclnn("Prelu", "tensor tensor out")
@aclop("PRelu")
def prelu(x: Values, weight: Values) -> Values:
    return leaky_relu(x, _channel_slopes(x, weight))


@aclnn("PreluBackward", "tensor tensor tensor out out")
@aclop("PReluGrad")
def prelu_backward(grad: Values, x: Values, weight: Values) -> tuple[Values, Values]:
    expect_shape(grad, x.shape, "gradient")
    slopes = _channel_slopes(x, weight)
    weight_grad = sum_to_shape(np.where(x > 0, 0.0, wide(x) * grad), slopes.shape)
    return leaky_relu_backward(grad, x, slopes), weight_grad


@aclnn("RReluWithNoise", "tensor inout scalar scalar bool int int out")
def rrelu(
    x: Values, noise: Values, lower: float, upper: float, training: bool, seed: int, offset: int
) -> tuple[Values, Values]:
    """Returns the noise and the result. The draws are NumPy's, not those of CANN's generator."""
    if not training:
        return None, leaky_relu(x, (lower + upper) / 2)
    expect_shape(noise, x.shape, "noise")
    draws = generator(seed, offset).random(x.shape)
    slopes = np.where(x <= 0, lower + (upper - lower) * draws, 1.0)
    return slopes, x * slopes


@aclnn("InplaceRReluWithNoise", "inout inout scalar scalar bool int int")
def rrelu_inplace(*arguments: Values) -> tuple[Values, Values]:
    noise, result = rrelu(*arguments)
    return result, noise


@aclnn("Elu", "tensor scalar scalar scalar out", inplace=True)
@aclop("Elu")
def elu(x: Values, alpha: float, scale: float, input_scale: float) -> Values:
    x = wide(x)
    return scale * np.where(x > 0, x, alpha * np.expm1(x * input_scale))


@aclnn("EluBackward", "tensor scalar scalar scalar bool tensor out")
def elu_backward(
    grad: Values, alpha: float, scale: float, input_scale: float, is_result: bool, saved: Values
) -> Values:
    joint_shape(grad, saved)
    require(not (is_result and alpha < 0), "a negative alpha cannot use the result")
    saved = wide(saved)
    below = saved + alpha * scale if is_result else alpha * scale * np.exp(saved * input_scale)
    return grad * np.where(saved <= 0, input_scale * below, scale)


@aclop("EluGradV2")
def elu_backward_aclop(
    grad: Values, saved: Values, *, alpha: float, scale: float, input_scale: float, is_result: bool
) -> Values:
    return elu_backward(grad, alpha, scale, input_scale, is_result, saved)


@aclnn("Celu", "tensor scalar out", inplace=True)
@aclop("CeluV2")
def celu(x: Values, alpha: float) -> Values:
    require(alpha != 0, "alpha is zero")
    return elu(x, alpha, 1, 1 / alpha)


@aclop("Selu")
def selu(x: Values) -> Values:
    return elu(x, SELU_ALPHA, SELU_SCALE, 1)


@aclop("SeluGrad")
def selu_backward(grad: Values, result: Values) -> Values:
    return elu_backward(grad, SELU_ALPHA, SELU_SCALE, 1, True, result)
