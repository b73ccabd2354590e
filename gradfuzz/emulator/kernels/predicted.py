"""Where CANN's source departs from PyTorch. None of this has been seen on a card.

The other modules hold kernels that are right. Those here replace them on the chips that they name,
so that each predicted known issue, and each convention, has a case that runs.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradfuzz.emulator.kernels import (
    activations,
    channel_norms,
    class_losses,
    ctc,
    pointwise_losses,
    smooth,
)
from gradfuzz.emulator.kernels.common import Values, joint_shape, reduce_loss, sigmoid, wide
from gradfuzz.emulator.kernels.pointwise_losses import chain, gradient_third, pair
from gradfuzz.emulator.registry import ACLNN, ACLOP, Function
from gradfuzz.model.chips import BEFORE_950, FAMILIES, Family

_A2_AND_A3: tuple[Family, ...] = ("A2", "A3")
_WITH_INF_AND_NAN: tuple[Family, ...] = (*_A2_AND_A3, "950")
_ADDED_TO_BETA = 1e-6

_REPLACEMENTS: dict[Family, dict[str, Callable[..., Any]]] = {family: {} for family in FAMILIES}


def install(family: Family) -> None:
    for name, function in _REPLACEMENTS[family].items():
        table = ACLNN if name in ACLNN else ACLOP
        table[name] = replace(table[name], function=function)


def _replaces(name: str, families: Sequence[Family]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for family in families:
            _REPLACEMENTS[family][name] = function
        return function

    return register


# The host leaves the rows of log_alpha unpadded on this chip.
_replaces("aclnnCtcLoss", ["950"])(ctc.ctc_unaligned)


# Conventions: a masked gradient is multiplied by 0, which makes NaN of Inf.


@_replaces("aclnnHardswishBackwardV2", _WITH_INF_AND_NAN)
def hardswish_backward(grad: Values, x: Values) -> Values:
    joint_shape(grad, x)
    return grad * smooth.hardswish_backward(np.ones_like(x), x)


@_replaces("aclnnHardtanhBackward", _A2_AND_A3)
def hardtanh_backward(grad: Values, x: Values, low: float, high: float) -> Values:
    return grad * activations.hardtanh_backward(np.ones_like(grad), x, low, high)


@_replaces("HardtanhGrad", _A2_AND_A3)
def hardtanh_backward_aclop(x: Values, grad: Values, *, min_val: float, max_val: float) -> Values:
    return hardtanh_backward(grad, x, min_val, max_val)


@_replaces("aclnnThresholdBackward", ["950"])
def threshold_backward(grad: Values, x: Values, threshold: float) -> Values:
    """A threshold of 0 goes to relu's kernel, and only that one multiplies."""
    if threshold != 0:
        return activations.threshold_backward(grad, x, threshold)
    return grad * activations.threshold_backward(np.ones_like(grad), x)


# Bugs, each with an entry in corpus/known.toml.


@_replaces("aclnnRReluWithNoise", FAMILIES)
def rrelu(x: Values, *arguments: Any) -> tuple[Values, Values]:
    slopes, result = activations.rrelu(x, *arguments)
    return (None if slopes is None else np.where(x == 0, 1.0, slopes)), result


@_replaces("aclnnInplaceRReluWithNoise", FAMILIES)
def rrelu_inplace(*arguments: Any) -> tuple[Values, Values]:
    slopes, result = rrelu(*arguments)
    return result, slopes


@_replaces("aclnnPreluBackward", FAMILIES)
def prelu_backward(grad: Values, x: Values, weight: Values) -> tuple[Values, Values]:
    return activations.prelu_backward(grad, x, weight) if x.size else (None, None)


@_replaces("aclnnNLLLossBackward", BEFORE_950)
@_replaces("aclnnNLLLoss2dBackward", FAMILIES)
def nll_backward(grad: Values, x: Values, target: Values, *arguments: Any) -> Values:
    return class_losses.nll_backward(grad, x, target.astype(np.int32).astype(np.int64), *arguments)


@_replaces("aclnnL1LossBackward", _A2_AND_A3)
@_replaces("L1LossGrad", _A2_AND_A3)
def l1_backward(grad: Values, x: Values, target: Values, reduction: str) -> Values:
    x, target = pair(x, target)
    return chain(grad, np.select([x > target, x == target], [1.0, 0.0], -1.0), reduction)


@_replaces("aclnnSmoothL1LossBackward", BEFORE_950)
def smooth_l1_backward(
    grad: Values, x: Values, target: Values, reduction: str, sigma: float
) -> Values:
    x, target = pair(x, target)
    difference = x - target
    near = difference / (sigma + _ADDED_TO_BETA)
    return chain(grad, np.where(np.abs(difference) >= sigma, np.sign(difference), near), reduction)


def _exp_overflows(x: Values) -> Values:
    return np.isinf(np.exp(x).astype(np.float32))


@_replaces("aclnnSoftMarginLoss", _A2_AND_A3)
@_replaces("SoftMarginLoss", _A2_AND_A3)
def soft_margin(x: Values, target: Values, reduction: str) -> Values:
    x, target = pair(x, target)
    losses = pointwise_losses.soft_margin(x, target, "none")
    return reduce_loss(np.where(_exp_overflows(-x * target), np.inf, losses), reduction)


@_replaces("aclnnSoftMarginLossBackward", _WITH_INF_AND_NAN)
def soft_margin_backward(grad: Values, x: Values, target: Values, reduction: str) -> Values:
    x, target = pair(x, target)
    slopes = np.where(_exp_overflows(-x * target), np.nan, -target * sigmoid(-x * target))
    return chain(grad, slopes, reduction)


@_replaces("aclnnCtcLossBackward", _A2_AND_A3)
def ctc_backward(
    grad: Values,
    log_probs: Values,
    targets: Values,
    input_lengths: Values,
    target_lengths: Values,
    *arguments: Any,
) -> Values:
    """Targets with no elements go to another kernel, which does write the gradient."""
    if targets.size and not any(target_lengths):
        return None
    return ctc.ctc_backward(grad, log_probs, targets, input_lengths, target_lengths, *arguments)


_replaces("SmoothL1LossGradV2", BEFORE_950)(gradient_third(smooth_l1_backward))
_replaces("SoftMarginLossGrad", _A2_AND_A3)(gradient_third(soft_margin_backward))


@_replaces("aclnnBatchNorm", BEFORE_950)
def batch_norm(x: Values, *arguments: Any) -> tuple[Values, ...]:
    """The last output is the batch's variance, where PyTorch has 1 / sqrt(variance + eps)."""
    *others, rstd = channel_norms.batch_norm(x, *arguments)
    return *others, None if rstd is None else wide(x).var((0, *range(2, x.ndim)))


@_replaces("aclnnBatchNormBackward", BEFORE_950)
def batch_norm_backward(*arguments: Any) -> Any:
    *others, variance, training, epsilon, wanted = arguments
    rstd = 1 / np.sqrt(wide(variance) + epsilon) if training else None
    return channel_norms.batch_norm_backward(*others, rstd, training, epsilon, wanted)
