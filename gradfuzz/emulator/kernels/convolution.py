"""Convolutions, and the unfolding of windows that stands in for them."""

from typing import Any

from gradfuzz.emulator.errors import NotEmulated
from gradfuzz.emulator.rows import aclop_row, aten, row
from gradfuzz.model.pytorch import F, Tensor, torch

_GRADIENTS: Any = torch.nn.grad  # type: ignore[attr-defined]
# The stride, padding and dilation, whether it is transposed, the output's padding, and the groups.
_GEOMETRY = "ints ints ints bool ints int"

row("Convolution", f"tensor tensor tensor {_GEOMETRY} out _byte", aten.convolution)
row(
    "ConvolutionBackward",
    f"tensor tensor tensor ints {_GEOMETRY} bools _byte out? out? out?",
    aten.convolution_backward,
)
row(
    "ConvDepthwise2d",
    "tensor tensor _ints tensor ints ints ints out _byte",
    lambda x, *arguments: aten.conv2d(x, *arguments, x.shape[1]),
)
row("ConvTbc", "tensor tensor tensor int out _byte", aten.conv_tbc)
row("ConvTbcBackward", "tensor tensor tensor tensor int _byte out out out", aten.conv_tbc_backward)

row("Im2col", "tensor ints ints ints ints out", aten.im2col)
row("Im2colBackward", "tensor ints ints ints ints ints out", aten.col2im)
row("UnfoldGrad", "tensor ints int int int out", aten.unfold_backward)


def _geometry(
    strides: list[int], pads: list[int], dilations: list[int], groups: int, data_format: str
) -> dict[str, Any]:
    """The aclop kernels' attributes as PyTorch's. They have a stride for all four axes."""
    if data_format != "NCHW" or pads[::2] != pads[1::2]:
        raise NotEmulated("uneven padding, or channels that come last")
    return {
        "stride": strides[2:],
        "padding": pads[::2],
        "dilation": dilations[2:],
        "groups": groups,
    }


def _conv2d(x: Tensor, weight: Tensor, bias: Tensor | None = None, **attributes: Any) -> Tensor:
    return F.conv2d(x, weight, bias, **_geometry(**attributes))


def _conv2d_transposed(
    _shape: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None, **attributes: Any
) -> Tensor:
    extra = attributes.pop("output_padding")[2:]
    return F.conv_transpose2d(x, weight, bias, output_padding=extra, **_geometry(**attributes))


def _conv2d_input_gradient(shape: Tensor, weight: Tensor, grad: Tensor, **attributes: Any) -> Any:
    return _GRADIENTS.conv2d_input(shape.tolist(), weight, grad, **_geometry(**attributes))


def _conv2d_weight_gradient(x: Tensor, shape: Tensor, grad: Tensor, **attributes: Any) -> Any:
    return _GRADIENTS.conv2d_weight(x, shape.tolist(), grad, **_geometry(**attributes))


aclop_row("Conv2D", _conv2d)
aclop_row("Conv2DTranspose", _conv2d_transposed)
aclop_row("Conv2DBackpropInput", _conv2d_input_gradient)
aclop_row("Conv2DBackpropFilter", _conv2d_weight_gradient)
