"""Kernels that join a norm, an activation or a loss to its neighbouring step."""

from math import nan, prod
from typing import Any

from gradfuzz.emulator.errors import NotEmulated
from gradfuzz.emulator.rows import aten, row
from gradfuzz.model.pytorch import F, Tensor, torch

_ALL_GRADIENTS = [True, True, True]


def _add_relu(x: Tensor, other: Tensor, alpha: float) -> Tensor:
    return x.add(other, alpha=alpha).relu()


def _gelu_mul(x: Tensor, approximate: str) -> Tensor:
    gate, value = x.chunk(2, -1)
    return F.gelu(gate, approximate=approximate) * value


def _clipped_swiglu(
    x: Tensor,
    group_sizes: Tensor | None,
    dim: int,
    alpha: float,
    limit: float,
    bias: float,
    interleaved: bool,
) -> Tensor:
    rows = x.view(prod(x.shape[:dim]), -1)
    gate, value = rows.view(len(rows), -1, 2).unbind(2) if interleaved else rows.chunk(2, 1)
    gate = gate.clamp(max=limit)
    result = gate * (alpha * gate).sigmoid() * (value.clamp(-limit, limit) + bias)
    if group_sizes is not None:
        # The kernel does not write the rows after the last group.
        result[int(group_sizes.sum()) :] = nan
    return result.view(x.chunk(2, dim)[0].shape)


def _add_rms_norm_cast(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, ...]:
    total = x1 + x2
    rstd = _inverse_rms(total, gamma, epsilon)
    result = total * rstd * gamma
    return result, result, rstd, total


def _add_rms_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales1: Tensor,
    scales2: Tensor | None,
    zero_points1: Tensor | None,
    zero_points2: Tensor | None,
    beta: Tensor | None,
    epsilon: float,
    divides: bool,
) -> tuple[Tensor | None, ...]:
    result, _, _, total = _add_rms_norm_cast(x1, x2, gamma, epsilon)
    shifted = result if beta is None else result + beta

    def quantised(scales: Tensor | None, zero_points: Tensor | None) -> Tensor | None:
        if scales is None:
            return None
        scaled = shifted / scales if divides else shifted * scales
        scaled = scaled if zero_points is None else scaled + zero_points
        return scaled.round().clamp(-128, 127).to(torch.int8)

    return quantised(scales1, zero_points1), quantised(scales2, zero_points2), total, result


def _add_rms_norm_quant_without_beta(*arguments: Any) -> tuple[Tensor | None, ...]:
    *tensors, epsilon, divides = arguments
    with_beta: list[Any] = [*tensors, None, epsilon, divides]
    return _add_rms_norm_quant(*with_beta)[:3]


def _inverse_rms(x: Tensor, gamma: Tensor, epsilon: float) -> Tensor:
    return (x.square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + epsilon).rsqrt()


def _gemma_rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    rstd = _inverse_rms(x, gamma, epsilon)
    return x * rstd * (1 + gamma), rstd


def _deep_norm(
    x: Tensor, gx: Tensor, beta: Tensor, gamma: Tensor, alpha: float, epsilon: float
) -> tuple[Tensor, ...]:
    result, mean, rstd = aten.native_layer_norm(alpha * x + gx, gamma.shape, gamma, beta, epsilon)
    return mean, rstd, result


def _deep_norm_backward(
    grad: Tensor, x: Tensor, gx: Tensor, gamma: Tensor, mean: Tensor, rstd: Tensor, alpha: float
) -> tuple[Tensor, ...]:
    of_sum, of_gamma, of_beta = aten.native_layer_norm_backward(
        grad, alpha * x + gx, gamma.shape, mean, rstd, gamma, gamma, _ALL_GRADIENTS
    )
    return alpha * of_sum, of_sum, of_beta, of_gamma


def _sizes(x: Tensor) -> tuple[int, int, int]:
    """The batch, the channels, and the size of a channel."""
    return x.shape[0], x.shape[1], prod(x.shape[2:])


def _group_norm_swish(
    x: Tensor, gamma: Tensor | None, beta: Tensor | None, groups: int, eps: float, scale: float = 1
) -> tuple[Tensor, ...]:
    normal, mean, rstd = aten.native_group_norm(x, gamma, beta, *_sizes(x), groups, eps)
    return normal * torch.sigmoid(scale * normal), mean, rstd


def _group_norm_swish_backward(
    grad: Tensor,
    mean: Tensor,
    rstd: Tensor,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    groups: int,
    scale: float,
) -> tuple[Tensor, ...]:
    batch, channels, size = _sizes(x)
    standard = (x.view(batch, groups, -1) - mean[..., None]) * rstd[..., None]
    normal = standard.view(batch, channels, size) * gamma[:, None] + beta[:, None]
    of_normal = aten.silu_backward(grad, scale * normal.view(x.shape))
    gradients: tuple[Tensor, ...] = aten.native_group_norm_backward(
        of_normal, x, mean, rstd, gamma, batch, channels, size, groups, _ALL_GRADIENTS
    )
    return gradients


def _window_softmax(x: Tensor, mask: Tensor | None, bias: Tensor, scale: float) -> Tensor:
    heads, *plane = x.shape[-3:]
    scores = scale * x + bias.view(heads, *plane)
    if mask is not None:
        windows = mask.view(-1, 1, *plane)
        scores = scores.view(-1, len(windows), heads, *plane) + windows
    return scores.softmax(-1).view(x.shape)


def _loss_from_max_and_sum(
    largest: Tensor, total: Tensor, predicted: Tensor, smoothing: float, logits: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    if smoothing:
        raise NotEmulated("label smoothing")
    softmax = None if logits is None else (logits - largest[:, None]).exp() / total[:, None]
    return total.log() - predicted, softmax


row("GeluMul", "tensor string out", _gelu_mul)
row("AddRelu", "tensor tensor scalar out", _add_relu, inplace=True)
row("ClippedSwiglu", "tensor tensor int double double double bool out", _clipped_swiglu)
row("AddRmsNormCast", "tensor tensor tensor double out out out out", _add_rms_norm_cast)
row(
    "AddRmsNormQuant",
    "tensor tensor tensor tensor tensor tensor tensor _int double bool out out out",
    _add_rms_norm_quant_without_beta,
)
row(
    "AddRmsNormQuantV2",
    "tensor tensor tensor tensor tensor tensor tensor tensor _int double bool out out out out?",
    _add_rms_norm_quant,
)
row("GemmaRmsNorm", "tensor tensor double out out", _gemma_rms_norm)
row("DeepNorm", "tensor tensor tensor tensor double double out out out", _deep_norm)
row(
    "DeepNormGrad",
    "tensor tensor tensor tensor tensor tensor double out out out out",
    _deep_norm_backward,
)
row("GroupNormSilu", "tensor tensor tensor int double out out out", _group_norm_swish)
# torch_npu always asks for NCHW, and for the activation.
row(
    "GroupNormSwish",
    "tensor tensor tensor int _string double _bool double out out out",
    _group_norm_swish,
)
row(
    "GroupNormSwishGrad",
    "tensor tensor tensor tensor tensor tensor int _string double _bool _bool out out out",
    _group_norm_swish_backward,
)
row("MaskedSoftmaxWithRelPosBias", "tensor tensor tensor double _int out", _window_softmax)
row(
    "FusedCrossEntropyLossWithMaxSum",
    "tensor tensor tensor float _tensor _tensor tensor out out?",
    _loss_from_max_and_sum,
)
