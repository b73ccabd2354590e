"""What the tables of aclnn APIs and of kernels share: the PyTorch calls that run them."""

from dataclasses import replace
from math import inf, prod
from typing import Any

from gradfuzz.model.case import Strides
from gradfuzz.model.domains import DEFAULT_IGNORE_INDEX, class_count
from gradfuzz.recording.cann.written import between
from gradfuzz.recording.seen import SeenCall, SeenTensor, UnusableCallError

Tensor = SeenTensor

_REDUCTIONS = {0: "none", 1: "mean", 2: "sum", 3: "batchmean"}
# As CANN numbers the dtypes.
_INT8 = 2
_CHANNELS_LAST = ("NHWC", "NDHWC")
# CANN writes the order of the largest and of the smallest element's norm as int32's ends.
_INFINITE_ORDERS: dict[float, float] = {2**31 - 1: inf, -(2**31): -inf}


def call(api: str, *args: Any, **kwargs: Any) -> SeenCall:
    return SeenCall(api, args, kwargs, may_be_autocast=False)


def leaf(tensor: Tensor | None) -> Any:
    """The tensor, with its gradient checked."""
    return tensor and replace(tensor, requires_grad=True)


def backward(upstream: Tensor, forward: SeenCall) -> SeenCall:
    """The backward kernel runs through autograd, on what the forward one really saves."""
    if forward.kwargs.get("reduction", "none") != "none":
        # The kernels take the gradient of a total in any shape of one element.
        upstream = replace(upstream, shape=(1,) if forward.api.startswith("NPU.") else ())
    forward.upstreams[0] = upstream
    return forward


def only(value: Any, taken: Any, name: str) -> None:
    """For an argument that the kernel has and the PyTorch function lacks."""
    if value != taken:
        raise UnusableCallError(f"PyTorch calls it only with {name}={taken}")


def within(tensor: Tensor, least: float, most: float = inf) -> Tensor:
    """With its range cut down to the values that the op takes."""
    seen = tensor.statistics
    ends = seen.low, seen.high
    low, high = (None if end is None else min(max(end, least), most) for end in ends)
    return replace(tensor, statistics=replace(seen, low=low, high=high))


def one_axis(axes: int | tuple[int, ...]) -> int:
    if isinstance(axes, tuple) and len(axes) != 1:
        raise UnusableCallError("PyTorch calls it only with one axis")
    return axes[0] if isinstance(axes, tuple) else axes


def elu(
    input: Tensor, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0
) -> SeenCall:
    if (scale, input_scale) == (1, 1):
        return call("Functional.elu", leaf(input), alpha)
    return call("Torch.aten_elu", leaf(input), alpha, scale, input_scale)


def elu_backward(
    grad: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool, saved: Tensor
) -> SeenCall:
    if is_result:
        return call("Aten.elu_backward", grad, alpha, scale, input_scale, True, saved)
    return backward(grad, elu(saved, alpha, scale, input_scale))


def gelu(input: Tensor, approximate: str | int = "none") -> SeenCall:
    words = {0: "none", 1: "tanh"}
    word = words[approximate] if isinstance(approximate, int) else approximate
    return call("Functional.gelu", leaf(input), approximate=word)


def geglu(
    input: Tensor, dim: int = -1, approximate: int = 1, activate_left: bool = False
) -> SeenCall:
    return call("NPU.npu_geglu", leaf(input), dim, approximate, activate_left)


def silu(input: Tensor, scale: float | None = 1.0) -> SeenCall:
    only(1.0 if scale is None else scale, 1.0, "scale")
    return call("Functional.silu", leaf(input))


def loss(
    name: str, input: Tensor, target: Tensor, reduction: str | int = "mean", **options: Any
) -> SeenCall:
    """The kernels compute only the input's gradient."""
    word = _REDUCTIONS[reduction] if isinstance(reduction, int) else reduction
    return call(f"Functional.{name}", leaf(input), target, reduction=word, **options)


def loss_backward(
    name: str,
    grad: Tensor,
    input: Tensor,
    target: Tensor,
    reduction: str | int = "mean",
    **options: Any,
) -> SeenCall:
    return backward(grad, loss(name, input, target, reduction, **options))


