"""Convolutions, and the unfolding of windows that stands in for them."""

from gradfuzz.emulator.rows import aten, row
from gradfuzz.model.pytorch import F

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
    lambda x, *arguments: F.conv2d(x, *arguments, groups=x.shape[1]),
)
row("ConvTbc", "tensor tensor tensor int out _byte", aten.conv_tbc)
row("ConvTbcBackward", "tensor tensor tensor tensor int _byte out out out", aten.conv_tbc_backward)

row("Im2col", "tensor ints ints ints ints out", aten.im2col)
row("Im2colBackward", "tensor ints ints ints ints ints out", aten.col2im)
row("UnfoldGrad", "tensor ints int int int out", aten.unfold_backward)
