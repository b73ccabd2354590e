"""torch_npu's fused steps of a transformer layer: rotary embedding, and a residual with a norm."""

from hypothesis import strategies as st

from gradfuzz.model.op import Arguments, define
from gradfuzz.model.pytorch import F, Tensor, torch
from gradfuzz.strategies import shapes, tensor
from gradfuzz.strategies.ops.norm import EPSILONS
from gradfuzz.strategies.shapes import halved, wanted
from gradfuzz.strategies.tables import one_of, weighted

# For each layout, the axes along which the cosines and sines vary. Interleaving takes the first.
_TABLES = {
    "BSND": ("SD", "BSD", "BSND"),
    "BNSD": ("SD", "BSD", "BSND"),
    "SBND": ("SD", "BSD", "BSND"),
    "TND": ("TD", "TND"),
}
_MOST_WIDTH, _MOST_BATCH_BY_HEADS = 894, 999
# None keeps the width that was drawn. With JIT on, only 128 is documented.
_WIDTHS = weighted({None: 5, 64: 1, 128: 2})


def _rotary_mul(input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half") -> Tensor:
    if rotary_mode == "half":
        first, second = torch.unflatten(input, -1, (2, -1)).unbind(-2)
        turned = torch.cat([-second, first], -1)
    elif rotary_mode == "interleave":
        first, second = torch.unflatten(input, -1, (-1, 2)).unbind(-1)
        turned = torch.stack([-second, first], -1).flatten(-2)
    else:
        raise ValueError(f"{rotary_mode!r} is not a rotary mode")
    cosines, sines = (table.to(input.dtype).expand(input.shape) for table in (r1, r2))
    return input * cosines + turned * sines


@st.composite
def _rotary_arguments(draw: st.DrawFn) -> Arguments:
    mode, usual_width = draw(one_of(("half", "interleave"))), draw(_WIDTHS)
    wish, layout = wanted.get(), draw(one_of(tuple(_TABLES)))
    shape = draw(shapes(min_rank=len(layout), max_rank=len(layout), min_size=1))
    sizes = dict(zip(layout, shape, strict=True))
    if shape != wish.shape and usual_width:
        # The rows give way, so that the tensor stays about as large.
        steps = "T" if layout == "TND" else "S"
        sizes[steps] = max(1, sizes[steps] * sizes["D"] // usual_width)
        sizes["D"] = usual_width
    sizes["D"] = 2 * halved((sizes["D"] + 1) // 2, _MOST_WIDTH // 2)
    sizes["N"] = halved(sizes["N"], _MOST_BATCH_BY_HEADS)
    sizes["B"] = halved(sizes.get("B", 1), _MOST_BATCH_BY_HEADS // sizes["N"])
    varying = draw(one_of(_TABLES[layout])) if mode == "half" else _TABLES[layout][0]
    table = tensor((sizes[axis] if axis in varying else 1 for axis in layout), low=-1, high=1)
    input = tensor(sizes[axis] for axis in layout)
    return {"input": input, "r1": table, "r2": table, "rotary_mode": mode}


define(
    "npu_rotary_mul",
    family="fused",
    by_default=False,
    reference=_rotary_mul,
    implementation="torch_npu:npu_rotary_mul",
    arguments=_rotary_arguments(),
    formats=(),
    mixed_dtypes=True,
    coupled_axes=[-1],
)


def _add_layer_norm(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    beta: Tensor,
    epsilon: float = 1e-5,
    additional_output: bool = False,
) -> tuple[Tensor, ...]:
    total = x1 + x2.view(x1.shape)
    result = F.layer_norm(total, gamma.shape, gamma, beta, epsilon)
    return (result, total) if additional_output else (result,)


def npu_add_layer_norm(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    beta: Tensor,
    epsilon: float = 1e-5,
    additional_output: bool = False,
) -> tuple[Tensor, ...]:
    # The statistics mean nothing on the 310P. Elsewhere the gradients depend on them.
    result, _, _, total = torch.ops.npu.npu_add_layer_norm(
        x1, x2, gamma, beta, epsilon, additional_output
    )
    return (result, total) if additional_output else (result,)


@st.composite
def _add_layer_norm_arguments(draw: st.DrawFn) -> Arguments:
    options = {"epsilon": draw(EPSILONS), "additional_output": draw(st.booleans())}
    shape = draw(shapes(min_rank=1, min_size=1))
    # At an Inf, CANN documents another result than the formula gives.
    values = tensor(shape, finite=True)
    # For a row of more axes, torch_npu gives the statistics a rank that CANN's manual rules out.
    row = tensor(shape[-1:], finite=True)
    return {"x1": values, "x2": values, "gamma": row, "beta": row, **options}


define(
    "npu_add_layer_norm",
    family="fused",
    by_default=False,
    reference=_add_layer_norm,
    implementation=npu_add_layer_norm,
    arguments=_add_layer_norm_arguments(),
    formats=(),
)
