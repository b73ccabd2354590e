"""The PyTorch call that runs each of CANN's kernels, where it is not aten's op of the same name.

Each row takes the kernel's inputs in the kernel's order, and its attributes by their names. Saved
tensors that the forward pass computes, such as a mean, are taken and not used.
"""

from collections.abc import Callable
from functools import partial
from math import isclose
from typing import Any

from gradfuzz.recording.cann import building as b
from gradfuzz.recording.cann import sync_batch_norm
from gradfuzz.recording.cann.building import Tensor, backward, call, leaf, one_axis, only
from gradfuzz.recording.seen import SeenCall, UnusableCallError


def _hard_sigmoid(x: Tensor, alpha: float = 1 / 6, beta: float = 0.5) -> SeenCall:
    if not (isclose(alpha, 1 / 6, rel_tol=1e-5) and beta == 0.5):
        raise UnusableCallError("PyTorch calls it only with alpha=1/6 and beta=0.5")
    return call("Functional.hardsigmoid", leaf(x))


def _threshold(x: Tensor, threshold: Tensor, value: Tensor | None = None) -> SeenCall:
    """The kernel takes as tensors what PyTorch takes as numbers."""
    replacement = 0.0 if value is None else value.statistics.low
    return call("Functional.threshold", leaf(x), threshold.statistics.low, replacement)


def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    *lengths: Tensor,
    input_lengths: tuple[int, ...],
    target_lengths: tuple[int, ...],
    blank: int = 0,
    reduction: str = "none",
    zero_infinity: bool = False,
) -> SeenCall:
    """TTK gives the values of the two tensors of lengths as attributes."""
    return b.ctc_loss(log_probs, targets, input_lengths, target_lengths, blank, zero_infinity)


def _lp_loss(predict: Tensor, label: Tensor, p: int = 1, reduction: str = "mean") -> SeenCall:
    only(p, 1, "p")
    return b.loss("l1_loss", predict, label, reduction)


def _batch_norm(
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor | None = None,
    variance: Tensor | None = None,
    *,
    data_format: str,
    epsilon: float = 1e-5,
    is_training: bool = True,
    momentum: float = 0.1,
    **repeated: Any,
) -> SeenCall:
    """Some files repeat these attributes under PyTorch's names, which the kernel does not read."""
    input = b.channels_first(x, data_format)
    momentum = repeated.get("exponential_avg_factor", momentum)
    return b.batch_norm(input, scale, offset, mean, variance, is_training, momentum, epsilon)


def _batch_norm_grad(
    dy: Tensor,
    x: Tensor,
    scale: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    *saved: Tensor | None,
    data_format: str,
    epsilon: float = 1e-5,
    is_training: bool = True,
    output_mask: tuple[bool, ...] = (),
) -> SeenCall:
    input = b.channels_first(x, data_format)
    forward = b.batch_norm(input, scale, scale, mean, variance, is_training, 0.1, epsilon)
    return backward(b.channels_first(dy, data_format), forward)


def _group_norm(
    x: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    num_groups: int,
    data_format: str,
    eps: float = 1e-4,
    is_training: bool = True,
) -> SeenCall:
    """These kernels take the second axis for the channels, whatever the format says."""
    return b.group_norm(x, gamma, beta, num_groups, eps)


def _instance_norm(
    x: Tensor, gamma: Tensor, beta: Tensor, *, data_format: str, epsilon: float = 1e-6
) -> SeenCall:
    input = leaf(b.channels_first(x, data_format))
    return call("Functional.instance_norm", input, weight=leaf(gamma), bias=leaf(beta), eps=epsilon)


def _layer_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    begin_norm_axis: int = 0,
    begin_params_axis: int = 0,
    epsilon: float = 1e-5,
) -> SeenCall:
    if x.shape[begin_norm_axis:] != x.shape[begin_params_axis:]:
        raise UnusableCallError("PyTorch calls it only with begin_params_axis=begin_norm_axis")
    return b.layer_norm(x, x.shape[begin_norm_axis:], gamma, beta, epsilon)


def _layer_norm_grad(
    dy: Tensor, x: Tensor, spread: Tensor, mean: Tensor, gamma: Tensor, output_mask: Any = ()
) -> SeenCall:
    return backward(dy, b.layer_norm(x, gamma.shape, gamma, gamma))


