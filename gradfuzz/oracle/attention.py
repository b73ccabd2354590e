"""Scaled dot-product attention, with a bound that holds whichever kernel PyTorch picks for it.

Scores stay in fp32, as in flash kernels and in PyTorch's unfused one. What enters a matrix product
is rounded first, as matrix units need. Every step is a tracked op.
"""

from collections.abc import Iterator
from typing import Any

from gradfuzz.model.pytorch import Tensor, torch

# How many scores are worked out at once, unless one head has more. Each takes about 200 bytes.
_SCORES_AT_ONCE = 2**18


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout_p:
        raise NotImplementedError(
            "the bound cannot follow attention with dropout: its mask is hidden"
        )
    if enable_gqa:
        key, value = _for_each_head(key, query), _for_each_head(value, query)
    batch = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])  # type: ignore[no-untyped-call]
    scores = query.shape[-2] * key.shape[-2]
    count = max(_SCORES_AT_ONCE // max(scores, 1), 1)
    operands = (torch.split(_by_head(x, batch), count) for x in (query, key, value))
    parts = [
        _Kernel.apply(*part, is_causal, _scale(query, scale))  # type: ignore[no-untyped-call]
        for part in zip(*operands, _masks(attn_mask, batch, count), strict=True)
    ]
    return torch.cat(parts).reshape(*batch, query.shape[-2], value.shape[-1])


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The CPU's kernel, for a call that is made deep inside another, and so is not seen whole."""
    key, value = _for_each_head(key, query), _for_each_head(value, query)
    scores = _scores(query, key, attn_mask, is_causal, _scale(query, scale))
    return _mixed(_weights(scores, attn_mask), value), scores.logsumexp(-1)


def flash_attention_backward(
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
    def by_group(x: Tensor) -> Tensor:
        return torch.unflatten(x, 1, (key.shape[1], -1)).sum(2)

    operands = query, _for_each_head(key, query), _for_each_head(value, query), attn_mask
    gradients = _gradients(grad, result, *operands, is_causal, _scale(query, scale))
    return gradients[0], by_group(gradients[1]), by_group(gradients[2])


class _Kernel(torch.autograd.Function):
    """Like a flash kernel, it keeps no scores for the backward pass."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        query, key, value, mask, ctx.is_causal, ctx.scale = arguments
        result = _mixed(_weights(_scores(query, key, mask, ctx.is_causal, ctx.scale), mask), value)
        ctx.save_for_backward(result, query, key, value, mask)
        ctx.save_for_forward(query, key, value, mask)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        result, query, key, value, mask = ctx.saved_tensors
        *gradients, slopes = _gradients(
            grad, result, query, key, value, mask, ctx.is_causal, ctx.scale
        )
        return *gradients, slopes if ctx.needs_input_grad[3] else None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        query, key, value, mask = ctx.saved_tensors
        of_query, of_key, of_value, of_mask = tangents[:4]
        weights = _weights(_scores(query, key, mask, ctx.is_causal, ctx.scale), mask)
        of_scores = _products(of_query, key, ctx.scale) + _products(query, of_key, ctx.scale)
        if of_mask is not None:
            of_scores = of_scores + of_mask.float()
        of_weights = weights * (of_scores - (weights * of_scores).sum(-1, keepdim=True))
        return _mixed(of_weights, value) + _mixed(weights, of_value)


def _scale(query: Tensor, scale: float | None) -> float:
    return float(max(query.shape[-1], 1) ** -0.5 if scale is None else scale)


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    """Keys or values, with each head repeated for its group of query heads."""
    heads = query.shape[-3]
    if x.shape[-3] == heads:
        return x
    return x.index_select(-3, torch.arange(heads) // (heads // x.shape[-3]))


def _by_head(x: Tensor, batch: torch.Size) -> Tensor:
    return x.expand(*batch, *x.shape[-2:]).reshape(batch.numel(), *x.shape[-2:])


def _masks(mask: Tensor | None, batch: torch.Size, count: int) -> Iterator[Tensor | None]:
    """What is added to the scores of each `count` heads."""
    if mask is None:
        return (None for _ in torch.split(torch.arange(batch.numel()), count))
    if mask.dtype == torch.bool:
        mask = torch.zeros(mask.shape).masked_fill(~mask, -torch.inf)
    mask = mask.reshape((1,) * (2 - mask.dim()) + mask.shape)
    if mask.requires_grad:
        return iter(torch.split(_by_head(mask, batch), count))
    # Repeated for all heads at once, a mask would be as large as all the scores.
    distinct = mask.reshape(mask.shape[:-2].numel(), *mask.shape[-2:])
    owners = torch.arange(len(distinct)).reshape(mask.shape[:-2]).expand(batch).flatten()
    return (distinct.index_select(0, part) for part in torch.split(owners, count))


def as_if_scaled(x: Tensor) -> Tensor:
    """In fp32, with the error of one product: for an operand that some kernels scale first."""
    return -(x.float() * -1.0)


def _products(query: Tensor, key: Tensor, scale: float) -> Tensor:
    # The unfused kernel scales the queries and the keys, where flash kernels scale the scores.
    return as_if_scaled(query) @ as_if_scaled(key).mT * scale


def _scores(
    query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float
) -> Tensor:
    scores = _products(query, key, scale)
    if is_causal:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        scores = scores.masked_fill(later, -torch.inf)
    return scores if mask is None else scores + mask.float()


def _weights(scores: Tensor, mask: Tensor | None) -> Tensor:
    """The softmax of the scores, with zeros for a row that is all masked."""
    if mask is not None and (empty := (scores == -torch.inf).all(-1, keepdim=True)).any():
        return scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)
    return scores.softmax(-1)


def _mixed(weights: Tensor, value: Tensor) -> Tensor:
    return (weights.to(value.dtype).float() @ value.float()).to(value.dtype)


def _gradients(
    grad: Tensor,
    result: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Those of the queries, the keys, the values and the scores."""
    weights = _weights(_scores(query, key, mask, is_causal, scale), mask)
    pulls = grad.float() @ value.float().mT
    mean_pull = (grad.float() * result.float()).sum(-1, keepdim=True)
    slopes = (weights * (pulls - mean_pull)).to(query.dtype).float()
    return (
        (slopes @ as_if_scaled(key) * scale).to(query.dtype),
        (slopes.mT @ as_if_scaled(query) * scale).to(query.dtype),
        _mixed(weights.mT, grad),
        slopes,
    )
