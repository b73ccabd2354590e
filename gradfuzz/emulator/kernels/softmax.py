"""softmax, log_softmax and the scaled, masked variant."""

import numpy as np

from gradfuzz.emulator.errors import NotEmulated
from gradfuzz.emulator.kernels.common import Values, axis_of, expand, expect_shape, wide
from gradfuzz.emulator.layouts import Shape
from gradfuzz.emulator.registry import aclnn, aclop

# CANN masks with a finite logit, so a fully masked row comes out uniform.
_MASKED_LOGIT = -10000.0

Dims = int | list[int]


def _axes(x: Values, dims: Dims) -> Shape:
    axes = tuple(axis_of(dim, x.ndim) for dim in (dims if isinstance(dims, list) else [dims]))
    return axes if x.ndim else ()


def _shifted(x: Values, axes: Shape) -> Values:
    x = wide(x)
    return x - x.max(axes, keepdims=True, initial=-np.inf)


@aclnn("Softmax", "tensor int out")
@aclop("SoftmaxV2")
def softmax(x: Values, axes: Dims) -> Values:
    over = _axes(x, axes)
    weights = np.exp(_shifted(x, over))
    return weights / weights.sum(over, keepdims=True)


@aclnn("LogSoftmax", "tensor int out")
@aclop("LogSoftmaxV2")
def log_softmax(x: Values, axes: Dims) -> Values:
    over = _axes(x, axes)
    shifted = _shifted(x, over)
    return shifted - np.log(np.exp(shifted).sum(over, keepdims=True))


@aclnn("SoftmaxBackward", "tensor tensor int out")
def softmax_backward(grad: Values, output: Values, dims: Dims) -> Values:
    expect_shape(grad, output.shape, "gradient")
    grad = wide(grad)
    return output * (grad - (grad * output).sum(_axes(output, dims), keepdims=True))


@aclop("SoftmaxGrad")
def softmax_backward_aclop(output: Values, grad: Values, *, axes: Dims) -> Values:
    return softmax_backward(grad, output, axes)


@aclnn("LogSoftmaxBackward", "tensor tensor int out")
@aclop("LogSoftmaxGrad")
def log_softmax_backward(grad: Values, output: Values, axis: Dims) -> Values:
    expect_shape(grad, output.shape, "gradient")
    grad = wide(grad)
    return grad - np.exp(wide(output)) * grad.sum(_axes(output, axis), keepdims=True)


def _mask_for(x: Values, mask: Values, fixed_triu_mask: bool) -> Values:
    if fixed_triu_mask:
        raise NotEmulated("fixed_triu_mask")
    return expand(mask, x.shape)


@aclnn("ScaledMaskedSoftmax", "tensor tensor double bool out")
@aclop("ScaledMaskedSoftmax")
def scaled_masked_softmax(x: Values, mask: Values, scale: float, fixed_triu_mask: bool) -> Values:
    masked = _mask_for(x, mask, fixed_triu_mask)
    return softmax(np.where(masked, _MASKED_LOGIT, wide(x) * scale), -1)


@aclnn("ScaledMaskedSoftmaxBackward", "tensor tensor tensor double bool out")
@aclop("ScaledMaskedSoftmaxGrad")
def scaled_masked_softmax_backward(
    grad: Values, output: Values, mask: Values, scale: float, fixed_triu_mask: bool
) -> Values:
    masked = _mask_for(output, mask, fixed_triu_mask)
    return np.where(masked, 0.0, softmax_backward(grad, output, -1) * scale)