_ACTIVATIONS: dict[str, Callable[..., SeenCall]] = {
    "clipped_swiglu": b.clipped_swiglu,
    "elu": b.elu,
    "elu_grad": lambda grads, activations: b.elu_backward(grads, 1.0, 1.0, 1.0, True, activations),
    "elu_grad_v2": lambda grads, saved, alpha=1.0, scale=1.0, input_scale=1.0, is_result=False: (
        b.elu_backward(grads, alpha, scale, input_scale, is_result, saved)
    ),
    "fast_gelu_grad": lambda dy, x: backward(dy, call("NPU.npu_fast_gelu", leaf(x))),
    "ge_glu_v2": b.geglu,
    "ge_glu_grad_v2": lambda dy, x, gelu, **options: backward(dy, b.geglu(x, **options)),
    "gelu": lambda x: b.gelu(x, "tanh"),
    "gelu_v2": b.gelu,
    "gelu_grad": lambda dy, x, y: backward(dy, b.gelu(x, "tanh")),
    "gelu_grad_v2": lambda dy, x, approximate="none": backward(dy, b.gelu(x, approximate)),
    "hard_sigmoid": _hard_sigmoid,
    "hardtanh_grad": lambda x, grad, min_val=-1.0, max_val=1.0: backward(
        grad, call("Functional.hardtanh", leaf(x), min_val, max_val)
    ),
    "leaky_relu": lambda x, negative_slope=0.0: call(
        "Functional.leaky_relu", leaf(x), negative_slope
    ),
    "leaky_relu_grad": lambda grads, x, negative_slope=0.0: backward(
        grads, call("Functional.leaky_relu", leaf(x), negative_slope)
    ),
    "log_sigmoid_grad": lambda grads, x: backward(grads, call("Functional.logsigmoid", leaf(x))),
    "log_softmax_v2": lambda x, axes=-1: call("Functional.log_softmax", leaf(x), one_axis(axes)),
    "log_softmax_grad": lambda grad, y, axis=-1, axes=None: call(
        "Aten.log_softmax_backward", grad, y, one_axis(axis if axes is None else axes)
    ),
    "mish_grad": lambda grad, x, tanhx=None: backward(grad, call("Functional.mish", leaf(x))),
    "relu_v2": lambda x: call("Functional.relu", leaf(x)),
    "relu_grad": lambda grads, x: call("Aten.threshold_backward", grads, x, 0),
    "sigmoid_grad": lambda y, dy: call("Aten.sigmoid_backward", dy, y),
    "silu_grad": lambda dy, x: backward(dy, b.silu(x)),
    "softmax_v2": lambda x, axes=-1, half_to_float=False: call(
        "Aten._softmax", leaf(x), one_axis(axes), half_to_float
    ),
    "softmax_grad": lambda y, grad, axes=-1: call("Aten.softmax_backward", grad, y, one_axis(axes)),
    "swi_glu": lambda x, dim=-1: call("NPU.npu_swiglu", leaf(x), dim),
    "swi_glu_grad": lambda dy, x, dim=-1: backward(dy, call("NPU.npu_swiglu", leaf(x), dim)),
    "swish": b.silu,
    "swish_grad": lambda grad, x, y, scale=1.0: backward(grad, b.silu(x, scale)),
    "threshold_v2": _threshold,
}

_LOSSES: dict[str, Callable[..., SeenCall]] = {
    "binary_cross_entropy": b.bce,
    "binary_cross_entropy_grad": lambda x, y, grad, weight=None, reduction="mean": backward(
        grad, b.bce(x, y, weight, reduction)
    ),
    "cross_entropy_loss": b.cross_entropy,
    "cross_entropy_loss_grad": b.cross_entropy_grad,
    "ctc_loss_v2": _ctc_loss,
    "fused_cross_entropy_loss_with_max_sum": b.loss_from_max_and_sum,
    "kl_div_loss_grad": partial(b.loss_backward, "kl_div"),
    "l1_loss_grad": partial(b.loss_backward, "l1_loss"),
    "lp_loss": _lp_loss,
    "mse_loss_grad": lambda x, label, dout, reduction="mean": b.loss_backward(
        "mse_loss", dout, x, label, reduction
    ),
    "nll_loss": b.nll_loss,
    "nll_loss_grad": lambda x, dy, target, weight, total_weight, **options: backward(
        dy, b.nll_loss(x, target, weight, **options)
    ),
    "smooth_l1_loss_v2": lambda x, label, sigma=1.0, reduction="mean": b.loss(
        "smooth_l1_loss", x, label, reduction, beta=sigma
    ),
    "smooth_l1_loss_grad_v2": lambda x, label, dout, sigma=1.0, reduction="mean": b.loss_backward(
        "smooth_l1_loss", dout, x, label, reduction, beta=sigma
    ),
}

_NORMS: dict[str, Callable[..., SeenCall]] = {
    "add_layer_norm": b.add_layer_norm,
    "add_rms_norm": b.add_rms_norm,
    "add_rms_norm_cast": partial(call, "NPU.npu_add_rms_norm_cast"),
    "add_rms_norm_quant": b.add_rms_norm_quant,
    **dict.fromkeys(("batch_norm", "batch_norm_v3"), _batch_norm),
    **dict.fromkeys(("batch_norm_grad", "batch_norm_grad_v3"), _batch_norm_grad),
    **dict.fromkeys(("group_norm", "group_norm_v2"), _group_norm),
    "group_norm_grad": lambda dy, mean, rstd, x, gamma, num_groups, **wanted: backward(
        dy, b.group_norm(x, gamma, gamma, num_groups)
    ),
    "deep_norm": b.deep_norm,
    "group_norm_silu": b.group_norm_silu,
    "instance_norm": _instance_norm,
    "instance_norm_grad": lambda dy, x, variance, mean, gamma: backward(
        b.channels_first(dy, "NDHWC"), _instance_norm(x, gamma, gamma, data_format="NDHWC")
    ),
    **dict.fromkeys(("layer_norm", "layer_norm_v3"), _layer_norm),
    "layer_norm_v4": lambda x, axes, gamma=None, beta=None, epsilon=1e-5: b.layer_norm(
        x, x.shape[-axes.shape[0] :], gamma, beta, epsilon
    ),
    **dict.fromkeys(("layer_norm_grad", "layer_norm_grad_v3"), _layer_norm_grad),
    "lp_norm_v2": b.vector_norm,
    "rms_norm": b.rms_norm,
    "rms_norm_grad": lambda dy, x, rstd, gamma, epsilon=1e-6: backward(
        dy, b.rms_norm(x, gamma, epsilon)
    ),
    "sync_batch_norm_backward_elemt": sync_batch_norm.backward_elemt_kernel,
    "sync_batch_norm_backward_reduce": sync_batch_norm.backward_reduce_kernel,
    "sync_batch_norm_gather_stats": sync_batch_norm.gather_stats,
}

KERNELS = {**_ACTIVATIONS, **_LOSSES, **_NORMS}
