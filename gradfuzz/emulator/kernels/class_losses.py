"""Losses over a class dimension."""

from collections.abc import Callable

import numpy as np

from gradfuzz.emulator.errors import InconsistentCall, NotEmulated, require
from gradfuzz.emulator.kernels.common import (
    Values,
    expand,
    expect_indices,
    expect_shape,
    joint_shape,
    reduce_loss,
    wide,
)
from gradfuzz.emulator.kernels.softmax import log_softmax
from gradfuzz.emulator.registry import aclnn, aclop

_DEFAULT_IGNORE_INDEX = -100


class _Labels:
    """Class indices for scores of shape (C,) or (N, C, ...), with each sample's weight."""

    def __init__(self, scores: Values, target: Values, weight: Values, ignore_index: int) -> None:
        require(scores.ndim, "the input has no class dim")
        self.axis = min(scores.ndim - 1, 1)
        classes = scores.shape[self.axis]
        samples = scores.shape[: self.axis] + scores.shape[self.axis + 1 :]
        if target.size == 1 and samples in ((), (1,)):
            target = target.reshape(samples)
        expect_shape(target, samples, "target")
        self.class_weights = np.ones(classes) if weight is None else wide(weight).ravel()
        expect_shape(self.class_weights, (classes,), "weight")

        self.counted = np.asarray(target != ignore_index)
        labels = target[self.counted]
        expect_indices(labels, classes)
        self.weights = np.zeros(samples)
        self.weights[self.counted] = self.class_weights[labels]
        self._shape = scores.shape
        self._positions = (*np.nonzero(self.counted), labels) if samples else (labels,)

    def pick(self, scores: Values) -> Values:
        """Each sample's score for its own class; 0 for ignored samples."""
        picked = np.zeros(self.counted.shape)
        picked[self.counted] = np.moveaxis(scores, self.axis, -1)[self._positions]
        return picked

    def place(self, values: Values) -> Values:
        """The adjoint of `pick`."""
        scores = np.zeros(self._shape)
        np.moveaxis(scores, self.axis, -1)[self._positions] = np.asarray(values)[self.counted]
        return scores

    def reduce(self, losses: Values, reduction: str) -> Values:
        if reduction == "mean":
            return losses.sum() / self.weights.sum()
        return reduce_loss(losses, reduction)

    def spread(self, grad: Values, reduction: str, total_weight: Values) -> Values:
        """The incoming gradient of each sample's loss."""
        grad = wide(grad.reshape(()) if grad.size == 1 else grad)
        if reduction != "none":
            expect_shape(grad, (), "gradient")
        if reduction == "mean":
            require(total_weight.size == 1, "the total weight is not a single number")
            grad = grad / total_weight.reshape(())
        return np.where(self.counted, expand(grad, self.counted.shape), 0.0)


@aclnn("NLLLoss", "tensor tensor tensor reduction int out out")
@aclnn("NLLLoss2d", "tensor tensor tensor reduction int out out")
@aclop("NLLLoss")
def nll(
    x: Values,
    target: Values,
    weight: Values,
    reduction: str,
    ignore_index: int = _DEFAULT_IGNORE_INDEX,
) -> tuple[Values, Values]:
    labels = _Labels(x, target, weight, ignore_index)
    losses = 0.0 - labels.weights * labels.pick(x)
    return labels.reduce(losses, reduction), labels.weights.sum()


@aclnn("NLLLossBackward", "tensor tensor tensor tensor reduction int tensor out")
@aclnn("NLLLoss2dBackward", "tensor tensor tensor tensor reduction int tensor out")
def nll_backward(
    grad: Values,
    x: Values,
    target: Values,
    weight: Values,
    reduction: str,
    ignore_index: int,
    total_weight: Values,
) -> Values:
    labels = _Labels(x, target, weight, ignore_index)
    return labels.place(-labels.weights * labels.spread(grad, reduction, total_weight))