def bce(
    input: Tensor, target: Tensor, weight: Tensor | None = None, reduction: str | int = "mean"
) -> SeenCall:
    pair = within(input, 0, 1), within(target, 0, 1)
    return loss("binary_cross_entropy", *pair, reduction, weight=weight)


def bce_with_logits(
    input: Tensor, target: Tensor, weight: Tensor | None, pos_weight: Tensor | None, reduction: int
) -> SeenCall:
    weights = {"weight": weight, "pos_weight": pos_weight}
    return loss("binary_cross_entropy_with_logits", input, target, reduction, **weights)


def labels(target: Tensor, scores: Tensor, lowest: int = 0) -> Tensor:
    """As int64, which alone PyTorch takes, and within the classes that there are."""
    last = max(class_count(scores.shape) - 1, 0)
    seen = target.statistics
    low = lowest if seen.low is None else min(max(seen.low, lowest), last)
    high = last if seen.high is None else min(max(seen.high, low), last)
    return replace(target, dtype="int64", statistics=between(int(low), int(high)))


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str | int = "mean",
    ignore_index: int = DEFAULT_IGNORE_INDEX,
) -> SeenCall:
    options = {"weight": weight, "ignore_index": ignore_index}
    return loss("nll_loss", input, labels(target, input), reduction, **options)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = DEFAULT_IGNORE_INDEX,
    label_smoothing: float = 0.0,
    lse_square_scale_for_zloss: float = 0.0,
    return_zloss: bool = False,
) -> SeenCall:
    return call(
        "NPU.npu_cross_entropy_loss",
        # torch_npu documents no gradient with smoothing.
        input if label_smoothing else leaf(input),
        labels(target, input),
        weight,
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        lse_square_scale_for_zloss=lse_square_scale_for_zloss,
        return_zloss=return_zloss,
    )


def cross_entropy_grad(
    grad: Tensor,
    log_prob: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    grad_zloss: Tensor | None = None,
    lse_for_zloss: Tensor | None = None,
    *args: Any,
    **options: Any,
) -> SeenCall:
    forward = cross_entropy(leaf(log_prob), target, weight, *args, **options)
    return backward(grad, forward)


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: tuple[int, ...],
    target_lengths: tuple[int, ...],
    blank: int = 0,
    zero_infinity: bool = False,
) -> SeenCall:
    """The kernel gives each sample's loss, and leaves any reduction to PyTorch."""
    whole = replace(targets, dtype=targets.dtype if targets.dtype == "int32" else "int64")
    arguments = leaf(log_probs), whole, input_lengths, target_lengths, blank
    seen = call("Functional.ctc_loss", *arguments, reduction="none", zero_infinity=zero_infinity)
    # The meta device cannot run this op, so it cannot be asked for the shape.
    seen.outputs[0] = SeenTensor(log_probs.shape[1:-1], log_probs.dtype)
    return seen


def channels_first(tensor: Tensor, data_format: str) -> Tensor:
    """PyTorch has the channels on the second axis, and tells where they are stored by strides."""
    if data_format not in _CHANNELS_LAST:
        return tensor
    batch, *others, channels = tensor.shape
    rank = len(tensor.shape)
    strides = Strides((0, *range(2, rank), 1), (1,) * rank, (0,) * rank)
    shape = batch, channels, *others
    return replace(tensor, shape=shape, strides=strides if strides.kinds else None)


def batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> SeenCall:
    affine = leaf(weight), leaf(bias)
    options = training, momentum, eps
    if training and _has_single_values(input, input.shape[1]):
        # A single value has no unbiased variance for the running one to take in.
        return call("Aten.native_batch_norm", leaf(input), *affine, None, None, *options)
    return call("Functional.batch_norm", leaf(input), mean, variance, *affine, *options)


def group_norm(
    input: Tensor, gamma: Tensor | None, beta: Tensor | None, groups: int, eps: float = 1e-5
) -> SeenCall:
    api = "Torch.group_norm" if _has_single_values(input, groups) else "Functional.group_norm"
    return call(api, leaf(input), groups, leaf(gamma), leaf(beta), eps)


