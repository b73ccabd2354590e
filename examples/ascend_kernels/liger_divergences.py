"""The distances between distributions in Liger-Kernel's Ascend backend, for --op-file."""

from math import log

import torch
import torch.nn.functional as F
from for_liger import apply, define, hidden_sizes, optional, rows
from hypothesis import strategies as st

from gradfuzz import strategies as gs

TOKENS_AND_CLASSES = rows(min_rank=2, max_rank=2)
REDUCTIONS = st.sampled_from(["none", "sum", "mean", "batchmean"])
# 0 and 1 are the two KL divergences, each with code of its own.
BETAS = st.sampled_from([0.5, 0.1, 0.0, 1.0])
IGNORED = -100


def shift_labels_of(tokens):
    return optional(gs.labels((tokens,), classes=2, also=[IGNORED]))


def without_ignored(terms, shift_labels):
    """The terms, with zeros for ignored tokens, and how many tokens to divide by."""
    if shift_labels is None:
        return terms, max(len(terms), 1)
    counted = shift_labels != IGNORED
    return torch.where(counted[:, None], terms, 0.0), counted.float().sum().clamp(min=1)


def reduced(terms, reduction, tokens):
    divisors = {"sum": 1, "batchmean": tokens, "mean": tokens * terms.shape[1]}
    return terms if reduction == "none" else terms.sum() / divisors[reduction]


@st.composite
def kl_div_arguments(draw):
    shape, log_target = draw(TOKENS_AND_CLASSES), draw(st.booleans())
    limits = {"high": 0.0} if log_target else {"low": 0.0, "high": 1.0}
    return {
        "y_pred": gs.tensor(shape, high=0.0),
        "y_true": gs.tensor(shape, differentiable=False, **limits),
        "reduction": draw(REDUCTIONS),
        "log_target": log_target,
        "eps": draw(st.sampled_from([1e-10, 1e-3])),
    }


def kl_div_reference(y_pred, y_true, reduction, log_target, eps):
    """Liger returns this loss in fp32, as it does the next."""
    if log_target:
        terms = torch.exp(y_true) * (y_true - y_pred)
    else:
        terms = y_true * (torch.log(y_true.float().clamp(min=eps)).to(y_true.dtype) - y_pred)
    return reduced(terms.float(), reduction, len(terms))


def kl_div(y_pred, y_true, reduction, log_target, eps):
    return apply("LigerKLDivLossFunction", y_pred, y_true, reduction, log_target, eps)


define("kl_div", reference=kl_div_reference, implementation=kl_div, arguments=kl_div_arguments())


@st.composite
def tvd_arguments(draw):
    shape = draw(TOKENS_AND_CLASSES)
    return {
        "p": gs.tensor(shape, low=0.0, high=1.0),
        "q": gs.tensor(shape, low=0.0, high=1.0, differentiable=False),
        "shift_labels": draw(shift_labels_of(shape[0])),
        "reduction": draw(REDUCTIONS),
    }


def tvd_reference(p, q, shift_labels=None, *, reduction):
    terms, tokens = without_ignored((0.5 * (p - q).abs()).float(), shift_labels)
    return reduced(terms, reduction, tokens)


def tvd(p, q, shift_labels=None, *, reduction):
    return apply("LigerTVDLossFunction", p, q, shift_labels, reduction, IGNORED)


define("tvd", reference=tvd_reference, implementation=tvd, arguments=tvd_arguments())


def jensen_shannon(log_q, log_p, shift_labels, beta):
    """Of the student's log-probabilities and the teacher's, both in fp32."""
    if beta == 0:
        terms = log_p.exp() * (log_p - log_q)
    elif beta == 1:
        terms = log_q.exp() * (log_q - log_p)
    else:
        log_m = torch.stack([log_p + log(beta), log_q + log(1 - beta)], -1).logsumexp(-1)
        terms = beta * log_p.exp() * (log_p - log_m) + (1 - beta) * log_q.exp() * (log_q - log_m)
    terms, tokens = without_ignored(terms, shift_labels)
    return terms.sum() / tokens


@st.composite
def jsd_arguments(draw):
    shape = draw(TOKENS_AND_CLASSES)
    return {
        "input": gs.tensor(shape, high=0.0),
        "target": gs.tensor(shape, high=0.0, differentiable=False),
        "shift_labels": draw(shift_labels_of(shape[0])),
        "beta": draw(BETAS),
    }


def jsd_reference(input, target, shift_labels=None, *, beta):
    return jensen_shannon(input.float(), target.float(), shift_labels, beta).to(input.dtype)


def jsd(input, target, shift_labels=None, *, beta):
    return apply("LigerJSDFunction", input, target, shift_labels, beta, IGNORED)


define("jsd", reference=jsd_reference, implementation=jsd, arguments=jsd_arguments())


@st.composite
def linear_jsd_arguments(draw):
    tokens, classes = draw(TOKENS_AND_CLASSES)
    student, teacher = draw(hidden_sizes(classes)), draw(hidden_sizes(classes))
    return {
        "student_input": gs.tensor((tokens, student)),
        "student_weight": gs.tensor((classes, student)),
        "teacher_input": gs.tensor((tokens, teacher), differentiable=False),
        "teacher_weight": gs.tensor((classes, teacher), differentiable=False),
        "shift_labels": draw(shift_labels_of(tokens)),
        "jsd_beta": draw(BETAS),
        "temperature": draw(st.sampled_from([1.0, 2.0, 0.7])),
        "accum_dtype": draw(optional("torch.float32")),
    }


def linear_jsd_reference(
    student_input,
    student_weight,
    teacher_input,
    teacher_weight,
    shift_labels=None,
    *,
    jsd_beta,
    temperature,
    accum_dtype=None,
):
    log_q = F.log_softmax((student_input @ student_weight.t()).float() / temperature, -1)
    log_p = F.log_softmax((teacher_input @ teacher_weight.t()).float() / temperature, -1)
    return jensen_shannon(log_q, log_p, shift_labels, jsd_beta)


def linear_jsd(
    student_input,
    student_weight,
    teacher_input,
    teacher_weight,
    shift_labels=None,
    *,
    jsd_beta,
    temperature,
    accum_dtype=None,
):
    tensors = student_input, student_weight, teacher_input, teacher_weight, shift_labels
    options = jsd_beta, IGNORED, temperature, accum_dtype
    return apply("LigerFusedLinearJSDFunction", *tensors, *options)


define(
    "fused_linear_jsd",
    reference=linear_jsd_reference,
    implementation=linear_jsd,
    arguments=linear_jsd_arguments(),
)
