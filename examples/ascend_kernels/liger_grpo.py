"""The GRPO loss of Liger-Kernel's Ascend backend with its variants, for --op-file."""

import torch
import torch.nn.functional as F
from for_liger import apply, define, fitted, optional
from hypothesis import strategies as st

from gradfuzz import strategies as gs

# These clip the ratio as PPO does, and differ only in how they average.
CLIPPED = ("grpo", "dapo", "bnpo", "dr_grpo", "luspo")
SAPO_POSITIVE, SAPO_NEGATIVE = 1.0, 1.05


def constant(shape, low, high):
    return gs.tensor(shape, low=low, high=high, differentiable=False, dtype="float32")


@st.composite
def arguments(draw):
    batch, positions, classes = fitted(draw(gs.shapes(min_rank=3, max_rank=3, min_size=1)))
    # The last position predicts no token.
    tokens = (batch, max(positions - 1, 1))
    loss_type = draw(st.sampled_from([*CLIPPED, "cispo", "sapo", "vespo"]))
    beta, is_clipped = draw(st.sampled_from([0.0, 0.04, 1.0])), loss_type in CLIPPED
    log_probabilities = constant(tokens, -20.0, 0.0)
    ratios = None if loss_type == "vespo" else draw(optional(constant(tokens, 0.0, 2.0)))
    return {
        "logits": gs.tensor((batch, tokens[1] + 1, classes), finite=True),
        "completion_ids": gs.labels(tokens, classes=classes),
        "advantages": constant((batch,), -5.0, 5.0),
        "old_logp": draw(optional(log_probabilities)),
        "ref_logp": log_probabilities if beta else None,
        "completion_mask": draw(optional(gs.labels(tokens, classes=2, dtype="int32"))),
        "vllm_is_ratio": ratios,
        "phi_seq": constant((batch,), 0.0, 2.0) if loss_type == "vespo" else None,
        "temperature": draw(st.sampled_from([1.0, 0.9])),
        "beta": beta,
        "eps_low": 0.2,
        "eps_high": 5.0 if loss_type == "cispo" else 0.28,
        "in_place": draw(st.booleans()),
        "loss_type": loss_type,
        "reduce": draw(st.booleans()),
        "level": draw(st.sampled_from(["token", "sequence"] if is_clipped else ["token"])),
        "delta": draw(optional(2.0)) if is_clipped else None,
        "use_bias_correction_kl": bool(beta) and draw(st.booleans()),
    }


def policy_terms(logp, ratio, advantages, loss_type, eps_low, eps_high, delta=None, phi_seq=None):
    if loss_type == "cispo":
        return -ratio.detach().clamp(max=eps_high) * advantages * logp
    if loss_type == "vespo":
        return -phi_seq[:, None] * advantages * logp
    if loss_type == "sapo":
        sharpness = torch.where(advantages > 0, SAPO_POSITIVE, SAPO_NEGATIVE)
        return -torch.sigmoid(sharpness * (ratio - 1)) * 4 / sharpness * advantages
    rewarded, punished = ratio.clamp(max=1 + eps_high), ratio.clamp(min=1 - eps_low, max=delta)
    return -torch.where(advantages > 0, rewarded, punished) * advantages


def averaged(terms, mask, loss_type):
    lengths = mask.sum(-1, keepdim=True)
    if loss_type in ("grpo", "sapo"):
        return (terms.sum(-1, keepdim=True) / lengths.clamp(min=1)).mean()
    if loss_type == "luspo":
        return (terms * lengths).mean()
    return terms.mean() if loss_type == "dr_grpo" else terms.sum() / mask.sum().clamp(min=1)


def reference(
    logits,
    completion_ids,
    advantages,
    old_logp=None,
    ref_logp=None,
    completion_mask=None,
    vllm_is_ratio=None,
    phi_seq=None,
    *,
    temperature,
    beta,
    in_place,
    reduce,
    level,
    use_bias_correction_kl,
    **policy,
):
    log_probabilities = F.log_softmax(logits[:, :-1].float() / temperature, -1)
    logp = log_probabilities.gather(-1, completion_ids[..., None])[..., 0]
    mask = torch.ones(logp.shape) if completion_mask is None else completion_mask.float()
    log_ratio = logp - (logp.detach() if old_logp is None else old_logp)
    if level == "sequence":
        lengths = mask.sum(-1, keepdim=True).clamp(min=1)
        log_ratio = (log_ratio * mask).sum(-1, keepdim=True) / lengths
    ratio = log_ratio.exp()
    terms = policy_terms(logp, ratio, advantages[:, None], phi_seq=phi_seq, **policy)
    terms = terms if vllm_is_ratio is None else terms * vllm_is_ratio
    if beta:
        kl = torch.exp(ref_logp - logp) - (ref_logp - logp) - 1
        terms = terms + beta * (kl * ratio if use_bias_correction_kl else kl)
    return averaged(terms * mask, mask, policy["loss_type"]) if reduce else terms * mask


def grpo_loss(
    logits,
    completion_ids,
    advantages,
    old_logp=None,
    ref_logp=None,
    completion_mask=None,
    vllm_is_ratio=None,
    phi_seq=None,
    **options,
):
    tensors = logits, old_logp, ref_logp, completion_ids, advantages, completion_mask
    names = "temperature", "beta", "eps_low", "eps_high", "in_place", "loss_type"
    max_completion_length = num_items_in_batch = None
    # The other outputs are statistics for logging.
    return apply(
        "GrpoLossFunction",
        *tensors,
        *(options[name] for name in names),
        max_completion_length,
        options["reduce"],
        options["level"],
        SAPO_POSITIVE,
        SAPO_NEGATIVE,
        vllm_is_ratio,
        options.get("delta"),
        options["use_bias_correction_kl"],
        num_items_in_batch,
        phi_seq,
    )[0]


define(
    "grpo_loss",
    reference=reference,
    implementation=grpo_loss,
    arguments=arguments(),
    # With `in_place`, the gradient is stored over them.
    overwrites=["logits"],
)
