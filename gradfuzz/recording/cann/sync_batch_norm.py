"""The PyTorch calls that run the steps of a batch norm whose batch is spread over cards."""

from dataclasses import replace
from math import prod

from gradfuzz.recording.cann.building import Tensor, call, within
from gradfuzz.recording.cann.written import between
from gradfuzz.recording.seen import SeenCall
from gradfuzz.strategies.ops.sync_batch_norm import LEAST_INVSTD


def elemt(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    eps: float,
) -> SeenCall:
    positive = within(invstd, LEAST_INVSTD)
    return call("Torch.batch_norm_elemt", input, weight, bias, mean, positive, eps)


def backward_reduce(*arguments: Tensor | bool | None) -> SeenCall:
    return call("Torch.batch_norm_backward_reduce", *arguments)


def backward_elemt(
    grad: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    counter: Tensor,
) -> SeenCall:
    totals = sum_dy, sum_dy_xmu, within(counter, 1)
    return call("Torch.batch_norm_backward_elemt", grad, input, mean, invstd, weight, *totals)


def gather_stats_with_counts(
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> SeenCall:
    statistics = mean, within(invstd, LEAST_INVSTD), running_mean, running_var
    name = "Torch.batch_norm_gather_stats_with_counts"
    return call(name, input, *statistics, momentum, eps, within(counts, 1))


def gather_stats(
    total_sum: Tensor,
    total_square_sum: Tensor,
    sample_count: Tensor,
    mean: Tensor,
    variance: Tensor,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> SeenCall:
    # torch_npu takes the norm's input too, only to count its channels.
    input = _as_one_sample(mean)
    tensors = input, total_sum, total_square_sum, mean, variance
    return call("NPU.batch_norm_gather_stats_update", *tensors, momentum, eps, sample_count)


def backward_elemt_kernel(grad: Tensor, input: Tensor, *by_channel: Tensor) -> SeenCall:
    """The kernel gets the statistics broadcast, and the totals already divided by the count."""
    mean, invstd, weight, mean_dy, mean_dy_xmu = map(_as_channels, by_channel)
    one = Tensor((1,), "int32", statistics=between(1, 1))
    pair = _as_one_sample(grad), _as_one_sample(input)
    return backward_elemt(*pair, mean, invstd, weight, mean_dy, mean_dy_xmu, one)


def backward_reduce_kernel(
    sum_dy: Tensor, sum_dy_x: Tensor, mean: Tensor, invstd: Tensor
) -> SeenCall:
    """The kernel gets two totals over the batch, which PyTorch computes from a gradient and an
    input. Those get the totals' ranges."""
    pair = _as_one_sample(sum_dy), _as_one_sample(sum_dy_x)
    statistics = _as_channels(mean), _as_channels(invstd)
    return backward_reduce(*pair, *statistics, _as_channels(mean), True, True, False)


def _as_channels(tensor: Tensor) -> Tensor:
    """These kernels work element by element, so each element can be a channel of its own."""
    return replace(tensor, shape=(prod(tensor.shape),))


def _as_one_sample(tensor: Tensor) -> Tensor:
    return replace(tensor, shape=(1, prod(tensor.shape)))
