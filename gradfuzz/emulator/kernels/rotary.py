"""Rotary position embedding: x * cos + turned(x) * sin."""

import numpy as np

from gradfuzz.emulator.errors import NotEmulated, require
from gradfuzz.emulator.kernels.common import Values, expand, expect_shape, sum_to_shape, wide
from gradfuzz.emulator.registry import aclnn, aclop

_HALF, _INTERLEAVE = 0, 1


def _turned(x: Values, mode: int) -> Values:
    """Each pair (a, b) becomes (-b, a). The mode says which elements pair up."""
    if mode not in (_HALF, _INTERLEAVE):
        raise NotEmulated(f"rotary mode {mode}")
    require(x.ndim and x.shape[-1] % 2 == 0, f"the last axis of {x.shape} is not even")
    half = x.shape[-1] // 2
    pairs, axis = ((2, half), -2) if mode == _HALF else ((half, 2), -1)
    first, second = np.split(x.reshape(*x.shape[:-1], *pairs), 2, axis)
    return np.concatenate([-second, first], axis).reshape(x.shape)


def _tables(cos: Values, sin: Values, x: Values) -> tuple[Values, Values]:
    expect_shape(sin, cos.shape, "table of sines")
    return expand(wide(cos), x.shape), expand(wide(sin), x.shape)


@aclnn("RotaryPositionEmbedding", "tensor tensor tensor int out")
@aclnn("RotaryPositionEmbeddingV2", "tensor tensor tensor int tensor out")
@aclop("RotaryMul")
def rotate(x: Values, cos: Values, sin: Values, mode: int = _HALF, matrix: Values = None) -> Values:
    cos, sin = _tables(cos, sin, x)
    if matrix is None:
        return x * cos + _turned(x, mode) * sin
    expect_shape(matrix, x.shape[-1:] * 2, "rotation")
    return x * cos + wide(x) @ matrix * sin


@aclnn("RotaryPositionEmbeddingGrad", "tensor tensor tensor tensor int out out out")
def rotate_backward(
    grad: Values, cos: Values, sin: Values, x: Values, mode: int
) -> tuple[Values, Values, Values]:
    """Without `x`, the tables' gradients are left unwritten."""
    table_shape = cos.shape
    cos, sin = _tables(cos, sin, grad)
    x_grad = grad * cos - _turned(grad * sin, mode)
    if x is None:
        return x_grad, None, None
    expect_shape(grad, x.shape, "gradient")
    cos_grad, sin_grad = wide(grad) * x, wide(grad) * _turned(x, mode)
    return x_grad, sum_to_shape(cos_grad, table_shape), sum_to_shape(sin_grad, table_shape)


@aclop("RotaryMulGrad")
def rotate_backward_aclop(
    x: Values, cos: Values, sin: Values, grad: Values, *, need_backward: bool
) -> tuple[Values, Values, Values]:
    return rotate_backward(grad, cos, sin, x if need_backward else None, _HALF)
