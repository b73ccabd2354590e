"""Losses that compare an input with a target element by element."""

from collections.abc import Callable

import numpy as np

from gradfuzz.emulator.errors import NotEmulated
from gradfuzz.emulator.kernels.common import (
    Values,
    divisor,
    expand,
    joint_shape,
    log_sigmoid,
    reduce_loss,
    sigmoid,
    sign,
    sum_to_shape,
    wide,
    xlogy,
)
from gradfuzz.emulator.registry import aclnn, aclop

# The clamps of CPU PyTorch's binary_cross_entropy.
SMALLEST_LOG = -100.0
_SMALLEST_VARIANCE = float(np.float32(1e-12))

_FORWARD = "tensor tensor reduction out"
_BACKWARD = "tensor tensor tensor reduction out"


def pair(x: Values, target: Values) -> tuple[Values, Values]:
    shape = joint_shape(x, target)
    return expand(wide(x), shape), expand(wide(target), shape)


def chain(grad: Values, slopes: Values, reduction: str) -> Values:
    """The gradient of the reduced loss, given each element's own derivative."""
    joint_shape(grad, slopes)
    return wide(grad) / divisor(np.shape(slopes), reduction) * slopes


def weighted(values: Values, weight: Values) -> Values:
    return values if weight is None else values * expand(weight, np.shape(values))


def gradient_third(backward: Callable[..., Values]) -> Callable[..., Values]:
    """Most aclop loss gradients take the incoming gradient after the input and the target."""
    return lambda x, target, grad, *rest, **named: backward(grad, x, target, *rest, **named)


@aclnn("L1Loss", _FORWARD)
@aclop("LpLoss")
def l1(x: Values, target: Values, reduction: str, p: int = 1) -> Values:
    if p != 1:
        raise NotEmulated(f"p = {p}")
    x, target = pair(x, target)
    return reduce_loss(np.abs(x - target), reduction)


@aclnn("L1LossBackward", _BACKWARD)
@aclop("L1LossGrad")
def l1_backward(grad: Values, x: Values, target: Values, reduction: str) -> Values:
    x, target = pair(x, target)
    return chain(grad, sign(x - target), reduction)


@aclnn("MseLoss", _FORWARD)
@aclop("MseLoss")
def mse(x: Values, target: Values, reduction: str) -> Values:
    x, target = pair(x, target)
    return reduce_loss(np.square(x - target), reduction)


@aclnn("MseLossBackward", _BACKWARD)
def mse_backward(grad: Values, x: Values, target: Values, reduction: str) -> Values:
    x, target = pair(x, target)
    return chain(grad, 2 * (x - target), reduction)


@aclnn("SmoothL1Loss", "tensor tensor reduction float out")
@aclop("SmoothL1LossV2")
def smooth_l1(x: Values, target: Values, reduction: str, sigma: float) -> Values:
    x, target = pair(x, target)
    distance = np.abs(x - target)
    losses = np.where(distance < sigma, distance * distance / (2 * sigma), distance - sigma / 2)
    return reduce_loss(losses, reduction)


@aclnn("SmoothL1LossBackward", "tensor tensor tensor reduction float out")
def smooth_l1_backward(
    grad: Values, x: Values, target: Values, reduction: str, sigma: float
) -> Values:
    x, target = pair(x, target)
    difference = x - target
    slopes = np.where(np.abs(difference) >= sigma, sign(difference), difference / sigma)
    return chain(grad, slopes, reduction)


@aclnn("SoftMarginLoss", _FORWARD)
@aclop("SoftMarginLoss")
def soft_margin(x: Values, target: Values, reduction: str) -> Values:
    x, target = pair(x, target)
    return reduce_loss(-log_sigmoid(x * target), reduction)


@aclnn("SoftMarginLossBackward", _BACKWARD)
def soft_margin_backward(grad: Values, x: Values, target: Values, reduction: str) -> Values:
    x, target = pair(x, target)
    return chain(grad, -target * sigmoid(-x * target), reduction)


