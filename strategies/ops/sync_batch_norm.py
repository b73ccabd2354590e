"""The steps of a batch norm whose batch is spread over cards, as `nn.SyncBatchNorm` calls them.

PyTorch has no CPU kernel for any of them, and no derivative. Each takes finite inputs only.
"""

from hypothesis import strategies as st

from gradfuzz.model.op import Arguments, Function, define
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.strategies import TensorSpec, shapes, tensor
from gradfuzz.strategies.ops.norm import EPSILONS, constant, widened
from gradfuzz.strategies.shapes import Shape
from gradfuzz.strategies.tables import one_of

# CANN turns it back into a variance, which loses its sign and cannot be infinite.
LEAST_INVSTD = 2**-6


def _declare(
    name: str, reference: Function, implementation: Function, drawn: st.SearchStrategy[Arguments]
) -> None:
    define(
        name,
        family="sync_batch_norm",
        by_default=False,
        reference=reference,
        implementation=implementation,
        arguments=drawn,
        formats=(),
    )


def _by_channel(values: Tensor, input: Tensor) -> Tensor:
    """So that they line up with the input's second axis."""
    return widened(values).reshape(input.shape[1], *[1] * (input.dim() - 2))


def _statistics_dtype(input: Tensor, mean: Tensor) -> torch.dtype:
    """torch_npu's rule."""
    return torch.half if input.dtype == mean.dtype == torch.half else widened(mean).dtype


def _statistic(shape: Shape) -> TensorSpec:
    return tensor(shape, finite=True, differentiable=False, dtype="float32")


def _invstd(shape: Shape) -> TensorSpec:
    return tensor(shape, low=LEAST_INVSTD, high=2**10, differentiable=False, dtype="float32")


def _counts(cards: int, dtype: str) -> TensorSpec:
    """How many values each card has of a channel."""
    return TensorSpec((cards,), dtype, low=2, high=4096, finite=True, differentiable=False)


@st.composite
def _normalised(draw: st.DrawFn) -> Arguments:
    has_weight, shape = draw(st.booleans()), draw(shapes(min_rank=2, max_rank=5, min_size=1))
    channels = shape[1:2]
    return {
        "input": constant(shape),
        "mean": _statistic(channels),
        "invstd": _invstd(channels),
        "weight": _statistic(channels) if has_weight else None,
    }


def _batch_norm_elemt(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    mean: Tensor,
    invstd: Tensor,
    eps: float,
) -> Tensor:
    """`invstd` has the epsilon in it already."""
    result = (widened(input) - _by_channel(mean, input)) * _by_channel(invstd, input)
    if weight is not None:
        result = result * _by_channel(weight, input)
    if bias is not None:
        result = result + _by_channel(bias, input)
    return result.to(input.dtype)


def batch_norm_elemt(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    mean: Tensor,
    invstd: Tensor,
    eps: float,
) -> Tensor:
    return torch.batch_norm_elemt(input, weight, bias, mean, invstd, eps)


@st.composite
def _elemt_arguments(draw: st.DrawFn) -> Arguments:
    eps, has_bias, given = draw(EPSILONS), draw(st.booleans()), draw(_normalised())
    return {**given, "bias": given["mean"] if has_bias else None, "eps": eps}


_declare("batch_norm_elemt", _batch_norm_elemt, batch_norm_elemt, _elemt_arguments())


def _batch_norm_backward_reduce(
    grad_out: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None = None,
    input_g: bool = True,
    weight_g: bool = True,
    bias_g: bool = True,
) -> tuple[Tensor, ...]:
    """Only the totals that are asked for."""
    others = 0, *range(2, input.dim())
    grad = widened(grad_out.view(input.shape))
    sum_dy = grad.sum(others)
    sum_dy_xmu = (grad * (widened(input) - _by_channel(mean, input))).sum(others)
    totals = sum_dy, sum_dy_xmu, sum_dy_xmu * widened(invstd).view(sum_dy.shape), sum_dy
    asked_for = zip(totals, (input_g, input_g, weight_g, bias_g), strict=True)
    dtype = _statistics_dtype(input, mean)
    return tuple(total.to(dtype) for total, is_wanted in asked_for if is_wanted)


def batch_norm_backward_reduce(
    grad_out: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None = None,
    input_g: bool = True,
    weight_g: bool = True,
    bias_g: bool = True,
) -> tuple[Tensor, ...]:
    wanted = input_g, weight_g, bias_g
    totals = torch.batch_norm_backward_reduce(grad_out, input, mean, invstd, weight, *wanted)
    return tuple(total for total in totals if total is not None)


@st.composite
def _backward_reduce_arguments(draw: st.DrawFn) -> Arguments:
    wanted = draw(one_of(((True, True), (True, False), (False, True))))
    has_bias, given = draw(st.booleans()), draw(_normalised())
    # The weight's and the bias's gradients need a weight.
    is_affine = given["weight"] is not None
    return {
        "grad_out": given["input"],
        **given,
        "input_g": wanted[0] or not is_affine,
        "weight_g": wanted[1] and is_affine,
        "bias_g": has_bias and is_affine,
    }


_declare(
    "batch_norm_backward_reduce",
    _batch_norm_backward_reduce,
    batch_norm_backward_reduce,
    _backward_reduce_arguments(),
)


