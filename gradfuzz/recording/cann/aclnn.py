"""The PyTorch call that runs each aclnn API, where it is not aten's op of the same name.

Each row takes the API's arguments in the API's order, without its outputs. Saved tensors that the
forward pass computes, such as a mean, are taken and not used.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from gradfuzz.model.domains import END_OF_LABELS
from gradfuzz.recording.cann import building as b
from gradfuzz.recording.cann import sync_batch_norm
from gradfuzz.recording.cann.building import Tensor, backward, call, leaf
from gradfuzz.recording.seen import SeenCall, UnusableCallError

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _leaky_relu_backward(
    grad: Tensor, input: Tensor, negative_slope: float, self_is_result: bool
) -> SeenCall:
    if self_is_result:
        return call("Aten.leaky_relu_backward", grad, input, negative_slope, True)
    return backward(grad, call("Functional.leaky_relu", leaf(input), negative_slope))


def _logit(input: Tensor, eps: float = -1.0) -> SeenCall:
    """A negative eps stands for none."""
    return call("Torch.logit", leaf(input), None if eps < 0 else eps)


def _multilabel_margin_loss(input: Tensor, target: Tensor, reduction: int) -> SeenCall:
    classes = b.labels(target, input, END_OF_LABELS)
    seen = b.loss("multilabel_margin_loss", input, classes, reduction)
    # The meta device gives a single row's loss an axis that the kernels do not.
    is_total = seen.kwargs["reduction"] != "none"
    seen.outputs[0] = Tensor(() if is_total else input.shape[:-1], input.dtype)
    return seen


def _ctc_loss_backward(
    grad: Tensor,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: tuple[int, ...],
    target_lengths: tuple[int, ...],
    neg_log_likelihood: Tensor,
    log_alpha: Tensor,
    blank: int,
    zero_infinity: bool,
) -> SeenCall:
    forward = b.ctc_loss(log_probs, targets, input_lengths, target_lengths, blank, zero_infinity)
    return backward(grad, forward)


def _batch_norm_backward(
    grad: Tensor,
    input: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    save_mean: Tensor | None,
    save_invstd: Tensor | None,
    training: bool,
    eps: float,
    output_mask: tuple[bool, ...],
) -> SeenCall:
    forward = b.batch_norm(input, weight, weight, running_mean, running_var, training, 0.1, eps)
    return backward(grad, forward)


def _deep_norm_grad(dy: Tensor, x: Tensor, gx: Tensor, *rest: Any) -> SeenCall:
    """ops-nn's cases have a beta before gamma, which the API does not take."""
    gamma, _mean, _rstd, alpha = rest[-4:]
    return backward(dy, b.deep_norm(x, gx, gamma, gamma, alpha))


def _group_norm_swish(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    num_groups: int,
    data_format: str,
    eps: float,
    activate_swish: bool,
    swish_scale: float,
) -> SeenCall:
    b.only(activate_swish, True, "activateSwish")
    affine = leaf(gamma), leaf(beta)
    return call("NPU.npu_group_norm_swish", leaf(x), num_groups, *affine, eps, swish_scale)


def _group_norm_swish_grad(
    dy: Tensor,
    mean: Tensor,
    rstd: Tensor,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    num_groups: int,
    data_format: str,
    swish_scale: float,
    dgamma_is_require: bool,
    dbeta_is_require: bool,
) -> SeenCall:
    forward = _group_norm_swish(x, gamma, beta, num_groups, data_format, 1e-5, True, swish_scale)
    return backward(dy, forward)


def _window_softmax(
    x: Tensor, mask: Tensor | None, bias: Tensor, scale_value: float, inner_precision_mode: int
) -> SeenCall:
    b.only(inner_precision_mode, 0, "innerPrecisionMode")
    named = {"relative_pos_bias": bias, "scale_value": scale_value}
    return call("NPU.npu_masked_softmax_with_rel_pos_bias", x, mask, **named)


def _add_layer_norm_grad(
    dy: Tensor,
    x1: Tensor,
    x2: Tensor,
    rstd: Tensor,
    mean: Tensor,
    gamma: Tensor,
    dsum: Tensor | None = None,
) -> SeenCall:
    forward = b.add_layer_norm(x1, x2, gamma, gamma, additional_output=dsum is not None)
    if dsum is not None:
        forward.upstreams[1] = dsum
    return backward(dy, forward)


