"""fla's gated linear units, alone and with a linear layer, for --op-file."""

from math import prod

import torch
import torch.nn.functional as F
from fla_common import OUT_FEATURES, affordable, define, optional, row_shapes, wide
from hypothesis import strategies as st

from gradfuzz.strategies import shapes, tensor

FAMILY = "fla_glu"
# Elements in a program.
BLOCK = 2048
POWERS = st.sampled_from([3.0, 1.0, 2.5])


def swiglu(x, y):
    return (F.silu(wide(x)) * wide(y)).to(x.dtype)


def powglu(x, y, power):
    gate = wide(x)
    # The unused branch must stay finite, or its zero gradient would turn into NaN.
    base = torch.where(gate > 0, gate, 1)
    raised = torch.exp(power / (base.sqrt() + 1) * base.log()) * torch.sigmoid(gate)
    return (torch.where(gate > 0, raised, F.silu(gate)) * wide(y)).to(x.dtype)


def swiglu_linear(x, y, weight, bias=None):
    return F.linear(swiglu(x, y), weight, bias)


def powglu_linear(x, y, weight, power, bias=None):
    return F.linear(powglu(x, y, power), weight, bias)


def fits(shape):
    return affordable(prod(shape) / BLOCK)


@st.composite
def arguments(draw, linear=False, powered=False):
    shape = draw(row_shapes(fits) if linear else shapes().filter(fits))
    # At x = Inf, PowGLU's formula is Inf to the power of 0.
    drawn = {"x": tensor(shape, finite=powered), "y": tensor(shape)}
    if linear:
        features = draw(OUT_FEATURES)
        drawn |= {"weight": tensor((features, shape[-1])), "bias": optional(draw, (features,))}
    return drawn | {"power": draw(POWERS) if powered else None}


define("swiglu", swiglu, arguments(), family=FAMILY, coupled_axes=())
define("powglu", powglu, arguments(powered=True), family=FAMILY, coupled_axes=())
define("swiglu_linear", swiglu_linear, arguments(linear=True), family=FAMILY)
define("powglu_linear", powglu_linear, arguments(linear=True, powered=True), family=FAMILY)
