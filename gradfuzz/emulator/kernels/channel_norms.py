"""Batch and group normalisation, whose weights run along the channels."""

from typing import Any

from gradfuzz.emulator.rows import aten, row
from gradfuzz.model.pytorch import Tensor

Results = tuple[Tensor | None, ...]


def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    training: bool,
    momentum: float,
    epsilon: float,
) -> Results:
    """Before the 950, the last output is the batch's variance, where PyTorch has 1 / deviation."""
    result, mean, _ = aten.native_batch_norm(
        x, weight, bias, running_mean, running_variance, training, momentum, epsilon
    )
    if not training:
        return None, None, result, None, None
    variance = x.transpose(0, 1).flatten(1).var(1, correction=0)
    return running_mean, running_variance, result, mean, variance


def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    training: bool,
    epsilon: float,
    wanted: list[bool],
) -> Any:
    saved = (mean, (variance + epsilon).rsqrt()) if training else (None, None)
    return aten.native_batch_norm_backward(
        grad, x, weight, running_mean, running_variance, *saved, training, epsilon, wanted
    )


row("BatchNorm", "tensor tensor tensor inout? inout? bool double double out out? out?", batch_norm)
row(
    "BatchNormBackward",
    "tensor tensor tensor tensor tensor tensor tensor bool double bools out? out? out?",
    batch_norm_backward,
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
