"""Giant cases, which repeat a small case along an axis whose slices do not affect each other.

The period is prime, so an offset that wraps at a power of two never lands on its own repeat.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gradfuzz.model.case import Case, Operand, Repeat
from gradfuzz.model.op import Op
from gradfuzz.model.operand import shortened

# Above this, the reference of a whole case takes gigabytes.
GIANT_ELEMENTS = 2**23
# Above this, one run takes so many seconds that a failure gets only the experiments that matter.
SLOW_ELEMENTS = 2**26
# How many of them an op gets, where the user gave no count.
GIANT_CASES = 4
# The most that a period should hold, which is seven rows of a large vocabulary.
PERIOD_ELEMENTS = 2**20 + 2**18
# None is the period of a recipe.
_PRIMES = (4099, 1021, 251, 127, 61, 31, 13, 11, 7, 5, 3)
_FEWEST_REPEATS = 3

# What the built-in losses and norms couple, by the name of the reference. `coupled_axes` cannot say
# it, since their results are also added up over the other axes.
_POINTWISE_LOSSES = {
    *("l1_loss", "mse_loss", "smooth_l1_loss", "huber_loss", "kl_div", "soft_margin_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
}
LOSSES_WITH_IGNORED_LABELS = {"nll_loss", "cross_entropy", "npu_cross_entropy"}
_CLASS_LOSSES = {
    *LOSSES_WITH_IGNORED_LABELS,
    *("multi_margin_loss", "multilabel_margin_loss", "softmax_cross_entropy"),
}
_NORMS = {
    *("layer_norm", "rms_norm", "gemma_rms_norm"),
    *("add_rms_norm", "add_rms_norm_cast", "add_rms_norm_quant"),
}
_BY_CHANNEL = {"batch_norm_elemt", "batch_norm_backward_elemt"}

# By operand: its axis that repeats. An operand that is left out is shared by all the repeats.
Axes = dict[str, int]


def is_giant(elements: int) -> bool:
    return elements > GIANT_ELEMENTS


def is_slow(case: Case) -> bool:
    return case.elements > SLOW_ELEMENTS


def repeating(op: Op, case: Case) -> Case:
    """A giant case as repeats of a small one, if it has an axis for that. Any other as it is."""
    if not is_giant(case.elements) or case.repeats:
        return case
    choices = [(axes, period) for axes in independent_axes(op, case) for period in _PRIMES]
    choices = [(axes, period) for axes, period in choices if _suits(case, axes, period)]
    if not choices:
        return case

    def excess(choice: tuple[Axes, int]) -> int:
        return max(case.elements // length_of(case, choice[0]) * choice[1], PERIOD_ELEMENTS)

    # Of those that are small enough: the outermost axis, and then the longest period.
    axes, period = min(choices, key=excess)
    operands = (
        replace(o, repeat=Repeat(axes[o.name], period)) if o.name in axes else o
        for o in case.operands
    )
    return replace(case, operands=tuple(operands))


def _suits(case: Case, axes: Axes, period: int) -> bool:
    """The oracle knows a sum across the repeats by its length, so no other axis may share that."""
    sizes = (n for o in case.operands for a, n in enumerate(o.shape) if a != axes.get(o.name))
    long_enough = length_of(case, axes) >= _FEWEST_REPEATS * period
    return long_enough and (period == min(_PRIMES) or all(size % period for size in sizes))


def axes_of(case: Case) -> Axes:
    return {operand.name: operand.repeat.axis for operand in case.operands if operand.repeat}


def length_of(case: Case, axes: Axes) -> int:
    return next(o.shape[axes[o.name]] for o in case.operands if o.name in axes)


def period_of(case: Case, length: int | None = None) -> Case:
    """The small case that is repeated. A case that repeats nothing is its own period."""
    if not case.repeats:
        return case
    return replace(case, operands=tuple(shortened(o, length) for o in case.operands))


def repeat_in(case: Case, result: str, shape: tuple[int, ...]) -> Repeat | None:
    """How a result of that shape repeats. None for a total, such as a weight's gradient."""
    like = case.operand_like(result)
    if like is not None:
        return like.repeat
    # Saved statistics have no operand of their own, and keep the leading axes of the input.
    first = next(operand for operand in case.operands if operand.repeat)
    assert first.repeat is not None
    axis = first.repeat.axis
    return first.repeat if shape[axis : axis + 1] == (first.shape[axis],) else None


