"""fla's activations and gates, for --op-file."""

from math import prod

import torch
import torch.nn.functional as F
from fla_common import affordable, define, optional, row_shapes, rows, wide
from hypothesis import strategies as st

from gradfuzz.strategies import shapes, tensor

FAMILY = "fla_activation"
# Elements in a program of the elementwise kernels, and rows in one of the gates' backward.
BLOCK, GATE_ROWS = 2048, 32
# A head's decay rate is exp(A_log). Models start it between 1 and 16.
LOG_RATES = {"low": -8, "high": 8}
# A program of the KDA gate holds a whole head.
WIDEST_HEAD = 4096
OUTPUT_DTYPES = st.sampled_from([None, None, None, torch.float16, torch.bfloat16])


def elementwise(**options: list[float]) -> st.SearchStrategy:
    x = shapes().filter(lambda shape: affordable(prod(shape) / BLOCK)).map(tensor)
    drawn = {name: st.sampled_from(values) for name, values in options.items()}
    return st.fixed_dictionaries({"x": x, **drawn})


def sigmoid(x):
    return torch.sigmoid(wide(x)).to(x.dtype)


def logsigmoid(x, temperature):
    return (F.logsigmoid(wide(x)) / temperature).to(x.dtype)


def swish(x):
    return F.silu(wide(x)).to(x.dtype)


def beta_sigmoid(x, scale):
    return scale * torch.sigmoid(wide(x))


ELEMENTWISE = {"family": FAMILY, "coupled_axes": ()}
define("sigmoid", sigmoid, elementwise(), **ELEMENTWISE)
define("logsigmoid", logsigmoid, elementwise(temperature=[1.0, 16.0, 0.3]), **ELEMENTWISE)
define("swish", swish, elementwise(), **ELEMENTWISE)
define("fused_beta_sigmoid", beta_sigmoid, elementwise(scale=[1.0, 2.0, 0.3]), **ELEMENTWISE)


def gdn_gate(g, A_log, dt_bias=None, output_dtype=torch.float32):
    shifted = wide(g) if dt_bias is None else wide(g) + wide(dt_bias)
    return (-wide(A_log).exp() * F.softplus(shifted)).to(output_dtype)


@st.composite
def gdn_gate_arguments(draw):
    shape = draw(row_shapes(lambda shape: affordable(shape[-1] * (rows(shape) // GATE_ROWS + 1))))
    return {
        "g": tensor(shape),
        "A_log": tensor(shape[-1:], **LOG_RATES),
        "dt_bias": optional(draw, shape[-1:]),
        "output_dtype": draw(OUTPUT_DTYPES),
    }


def kda_gate(g, A_log=None, dt_bias=None, lower_bound=None, output_dtype=torch.float32):
    shifted = wide(g) if dt_bias is None else wide(g) + wide(dt_bias).view(g.shape[-2:])
    rate = 1 if A_log is None else wide(A_log).exp()[:, None]
    if lower_bound is None:
        return (-rate * F.softplus(shifted)).to(output_dtype)
    return (lower_bound * torch.sigmoid(rate * shifted)).to(output_dtype)


def fits_kda_gate(shape):
    *tokens, heads, width = shape
    tiles = prod(tokens) // min(GATE_ROWS, max(1, WIDEST_HEAD // width)) + 1
    return heads > 0 and width <= WIDEST_HEAD and affordable(heads * tiles)


@st.composite
def kda_gate_arguments(draw):
    shape = draw(row_shapes(fits_kda_gate, min_rank=2))
    return {
        "g": tensor(shape),
        "A_log": optional(draw, shape[-2:-1], **LOG_RATES),
        "dt_bias": optional(draw, (prod(shape[-2:]),)),
        "lower_bound": draw(st.sampled_from([None, None, -5.0, -0.3])),
        "output_dtype": draw(OUTPUT_DTYPES),
    }


# Models keep A_log and dt_bias in fp32.
define("fused_gdn_gate", gdn_gate, gdn_gate_arguments(), family=FAMILY, mixed_dtypes=True)
define("fused_kda_gate", kda_gate, kda_gate_arguments(), family=FAMILY, mixed_dtypes=True)
