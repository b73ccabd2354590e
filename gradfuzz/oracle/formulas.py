"""The wrong formulas that some kernels follow, for the `formula` key of a known issue.

Each takes the place of an op's reference, and so gets a bound in the same way.
"""

from typing import Any, NamedTuple

import numpy as np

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


def _expanded(input: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The kernel rounds each element of a gradient, and autograd then sums the broadcast ones."""
    whole = input.expand(shape)
    if input.requires_grad and input.shape != shape:
        whole.register_hook(as_written)  # type: ignore[no-untyped-call]
    return whole


def _broadcast(*inputs: Tensor) -> list[Tensor]:
    shape = np.broadcast_shapes(*(input.shape for input in inputs))
    return [_expanded(input, shape) for input in inputs]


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


def _stored(step: Tensor) -> Tensor:
    """The result of a kernel of its own. Within a formula only a cast is rounded."""
    return step.float().to(step.dtype)


def _product_in_steps(
    input: Tensor, left: Tensor, right: Tensor, /, beta: float = 1, alpha: float = 1
) -> Tensor:
    """The left factor is scaled before the product. Only its output means anything."""
    product = _stored(_stored(left * alpha) @ right)
    if product.dim() == 3:
        product = _stored(product.sum(0))
    return product + _stored(input * beta)


def _matmul_batch_by_batch(left: Tensor, right: Tensor, /) -> Tensor:
    if min(left.dim(), right.dim()) < 3:
        return left @ right
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    return _expanded(left, batch + left.shape[-2:]) @ _expanded(right, batch + right.shape[-2:])


def _rmatmul_batch_by_batch(right: Tensor, left: Tensor, /) -> Tensor:
    return _matmul_batch_by_batch(left, right)


def _kthvalue_in_fp16(input: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    values, indices = input.half().kthvalue(**options)
    return values.to(input.dtype), indices


def _dropout_without_mask(grad_output: Tensor, mask: Tensor, scale: float) -> Tensor:
    return grad_output * scale


def _bce_gradient_in_target_dtype(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    alias = input.view_as(input)
    if alias.requires_grad:
        alias.register_hook(lambda gradient: gradient.to(target.dtype).to(input.dtype))  # type: ignore[no-untyped-call]
    return F.binary_cross_entropy_with_logits(
        alias, target, weight, reduction=reduction, pos_weight=pos_weight
    )


def _with_transposed_gradient(function: Function) -> Function:
    def formula(matrix: Tensor, /) -> Any:
        alias = matrix.view_as(matrix)
        if alias.requires_grad:
            alias.register_hook(lambda gradient: gradient.mT)  # type: ignore[no-untyped-call]
        return function(alias)

    return formula


FORMULAS = {
    "bce-gradient-in-target-dtype": Formula(
        _bce_gradient_in_target_dtype, ("binary_cross_entropy_with_logits",)
    ),
    "det-transposed": Formula(_with_transposed_gradient(torch.det), ("det", "linalg_det")),
    "logdet-transposed": Formula(_with_transposed_gradient(torch.logdet), ("logdet",)),
    "slogdet-transposed": Formula(
        _with_transposed_gradient(torch.slogdet), ("slogdet", "linalg_slogdet")
    ),
    "product-in-steps": Formula(
        _product_in_steps, ("addmm", "addmm_", "addmv", "addmv_", "addbmm", "addbmm_")
    ),
    "matmul-batch-by-batch": Formula(_matmul_batch_by_batch, ("matmul",)),
    "rmatmul-batch-by-batch": Formula(_rmatmul_batch_by_batch, ("__rmatmul__",)),
    "kthvalue-in-fp16": Formula(_kthvalue_in_fp16, ("kthvalue",)),
    "dropout-without-mask": Formula(_dropout_without_mask, ("native_dropout_backward",)),
    "conv1d-without-bias": Formula(_conv1d_without_bias, ("conv1d",)),
    "attention-without-sink": Formula(_attention_without_sink, ("npu_fusion_attention",)),
    "rrelu-passes-zero": Formula(_rrelu_passes_zero, ("rrelu",)),
    "l1-nan-is-below": Formula(_l1_nan_is_below, ("l1_loss", "smooth_l1_loss")),
    "smooth-l1-wider-beta": Formula(_smooth_l1_wider_beta, ("smooth_l1_loss",)),
    "soft-margin-plain-exp": Formula(_soft_margin_plain_exp, ("soft_margin_loss",)),
}