def _add_rms_norm_quant(*arguments: Any) -> SeenCall:
    """It lacks V2's beta. ops-nn's cases end in a kernel type, which the API does not take."""
    tensors, (axis, epsilon, div_mode) = arguments[:7], arguments[7:10]
    options: dict[str, Any] = {"axis": axis, "epsilon": epsilon, "div_mode": div_mode}
    return b.add_rms_norm_quant(*tensors, **options)


def _quantized_batch_norm(*arguments: Any) -> SeenCall:
    raise UnusableCallError("PyTorch calls it only on quantised tensors, which no case can hold")


_ACTIVATIONS: dict[str, Callable[..., SeenCall]] = {
    "AddRelu": lambda x, other, alpha: call("Aten._add_relu", x, other, alpha=alpha),
    "ClippedSwiglu": b.clipped_swiglu,
    "Elu": b.elu,
    "EluBackward": b.elu_backward,
    "FastGeluBackward": lambda grad, x: backward(grad, call("NPU.npu_fast_gelu", leaf(x))),
    "GeGlu": b.geglu,
    "GeGluV3": b.geglu,
    "GeGluBackward": lambda grad, x, gelu, dim, approximate: backward(
        grad, b.geglu(x, dim, approximate)
    ),
    "GeGluV3Backward": lambda grad, x, gelu, dim, approximate, activate_left: backward(
        grad, b.geglu(x, dim, approximate, activate_left)
    ),
    "Gelu": lambda x: b.gelu(x, "tanh"),
    "GeluV2": b.gelu,
    "GeluBackward": lambda grad, x: backward(grad, b.gelu(x, "tanh")),
    "GeluBackwardV2": lambda grad, x, approximate: backward(grad, b.gelu(x, approximate)),
    "GeluMul": lambda x, approximate: call("NPU.npu_gelu_mul", x, approximate=approximate),
    "Heaviside": lambda x, values: call("Torch.heaviside", x, values),
    "LeakyReluBackward": _leaky_relu_backward,
    "LogSigmoidBackward": lambda grad, x, buffer: backward(
        grad, call("Functional.logsigmoid", leaf(x))
    ),
    "Prelu": lambda x, weight: call("Functional.prelu", leaf(x), leaf(weight)),
    "PreluBackward": lambda grad, x, weight: backward(
        grad, call("Functional.prelu", leaf(x), leaf(weight))
    ),
    "RReluWithNoise": lambda x, noise, lower, upper, training, seed=0, offset=0: call(
        "Functional.rrelu", leaf(x), lower, upper, training
    ),
    "SeluBackward": lambda grad, result: b.elu_backward(
        grad, _SELU_ALPHA, _SELU_SCALE, 1.0, True, result
    ),
    "SiluBackward": lambda grad, x: backward(grad, b.silu(x)),
    "SoftplusBackward": lambda grad, x, beta, threshold: backward(
        grad, call("Functional.softplus", leaf(x), beta, threshold)
    ),
    "SwiGlu": lambda x, dim=-1: call("NPU.npu_swiglu", leaf(x), dim),
    "SwiGluGrad": lambda grad, x, dim=-1: backward(grad, call("NPU.npu_swiglu", leaf(x), dim)),
    "Swish": lambda x, beta=None: b.silu(x, beta),
    "SwishBackward": lambda grad, x, beta=None: backward(grad, b.silu(x, beta)),
}

