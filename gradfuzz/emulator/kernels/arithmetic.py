"""The arithmetic that autograd formulas use most, and that other kernels build on.

A single operation is already correctly rounded, so these stay in the operands' precision.
"""

import numpy as np

from gradfuzz.emulator.kernels.common import (
    Values,
    joint_shape,
    like,
    log_sigmoid,
    sigmoid,
    wide,
)
from gradfuzz.emulator.registry import aclnn, aclop


def _scaled(x: Values, alpha: Values) -> Values:
    if np.all(alpha == 1):
        return x
    return (wide(x) if np.result_type(x, alpha).kind == "f" else x) * alpha


@aclnn("Add", "tensor tensor scalar out", inplace=True)
@aclnn("Adds", "tensor scalar scalar out", inplace=True)
@aclnn("AddV3", "scalar tensor scalar out")
@aclop("Add")
@aclop("AxpyV2")
def add(x: Values, y: Values, alpha: Values = 1) -> Values:
    joint_shape(x, y)
    return x + _scaled(y, alpha)


@aclnn("Sub", "tensor tensor scalar out", inplace=True)
@aclnn("Subs", "tensor scalar scalar out", inplace=True)
@aclop("Sub")
def subtract(x: Values, y: Values, alpha: Values = 1) -> Values:
    joint_shape(x, y)
    return x - _scaled(y, alpha)


@aclnn("Rsub", "tensor tensor scalar out")
@aclnn("Rsubs", "tensor scalar scalar out")
def subtract_from(x: Values, y: Values, alpha: Values) -> Values:
    return subtract(y, x, alpha)


@aclnn("Mul", "tensor tensor out", inplace=True)
@aclnn("Muls", "tensor scalar out", inplace=True)
@aclop("Mul")
def multiply(x: Values, y: Values) -> Values:
    joint_shape(x, y)
    return x * y


@aclnn("Div", "tensor tensor out", inplace=True)
@aclnn("Divs", "tensor scalar out", inplace=True)
@aclop("RealDiv")
def divide(x: Values, y: Values) -> Values:
    joint_shape(x, y)
    return np.true_divide(x, y)


@aclnn("PowTensorScalar", "tensor scalar out", inplace=True)
@aclnn("PowTensorTensor", "tensor tensor out", inplace=True)
@aclnn("PowScalarTensor", "scalar tensor out")
@aclop("Pow")
def power(x: Values, exponent: Values) -> Values:
    joint_shape(x, exponent)
    return np.power(wide(x), exponent)


@aclnn("Clamp", "tensor scalar scalar out")
@aclnn("ClampMin", "tensor scalar out")
@aclnn("ClampTensor", "tensor tensor tensor out")
@aclnn("ClampMinTensor", "tensor tensor out", inplace=True)
@aclnn("Hardtanh", "tensor scalar scalar out", inplace=True)
@aclop("ClipByValue")
@aclop("ClipByValueV2")
def clamp(x: Values, low: Values, high: Values = None) -> Values:
    joint_shape(x, low, high)
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


@aclnn("ClampMax", "tensor scalar out", inplace=True)
@aclnn("ClampMaxTensor", "tensor tensor out", inplace=True)
def clamp_max(x: Values, high: Values) -> Values:
    return clamp(x, None, high)


@aclnn("Log", "tensor out", inplace=True)
@aclop("Log")
def log(x: Values, *, base: float = -1, scale: float = 1, shift: float = 0) -> Values:
    natural = np.log(wide(x) * scale + shift)
    return natural if base == -1 else natural / np.log(base)


@aclnn("Logit", "tensor double out")
def logit(x: Values, eps: float) -> Values:
    x = wide(x if eps < 0 else clamp(x, eps, 1 - eps))
    return np.log(x / (1 - x))


@aclnn("LogitGrad", "tensor tensor double out")
def logit_backward(x: Values, grad: Values, eps: float) -> Values:
    margin = max(eps, 0)
    inside = (x >= like(margin, x)) & (x <= like(1 - margin, x))
    return np.where(inside, divide(grad, wide(x) * (1 - wide(x))), np.nan if eps < 0 else 0.0)


@aclnn("LogSigmoidForward", "tensor out out")
def log_sigmoid_forward(x: Values) -> tuple[Values, None]:
    """The second output is scratch space that the backward kernel does not need."""
    return log_sigmoid(x), None


aclop("LogSigmoid")(log_sigmoid)


@aclnn("LogSigmoidBackward", "tensor tensor tensor out")
@aclop("LogSigmoidGrad")
def log_sigmoid_backward(grad: Values, x: Values, _buffer: Values = None) -> Values:
    return multiply(grad, sigmoid(-x))
