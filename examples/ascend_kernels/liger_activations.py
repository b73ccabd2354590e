"""The GLUs, softmaxes and embedding of Liger-Kernel's Ascend backend, for --op-file."""

import torch
import torch.nn.functional as F
from for_liger import FEW_ROWS, apply, define, fitted, rows
from hypothesis import strategies as st

from gradfuzz import strategies as gs

# These kernels take a block of up to 32 or 128 rows at a time, so many rows are cheap.
MANY_ROWS = 6000
MULTIPLIERS = st.sampled_from([1.0, 1.0, 0.5, 1.7])


@st.composite
def halves(draw):
    shape = draw(rows(most_rows=MANY_ROWS))
    return {"a": gs.tensor(shape), "b": gs.tensor(shape)}


@st.composite
def swiglu_arguments(draw):
    multipliers = {"gate_multiplier": draw(MULTIPLIERS), "down_multiplier": draw(MULTIPLIERS)}
    return draw(halves()) | multipliers


def swiglu_reference(a, b, gate_multiplier, down_multiplier):
    return F.silu(a * gate_multiplier) * b * down_multiplier


def swiglu(a, b, gate_multiplier, down_multiplier):
    return apply("LigerSiLUMulFunction", a, b, gate_multiplier, down_multiplier)


define(
    "swiglu",
    reference=swiglu_reference,
    implementation=swiglu,
    arguments=swiglu_arguments(),
    coupled_axes=(),
)


def geglu_reference(a, b):
    return F.gelu(a, approximate="tanh") * b


def geglu(a, b):
    return apply("LigerGELUMulFunction", a, b)


define(
    "geglu", reference=geglu_reference, implementation=geglu, arguments=halves(), coupled_axes=()
)


def softmax_reference(x):
    return F.softmax(x, -1)


def softmax(x):
    return apply("LigerSoftmaxFunction", x)


define(
    "softmax",
    reference=softmax_reference,
    implementation=softmax,
    arguments=rows(most_rows=MANY_ROWS).map(lambda shape: {"x": gs.tensor(shape)}),
    coupled_axes=[-1],
)


@st.composite
def sparsemax_arguments(draw):
    shape = list(draw(gs.shapes(min_rank=1, max_rank=4)))
    dim = draw(gs.dims(tuple(shape)))
    width = max(shape.pop(dim), 1)
    *others, width = fitted((*shape, width), FEW_ROWS)
    others.insert(dim % (len(others) + 1), width)
    return {"x": gs.tensor(others, finite=True), "dim": dim}


def sparsemax_reference(x, dim):
    """The projection on the simplex: what exceeds a threshold, chosen so that the sum is 1."""
    scores = x.float().movedim(dim, -1)
    ranks = torch.arange(1, scores.shape[-1] + 1)
    totals = scores.detach().sort(-1, descending=True).values.cumsum(-1)
    kept = scores > ((totals - 1) / ranks).amax(-1, keepdim=True)
    count = torch.where(kept, 1.0, 0.0).sum(-1, keepdim=True).clamp(min=1)
    threshold = (torch.where(kept, scores, 0.0).sum(-1, keepdim=True) - 1) / count
    return torch.where(kept, scores - threshold, 0.0).movedim(-1, dim).to(x.dtype)


def sparsemax(x, dim):
    return apply("LigerSparsemaxFunction", x, dim)


define(
    "sparsemax",
    reference=sparsemax_reference,
    implementation=sparsemax,
    arguments=sparsemax_arguments(),
    coupled_axes=["dim"],
)


@st.composite
def embedding_arguments(draw):
    *tokens, width = draw(rows(min_rank=2, max_rank=3, most_rows=MANY_ROWS))
    entries = min(draw(st.sampled_from([1, 3, 17, 200])), max(1, 2**19 // width))
    return {
        "indices": gs.labels(tokens, classes=entries),
        "embeddings": gs.tensor((entries, width)),
    }


def embedding_reference(indices, embeddings):
    return embeddings[indices]


def embedding(indices, embeddings):
    return apply("LigerEmbeddingFunction", embeddings, indices)


define(
    "embedding",
    reference=embedding_reference,
    implementation=embedding,
    arguments=embedding_arguments(),
)
