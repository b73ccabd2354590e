"""The norms of Liger-Kernel's Ascend backend, for --op-file."""

import torch
import torch.nn.functional as F
from for_liger import apply, define, fitted, optional, rows, with_own_upstream
from hypothesis import strategies as st

from gradfuzz import strategies as gs

# The large one shows an epsilon that is dropped, or added in the wrong place.
EPSILONS = st.sampled_from([1e-5, 1e-6, 1e-3, 0.5])
# Past a block of 8 rows for each of 40 cores.
BLOCKS_OF_ROWS = 400


@st.composite
def rms_options(draw):
    return {
        "eps": draw(EPSILONS),
        "offset": draw(st.sampled_from([0.0, 1.0])),
        "casting_mode": draw(st.sampled_from(["llama", "gemma", "none"])),
        "in_place": draw(st.booleans()),
    }


@st.composite
def rms_norm_arguments(draw):
    shape = draw(rows(most_rows=BLOCKS_OF_ROWS))
    weight = draw(optional(gs.tensor(shape[-1:])))
    return {"x": gs.tensor(shape), "weight": weight, **draw(rms_options())}


def normalized(x, eps):
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps)


def rms_norm_reference(x, weight=None, *, eps, offset, casting_mode, in_place):
    """Gemma does everything in fp32, Llama all but the weight, and "none" nothing."""
    y = normalized(x if casting_mode == "none" else x.float(), eps)
    y = y.to(x.dtype) if casting_mode == "llama" else y
    return (y if weight is None else y * (offset + weight.to(y.dtype))).to(x.dtype)


def rms_norm(x, weight=None, *, eps, offset, casting_mode, in_place):
    y = apply("LigerRMSNormFunction", x, weight, eps, offset, casting_mode, in_place)
    return with_own_upstream(y) if in_place else y


define(
    "rms_norm",
    reference=rms_norm_reference,
    implementation=rms_norm,
    arguments=rms_norm_arguments(),
)


@st.composite
def add_rms_norm_arguments(draw):
    shape = draw(rows())
    tensors = {"x": gs.tensor(shape), "residual": gs.tensor(shape), "weight": gs.tensor(shape[-1:])}
    return tensors | draw(rms_options())


def add_rms_norm_reference(x, residual, weight, **options):
    total = x + residual
    return rms_norm_reference(total, weight, **options), total


def add_rms_norm(x, residual, weight, eps, offset, casting_mode, in_place):
    options = eps, offset, casting_mode, in_place
    y, total = apply("LigerFusedAddRMSNormFunction", x, residual, weight, *options)
    return with_own_upstream(y) if in_place else y, total


define(
    "fused_add_rms_norm",
    reference=add_rms_norm_reference,
    implementation=add_rms_norm,
    arguments=add_rms_norm_arguments(),
)


@st.composite
def layer_norm_arguments(draw):
    shape = draw(rows())
    row = gs.tensor(shape[-1:])
    return {"x": gs.tensor(shape), "weight": row, "bias": row, "eps": draw(EPSILONS)}


def layer_norm_reference(x, weight, bias, eps):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def layer_norm(x, weight, bias, eps):
    return apply("LigerLayerNormFunction", x, weight, bias, eps)


define(
    "layer_norm",
    reference=layer_norm_reference,
    implementation=layer_norm,
    arguments=layer_norm_arguments(),
)


@st.composite
def group_norm_arguments(draw):
    # Liger views any further axes as one.
    batch, channels, positions = draw(rows(min_rank=3, max_rank=3))
    batch, channels, positions = fitted((batch, max(channels, 1), positions))
    groups = draw(st.sampled_from([n for n in range(1, channels + 1) if channels % n == 0]))
    x, row = gs.tensor((batch, channels, positions)), gs.tensor((channels,))
    return {"x": x, "weight": row, "bias": row, "num_groups": groups, "eps": draw(EPSILONS)}


def group_norm_reference(x, weight, bias, num_groups, eps):
    grouped = x.float().unflatten(1, (num_groups, -1)).flatten(2)
    y = F.layer_norm(grouped, grouped.shape[-1:], eps=eps).reshape(x.shape).movedim(1, -1)
    return (y * weight.float() + bias.float()).movedim(-1, 1).to(x.dtype)


def group_norm(x, weight, bias, num_groups, eps):
    return apply("LigerGroupNormFunction", x, weight, bias, x.shape[1], num_groups, eps)


define(
    "group_norm",
    reference=group_norm_reference,
    implementation=group_norm,
    arguments=group_norm_arguments(),
)


@st.composite
def poly_norm_arguments(draw):
    tensors = {"x": gs.tensor(draw(rows())), "weight": gs.tensor((3,)), "bias": gs.tensor(())}
    return tensors | {"eps": draw(EPSILONS), "in_place": draw(st.booleans())}


def poly_norm_reference(x, weight, bias, eps, in_place):
    wide, (cubic, square, linear) = x.float(), weight.float()
    y = cubic * normalized(wide * wide * wide, eps) + square * normalized(wide * wide, eps)
    return (y + linear * normalized(wide, eps) + bias.float()).to(x.dtype)


def poly_norm(x, weight, bias, eps, in_place):
    y = apply("LigerPolyNormFunction", x, weight, bias, eps, in_place)
    return with_own_upstream(y) if in_place else y


define(
    "poly_norm",
    reference=poly_norm_reference,
    implementation=poly_norm,
    arguments=poly_norm_arguments(),
)


@st.composite
def dyt_arguments(draw):
    shape = draw(rows())
    row = gs.tensor(shape[-1:])
    return {
        "x": gs.tensor(shape),
        "alpha": gs.tensor((1,)),
        "gamma": row,
        "beta": draw(optional(row)),
    }


def dyt_reference(x, alpha, gamma, beta=None):
    y = torch.tanh(alpha.float() * x.float()) * gamma.float()
    return (y if beta is None else y + beta.float()).to(x.dtype)


def dyt(x, alpha, gamma, beta=None):
    return apply("LigerDyTFunction", x, alpha, gamma, beta)


define("dyt", reference=dyt_reference, implementation=dyt, arguments=dyt_arguments())
