"""fla's norms, for --op-file: plain, gated, with a linear layer, and in attention residuals."""

from functools import partial
from math import prod

import torch
import torch.nn.functional as F
from fla_common import (
    FLAG,
    OUT_FEATURES,
    SELDOM,
    affordable,
    define,
    optional,
    row_shapes,
    rows,
    wide,
)
from hypothesis import strategies as st

from gradfuzz.strategies import tensor

FAMILY = "fla_norm"
# fla refuses a row that does not fit a 910B's buffer, and names these limits.
WIDEST_ROW, WIDEST_L2_ROW = 4096, 8192
# The most rows, and about the most elements, in a tile of the L2 and the gated norms.
TILE_ROWS, TILE_ELEMENTS = 128, 2048
# Large values show an epsilon that is dropped, or added in the wrong place.
EPSILONS = st.sampled_from([1e-5, 1e-5, 1e-6, 1e-6, 1e-12, 1e-3, 0.5])
ACTIVATIONS = st.sampled_from(["swish", "silu", "sigmoid", "sigmoid"])


def fits_tiles(shape, widest=WIDEST_ROW):
    tiles = max(rows(shape) / TILE_ROWS, prod(shape) / max(TILE_ELEMENTS, shape[-1]))
    return shape[-1] <= widest and affordable(tiles)


def l2norm(x, eps, output_dtype=None):
    row = x.to(output_dtype or x.dtype)
    return row * torch.rsqrt((row * row).sum(-1, keepdim=True) + eps)


define(
    "l2norm",
    l2norm,
    st.fixed_dictionaries(
        {
            "x": row_shapes(partial(fits_tiles, widest=WIDEST_L2_ROW)).map(tensor),
            "eps": EPSILONS,
            "output_dtype": st.sampled_from([None, None, torch.float32]),
        }
    ),
    family=FAMILY,
    coupled_axes=[-1],
    fused=True,
)


def norm(
    x,
    *,
    eps,
    prenorm,
    residual_in_fp32,
    g=None,
    activation=None,
    weight=None,
    bias=None,
    residual=None,
    is_rms_norm=False,
    num_groups=1,
):
    """Each of the norms below is this one, with some arguments left out."""
    if residual is None:
        total = x.to(torch.float32 if residual_in_fp32 else x.dtype, copy=True)
    else:
        total = (wide(x) + wide(residual)).to(residual.dtype)
    groups = wide(total).unflatten(-1, (num_groups, x.shape[-1] // num_groups))
    standardise = F.rms_norm if is_rms_norm else F.layer_norm
    y = standardise(groups, groups.shape[-1:], eps=eps).flatten(-2)
    y = y if weight is None else y * wide(weight)
    y = y if bias is None else y + wide(bias)
    if g is not None:
        y = y * (torch.sigmoid if activation == "sigmoid" else F.silu)(wide(g))
    return (y.to(x.dtype), total) if prenorm else y.to(x.dtype)


def norm_linear(
    x,
    *,
    linear_weight,
    prenorm,
    g=None,
    norm_weight=None,
    norm_bias=None,
    linear_bias=None,
    residual=None,
    **options,
):
    tensors = {"g": g, "weight": norm_weight, "bias": norm_bias, "residual": residual}
    y, total = norm(x, prenorm=True, **tensors, **options)
    if linear_weight.shape[1] != y.shape[-1]:
        y = y.flatten(-2)
    projected = F.linear(y, linear_weight, linear_bias)
    return (projected, total) if prenorm else projected


@st.composite
def arguments(draw, *, gated=False, linear=False, grouped=False, either_kind=False):
    groups = draw(st.sampled_from([1, 2, 3, 4, 7, 48])) if grouped else 1

    def fits_rows(shape):
        return shape[-1] <= WIDEST_ROW and affordable(rows(shape) * groups)

    *batch, group_width = draw(row_shapes(fits_tiles if gated else fits_rows))
    width = groups * group_width
    shape, prefix = (*batch, width), "norm_" if linear else ""
    drawn = {
        "x": tensor(shape),
        "g": tensor(shape) if gated else None,
        f"{prefix}weight": optional(draw, (width,)),
        f"{prefix}bias": optional(draw, (width,), FLAG),
    }
    if linear:
        # After a gated norm of each head, the layer may take all heads at once.
        heads = batch[-1] if gated and batch and batch[-1] and draw(SELDOM) else 1
        features = draw(OUT_FEATURES)
        drawn["linear_weight"] = tensor((features, heads * width))
        drawn["linear_bias"] = optional(draw, (features,), FLAG)
    return drawn | {
        "residual": optional(draw, shape, FLAG, dtype="float32" if draw(SELDOM) else None),
        "activation": draw(ACTIVATIONS) if gated else None,
        "eps": draw(EPSILONS),
        "prenorm": draw(FLAG),
        "residual_in_fp32": draw(SELDOM),
        "is_rms_norm": draw(FLAG) if either_kind else None,
        "num_groups": groups if grouped else None,
    }


rms_norm, rms_norm_linear = partial(norm, is_rms_norm=True), partial(norm_linear, is_rms_norm=True)
# Models keep a norm's weights in fp32.
MIXED = {"family": FAMILY, "mixed_dtypes": True}
define("layer_norm", norm, arguments(), **MIXED)
define("rms_norm", rms_norm, arguments(), **MIXED)
define("group_norm", norm, arguments(grouped=True, either_kind=True), **MIXED)
define("layer_norm_gated", norm, arguments(gated=True), **MIXED)
define("rms_norm_gated", rms_norm, arguments(gated=True), **MIXED)
# rms_norm_linear and group_norm_linear only pass their arguments on to this one.
define(
    "layer_norm_linear",
    norm_linear,
    arguments(linear=True, grouped=True, either_kind=True),
    family=FAMILY,
)
define("layer_norm_gated_linear", norm_linear, arguments(gated=True, linear=True), family=FAMILY)
define("rms_norm_gated_linear", rms_norm_linear, arguments(gated=True, linear=True), family=FAMILY)


def attnres(
    *, residuals, query, rms_weight, rms_eps, scale, return_weights, output_rms_weight=None, **_
):
    """A softmax over the residuals, of how well each one's RMS norm agrees with the query."""
    values = wide(torch.stack(residuals))
    row = values.shape[-1:]
    keys = F.rms_norm(values, row, wide(rms_weight), rms_eps)
    weights = ((keys * wide(query)).sum(-1) * scale).softmax(0)
    mixed = (weights[..., None] * values).sum(0)
    if output_rms_weight is not None:
        mixed = F.rms_norm(mixed, row, wide(output_rms_weight), rms_eps)
    mixed = mixed.to(residuals[0].dtype)
    return (mixed, weights.detach()) if return_weights else mixed


@st.composite
def attnres_arguments(draw):
    # The kernels take up to 8 residuals at a time.
    count = draw(st.sampled_from([1, 2, 2, 3, 3, 5, 9]))
    shape = draw(row_shapes(lambda s: affordable(count * rows(s) * (s[-1] // WIDEST_ROW + 1))))
    return {
        "residuals": [tensor(shape)] * count,
        "query": tensor(shape[-1:]),
        "rms_weight": tensor(shape[-1:]),
        "output_rms_weight": optional(draw, shape[-1:], FLAG),
        "rms_eps": draw(EPSILONS),
        "scale": draw(st.sampled_from([1.0, 0.125, 0.3])),
        "return_weights": draw(FLAG),
        "checkpoint_level": draw(st.sampled_from([1, 0])),
    }


define("fused_attnres", attnres, attnres_arguments(), family=FAMILY)
