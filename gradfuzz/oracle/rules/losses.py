"""Fused loss kernels, each in its numerically stable form."""

from typing import Any

import numpy as np

from gradfuzz.model.dtypes import Array
from gradfuzz.oracle import functions as fn
from gradfuzz.oracle.approx import Approx, Number, lift, never_exact
from gradfuzz.oracle.elementary import maximum, sign, where
from gradfuzz.oracle.lossy import or_textbook
from gradfuzz.oracle.rules.primitives import clamp
from gradfuzz.oracle.rules.table import rule

NONE, MEAN, SUM = range(3)


def _reduced(losses: Approx, reduction: int) -> Approx:
    return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()


def _chained(slopes: Approx, grad: Approx, reduction: int, count: int | None = None) -> Approx:
    count = slopes.value.size if count is None else count
    if reduction != MEAN:
        return slopes * grad
    # Dividing first keeps a product in range wherever the result is.
    return or_textbook(slopes * (grad / count), lambda: slopes / count * grad)


def _weighted(x: Approx, weight: Approx | None) -> Approx:
    return x if weight is None else x * weight


@rule("mse_loss")
def _mse(x: Approx, target: Approx, reduction: int = MEAN) -> Approx:
    difference = x - target
    return _reduced(difference * difference, reduction)


@rule("mse_loss_backward", dtype_of=1)
def _mse_backward(grad: Approx, x: Approx, target: Approx, reduction: int) -> Approx:
    return _chained((x - target) * 2, grad, reduction)


@rule("smooth_l1_loss")
def _smooth_l1(x: Approx, target: Approx, reduction: int = MEAN, beta: Number = 1) -> Approx:
    distance, beta = abs(x - target), lift(beta)
    quadratic = 0.5 * distance * distance / beta
    return _reduced(where(distance < beta, quadratic, distance - 0.5 * beta), reduction)


@rule("smooth_l1_loss_backward", dtype_of=1)
def _smooth_l1_backward(
    grad: Approx, x: Approx, target: Approx, reduction: int, beta: Number
) -> Approx:
    difference = x - target
    slopes = clamp(difference / beta, -1, 1) if lift(beta).value else sign(difference)
    return _chained(slopes, grad, reduction)


@rule("huber_loss")
def _huber(x: Approx, target: Approx, reduction: int = MEAN, delta: Number = 1) -> Approx:
    distance, delta = abs(x - target), lift(delta)
    linear = delta * (distance - 0.5 * delta)
    return _reduced(where(distance < delta, 0.5 * distance * distance, linear), reduction)


@rule("huber_loss_backward", dtype_of=1)
def _huber_backward(
    grad: Approx, x: Approx, target: Approx, reduction: int, delta: Number
) -> Approx:
    return _chained(clamp(x - target, -lift(delta), delta), grad, reduction)


@rule("binary_cross_entropy", dtype_of=0)
def _bce(x: Approx, target: Approx, weight: Approx | None = None, reduction: int = MEAN) -> Approx:
    # The limit of -100 is part of PyTorch's definition.
    losses = (target - 1) * maximum(fn.log1p(-x), -100) - target * maximum(fn.log(x), -100)
    return _reduced(_weighted(losses, weight), reduction)


@rule("binary_cross_entropy_backward", dtype_of=1)
def _bce_backward(
    grad: Approx, x: Approx, target: Approx, weight: Approx | None = None, reduction: int = MEAN
) -> Approx:
    slopes = (x - target) / maximum((1 - x) * x, 1e-12)
    return _chained(_weighted(slopes, weight), grad, reduction)


@rule("binary_cross_entropy_with_logits")
def _bce_with_logits(
    x: Approx,
    target: Approx,
    weight: Approx | None = None,
    pos_weight: Approx | None = None,
    reduction: int = MEAN,
) -> Approx:
    tail = fn.softplus(-x)
    if pos_weight is not None:
        tail = tail * ((pos_weight - 1) * target + 1)
    return _reduced(_weighted((1 - target) * x + tail, weight), reduction)


@rule("soft_margin_loss")
def _soft_margin(x: Approx, target: Approx, reduction: int = MEAN) -> Approx:
    return _reduced(fn.softplus(-(x * target)), reduction)


@rule("soft_margin_loss_backward", dtype_of=1)
def _soft_margin_backward(grad: Approx, x: Approx, target: Approx, reduction: int) -> Approx:
    return _chained(-target * fn.sigmoid_of_minus(x * target), grad, reduction)