_LOSSES: dict[str, Callable[..., SeenCall]] = {
    "BinaryCrossEntropy": b.bce,
    "BinaryCrossEntropyBackward": lambda grad, x, target, weight, reduction: backward(
        grad, b.bce(x, target, weight, reduction)
    ),
    "BinaryCrossEntropyWithLogits": b.bce_with_logits,
    "BinaryCrossEntropyWithLogitsBackward": lambda grad, x, target, weight, pos_weight, reduction: (
        backward(grad, b.bce_with_logits(x, target, weight, pos_weight, reduction))
    ),
    "CrossEntropyLoss": b.cross_entropy,
    "CrossEntropyLossGrad": b.cross_entropy_grad,
    "CtcLoss": b.ctc_loss,
    "CtcLossBackward": _ctc_loss_backward,
    "FusedCrossEntropyLossWithMaxSum": b.loss_from_max_and_sum,
    "KlDivBackward": lambda grad, x, target, reduction, log_target: backward(
        grad, b.loss("kl_div", x, target, reduction, log_target=log_target)
    ),
    "L1LossBackward": partial(b.loss_backward, "l1_loss"),
    "Logit": _logit,
    "LogitGrad": lambda x, dy, eps=-1.0: backward(dy, _logit(x, eps)),
    "MseLossBackward": partial(b.loss_backward, "mse_loss"),
    "MseLossOut": partial(b.loss, "mse_loss"),
    "MultilabelMarginLoss": _multilabel_margin_loss,
    **dict.fromkeys(("NLLLoss", "NLLLoss2d"), b.nll_loss),
    **dict.fromkeys(
        ("NLLLossBackward", "NLLLoss2dBackward"),
        lambda grad, x, target, weight, reduction, ignore_index, total_weight: backward(
            grad, b.nll_loss(x, target, weight, reduction, ignore_index)
        ),
    ),
    "SmoothL1LossBackward": lambda grad, x, target, reduction, beta: b.loss_backward(
        "smooth_l1_loss", grad, x, target, reduction, beta=beta
    ),
    "SoftMarginLossBackward": partial(b.loss_backward, "soft_margin_loss"),
}

_NORMS: dict[str, Callable[..., SeenCall]] = {
    "AddLayerNorm": b.add_layer_norm,
    "AddLayerNormGrad": _add_layer_norm_grad,
    "AddRmsNorm": lambda x1, x2, gamma, epsilon, kernel_type=None: b.add_rms_norm(
        x1, x2, gamma, epsilon
    ),
    "AddRmsNormCast": partial(call, "NPU.npu_add_rms_norm_cast"),
    "AddRmsNormQuant": _add_rms_norm_quant,
    "AddRmsNormQuantV2": b.add_rms_norm_quant,
    "BatchNorm": b.batch_norm,
    "BatchNormBackward": _batch_norm_backward,
    "BatchNormElemt": sync_batch_norm.elemt,
    "BatchNormElemtBackward": sync_batch_norm.backward_elemt,
    "BatchNormGatherStatsWithCounts": sync_batch_norm.gather_stats_with_counts,
    "BatchNormReduceBackward": sync_batch_norm.backward_reduce,
    "DeepNorm": b.deep_norm,
    "DeepNormGrad": _deep_norm_grad,
    "GemmaRmsNorm": lambda x, gamma, epsilon: call("NPU.npu_gemma_rms_norm", x, gamma, epsilon),
    "GroupNormSilu": b.group_norm_silu,
    "GroupNormSwish": _group_norm_swish,
    "GroupNormSwishGrad": _group_norm_swish_grad,
    "GroupNorm": lambda x, gamma, beta, n, c, hxw, group, eps: b.group_norm(
        x, gamma, beta, group, eps
    ),
    "GroupNormBackward": lambda grad, x, mean, rstd, gamma, n, c, hxw, group, output_mask: backward(
        grad, b.group_norm(x, gamma, gamma, group)
    ),
    "LayerNorm": b.layer_norm,
    "LayerNormWithImplMode": lambda x, normalized_shape, weight, bias, eps, impl_mode: b.layer_norm(
        x, normalized_shape, weight, bias, eps
    ),
    "LayerNormBackward": lambda grad, x, normalized_shape, mean, rstd, weight, bias, output_mask: (
        backward(grad, b.layer_norm(x, normalized_shape, weight, bias))
    ),
    "LinalgVectorNorm": lambda x, ord, dims, keep_dims, dtype=None: b.vector_norm(
        x, ord, dims, keep_dims
    ),
    "MaskedSoftmaxWithRelPosBias": _window_softmax,
    "Norm": b.vector_norm,
    "QuantizedBatchNorm": _quantized_batch_norm,
    "RmsNorm": b.rms_norm,
    "RmsNormGrad": lambda dy, x, rstd, gamma: backward(dy, b.rms_norm(x, gamma)),
    "SyncBatchNormGatherStats": sync_batch_norm.gather_stats,
}

APIS = {**_ACTIVATIONS, **_LOSSES, **_NORMS}
