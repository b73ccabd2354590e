"""The steps of a batch normalisation whose batch is spread over cards."""

from gradfuzz.emulator.errors import require
from gradfuzz.emulator.rows import row
from gradfuzz.model.pytorch import Tensor


def _normalised(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor
) -> Tensor:
    # With the channels last, a vector of them broadcasts.
    result = (x.movedim(1, -1) - mean) * invstd
    result = result if weight is None else result * weight
    result = result if bias is None else result + bias
    return result.movedim(-1, 1)


def _gradient_totals(grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor) -> tuple[Tensor, ...]:
    grad, x = (each.movedim(1, -1).flatten(end_dim=-2) for each in (grad, x))
    of_grad, of_product = grad.sum(0), (grad * (x - mean)).sum(0)
    return of_grad, of_product, of_product * invstd, of_grad


def _input_gradient(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    grad_total: Tensor,
    product_total: Tensor,
    counts: Tensor,
) -> Tensor:
    projection = (x.movedim(1, -1) - mean) * invstd.square() * product_total
    result = (grad.movedim(1, -1) - (grad_total + projection) / counts.sum()) * invstd
    result = result if weight is None else result * weight
    return result.movedim(-1, 1)


def _gathered(
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor | None, ...]:
    total = counts.sum()
    shares = counts.to(means.dtype) / total
    mean = shares @ means
    variance = shares @ (invstds.pow(-2) - eps + (means - mean).square())
    return _updated(running_mean, running_variance, mean, variance, total, momentum, eps)


def _gathered_from_sums(
    sums: Tensor,
    square_sums: Tensor,
    counts: Tensor,
    running_mean: Tensor,
    running_variance: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor | None, ...]:
    require(counts.shape == sums.shape[:1], "there must be a count for each row of sums")
    require(square_sums.shape == sums.shape, "the two kinds of sums differ in shape")
    is_by_channel = running_mean.shape == running_variance.shape == sums.shape[1:]
    require(is_by_channel, "the running statistics must have a value for each channel")
    total = counts.sum()
    mean = sums.sum(0) / total
    variance = square_sums.sum(0) / total - mean.square()
    return _updated(running_mean, running_variance, mean, variance, total, momentum, eps)


def _updated(
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    total: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor | None, ...]:
    if running_mean is not None and running_variance is not None:
        running_mean = running_mean.lerp(mean, momentum)
        running_variance = running_variance.lerp(variance * total / (total - 1), momentum)
    return running_mean, running_variance, mean, (variance + eps).rsqrt()


row("BatchNormElemt", "tensor tensor tensor tensor tensor _double out", _normalised)
row(
    "BatchNormReduceBackward",
    "tensor tensor tensor tensor _tensor _bool _bool _bool out? out? out? out?",
    _gradient_totals,
)
row(
    "BatchNormElemtBackward",
    "tensor tensor tensor tensor tensor tensor tensor tensor out",
    _input_gradient,
)
row(
    "BatchNormGatherStatsWithCounts",
    "_tensor tensor tensor inout? inout? double double tensor out out",
    _gathered,
)
row(
    "SyncBatchNormGatherStats",
    "tensor tensor tensor inout inout float float out out",
    _gathered_from_sums,
)
