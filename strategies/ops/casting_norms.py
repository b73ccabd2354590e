"""More of the compound family: an RMS norm of a sum, whose result is then cast or quantised."""

from hypothesis import strategies as st

from gradfuzz.model.op import Arguments, define
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.strategies import TensorSpec, shapes, tensor
from gradfuzz.strategies.ops.norm import EPSILONS, add_rms_norm, constant

_HALVES = ("float16", "bfloat16")
_INT8 = torch.iinfo(torch.int8)


@st.composite
def _summands(draw: st.DrawFn) -> Arguments:
    epsilon, shape = draw(EPSILONS), draw(shapes(min_rank=2, min_size=1))
    values = constant(shape)
    return {"x1": values, "x2": values, "gamma": constant(shape[-1:]), "epsilon": epsilon}


def _add_rms_norm_cast(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, ...]:
    """The fp32 result may be the 16-bit one, widened."""
    result, rstd, total = add_rms_norm(x1, x2, gamma, epsilon)
    return result.to(rstd.dtype), result, rstd, total


define(
    "npu_add_rms_norm_cast",
    family="compound",
    by_default=False,
    reference=_add_rms_norm_cast,
    implementation="torch_npu:npu_add_rms_norm_cast",
    arguments=_summands(),
    dtypes=_HALVES,
    formats=(),
)


def _add_rms_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales1: Tensor,
    zero_points1: Tensor | None = None,
    beta: Tensor | None = None,
    scales2: Tensor | None = None,
    zero_points2: Tensor | None = None,
    *,
    epsilon: float = 1e-6,
    div_mode: bool = True,
) -> tuple[Tensor, ...]:
    """The int8 results come as floats, so that the bound can let a near tie round either way."""
    result, rstd, total = add_rms_norm(x1, x2, gamma, epsilon)
    result = result.to(rstd.dtype)
    if beta is not None:
        result = result + beta

    def quantised(scales: Tensor, zero_points: Tensor | None) -> Tensor:
        scaled = result / scales if div_mode else result * scales
        shifted = scaled if zero_points is None else scaled + zero_points
        return shifted.clamp(_INT8.min, _INT8.max).round()

    first = quantised(scales1, zero_points1)
    return (first, total) if scales2 is None else (first, quantised(scales2, zero_points2), total)


def npu_add_rms_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales1: Tensor,
    zero_points1: Tensor | None = None,
    beta: Tensor | None = None,
    scales2: Tensor | None = None,
    zero_points2: Tensor | None = None,
    **options: float,
) -> tuple[Tensor, ...]:
    first, second, total = torch.ops.npu.npu_add_rms_norm_quant(
        x1, x2, gamma, scales1, zero_points1, beta, scales2, zero_points2, **options
    )
    return (first.float(), total) if scales2 is None else (first.float(), second.float(), total)


@st.composite
def _quant_arguments(draw: st.DrawFn) -> Arguments:
    div_mode, has_zero_points, has_beta, has_second = (draw(st.booleans()) for _ in range(4))
    given = draw(_summands())
    row = given["gamma"].shape
    low, high = (2**-6, 1.0) if div_mode else (1.0, 2**6)
    scales = tensor(row, low=low, high=high, differentiable=False, dtype="float32")
    offsets = TensorSpec(row, "int32", low=-20, high=20, finite=True, differentiable=False)
    zero_points = offsets if has_zero_points else None
    return {
        **given,
        "scales1": scales,
        "zero_points1": zero_points,
        "beta": given["gamma"] if has_beta else None,
        "scales2": scales if has_second else None,
        "zero_points2": zero_points if has_second else None,
        "div_mode": div_mode,
    }


define(
    "npu_add_rms_norm_quant",
    family="compound",
    by_default=False,
    reference=_add_rms_norm_quant,
    implementation=npu_add_rms_norm_quant,
    arguments=_quant_arguments(),
    dtypes=_HALVES,
    formats=(),
)
