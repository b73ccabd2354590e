"""Which labels, lengths, indices and slopes the built-in ops take.

Some CPU kernels read wherever such a value points, so it is checked before any kernel sees it.
Each check raises ValueError. Shapes that do not fit are left for the kernel to refuse.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from math import prod

import numpy as np

from gradfuzz.model.case import Case, Operand
from gradfuzz.model.dtypes import Array
from gradfuzz.model.op import Op
from gradfuzz.model.recipes import Recipe, expand
from gradfuzz.model.values import array_of

# The arrays of a case's integer operands.
Integers = Mapping[str, Array]
Shapes = Mapping[str, tuple[int, ...]]

DEFAULT_IGNORE_INDEX = -100
# What ends a row's list of labels in multilabel_margin_loss.
END_OF_LABELS = -1
_MOST_ELEMENTS_READ = 2**22
# A recipe's values repeat.
_LONGER_THAN_ANY_PERIOD = 2**13


def check_domains(op: Op, case: Case) -> None:
    if check := _CHECKS.get(op.kernel):
        integers = {o.name: _values(o, whole=check is _ctc) for o in case.inputs if not o.is_float}
        check(case, {operand.name: operand.shape for operand in case.inputs}, integers)


def _values(operand: Operand, *, whole: bool) -> Array:
    """Unless their positions matter, a large operand's values are told by a small one's."""
    values = operand.values
    if operand.elements <= _MOST_ELEMENTS_READ:
        return array_of(operand)
    if whole:
        raise ValueError(f"{operand.name} has more than {_MOST_ELEMENTS_READ:,} elements")
    if not isinstance(values, Recipe):
        return np.array(values).astype(operand.dtype)
    if values.pooling:
        return np.array([0, prod(values.pooling.source) - 1])
    listed = [value for _, value in values.placed] + ([values.run.value] if values.run else [])
    bulk = expand(replace(values, placed=(), run=None), (_LONGER_THAN_ANY_PERIOD,), operand.dtype)
    return np.concatenate([bulk, np.array(listed).astype(operand.dtype)])


def class_count(scores: tuple[int, ...]) -> int:
    return scores[min(1, len(scores) - 1)] if scores else 1


def _within(name: str, array: Array, low: int, high: int, why: str) -> None:
    outside = array[(array < low) | (array > high)]
    if outside.size:
        raise ValueError(f"{name} holds {outside.flat[0]}, outside {low} to {high} ({why})")


def _labels(shapes: Shapes, labels: Array, lowest: int = 0) -> None:
    classes = class_count(shapes["input"])
    _within("target", labels, lowest, classes - 1, f"input has {classes} classes")


def _class_indices(case: Case, shapes: Shapes, integers: Integers) -> None:
    # A float target holds probabilities.
    if (target := integers.get("target")) is not None:
        ignored = case.options.get("ignore_index", DEFAULT_IGNORE_INDEX)
        _labels(shapes, target[target.astype(np.int64) != ignored])


def _one_label_each(case: Case, shapes: Shapes, integers: Integers) -> None:
    _labels(shapes, _integer("target", integers))


def _label_lists(case: Case, shapes: Shapes, integers: Integers) -> None:
    _labels(shapes, _integer("target", integers), END_OF_LABELS)


def _ctc(case: Case, shapes: Shapes, integers: Integers) -> None:
    if len(shapes["log_probs"]) not in (2, 3):
        raise ValueError("log_probs must have the axes (steps, classes) or (steps, batch, classes)")
    steps, *batch, classes = shapes["log_probs"]
    targets, lengths = _integer("targets", integers), _integer("target_lengths", integers).ravel()
    blank = case.options.get("blank", 0)
    if not isinstance(blank, int) or not 0 <= blank < classes:
        raise ValueError(f"blank={blank!r} is not one of the {classes} classes")
    input_lengths = _integer("input_lengths", integers)
    _within("input_lengths", input_lengths, 0, steps, f"log_probs has {steps} steps")
    if targets.ndim not in (1, 2) or lengths.size != prod(batch):
        raise ValueError("targets must have one or two axes, and target_lengths one length per row")
    room = targets.shape[-1]
    _within("target_lengths", lengths, 0, room, f"targets has room for {room} labels")
    if targets.ndim == 2 and len(targets) == lengths.size:
        # Padding is never read, and may hold anything.
        targets = targets[np.arange(room) < lengths[:, None]]
    elif not batch:
        targets = targets.ravel()[: lengths[0]]
    elif targets.ndim == 1 and lengths.sum() != room:
        raise ValueError(f"target_lengths add up to {lengths.sum()}, but targets has {room} labels")
    _within("targets", targets, 0, classes - 1, f"log_probs has {classes} classes")


def _unpool(rank: int) -> Callable[[Case, Shapes, Integers], None]:
    def check(case: Case, shapes: Shapes, integers: Integers) -> None:
        places = prod(case.upstream.shape[-rank:])
        why = f"by the shape of grad, a plane of the output has {places} places"
        _within("indices", _integer("indices", integers), 0, places - 1, why)

    return check


def _one_slope(case: Case, shapes: Shapes, integers: Integers) -> None:
    """A device draws its own slopes, which no reference can follow."""
    lower = case.options.get("lower", 1 / 8)
    upper = case.options.get("upper", 1 / 3)
    if case.options.get("training") and lower != upper:
        raise ValueError("its slopes are random")


def _integer(name: str, integers: Integers) -> Array:
    if name not in integers:
        raise ValueError(f"it needs an operand {name!r} of an integer dtype")
    return integers[name]


_CHECKS: dict[str, Callable[[Case, Shapes, Integers], None]] = {
    "nll_loss": _class_indices,
    "cross_entropy": _class_indices,
    "npu_cross_entropy": _class_indices,
    "multi_margin_loss": _one_label_each,
    "multilabel_margin_loss": _label_lists,
    "ctc_loss": _ctc,
    "rrelu": _one_slope,
    "max_unpool1d": _unpool(1),
    "max_unpool2d": _unpool(2),
    "max_unpool3d": _unpool(3),
}