def _batch_norm_backward_elemt(
    grad_out: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None = None,
    *,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    count: Tensor,
) -> Tensor:
    total = count.to(widened(mean).dtype).sum()
    scale = _by_channel(invstd, input)
    slope = scale * scale * _by_channel(sum_dy_xmu, input) / total
    centred_grad = widened(grad_out.view(input.shape)) - _by_channel(sum_dy, input) / total
    result = (centred_grad - (widened(input) - _by_channel(mean, input)) * slope) * scale
    if weight is not None:
        result = result * _by_channel(weight, input)
    return result.to(input.dtype)


def batch_norm_backward_elemt(
    grad_out: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None = None,
    *,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    count: Tensor,
) -> Tensor:
    totals = sum_dy, sum_dy_xmu, count
    return torch.batch_norm_backward_elemt(grad_out, input, mean, invstd, weight, *totals)


@st.composite
def _backward_elemt_arguments(draw: st.DrawFn) -> Arguments:
    cards, given = draw(one_of((2, 1, 8))), draw(_normalised())
    count = _counts(cards, "int32")
    totals = {"sum_dy": given["mean"], "sum_dy_xmu": given["mean"], "count": count}
    return {"grad_out": given["input"], **given, **totals}


_declare(
    "batch_norm_backward_elemt",
    _batch_norm_backward_elemt,
    batch_norm_backward_elemt,
    _backward_elemt_arguments(),
)


def _batch_norm_gather_stats_with_counts(
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    *,
    counts: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """`mean` and `invstd` have a row for each card. The input only gives the number of channels."""
    means = widened(mean).view(len(counts), input.shape[1])
    sizes = counts.to(means.dtype)[:, None]
    overall = (means * sizes).sum(0) / sizes.sum()
    spreads = widened(invstd).view(means.shape).pow(-2) - eps + (means - overall).square()
    variance = (spreads * sizes).sum(0) / sizes.sum()
    dtype = _statistics_dtype(input, mean)
    return overall.to(dtype), (variance + eps).rsqrt().to(dtype)


def batch_norm_gather_stats_with_counts(
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    *,
    counts: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor]:
    # The kernel updates these two, which is not compared.
    running = [None if each is None else each.clone() for each in (running_mean, running_var)]
    gather = torch.batch_norm_gather_stats_with_counts
    return gather(input, mean, invstd, running[0], running[1], momentum, eps, counts)


@st.composite
def _gather_arguments(draw: st.DrawFn) -> Arguments:
    options = {"momentum": draw(one_of((0.1, 1.0))), "eps": draw(EPSILONS)}
    is_tracking = draw(st.booleans())
    cards, channels = shape = draw(shapes(min_rank=2, max_rank=2, min_size=1))
    return {
        "input": constant((2, channels)),
        "mean": _statistic(shape),
        "invstd": _invstd(shape),
        "running_mean": _statistic((channels,)) if is_tracking else None,
        "running_var": _invstd((channels,)) if is_tracking else None,
        "counts": _counts(cards, "float32"),
        **options,
    }


_declare(
    "batch_norm_gather_stats_with_counts",
    _batch_norm_gather_stats_with_counts,
    batch_norm_gather_stats_with_counts,
    _gather_arguments(),
)


def _gather_stats_update(
    input: Tensor,
    sums: Tensor,
    square_sums: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, ...]:
    """torch_npu's own form of that step, which takes each card's sums. The running statistics are
    the last two results."""
    by_card = len(counts), input.shape[1]
    total = counts.to(widened(sums).dtype).sum()
    mean = widened(sums).view(by_card).sum(0) / total
    variance = widened(square_sums).view(by_card).sum(0) / total - mean * mean

    def updated(running: Tensor, latest: Tensor) -> Tensor:
        return (widened(running) * (1 - momentum) + latest * momentum).to(running.dtype)

    return (
        mean.to(sums.dtype),
        (variance + eps).rsqrt().to(sums.dtype),
        updated(running_mean, mean),
        updated(running_var, variance * total / (total - 1)),
    )


def npu_batch_norm_gather_stats_update(
    input: Tensor,
    sums: Tensor,
    square_sums: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, ...]:
    running = running_mean.clone(), running_var.clone()
    gather = torch.ops.npu.batch_norm_gather_stats_update
    return *gather(input, sums, square_sums, *running, momentum, eps, counts), *running


@st.composite
def _gather_sums_arguments(draw: st.DrawFn) -> Arguments:
    options = {"momentum": draw(one_of((0.1, 1.0))), "eps": draw(EPSILONS)}
    cards, channels = shape = draw(shapes(min_rank=2, max_rank=2, min_size=1))
    return {
        "input": constant((2, channels)),
        # Within these ranges the variance is positive, whatever the counts.
        "sums": tensor(shape, low=-4, high=4, differentiable=False),
        "square_sums": tensor(shape, low=16, high=1024, differentiable=False),
        "running_mean": constant((channels,)),
        "running_var": constant((channels,)),
        "counts": _counts(cards, "int32"),
        **options,
    }


_declare(
    "npu_batch_norm_gather_stats_update",
    _gather_stats_update,
    npu_batch_norm_gather_stats_update,
    _gather_sums_arguments(),
)
