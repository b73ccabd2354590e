"""Batch and group normalisation, whose weights run along the channels."""

from typing import Any

from gradfuzz.emulator.rows import aten, row
from gradfuzz.model.pytorch import Tensor


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    training: bool,
    *options: float,
) -> tuple[Tensor | None, ...]:
    result, mean, rstd = aten.native_batch_norm(
        x, weight, bias, running_mean, running_variance, training, *options
    )
    if not training:
        return None, None, result, None, None
    return running_mean, running_variance, result, mean, rstd


def _batch_norm_backward(grad: Tensor, x: Tensor, *others: Any) -> Any:
    if not x.shape[1]:
        # There is nothing to write, and PyTorch's function would divide by the number of channels.
        return None, None, None
    return aten.native_batch_norm_backward(grad, x, *others)


batch_norm = row(
    "BatchNorm", "tensor tensor tensor inout? inout? bool double double out out? out?", _batch_norm
)
batch_norm_backward = row(
    "BatchNormBackward",
    "tensor tensor tensor tensor tensor tensor tensor bool double bools out? out? out?",
    _batch_norm_backward,
)


def _group_norm_backward(
    grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, *sizes: Any
) -> Any:
    """`sizes` are the batch, the channels, a channel's size and the groups; then what is wanted."""
    weight = x.new_ones(sizes[1]) if weight is None else weight
    return aten.native_group_norm_backward(grad, x, mean, rstd, weight, *sizes)


row("GroupNorm", "tensor tensor tensor int int int int double out out out", aten.native_group_norm)
row(
    "GroupNormBackward",
    "tensor tensor tensor tensor tensor int int int int bools out? out? out?",
    _group_norm_backward,
)
