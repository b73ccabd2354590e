"""Calls that the host lets through but that aclnn refuses, with CANN's reasons.

Each check takes the chip, then the kernel's inputs and outputs as the host described them. The
aclop kernels are closed source, so nothing is known of their limits.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from gradfuzz.emulator import dtypes
from gradfuzz.emulator.chips import Chip
from gradfuzz.emulator.errors import Refused
from gradfuzz.emulator.operands import Operand

_SWIGLU_ROW_BYTES = 64
_RMS_NORM_ROW_BYTES = 32
_UNPOOL_DTYPES = "[DT_FLOAT,DT_FLOAT16,DT_INT8,DT_UINT8,DT_INT16,DT_INT32,DT_INT64,DT_DOUBLE,]"
# By the number of pooled dims. The spelling is CANN's.
_UNPOOL_TOO_SMALL = {
    2: "The output volums are of size {}, should greater than or equal to self of size {}.",
    3: "The output dimensions are of size {}, should be greater than or equal to self of size {}.",
}


def _unpool_lists(size: Sequence[int], *stride_and_padding: Sequence[int]) -> None:
    """Only the 3-D kernel is given a stride and a padding."""
    axes = 3 if stride_and_padding else 2
    names = ("output_size", "stride", "padding")
    lists = dict(zip(names, (size, *stride_and_padding), strict=False))
    for name, entries in lists.items():
        if len(entries) != axes:
            raise Refused(f"There should be exactly {axes} elements in {name}, but got {entries}.")
    if any(step <= 0 for step in lists.get("stride", ())):
        raise Refused(f"strides should be greater than zero, but got {lists['stride']}.")


def _max_unpool(
    _chip: Chip, x: Operand, _indices: object, size: Sequence[int], *rest: object
) -> None:
    _unpool_lists(size, *(each for each in rest if isinstance(each, list)))
    if x.dtype is dtypes.BFLOAT16:
        raise Refused(
            f"Tensor self not implemented for {x.dtype.name}, "
            f"should be in dtype support list {_UNPOOL_DTYPES}."
        )
    pooled = x.shape[-len(size) :]
    if len(size) in _UNPOOL_TOO_SMALL and math.prod(size) < math.prod(pooled):
        sizes = (" x ".join(map(str, shape)) for shape in (size, pooled))
        raise Refused(_UNPOOL_TOO_SMALL[len(size)].format(*sizes))


def _max_unpool3d(chip: Chip, *arguments: Any) -> None:
    _max_unpool(chip, *arguments)
    out = arguments[-1]
    if math.prod(out.shape) and not out.elements().flags.c_contiguous:
        raise Refused("outRef must be contiguous")


def _mse_backward(_chip: Chip, grad: Operand, x: Operand, target: Operand, *_: object) -> None:
    for role, other in (("gradOutput", grad), ("target", target)):
        if other.dtype is not x.dtype:
            raise Refused(
                "Expected both tensors to have same dtype, "
                f"but found {role} {other.dtype.name} and self {x.dtype.name}."
            )


def _bce(_chip: Chip, x: Operand, target: Operand, weight: Operand | None, *_: object) -> None:
    for other in (target, weight):
        if other is not None and other.dtype is not x.dtype:
            raise Refused(
                f"Tensor self expected dtype is {other.dtype.name} but found {x.dtype.name}."
            )


def _ctc(
    _chip: Chip, _x: object, targets: Operand, _steps: object, lengths: Sequence[int], *_: object
) -> None:
    if len(targets.shape) == 1 and targets.shape[0] != sum(lengths):
        raise Refused(
            f"Target's shape expect [{sum(lengths)}], but get current shape {list(targets.shape)}."
        )


def _rms_norm(chip: Chip, x: Operand, gamma: Operand, *_: object) -> None:
    if 0 in gamma.shape:
        raise Refused("Input gamma cannot be an empty tensor")
    row_bytes = math.prod(x.shape[-1:]) * x.dtype.stored_as.itemsize
    if chip.family == "310P" and row_bytes < _RMS_NORM_ROW_BYTES:
        raise Refused("the last axis of x and gamma must be at least 32 bytes long.")


def _rms_norm_backward(chip: Chip, grad: Operand, *_: object) -> None:
    if chip.family != "950" and 0 in grad.shape:
        raise Refused("Parameter dy does not support empty tensor")


def _add_rms_norm(chip: Chip, *_: object) -> None:
    if chip.family == "910A":
        raise Refused("AddRmsNorm is not supported on this chip.")


def _swiglu(chip: Chip, x: Operand, dim: int, _out: object) -> None:
    # A row is everything from `dim` on.
    half_row_bytes = math.prod(x.shape[dim:]) // 2 * x.dtype.stored_as.itemsize
    if chip.family == "310P" and half_row_bytes % _SWIGLU_ROW_BYTES:
        raise Refused("input shape is not support Non-64B aligned")


def _swiglu_backward(chip: Chip, _grad: object, x: Operand, dim: int, out: object) -> None:
    _swiglu(chip, x, dim, out)


def _geglu_backward(chip: Chip, *arguments: object) -> None:
    *_, approximate, _activate_left, _out = arguments
    if chip.family == "310P" and not approximate:
        raise Refused("approximate only support 1(Tanh) in 310P.")


CHECKS: dict[str, Callable[..., None]] = {
    "aclnnAddRmsNorm": _add_rms_norm,
    "aclnnBinaryCrossEntropy": _bce,
    "aclnnCtcLoss": _ctc,
    "aclnnGeGluV3Backward": _geglu_backward,
    "aclnnMaxUnpool2d": _max_unpool,
    "aclnnMaxUnpool3d": _max_unpool3d,
    "aclnnMseLossBackward": _mse_backward,
    "aclnnRmsNorm": _rms_norm,
    "aclnnRmsNormGrad": _rms_norm_backward,
    "aclnnSwiGlu": _swiglu,
    "aclnnSwiGluGrad": _swiglu_backward,
}
