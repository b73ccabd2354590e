"""Gated linear units: one half of the input times an activation of the other."""

import numpy as np

from gradfuzz.emulator.errors import require
from gradfuzz.emulator.kernels.common import Values, axis_of, expect_shape, sigmoid, wide
from gradfuzz.emulator.kernels.smooth import gelu, gelu_slope
from gradfuzz.emulator.registry import aclnn, aclop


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


@aclnn("GeGluV3", "tensor int int bool out out")
def geglu(x: Values, dim: int, approximate: int, activate_left: bool) -> tuple[Values, Values]:
    left, right = halves(x, dim)
    gate, value = (left, right) if activate_left else (right, left)
    activated = gelu(gate, approximate)
    return value * activated, activated


@aclnn("GeGluV3Backward", "tensor tensor tensor int int bool out")
def geglu_backward(
    grad: Values, x: Values, activated: Values, dim: int, approximate: int, activate_left: bool
) -> Values:
    left, right = halves(x, dim)
    gate, value = (left, right) if activate_left else (right, left)
    expect_shape(grad, value.shape, "gradient")
    expect_shape(activated, value.shape, "saved activation")
    gate_grad = grad * value * gelu_slope(gate, approximate)
    value_grad = grad * wide(activated)
    parts = [gate_grad, value_grad] if activate_left else [value_grad, gate_grad]
    return np.concatenate(parts, dim)