@aclop("NLLLossGrad")
def nll_backward_aclop(
    x: Values,
    grad: Values,
    target: Values,
    weight: Values,
    total_weight: Values,
    *,
    reduction: str,
    ignore_index: int = _DEFAULT_IGNORE_INDEX,
) -> Values:
    return nll_backward(grad, x, target, weight, reduction, ignore_index, total_weight)


def _expect_matrix(x: Values) -> None:
    if x.ndim != 2:
        raise InconsistentCall(f"the input has shape {x.shape}, not (N, C)")


@aclnn("CrossEntropyLoss", "tensor tensor tensor string int double double bool out out out out")
def cross_entropy(
    x: Values,
    target: Values,
    weight: Values,
    reduction: str,
    ignore_index: int,
    smoothing: float,
    z_loss_scale: float,
    return_z_loss: bool,
    normalize: Callable[[Values, int], Values] = log_softmax,
) -> tuple[Values, Values, None, None]:
    if z_loss_scale or return_z_loss:
        raise NotEmulated("z-loss")
    _expect_matrix(x)
    labels = _Labels(x, target, weight, ignore_index)
    log_probs = normalize(x, 1)
    losses = -labels.weights * labels.pick(log_probs)
    if smoothing:
        uniform = np.where(labels.counted, -(log_probs * labels.class_weights).sum(1), 0.0)
        losses = (1 - smoothing) * losses + smoothing * uniform / x.shape[1]
    return labels.reduce(losses, reduction), log_probs, None, None


@aclnn(
    "CrossEntropyLossGrad", "tensor tensor tensor tensor tensor tensor string int double double out"
)
def cross_entropy_backward(
    grad: Values,
    log_probs: Values,
    target: Values,
    weight: Values,
    _z_loss_grad: Values,
    _z_loss_lse: Values,
    reduction: str,
    ignore_index: int,
    smoothing: float,
    z_loss_scale: float,
) -> Values:
    if z_loss_scale:
        raise NotEmulated("z-loss")
    _expect_matrix(log_probs)
    labels = _Labels(log_probs, target, weight, ignore_index)
    sample_grads = labels.spread(grad, reduction, labels.weights.sum())
    mass = labels.place((1 - smoothing) * labels.weights * sample_grads)
    if smoothing:
        mass += np.outer(sample_grads, smoothing * labels.class_weights / log_probs.shape[1])
    return np.exp(wide(log_probs)) * mass.sum(1, keepdims=True) - mass


@aclop("SoftmaxCrossEntropyWithLogits")
def softmax_cross_entropy(x: Values, labels: Values) -> tuple[Values, Values]:
    """The second output is the loss's gradient only for label rows that sum to 1."""
    log_probs = log_softmax(expand(x, joint_shape(x, labels)), -1)
    return -(labels * log_probs).sum(-1), np.exp(log_probs) - labels


@aclnn("MultilabelMarginLoss", "tensor tensor reduction out out")
@aclop("MultilabelMarginLoss")
def multilabel_margin(x: Values, target: Values, reduction: str) -> tuple[Values, Values]:
    require(x.ndim <= 2, f"the input has shape {x.shape}, not (N, C) or (C,)")
    scores, labels = np.atleast_2d(wide(x), target)
    expect_shape(labels, scores.shape, "target")
    samples, classes = scores.shape
    if samples == 0:
        # CANN describes the mask of an empty batch as a vector.
        return reduce_loss(np.zeros(0), reduction), None

    # A row's labels end at its first negative entry.
    listed = np.logical_and.accumulate(labels >= 0, axis=1)
    expect_indices(labels[listed], classes)
    is_target = np.zeros(scores.shape, bool)
    is_target[np.nonzero(listed)[0], labels[listed]] = True

    losses = np.zeros(samples)
    for slot in range(listed.sum(1).max()):
        rows = np.nonzero(listed[:, slot])[0]
        margins = 1 - scores[rows, labels[rows, slot], None] + scores[rows]
        losses[rows] += np.where((margins > 0) & ~is_target[rows], margins, 0.0).sum(1)
    return reduce_loss(losses / classes, reduction), is_target
