"""Interpolation, grid sampling and padding."""

from typing import Any

from gradfuzz.emulator.errors import NotEmulated
from gradfuzz.emulator.registry import Kind
from gradfuzz.emulator.rows import aclop_row, aten, row
from gradfuzz.model.pytorch import F, Tensor


def _scale_or_none(argument: Any) -> Any:
    """An upsampling's only floats are its scales, where 0 or -1 stands for none."""
    return None if isinstance(argument, float) and argument <= 0 else argument


def _upsample(name: str, options: str, function: Any) -> None:
    """`options` follow the output's size: the input's size, align_corners and the scales."""

    def kernel(*arguments: Any) -> Any:
        return function(*map(_scale_or_none, arguments))

    row(f"Upsample{name}", f"tensor ints {options} out", kernel)


def _by_axis(function: Any) -> Any:
    """Resizes the last axis twice, as PyTorch's antialiasing is wrong for a result of width 1."""

    def resize(x: Tensor, size: list[int], align_corners: bool, *scales: float | None) -> Tensor:
        for length, scale in zip(reversed(size), reversed(scales), strict=True):
            x = function(x.contiguous(), [x.shape[-2], length], align_corners, None, scale).mT
        return x

    return resize


_1D, _2D, _3D = "double", "double double", "double double double"

_upsample("Nearest1d", "", aten.upsample_nearest1d)
_upsample("Nearest1dV2", "float", aten.upsample_nearest1d)
_upsample("Nearest2d", "", aten.upsample_nearest2d)
_upsample("Nearest2dV2", "float float", aten.upsample_nearest2d)
_upsample("Nearest3d", _3D, aten.upsample_nearest3d)
_upsample("NearestExact1d", _1D, aten._upsample_nearest_exact1d)
_upsample("NearestExact2d", _2D, aten._upsample_nearest_exact2d)
_upsample("NearestExact3d", _3D, aten._upsample_nearest_exact3d)
_upsample("Linear1d", f"bool {_1D}", aten.upsample_linear1d)
_upsample("Bilinear2d", f"bool {_2D}", aten.upsample_bilinear2d)
_upsample("Bilinear2dAA", f"bool {_2D}", _by_axis(aten._upsample_bilinear2d_aa))
_upsample("Bicubic2d", f"bool {_2D}", aten.upsample_bicubic2d)
_upsample("Bicubic2dAA", f"bool {_2D}", _by_axis(aten._upsample_bicubic2d_aa))
_upsample("Trilinear3d", f"bool {_3D}", aten.upsample_trilinear3d)

_upsample("Nearest1dBackward", f"ints {_1D}", aten.upsample_nearest1d_backward)
_upsample("Nearest2dBackward", f"ints {_2D}", aten.upsample_nearest2d_backward)
_upsample("Nearest3dBackward", f"ints {_3D}", aten.upsample_nearest3d_backward)
_upsample("NearestExact1dBackward", f"ints {_1D}", aten._upsample_nearest_exact1d_backward)
_upsample("NearestExact2dBackward", f"ints {_2D}", aten._upsample_nearest_exact2d_backward)
_upsample("NearestExact3dBackward", f"ints {_3D}", aten._upsample_nearest_exact3d_backward)
_upsample("Linear1dBackward", f"ints bool {_1D}", aten.upsample_linear1d_backward)
_upsample("Bilinear2dBackward", f"ints bool {_2D}", aten.upsample_bilinear2d_backward)
_upsample("Bilinear2dBackwardV2", f"ints bool {_2D}", aten.upsample_bilinear2d_backward)
_upsample("Bilinear2dAABackward", f"ints bool {_2D}", aten._upsample_bilinear2d_aa_backward)
_upsample("Bicubic2dBackward", f"ints bool {_2D}", aten.upsample_bicubic2d_backward)
_upsample("Bicubic2dAAGrad", f"ints bool {_2D}", aten._upsample_bicubic2d_aa_backward)
_upsample("Trilinear3dBackward", f"ints bool {_3D}", aten.upsample_trilinear3d_backward)

_SAMPLE = "tensor tensor int int bool out"
_SAMPLE_BACKWARD = "tensor tensor tensor int int bool bools out? out?"

row("AffineGrid", "tensor ints bool out", aten.affine_grid_generator)
row("GridSampler2D", _SAMPLE, aten.grid_sampler_2d)
row("GridSampler3D", _SAMPLE, aten.grid_sampler_3d)
row("GridSampler2DBackward", _SAMPLE_BACKWARD, aten.grid_sampler_2d_backward)
row("GridSampler3DBackward", _SAMPLE_BACKWARD, aten.grid_sampler_3d_backward)

_PAD = "tensor ints out"
_PAD_BACKWARD = "tensor tensor ints out"

row("ConstantPadNd", "tensor ints scalar out", aten.constant_pad_nd, Kind.MOVE)
row("ReflectionPad1d", _PAD, aten.reflection_pad1d, Kind.MOVE)
row("ReflectionPad2d", _PAD, aten.reflection_pad2d, Kind.MOVE)
row("ReflectionPad3d", _PAD, aten.reflection_pad3d, Kind.MOVE)
row("ReplicationPad1d", _PAD, aten.replication_pad1d, Kind.MOVE)
row("ReplicationPad2d", _PAD, aten.replication_pad2d, Kind.MOVE)
row("ReplicationPad3d", _PAD, aten.replication_pad3d, Kind.MOVE)
row("ReflectionPad1dBackward", _PAD_BACKWARD, aten.reflection_pad1d_backward)
row("ReflectionPad2dBackward", _PAD_BACKWARD, aten.reflection_pad2d_backward)
row("ReflectionPad3dBackward", _PAD_BACKWARD, aten.reflection_pad3d_backward)
row("ReplicationPad1dBackward", _PAD_BACKWARD, aten.replication_pad1d_backward)
row("ReplicationPad2dBackward", _PAD_BACKWARD, aten.replication_pad2d_backward)
row("ReplicationPad3dBackward", _PAD_BACKWARD, aten.replication_pad3d_backward)


def _pad_aclop(
    x: Tensor, pads: Tensor, value: Tensor | None = None, *, mode: str, paddings_contiguous: bool
) -> Tensor:
    """`pads` has a pair for each axis, from the first on."""
    if mode != "constant" or not paddings_contiguous:
        raise NotEmulated(f"the mode {mode}")
    from_the_last = pads.reshape(-1, 2).flip(0).flatten().tolist()
    return F.pad(x, from_the_last, value=0 if value is None else value.item())


aclop_row("PadV3", _pad_aclop, Kind.MOVE)