def _has_single_values(input: Tensor, statistics: int) -> bool:
    """Each mean is then of one value. The kernels take that, but `torch.nn.functional` does not."""
    return prod(input.shape) == statistics


def layer_norm(
    input: Tensor,
    shape: tuple[int, ...],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> SeenCall:
    return call("Functional.layer_norm", leaf(input), shape, leaf(weight), leaf(bias), eps)


def rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> SeenCall:
    return call("NPU.npu_rms_norm", leaf(input), leaf(gamma), epsilon)


def add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> SeenCall:
    """torch_npu gives it no derivative."""
    return call("NPU.npu_add_rms_norm", x1, x2, gamma, epsilon)


def add_rms_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales1: Tensor,
    scales2: Tensor | None = None,
    zero_points1: Tensor | None = None,
    zero_points2: Tensor | None = None,
    beta: Tensor | None = None,
    axis: int = -1,
    epsilon: float = 1e-6,
    div_mode: bool = True,
    dst_type: int = _INT8,
) -> SeenCall:
    only(axis, -1, "axis")
    if dst_type != _INT8:
        raise UnusableCallError("it quantises to another type than int8")
    tensors = x1, x2, gamma, scales1, zero_points1, beta, scales2, zero_points2
    return call("NPU.npu_add_rms_norm_quant", *tensors, epsilon=epsilon, div_mode=div_mode)


def clipped_swiglu(
    x: Tensor,
    group_index: Tensor | None = None,
    dim: int = -1,
    alpha: float = 1.702,
    limit: float = 7.0,
    bias: float = 1.0,
    interleaved: bool = True,
) -> SeenCall:
    if group_index is not None and group_index.statistics.low is None:
        # Groups of these sizes cover most of the rows, and at least one.
        even_share = max(prod(x.shape[:dim]) // max(prod(group_index.shape), 1), 1)
        group_index = replace(group_index, statistics=between(even_share // 2 + 1, even_share))
    options = {"alpha": alpha, "limit": limit, "bias": bias, "interleaved": interleaved}
    return call("NPU.npu_clipped_swiglu", x, group_index=group_index, dim=dim, **options)


def add_layer_norm(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    beta: Tensor,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
    additional_output: bool = False,
) -> SeenCall:
    only(bias, None, "bias")
    tensors = map(leaf, (x1, x2, gamma, beta))
    return call("NPU.npu_add_layer_norm", *tensors, epsilon, additional_output)


def deep_norm(
    x: Tensor, gx: Tensor, beta: Tensor, gamma: Tensor, alpha: float = 0.3, epsilon: float = 1e-6
) -> SeenCall:
    return call("NPU.npu_deep_norm", *map(leaf, (x, gx, beta, gamma)), alpha, epsilon)


def group_norm_silu(
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    num_groups: int,
    eps: float = 1e-5,
    activate_silu: bool = True,
) -> SeenCall:
    only(activate_silu, True, "activate_silu")
    return call("NPU.npu_group_norm_silu", x, gamma, beta, num_groups, eps)


def loss_from_max_and_sum(
    logits_max: Tensor,
    sum_exp_logits: Tensor,
    predicted_logits: Tensor,
    label_smoothing: float = 0.0,
    input: Tensor | None = None,
    weight: Tensor | None = None,
    logits: Tensor | None = None,
) -> SeenCall:
    """CANN reserves `input` and `weight` for later, and documents that they be left out."""
    only(label_smoothing, 0, "label_smoothing")
    rows = logits_max, sum_exp_logits, predicted_logits
    return call(
        "NPU.npu_fused_cross_entropy_loss_with_max_sum", *rows, vocab_parallel_logits=logits
    )


def vector_norm(
    input: Tensor, p: float = 2, axes: tuple[int, ...] = (), keepdim: bool = False
) -> SeenCall:
    order = _INFINITE_ORDERS.get(p, p)
    return call("Torch.linalg_vector_norm", leaf(input), order, axes or None, keepdim)
