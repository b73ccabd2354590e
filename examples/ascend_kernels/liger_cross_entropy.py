"""The cross entropies of Liger-Kernel's Ascend backend, for --op-file."""

import torch
import torch.nn.functional as F
from for_liger import apply, define, hidden_sizes, optional, rows
from hypothesis import strategies as st

from gradfuzz import strategies as gs


@st.composite
def shared_arguments(draw, tokens, classes):
    """Each extra is mostly off, as Liger has other kernels for calls with none."""
    ignored = draw(st.sampled_from([-100, -100, 0, classes]))
    weight = gs.tensor((classes,), low=0.0, differentiable=False)
    return {
        "target": gs.labels((tokens,), classes=classes, also=[ignored]),
        "ce_weight": draw(st.sampled_from([None, None, None, weight])),
        "ignore_index": ignored,
        "lse_square_scale": draw(st.sampled_from([0.0, 0.0, 0.0, 0.0, 1e-4, 0.3])),
        "label_smoothing": draw(st.sampled_from([0.0, 0.0, 0.0, 0.0, 0.1, 0.5])),
        "reduction": draw(st.sampled_from(["none", "sum", "mean"])),
        "softcap": draw(st.sampled_from([None, None, None, None, 30.0, 2.0])),
        "return_z_loss": draw(st.sampled_from([False, False, False, True])),
    }


def losses(
    logits,
    target,
    ce_weight=None,
    *,
    ignore_index,
    lse_square_scale,
    label_smoothing,
    reduction,
    softcap=None,
    use_token_scaling=False,
):
    """The loss and its z part, in fp32. By Liger's design, the mean of no tokens is 0."""
    logits, counted = logits.float(), target != ignore_index
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    weight = None if ce_weight is None else ce_weight.float()
    options = {"ignore_index": ignore_index, "reduction": "none"}
    loss = F.cross_entropy(logits, target, weight, label_smoothing=label_smoothing, **options)
    lse = logits.logsumexp(-1)
    z_loss = torch.where(counted, lse_square_scale * lse * lse, 0.0)
    if reduction == "mean":
        count = total = counted.float().sum().clamp(min=1)
        if weight is not None:
            total = (weight[target * counted] * counted).sum().clamp(min=1e-12)
        loss, z_loss = loss / total, z_loss / count
    if use_token_scaling:
        likelihood = torch.exp(-F.cross_entropy(logits.detach(), target, **options))
        loss, z_loss = loss * likelihood, z_loss * likelihood
    loss = loss + z_loss
    # The z part is returned for logging, and has no gradient of its own.
    return (loss, z_loss.detach()) if reduction == "none" else (loss.sum(), z_loss.sum().detach())


def in_order(options):
    names = "ignore_index", "lse_square_scale", "label_smoothing", "reduction", "softcap"
    return [options.get(name) for name in names]


@st.composite
def cross_entropy_arguments(draw):
    shape = draw(rows(min_rank=2, max_rank=2))
    return {"input": gs.tensor(shape), **draw(shared_arguments(*shape))}


def cross_entropy_reference(input, target, ce_weight=None, *, return_z_loss, **options):
    loss, z_loss = (part.to(input.dtype) for part in losses(input, target, ce_weight, **options))
    return (loss, z_loss) if return_z_loss else loss


def cross_entropy(input, target, ce_weight=None, *, return_z_loss, **options):
    tensors = input, target, ce_weight
    return apply("LigerCrossEntropyFunction", *tensors, *in_order(options), return_z_loss)


define(
    "cross_entropy",
    reference=cross_entropy_reference,
    implementation=cross_entropy,
    arguments=cross_entropy_arguments(),
)


@st.composite
def linear_arguments(draw):
    tokens, classes = draw(rows(min_rank=2, max_rank=2))
    hidden = draw(hidden_sizes(classes))
    return {
        "input": gs.tensor((tokens, hidden)),
        "weight": gs.tensor((classes, hidden)),
        **draw(shared_arguments(tokens, classes)),
        "bias": draw(optional(gs.tensor((classes,)))),
        "use_token_scaling": draw(st.sampled_from([False, False, False, True])),
    }


def linear_reference(input, weight, target, ce_weight=None, bias=None, *, return_z_loss, **options):
    logits = input @ weight.t()
    loss, z_loss = losses(logits if bias is None else logits + bias, target, ce_weight, **options)
    return (loss, z_loss.to(input.dtype)) if return_z_loss else loss


def linear_cross_entropy(
    input, weight, target, ce_weight=None, bias=None, *, return_z_loss, use_token_scaling, **options
):
    tensors, accum_dtype = (input, weight, target, bias, ce_weight), None
    rest = *in_order(options), return_z_loss, accum_dtype, use_token_scaling
    return apply("LigerFusedLinearCrossEntropyFunction", *tensors, *rest)


define(
    "fused_linear_cross_entropy",
    reference=linear_reference,
    implementation=linear_cross_entropy,
    arguments=linear_arguments(),
)
