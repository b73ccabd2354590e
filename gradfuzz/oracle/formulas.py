"""The wrong formulas that some kernels follow, for the `formula` key of a known issue.

Each takes the place of an op's reference, and so gets a bound in the same way.
"""

from typing import Any, NamedTuple

from gradfuzz.model.op import Function, find_op
from gradfuzz.model.pytorch import F, Tensor, torch
from gradfuzz.oracle.reference import as_written

_ADDED_TO_BETA = 1e-6


class Formula(NamedTuple):
    function: Function
    # The ops whose arguments it takes.
    ops: tuple[str, ...]


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()


def _broadcast(*inputs: Tensor) -> list[Tensor]:
    """The kernel rounds each element of a gradient, and autograd then sums the broadcast ones."""
    shape = torch.broadcast_shapes(*(input.shape for input in inputs))  # type: ignore[no-untyped-call]
    expanded = [input.expand(shape) for input in inputs]
    for input, whole in zip(inputs, expanded, strict=True):
        if input.requires_grad and input.shape != shape:
            whole.register_hook(as_written)  # type: ignore[no-untyped-call]
    return expanded


def _rrelu_passes_zero(
    input: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Tensor:
    return input * torch.where(input < 0, (lower + upper) / 2, 1.0)


def _l1_nan_is_below(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    weight: Tensor | None = None,
    beta: float = 0.0,
) -> Tensor:
    """Only its gradients mean anything."""
    if weight is not None:
        # PyTorch computes a weighted loss without the kernel.
        return F.l1_loss(input, target, reduction=reduction, weight=weight)  # type: ignore[call-arg]
    input, target = _broadcast(input, target)
    difference = input - target
    signs = torch.where(input.isnan() | target.isnan(), -1.0, difference.sign())
    return _reduced(difference * signs.detach(), reduction)


def _smooth_l1_wider_beta(
    input: Tensor, target: Tensor, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    """Only its gradients mean anything."""
    input, target = _broadcast(input, target)
    difference = input - target
    is_near = difference.abs() < beta
    # Masked before it is squared, so that a far element's Inf does not reach the gradient.
    near = torch.where(is_near, difference, 0.0)
    parabola = near * near / (2 * (beta + _ADDED_TO_BETA))
    return _reduced(torch.where(is_near, parabola, difference.abs()), reduction)


def _soft_margin_plain_exp(input: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    return _reduced(torch.log(1 + torch.exp(-input * target)), reduction)


def _attention_without_sink(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pse: Tensor | None = None,
    atten_mask: Tensor | None = None,
    sink: Tensor | None = None,
    **options: Any,
) -> Any:
    attention = find_op("npu_fusion_attention").reference
    return attention(query, key, value, pse=pse, atten_mask=atten_mask, **options)


def _conv1d_without_bias(input: Tensor, weight: Tensor, bias: Tensor, **options: Any) -> Tensor:
    """Only its output means anything."""
    return F.conv1d(input, weight, bias * 0, **options)


FORMULAS = {
    "conv1d-without-bias": Formula(_conv1d_without_bias, ("conv1d",)),
    "attention-without-sink": Formula(_attention_without_sink, ("npu_fusion_attention",)),
    "rrelu-passes-zero": Formula(_rrelu_passes_zero, ("rrelu",)),
    "l1-nan-is-below": Formula(_l1_nan_is_below, ("l1_loss", "smooth_l1_loss")),
    "smooth-l1-wider-beta": Formula(_smooth_l1_wider_beta, ("smooth_l1_loss",)),
    "soft-margin-plain-exp": Formula(_soft_margin_plain_exp, ("soft_margin_loss",)),
}