def _labelled(
    x: Approx, target: Array, weight: Approx | None, ignore_index: int
) -> tuple[int, Array, Array, Approx]:
    """The class axis, then per sample: its class, whether it counts, and its weight."""
    axis = min(1, len(x.shape) - 1)
    target = target.astype(np.int64).reshape((*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    counted = target != ignore_index
    classes = np.where(counted, target, 0)
    return axis, classes, counted, where(counted, 1 if weight is None else weight[classes], 0)


@rule("nll_loss_forward", "nll_loss2d_forward")
def _nll(
    x: Approx, target: Array, weight: Approx | None, reduction: int, ignore_index: int
) -> tuple[Approx, Approx]:
    axis, classes, counted, weights = _labelled(x, target, weight, ignore_index)
    picked = x.moved(lambda array: np.take_along_axis(array, classes, axis))
    losses = where(counted, -(picked if weight is None else picked * weights), 0)
    total_weight = lift(np.sum(counted)) if weight is None else weights.sum()
    if reduction == NONE:
        return losses.reshape(target.shape if axis else ()), total_weight
    return losses.sum() / total_weight if reduction == MEAN else losses.sum(), total_weight


@rule("nll_loss_backward", "nll_loss2d_backward")
def _nll_backward(
    grad: Approx,
    x: Approx,
    target: Array,
    weight: Approx | None,
    reduction: int,
    ignore_index: int,
    total_weight: Approx,
) -> Approx:
    axis, classes, counted, weights = _labelled(x, target, weight, ignore_index)
    grad = grad.reshape(classes.shape) if reduction == NONE else grad
    slopes = grad * (weights / total_weight if reduction == MEAN else weights)
    if reduction == MEAN and weight is not None:
        # In this order the quotient can underflow, though the result does not.
        slopes = or_textbook(slopes, lambda: grad / total_weight * weights)

    def scatter(picked: Array) -> Array:
        result = np.zeros(x.shape)
        np.put_along_axis(result, classes, picked, axis)
        return result

    return where(counted, -slopes, 0).moved(scatter)


def _rows(x: Approx) -> Approx:
    return x.reshape(x.shape if len(x.shape) == 2 else (1, x.value.size))


def _violation(margin: Number, right: Approx, wrong: Approx) -> Approx:
    """margin - right + wrong, which on small round numbers is exact in any dtype and order."""
    result = lift(margin) - right + wrong
    exact = np.array(True)
    for term in (lift(margin), right, wrong):
        exact = exact & (np.abs(term.value) <= 16) & (term.value % 0.25 == 0) & (term.errors == 0)
    return Approx(result.value, np.where(exact, 0, result.errors))


def _margins(x: Approx, target: Array, margin: Number) -> tuple[Approx, Array, Array]:
    scores, classes = _rows(x), target.reshape(-1, 1)
    right = scores.moved(lambda array: np.take_along_axis(array, classes, 1))
    others = np.arange(scores.shape[1]) != classes
    violation = _violation(margin, right, scores)
    return violation, others & (violation > 0), others


@rule("multi_margin_loss")
def _multi_margin(
    x: Approx,
    target: Array,
    p: Number = 1,
    margin: Number = 1,
    weight: Approx | None = None,
    reduction: int = MEAN,
) -> Approx:
    violation, active, _ = _margins(x, target, margin)
    terms = where(active, violation if lift(p).value == 1 else violation * violation, 0)
    terms = _weighted(terms, weight and weight[target.reshape(-1, 1)])
    return _reduced(terms.mean(1).reshape(target.shape), reduction)


@rule("multi_margin_loss_backward")
def _multi_margin_backward(
    grad: Approx,
    x: Approx,
    target: Array,
    p: Number,
    margin: Number,
    weight: Approx | None = None,
    reduction: int = MEAN,
) -> Approx:
    violation, active, others = _margins(x, target, margin)
    slopes = where(active, 1 if lift(p).value == 1 else violation * 2, 0)
    slopes = _weighted(slopes, weight and weight[target.reshape(-1, 1)]) / slopes.shape[1]
    slopes = where(others, slopes, -never_exact(slopes.sum(1, keepdims=True)))
    return _chained(slopes, grad.reshape((-1, 1)), reduction, slopes.shape[0]).reshape(x.shape)


def _label_margins(x: Approx, target: Array) -> tuple[Approx, Array, Array, Array]:
    """By row, label and class: the violation and whether it counts. Then the labels."""
    scores = _rows(x)
    target = target.reshape(scores.shape)
    listed = np.logical_and.accumulate(target >= 0, 1)
    longest = int(listed.sum(1).max(initial=0))
    listed = listed[:, :longest]
    classes = np.where(listed, target[:, :longest], 0)
    is_target = np.zeros(scores.shape, bool)
    is_target[np.nonzero(listed)[0], classes[listed]] = True
    right = scores.moved(lambda array: np.take_along_axis(array, classes, 1))
    violation = _violation(1, right[:, :, None], scores[:, None])
    return violation, listed[:, :, None] & ~is_target[:, None] & (violation > 0), classes, is_target


@rule("multilabel_margin_loss_forward")
def _multilabel_margin(x: Approx, target: Array, reduction: int) -> tuple[Approx, Approx]:
    violation, active, _, is_target = _label_margins(x, target)
    losses = where(active, violation, 0).sum((1, 2)) / is_target.shape[1]
    return _reduced(losses.reshape(x.shape[:-1]), reduction), lift(is_target.reshape(x.shape))


@rule("multilabel_margin_loss_backward")
def _multilabel_margin_backward(
    grad: Approx, x: Approx, target: Array, reduction: int, saved: Any
) -> Approx:
    _, active, classes, is_target = _label_margins(x, target)
    hits = lift(active) / is_target.shape[1]
    # A label may be listed twice, so its shares are added up.
    pulls = never_exact(hits.sum(2))

    def scatter(shares: Array) -> Array:
        result = np.zeros(is_target.shape)
        np.add.at(result, (np.arange(len(classes))[:, None], classes), shares)
        return result

    repeats = scatter(np.sign(pulls.value))
    pulled = Approx(scatter(pulls.value), scatter(pulls.errors) * repeats)
    slopes = where(is_target, -pulled, never_exact(hits.sum(1)))
    return _chained(slopes, grad.reshape((-1, 1)), reduction, len(classes)).reshape(x.shape)
