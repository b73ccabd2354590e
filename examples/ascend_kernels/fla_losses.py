"""fla's losses, for --op-file."""

import torch
import torch.nn.functional as F
from fla_common import FLAG, SELDOM, USUALLY, affordable, define, optional, row_shapes, rows, wide
from hypothesis import strategies as st

from gradfuzz.strategies import labels, tensor

FAMILY = "fla_loss"
# Classes in a tile of the backward kernels. Most forward ones take twice as many.
TILE = 2048
# Elements in a program that scales a saved gradient.
SCALING_BLOCK = 1024
VOCABULARIES = [1, 2, 2, 3, 3, 5, 5, 17, 33, 100, 257, 2048, 2049, 4096, 4097, 8193, 32000, 151936]


def fits_logits(shape):
    return affordable(max(rows(shape), 1) * (shape[-1] // TILE + 1))


def scores(logits, logit_scale, logit_softcapping):
    scaled = wide(logits) * logit_scale
    if logit_softcapping is None:
        return scaled
    return logit_softcapping * torch.tanh(scaled / logit_softcapping)


def draw_targets(draw, count, classes):
    """The labels, and the options that both cross entropies have."""
    ignored = draw(st.sampled_from([-100, -100, -1, 0]))
    return labels((count,), classes=classes, also=[ignored]), {
        "ignore_index": ignored,
        "label_smoothing": draw(st.sampled_from([0.0, 0.0, 0.0, 0.1, 0.5, 1.0])),
        "logit_scale": draw(st.sampled_from([1.0, 1.0, 0.5, 0.3, 4.0])),
        "logit_softcapping": draw(st.sampled_from([None, None, None, 30.0, 2.0])),
    }


def cross_entropy(logits, target, lse_square_scale, logit_scale, logit_softcapping=None, **options):
    z = scores(logits, logit_scale, logit_softcapping)
    loss = F.cross_entropy(z, target, reduction="none", **options)
    counts = target != options["ignore_index"]
    # Written out, since torch.logsumexp makes an exception for Inf that no kernel owes.
    peak = z.amax(-1, keepdim=True).detach()
    lse = (z - peak).exp().sum(-1).log() + peak[:, 0]
    z_loss = torch.where(counts, lse_square_scale * lse.square(), 0)
    # Adding 0 times a square that overflows would leave the loss unchecked.
    return loss + z_loss if lse_square_scale else loss, z_loss.detach()


@st.composite
def cross_entropy_arguments(draw):
    shape = draw(row_shapes(fits_logits, min_rank=2, max_rank=2))
    target, options = draw_targets(draw, *shape)
    z_scale = draw(st.sampled_from([0.0, 0.0, 1e-4, 0.5]))
    return {"logits": tensor(shape), "target": target, "lse_square_scale": z_scale, **options}


define("cross_entropy_loss", cross_entropy, cross_entropy_arguments(), family=FAMILY)
define(
    "cross_entropy_loss_inplace",
    cross_entropy,
    cross_entropy_arguments(),
    family=FAMILY,
    overwrites=["logits"],
)


def draw_projection(draw):
    """The numbers of tokens, features and classes of a loss that includes the last layer."""

    def fits(tokens, features, classes=1):
        largest = max(tokens, classes) * features
        return fits_logits((tokens, classes)) and affordable(largest / SCALING_BLOCK)

    shape = draw(row_shapes(lambda shape: fits(*shape), min_rank=2, max_rank=2))
    # Beside a long axis, a whole vocabulary would take gigabytes.
    sizes = [v for v in VOCABULARIES if fits(*shape, v) and (v == 1 or v * max(shape) <= 2**24)]
    return *shape, draw(st.sampled_from(sizes))


def linear_cross_entropy(
    x,
    target,
    weight,
    *,
    logit_scale,
    reduction,
    num_chunks,
    accumulate_grad_in_fp32,
    bias=None,
    logit_softcapping=None,
    use_l2warp=False,
    l2_penalty_factor=None,
    **options,
):
    logits = F.linear(x, weight, bias)
    z = scores(logits, logit_scale, logit_softcapping)
    # Unlike PyTorch, fla means the mean of no labels to be 0.
    counts = (target != options["ignore_index"]).any()
    loss = F.cross_entropy(z, target, reduction=reduction if counts else "sum", **options)
    if not use_l2warp:
        return loss
    # L2Warp adds this penalty's gradient, but not its value.
    penalty = l2_penalty_factor / 2 * wide(logits).max(-1).values.square().mean()
    return loss + (penalty - penalty.detach())


@st.composite
def linear_cross_entropy_arguments(draw):
    tokens, features, classes = draw_projection(draw)
    (target, options), warped = draw_targets(draw, tokens, classes), draw(SELDOM)
    return {
        "x": tensor((tokens, features)),
        "target": target,
        "weight": tensor((classes, features)),
        "bias": optional(draw, (classes,), FLAG),
        **options,
        "num_chunks": draw(st.sampled_from([8, 1, 3])),
        "reduction": draw(st.sampled_from(["mean", "sum"])),
        "use_l2warp": warped,
        "l2_penalty_factor": draw(st.sampled_from([1e-4, 0.5])) if warped else None,
        "accumulate_grad_in_fp32": not draw(SELDOM),
    }


def kl_div(x, target_x, weight, target_weight, accumulate_grad_in_fp32):
    student = wide(F.linear(x, weight)).log_softmax(-1)
    teacher = wide(F.linear(target_x, target_weight)).log_softmax(-1)
    return F.kl_div(student, teacher, reduction="batchmean", log_target=True)


@st.composite
def kl_div_arguments(draw):
    tokens, features, classes = draw_projection(draw)
    teachers = draw(st.sampled_from([features, 1, 3]))
    return {
        "x": tensor((tokens, features)),
        "target_x": tensor((tokens, teachers), differentiable=False),
        "weight": tensor((classes, features)),
        "target_weight": tensor((classes, teachers), differentiable=False),
        "accumulate_grad_in_fp32": not draw(SELDOM),
    }


define(
    "fused_linear_cross_entropy_loss",
    linear_cross_entropy,
    linear_cross_entropy_arguments(),
    family=FAMILY,
)
define("fused_kl_div_loss", kl_div, kl_div_arguments(), family=FAMILY)


def grpo(logits, ref_logp, input_ids, advantages, beta, save_kl, completion_mask=None):
    sampled = input_ids[:, input_ids.shape[1] - ref_logp.shape[1] :, None]
    logp = wide(logits)[:, :-1].log_softmax(-1).gather(-1, sampled)[..., 0]
    gap = wide(ref_logp) - logp
    kl = torch.expm1(gap) - gap
    # The policy's ratio to itself is 1, and has the gradient of logp.
    loss = beta * kl - torch.exp(logp - logp.detach()) * wide(advantages)[:, None]
    if completion_mask is not None:
        loss, kl = (torch.where(completion_mask != 0, each, 0) for each in (loss, kl))
    return (loss, kl) if save_kl else loss


@st.composite
def grpo_arguments(draw):
    shapes = row_shapes(lambda shape: shape[1] > 1 and fits_logits(shape), min_rank=3, max_rank=3)
    batch, positions, classes = draw(shapes)
    completions, prompt = (batch, positions - 1), draw(st.sampled_from([0, 1, 5]))
    mask = labels(completions, classes=2, dtype=draw(st.sampled_from(["int32", "int64", "bool"])))
    return {
        "logits": tensor((batch, positions, classes)),
        "ref_logp": tensor(completions, low=-30, high=0, differentiable=False),
        "input_ids": labels((batch, prompt + positions - 1), classes=classes),
        "advantages": tensor((batch,), finite=True, differentiable=False),
        "completion_mask": mask if draw(USUALLY) else None,
        "beta": draw(st.sampled_from([0.1, 0.0, 1.0])),
        "save_kl": draw(FLAG),
    }


GRPO = {"family": FAMILY, "mixed_dtypes": True}
define("fused_grpo_loss", grpo, grpo_arguments(), **GRPO)
define("fused_grpo_loss_inplace", grpo, grpo_arguments(), overwrites=["logits"], **GRPO)