def can_repeat(op: Op) -> bool:
    """Whether any call of the op has an independent axis."""
    kernels = {*_POINTWISE_LOSSES, *_CLASS_LOSSES, *_NORMS, *_BY_CHANNEL}
    kernels.add("multilabel_soft_margin_loss")
    return op.coupled_axes is not None or op.kernel in kernels


def independent_axes(op: Op, case: Case) -> Iterator[Axes]:
    """Each way to cut the case into slices that are computed apart, the outermost first."""
    kernel, rank = op.kernel, max(len(operand.shape) for operand in case.inputs)
    if op.coupled_axes is not None:
        coupled = op.axes_coupled_by(case.options, rank)
        for axes in _broadcast_axes(case, case.operands, set(range(rank)) - coupled):
            # Such an op adds nothing up, so every output has the axis.
            if all(upstream.name in axes for upstream in case.upstreams.values()):
                yield axes
    elif kernel in _POINTWISE_LOSSES:
        # There the mean divides by the weights' total, which ties every gradient to every element.
        weighted = kernel in ("l1_loss", "mse_loss") and len(case.inputs) > 2
        if not (weighted and case.options.get("reduction", "mean") == "mean"):
            yield from _broadcast_axes(case, case.operands, set(range(rank)))
    elif kernel in _NORMS:
        row = case.options.get("normalized_shape", case.inputs[-1].shape)
        row_rank = len(row) if isinstance(row, tuple) else 1
        yield from _broadcast_axes(case, case.operands, set(range(rank - row_rank)))
    elif kernel in _BY_CHANNEL:
        # A vector has a value for each channel, apart from the counts of the cards.
        yield {o.name: min(len(o.shape) - 1, 1) for o in case.operands if o.name != "count"}
    elif kernel in _CLASS_LOSSES and rank > 1:
        yield from (_sample_axes(case, axis, rank) for axis in range(rank) if axis != 1)
    elif kernel == "multilabel_soft_margin_loss":
        for axes in _broadcast_axes(case, case.inputs, set(range(rank - 1))):
            upstream = case.upstream
            yield axes | ({upstream.name: max(axes.values())} if upstream.shape else {})


def _broadcast_axes(case: Case, operands: tuple[Operand, ...], free: set[int]) -> Iterator[Axes]:
    """Operands line up at their last axes, as in broadcasting."""
    whole = max((o.shape for o in case.inputs), key=lambda shape: (len(shape), np.prod(shape)))
    for axis in sorted(free):
        own = {o.name: axis - len(whole) + len(o.shape) for o in operands}
        sizes = {o.name: o.shape[own[o.name]] for o in operands if own[o.name] >= 0}
        length = max(sizes.values())
        # One that has the length in another place, such as a scale for each row, lines up somehow.
        unclear = any(
            size == length != whole[place - len(o.shape)]
            for o in operands
            if own[o.name] < 0
            for place, size in enumerate(o.shape)
        )
        if set(sizes.values()) <= {1, length} and not unclear:
            yield {name: own[name] for name, size in sizes.items() if size == length}


def _sample_axes(case: Case, axis: int, rank: int) -> Axes:
    """The classes are on axis 1, which labels and unreduced losses lack."""
    is_reduced = "reduction" in case.options and case.options["reduction"] != "none"
    is_reduced |= not case.upstream.shape
    shared = {"weight", *([case.upstream.name] if is_reduced else [])}
    return {
        operand.name: axis if len(operand.shape) == rank else max(axis - 1, 0)
        for operand in case.operands
        if operand.name not in shared
    }
