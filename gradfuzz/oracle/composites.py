"""Aten ops without a fitting decomposition, written as the kernels that they consist of.

Each step here is a tracked op, so its result may be rounded to the storage dtype.
"""

from collections.abc import Callable
from typing import Any

from gradfuzz.model.pytorch import Tensor, torch


def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """For some strides, `linear` stores the product before it adds the bias."""
    product = a @ b if alpha == 1 else a @ b * alpha
    return product.add(bias, alpha=beta) if beta else product


def _scatter_number(x: Tensor, dim: int, index: Tensor, value: float, **options: Any) -> Tensor:
    return x.scatter(dim, index, x.new_full(index.shape, value), **options)


def _scatter_reducing(x: Tensor, dim: int, index: Tensor, source: Tensor, *, reduce: str) -> Tensor:
    if reduce == "add":
        return x.scatter_add(dim, index, source)
    return x.scatter_reduce(dim, index, source, "prod")


def _glu_jvp(result: Tensor, x: Tensor, tangent: Tensor, dim: int) -> Tensor:
    opening = x.chunk(2, dim)[1].sigmoid()
    value_tangent, gate_tangent = tangent.chunk(2, dim)
    return value_tangent * opening + result * (gate_tangent - opening * gate_tangent)


def _glu_backward_jvp(
    result: Tensor, grad: Tensor, x: Tensor, grad_tangent: Tensor, tangent: Tensor, dim: int
) -> Tensor:
    (value, gate), (value_tangent, gate_tangent) = x.chunk(2, dim), tangent.chunk(2, dim)
    opening, value_grad = gate.sigmoid(), result.chunk(2, dim)[0]
    opened, closing = value * opening, gate_tangent - gate_tangent * opening
    first = grad_tangent * opening + value_grad * closing
    rest = value_tangent - value_tangent * opening - opened * closing
    return torch.cat([first, first * (value - opened) + value_grad * rest], dim)


def _shared_by_heads(x: Tensor, query: Tensor) -> Tensor:
    """Keys or values in fp32, with each head repeated for its group of query heads."""
    return x.float()[:, torch.arange(query.shape[1]) // (query.shape[1] // x.shape[1])]


def _attention_weights(
    query: Tensor, key: Tensor, is_causal: bool, mask: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """The softmax of the scores, with zeros for a row that is all masked, and its log-sum."""
    scores = query.float() @ _shared_by_heads(key, query).mT * scale
    if is_causal:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        scores = scores.masked_fill(later, -torch.inf)
    if mask is not None:
        scores = scores + mask.float()
    empty = (scores == -torch.inf).all(-1, keepdim=True)
    return scores.softmax(-1).masked_fill(empty, 0), scores.logsumexp(-1)


def _flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Scores stay in fp32. What enters a matrix product is rounded first, as matrix units need."""
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    weights, log_sum = _attention_weights(query, key, is_causal, attn_mask, scale)
    result = weights.to(query.dtype).float() @ _shared_by_heads(value, query)
    return result.to(query.dtype), log_sum


def _flash_attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    log_sum: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    def stored(x: Tensor) -> Tensor:
        return x.to(query.dtype).float()

    def by_group(x: Tensor) -> Tensor:
        return torch.unflatten(x, 1, (key.shape[1], -1)).sum(2).to(query.dtype)

    scale = query.shape[-1] ** -0.5 if scale is None else scale
    weights, _ = _attention_weights(query, key, is_causal, attn_mask, scale)
    pulls = grad.float() @ _shared_by_heads(value, query).mT
    slopes = stored(weights * (pulls - (grad.float() * result.float()).sum(-1, keepdim=True)))
    return (
        (slopes @ _shared_by_heads(key, query) * scale).to(query.dtype),
        by_group(slopes.mT @ query.float() * scale),
        by_group(stored(weights).mT @ grad.float()),
    )


COMPOSITES: dict[str, Callable[..., Any]] = {
    "addmm": _addmm,
    "scatter.value": _scatter_number,
    "scatter.value_reduce": _scatter_number,
    "scatter.reduce": _scatter_reducing,
    "glu_jvp": _glu_jvp,
    "glu_backward_jvp": _glu_backward_jvp,
    "_scaled_dot_product_flash_attention_for_cpu": _flash_attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _flash_attention_backward,
}
