"""Average and max pooling, plain and adaptive."""

from collections.abc import Callable
from typing import Any

from gradfuzz.emulator.errors import require
from gradfuzz.emulator.rows import aten, row
from gradfuzz.model.pytorch import Tensor, torch

# The kernel size, stride and padding, ceil_mode, count_include_pad, and the divisor.
_AVERAGE = "ints ints ints bool bool int"
# The kernel size, stride, padding and dilation, and ceil_mode.
_MAX = "ints ints ints ints bool"
_MASK_BLOCK, _MASK_BYTES_PER_BLOCK = 16, 32


def _average(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The last argument is the divisor, where 0 stands for none."""
    return lambda *arguments: function(*arguments[:-1], arguments[-1] or None)


row("AvgPool2d", f"tensor {_AVERAGE} _byte out", _average(aten.avg_pool2d))
row("AvgPool3d", f"tensor {_AVERAGE} out", _average(aten.avg_pool3d))
row("AvgPool2dBackward", f"tensor tensor {_AVERAGE} _byte out", _average(aten.avg_pool2d_backward))
row("AvgPool3dBackward", f"tensor tensor {_AVERAGE} out", _average(aten.avg_pool3d_backward))
row("AdaptiveAvgPool2d", "tensor ints out", aten._adaptive_avg_pool2d)
row("AdaptiveAvgPool3d", "tensor ints out", aten._adaptive_avg_pool3d)
row("AdaptiveAvgPool2dBackward", "tensor tensor out", aten._adaptive_avg_pool2d_backward)
row("AdaptiveAvgPool3dBackward", "tensor tensor out", aten._adaptive_avg_pool3d_backward)


def _to_maxima(pooled_dims: int) -> Callable[..., Tensor]:
    """The backward of max pooling. PyTorch's own would not check the indices."""

    def backward(grad: Tensor, x: Tensor, indices: Tensor) -> Tensor:
        require(indices.shape == grad.shape, "the indices and the gradient differ in shape")
        planes = torch.zeros_like(x).flatten(-pooled_dims)
        planes.scatter_add_(-1, indices.long().flatten(-pooled_dims), grad.flatten(-pooled_dims))
        return planes.reshape(x.shape)

    return backward


_MAX_BACKWARD = "tensor tensor tensor _ints _ints _ints _ints _bool out"

row("MaxPool2dWithIndices", f"tensor {_MAX} out out", aten.max_pool2d_with_indices)
row("MaxPool3dWithArgmax", f"tensor {_MAX} out out", aten.max_pool3d_with_indices)
row("MaxPool2dWithIndicesBackward", _MAX_BACKWARD, _to_maxima(2))
row("MaxPool3dWithArgmaxBackward", _MAX_BACKWARD, _to_maxima(3))
row("AdaptiveMaxPool2d", "tensor ints out out", aten.adaptive_max_pool2d)
row("AdaptiveMaxPool3d", "tensor ints out out", aten.adaptive_max_pool3d)
row("AdaptiveMaxPool2dBackward", "tensor tensor tensor out", _to_maxima(2))
row("AdaptiveMaxPool3dBackward", "tensor tensor tensor out", _to_maxima(3))


def _mask_shape(pooled: Tensor, kernel: list[int]) -> tuple[int, ...]:
    *planes, height, width = pooled.shape
    blocks = -(-height * width // _MASK_BLOCK) + 1
    return (*planes, kernel[0] * kernel[-1], blocks * _MASK_BYTES_PER_BLOCK)


def _max_pool_with_mask(x: Tensor, kernel: list[int], *options: Any) -> tuple[Tensor, Tensor]:
    """What the mask holds is CANN's own affair. Here it is zeros, and the backward pools again."""
    pooled, _ = aten.max_pool2d_with_indices(x, kernel, *options)
    return pooled, torch.zeros(_mask_shape(pooled, kernel), dtype=torch.int8)


def _max_pool_with_mask_backward(
    grad: Tensor, x: Tensor, mask: Tensor, kernel: list[int], *options: Any
) -> Tensor:
    pooled, indices = aten.max_pool2d_with_indices(x, kernel, *options)
    require(mask.shape == _mask_shape(pooled, kernel), "the mask does not fit the windows")
    return _to_maxima(2)(grad, x, indices)


row("MaxPool2dWithMask", f"tensor {_MAX} out out", _max_pool_with_mask)
row("MaxPool2dWithMaskBackward", f"tensor tensor tensor {_MAX} out", _max_pool_with_mask_backward)