@aclnn("BinaryCrossEntropy", "tensor tensor tensor reduction out")
@aclop("BinaryCrossEntropy")
def bce(x: Values, target: Values, weight: Values, reduction: str) -> Values:
    x, target = pair(x, target)
    log_positive = np.maximum(np.log(x), SMALLEST_LOG)
    log_negative = np.maximum(np.log1p(-x), SMALLEST_LOG)
    losses = (target - 1) * log_negative - target * log_positive
    return reduce_loss(weighted(losses, weight), reduction)


@aclnn("BinaryCrossEntropyBackward", "tensor tensor tensor tensor reduction out")
def bce_backward(grad: Values, x: Values, target: Values, weight: Values, reduction: str) -> Values:
    x, target = pair(x, target)
    slopes = (x - target) / np.maximum((1 - x) * x, _SMALLEST_VARIANCE)
    return chain(grad, weighted(slopes, weight), reduction)


@aclnn("BinaryCrossEntropyWithLogits", "tensor tensor tensor tensor reduction out")
@aclop("SigmoidCrossEntropyWithLogitsV2")
def bce_with_logits(
    x: Values, target: Values, weight: Values, pos_weight: Values, reduction: str
) -> Values:
    x, target = pair(x, target)
    log_weight = 1 if pos_weight is None else weighted(target, wide(pos_weight) - 1) + 1
    losses = (1 - target) * x - log_weight * log_sigmoid(x)
    return reduce_loss(weighted(losses, weight), reduction)


@aclnn("BinaryCrossEntropyWithLogitsBackward", "tensor tensor tensor tensor tensor reduction out")
def bce_with_logits_backward(
    grad: Values, x: Values, target: Values, weight: Values, pos_weight: Values, reduction: str
) -> Values:
    x, target = pair(x, target)
    slopes = (1 - target) * sigmoid(x) - weighted(target, pos_weight) * sigmoid(-x)
    return chain(grad, weighted(slopes, weight), reduction)


@aclnn("KlDiv", "tensor tensor reduction bool out")
def kl_div_aclnn(x: Values, target: Values, reduction: str, log_target: bool) -> Values:
    """CANN's wrapper answers for an empty operand before it compares the shapes."""
    if reduction != "none" and not (x.size and target.size):
        x = target = target if x.size else x
    return kl_div(x, target, reduction, log_target)


@aclop("KLDiv")
def kl_div(x: Values, target: Values, reduction: str, log_target: bool) -> Values:
    x, target = pair(x, target)
    losses = np.exp(target) * (target - x) if log_target else xlogy(target, target) - target * x
    return reduce_loss(losses, reduction)


@aclop("KlDivLossGrad")
def kl_div_backward_aclop(
    grad: Values, x: Values, target: Values, reduction: str, log_target: bool
) -> Values:
    x, target = pair(x, target)
    return chain(grad, -np.exp(target) if log_target else -target, reduction)


@aclnn("KlDivBackward", "tensor tensor tensor reduction bool out")
def kl_div_backward(
    grad: Values, x: Values, target: Values, reduction: str, log_target: bool
) -> Values:
    """CANN's aclnn wrapper undoes broadcasting; the bare aclop kernel does not."""
    return sum_to_shape(kl_div_backward_aclop(grad, x, target, reduction, log_target), x.shape)


@aclnn("KlDivTargetBackward", "tensor tensor tensor reduction bool out")
def kl_div_target_backward(
    grad: Values, x: Values, target: Values, reduction: str, log_target: bool
) -> Values:
    shape = target.shape
    x, target = pair(x, target)
    if log_target:
        slopes = np.exp(target) * (target - x + 1)
    else:
        # The quotient makes the slope NaN at a zero target, as it is on the CPU.
        slopes = np.log(target) + target / target - x
    return sum_to_shape(chain(grad, slopes, reduction), shape)


aclop("MseLossGrad")(gradient_third(mse_backward))
aclop("SmoothL1LossGradV2")(gradient_third(smooth_l1_backward))
aclop("SoftMarginLossGrad")(gradient_third(soft_margin_backward))
aclop("BinaryCrossEntropyGrad")(gradient_third(bce_backward))
aclop("SigmoidCrossEntropyWithLogitsGradV2")(gradient_third(bce_with_logits_backward))
