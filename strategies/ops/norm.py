"""The norm family: ops that scale each row, of one or more trailing axes, by its own statistics."""

from hypothesis import strategies as st

from gradfuzz.model.op import Arguments, define
from gradfuzz.model.pytorch import F, Tensor, torch
from gradfuzz.strategies import TensorSpec, shapes, tensor
from gradfuzz.strategies.shapes import Shape, weighted

# Large values show an epsilon that is dropped, or added in the wrong place.
EPSILONS = weighted({1e-5: 3, 1e-6: 2, 1e-12: 1, 1e-3: 1, 0.5: 1})
_ROW_RANKS = weighted({1: 6, 2: 2, 3: 1})
_USUALLY = weighted({False: 1, True: 3})


@st.composite
def _rows(draw: st.DrawFn, min_rank: int = 1, min_size: int = 0) -> tuple[Shape, Shape]:
    """The input's shape, and that of one row."""
    row_rank, shape = draw(_ROW_RANKS), draw(shapes(min_rank=min_rank, min_size=min_size))
    return shape, shape[-row_rank:]


@st.composite
def _arguments(draw: st.DrawFn, parameters: tuple[str, ...], eps_optional: bool) -> Arguments:
    eps = None if eps_optional and not draw(_USUALLY) else draw(EPSILONS)
    given = [draw(_USUALLY) for _ in parameters]
    shape, row = draw(_rows())
    affine = {n: tensor(row) if there else None for n, there in zip(parameters, given, strict=True)}
    return {"input": tensor(shape), "normalized_shape": row, **affine, "eps": eps}


define(
    "layer_norm",
    family="norm",
    reference=F.layer_norm,
    arguments=_arguments(("weight", "bias"), eps_optional=False),
)
define(
    "rms_norm",
    family="norm",
    reference=F.rms_norm,
    arguments=_arguments(("weight",), eps_optional=True),
)


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    x = widened(input)
    rstd = torch.rsqrt((x * x).mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + epsilon)
    return (x * rstd * widened(gamma)).to(input.dtype), rstd.detach()


@st.composite
def _npu_rms_norm_arguments(draw: st.DrawFn) -> Arguments:
    epsilon, (shape, row) = draw(EPSILONS), draw(_rows(min_rank=2))
    # At an Inf, CANN documents another result than the formula gives.
    values, gamma = tensor(shape, finite=True), tensor(row, finite=True)
    return {"input": values, "gamma": gamma, "epsilon": epsilon}


define(
    "npu_rms_norm",
    family="norm",
    reference=_rms_norm,
    implementation="torch_npu:npu_rms_norm",
    arguments=_npu_rms_norm_arguments(),
    formats=(),
)


def add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    total = x1 + x2
    return *_rms_norm(total, gamma, epsilon), total


def constant(shape: Shape) -> TensorSpec:
    """For an op without a derivative. At an Inf, CANN documents other results than a formula's."""
    return tensor(shape, finite=True, differentiable=False)


@st.composite
def _npu_add_rms_norm_arguments(draw: st.DrawFn) -> Arguments:
    epsilon, (shape, row) = draw(EPSILONS), draw(_rows(min_size=1))
    # torch_npu gives this op no derivative.
    x1, x2, gamma = constant(shape), constant(shape), constant(row)
    return {"x1": x1, "x2": x2, "gamma": gamma, "epsilon": epsilon}


define(
    "npu_add_rms_norm",
    family="norm",
    reference=add_rms_norm,
    implementation="torch_npu:npu_add_rms_norm",
    arguments=_npu_add_rms_norm_arguments(),
    formats=(),
)
