"""What aclnn's open source is known to check before it launches a kernel.

The table is asked only about a call that an emulated kernel has given up on, and says whether a
card would have refused it. It may therefore leave a check out, but must never add one.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

# Whether a call passes. It takes the kernel's inputs, and the numbers below are places among them.
Check = Callable[[Sequence[Any]], bool]


def refuses(kernel: str, inputs: Sequence[Any]) -> bool:
    # Checks run in order, so each may rely on those before it.
    return not all(check(inputs) for check in _CHECKS.get(kernel, ()))


def _rank(tensor: int, *allowed: int) -> Check:
    return lambda call: len(call[tensor].shape) in allowed


def _dim_in_range(tensor: int, dim: int) -> Check:
    def check(call: Sequence[Any]) -> bool:
        rank = max(len(call[tensor].shape), 1)
        return bool(-rank <= call[dim] < rank)

    return check


def _even_along(tensor: int, dim: int) -> Check:
    return lambda call: (call[tensor].shape or (1,))[call[dim]] % 2 == 0


def _even_from(tensor: int, dim: int) -> Check:
    """Weaker than `_even_along`: it counts the elements of that axis and all later ones."""
    return lambda call: math.prod(call[tensor].shape[call[dim] :]) % 2 == 0


def _half_of(half: int, whole: int, dim: int) -> Check:
    def check(call: Sequence[Any]) -> bool:
        shape = list(call[whole].shape)
        shape[call[dim]] //= 2
        return bool(call[half].shape == tuple(shape))

    return check


def _same_shape(first: int, second: int) -> Check:
    return lambda call: call[first].shape == call[second].shape


def _same_length(first: int, first_axis: int, second: int, second_axis: int) -> Check:
    """The first tensor is optional."""

    def check(call: Sequence[Any]) -> bool:
        if call[first] is None:
            return True
        shapes = call[first].shape, call[second].shape
        if len(shapes[0]) <= first_axis or len(shapes[1]) <= second_axis:
            return True
        return bool(shapes[0][first_axis] == shapes[1][second_axis])

    return check


def _ends_with(whole: int, end: int) -> Check:
    def check(call: Sequence[Any]) -> bool:
        start = len(call[whole].shape) - len(call[end].shape)
        return bool(start >= 0 and call[whole].shape[start:] == call[end].shape)

    return check


def _broadcastable(first: int, second: int) -> Check:
    """The first tensor is optional."""

    def check(call: Sequence[Any]) -> bool:
        if call[first] is None:
            return True
        try:
            np.broadcast_shapes(call[first].shape, call[second].shape)
        except ValueError:
            return False
        return True

    return check


def _unless_empty(tensors: Sequence[int], check: Check) -> Check:
    """For a check that aclnn never reaches if one of the tensors is empty."""
    return lambda call: any(0 in call[tensor].shape for tensor in tensors) or check(call)


def _integers(tensor: int) -> Check:
    # By the name, since bf16 is stored as uint16.
    return lambda call: "INT" in call[tensor].dtype.name


def _not_zero(scalar: int) -> Check:
    return lambda call: call[scalar] != 0


def _one_of(option: int, *allowed: int) -> Check:
    return lambda call: call[option] in allowed


def _label_for_each_sample(call: Sequence[Any]) -> bool:
    scores, target, *_ = call
    samples = (scores.shape[0], *scores.shape[2:]) if len(scores.shape) > 1 else ()
    return bool(target.shape == samples)


def _classes_for_the_labels(call: Sequence[Any]) -> bool:
    scores, target, *_ = call
    return scores.shape[-1] > 0 or 0 in target.shape


def _weight_for_each_class(call: Sequence[Any]) -> bool:
    scores, _target, weight, *_ = call
    return weight is None or weight.shape == scores.shape[-1:]


def _label_for_each_score(call: Sequence[Any]) -> bool:
    """A scalar counts as a vector of one."""
    scores, target, *_ = call
    return bool((scores.shape or (1,)) == (target.shape or (1,)))


def _ctc_lengths_fit(call: Sequence[Any]) -> bool:
    log_probs, targets, input_lengths, target_lengths, blank, *_ = call
    steps, classes = log_probs.shape[0], log_probs.shape[-1]
    batch = log_probs.shape[1] if len(log_probs.shape) == 3 else 1
    if len(input_lengths) != batch or len(target_lengths) != batch:
        return False
    if len(targets.shape) == 2:
        rows, width = targets.shape
        if rows != batch or width < max(target_lengths, default=0):
            return False
    return bool(0 <= blank < classes and max(input_lengths, default=0) <= steps)


_SOFTMAX = (_dim_in_range(0, 1),)
_SOFTMAX_BACKWARD = (_dim_in_range(0, 2), _same_shape(0, 1))
_GATED = (_dim_in_range(0, 1), _even_along(0, 1))

_CHECKS: dict[str, tuple[Check, ...]] = {
    "aclnnAddRmsNorm": (_same_shape(0, 1), _unless_empty([0, 2], _ends_with(0, 2))),
    "aclnnBinaryCrossEntropy": (_same_shape(0, 1),),
    "aclnnBinaryCrossEntropyWithLogits": (
        _same_shape(0, 1),
        _unless_empty([1], _broadcastable(2, 1)),
        _unless_empty([1], _broadcastable(3, 1)),
    ),
    "aclnnCelu": (_not_zero(1),),
    "aclnnCrossEntropyLoss": (_same_length(1, 0, 0, 0), _same_length(2, 0, 0, 1)),
    "aclnnCtcLoss": (_rank(0, 2, 3), _rank(1, 1, 2), _ctc_lengths_fit),
    "aclnnGeGluV3": (*_GATED, _one_of(2, 0, 1)),
    "aclnnGlu": _GATED,
    "aclnnGluBackward": (_dim_in_range(1, 2), _even_along(1, 2), _half_of(0, 1, 2)),
    "aclnnInplaceCelu": (_not_zero(1),),
    "aclnnKlDiv": (_unless_empty([0, 1], _broadcastable(0, 1)),),
    "aclnnLogSoftmax": _SOFTMAX,
    "aclnnLogSoftmaxBackward": _SOFTMAX_BACKWARD,
    "aclnnMaxUnpool2d": (_rank(0, 3, 4), _same_shape(0, 1), _integers(1)),
    "aclnnMaxUnpool3d": (_rank(0, 4, 5), _same_shape(0, 1), _integers(1)),
    "aclnnMultilabelMarginLoss": (_rank(0, 0, 1, 2), _label_for_each_score, _integers(1)),
    "aclnnNLLLoss": (
        _rank(0, 1, 2),
        _label_for_each_sample,
        _weight_for_each_class,
        _classes_for_the_labels,
        _integers(1),
    ),
    # It looks only at the weight's first axis.
    "aclnnNLLLoss2d": (_rank(0, 4), _label_for_each_sample, _same_length(2, 0, 0, 1), _integers(1)),
    "aclnnRmsNorm": (_unless_empty([0], _ends_with(0, 1)),),
    "aclnnScaledMaskedSoftmax": (_broadcastable(1, 0),),
    "aclnnSoftMarginLoss": (_broadcastable(0, 1),),
    "aclnnSoftmax": _SOFTMAX,
    "aclnnSoftmaxBackward": _SOFTMAX_BACKWARD,
    "aclnnSwiGlu": (_dim_in_range(0, 1), _even_from(0, 1)),
}
