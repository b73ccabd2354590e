"""The same call at another size, worked out from the call alone. The CPU says what is valid."""

import contextlib
import math
import operator
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice, product
from typing import Any

from gradfuzz.model.calling import by_argument
from gradfuzz.model.case import Option
from gradfuzz.model.domains import DEFAULT_IGNORE_INDEX, END_OF_LABELS, class_count
from gradfuzz.model.giant import LOSSES_WITH_IGNORED_LABELS
from gradfuzz.model.op import Op
from gradfuzz.model.pooling import UNPOOL_RANKS, pooling_for, pools_to
from gradfuzz.strategies.calls import Call, InvalidCallError
from gradfuzz.strategies.outputs import runs_without_values
from gradfuzz.strategies.shapes import Shape
from gradfuzz.strategies.specs import TensorSpec, holds

Specs = dict[str, TensorSpec]

# Each guess at how the operands' axes correspond costs a forward pass on the CPU.
_GUESSES = 16
# PyTorch's private functions trust their callers, and write out of bounds if lengths do not fit.
# So there, equal lengths only change together. The foreach functions do check.
_UNCHECKED = re.compile(r"_(?!_|foreach_)")


def resized(call: Call, shape: Shape) -> Call | None:
    """With `shape` for its first tensor. None if the CPU takes no such call."""
    if len(shape) != len(call.shape):
        return _with_other_rank(call, shape)
    result: Call | None = call
    for axis, length in enumerate(shape):
        if result is not None and length != result.shape[axis]:
            result = resized_axis(result, next(iter(call.specs)), axis, length)
    return result


def _with_other_rank(call: Call, shape: Shape) -> Call | None:
    """Only the tensors that are shaped like the first one follow it."""
    specs = {
        name: replace(spec, shape=shape) if spec.shape == call.shape else spec
        for name, spec in call.specs.items()
    }
    return _valid_call(call.op, specs, call.options)


def _valid_call(op: Op, specs: Specs, options: Mapping[str, Option]) -> Call | None:
    # The rules for labels and indices raise the last two for a tensor with too few axes.
    with contextlib.suppress(InvalidCallError, ValueError, IndexError):
        call = call_of(op, specs, options)
        # Its outputs come from running it, with the largest labels that it may hold.
        if call.outputs:
            return call
    return None


def resized_axis(
    call: Call,
    name: str,
    axis: int,
    length: int,
    most_elements: float = math.inf,
    *,
    alone: bool = False,
) -> Call | None:
    """With another length for one axis of the tensor `name`, and the equal ones that go with it.

    If it is to change `alone`, only those follow that must: attention's keys, but not its queries.
    """
    old = call.specs[name].shape[axis]
    guesses = _shapes_to_try(call, name, axis, length)
    affordable = [shapes for shapes in guesses if max(map(_room_for, shapes)) <= most_elements]
    if alone:
        before = [spec.shape for spec in call.specs.values()]
        affordable.sort(key=lambda shapes: sum(map(operator.ne, shapes, before)))
    # Some CPU kernels read past a tensor that does not fit the others, as attention's values.
    asks_meta = not call.op.is_declared and runs_without_values(call.op, call.specs, call.options)
    for options in islice(_options_to_try(call, name, axis, length), _GUESSES):
        for shapes in affordable:
            specs = {
                key: _fitted(spec, own, old, length)
                for (key, spec), own in zip(call.specs.items(), shapes, strict=True)
            }
            if asks_meta and not runs_without_values(call.op, specs, options):
                continue
            if candidate := _valid_call(call.op, specs, options):
                return candidate
    return None


def _room_for(shape: Shape) -> int:
    """Even for an empty batch, a kernel may make a matrix of the full size, such as an identity."""
    return math.prod(max(length, 1) for length in shape)


def _shapes_to_try(call: Call, name: str, axis: int, length: int) -> list[tuple[Shape, ...]]:
    """Each has a shape for every tensor. The likeliest come first."""
    leader = call.specs[name].shape
    choices = [
        [with_length(leader, axis, length)]
        if key == name
        else _followers(spec.shape, leader, axis, length)
        for key, spec in call.specs.items()
    ]
    guesses = list(islice(product(*choices), _GUESSES))
    if _UNCHECKED.match(call.op.name):
        guesses = []
    if not call.op.is_declared and leader[axis] > 1:
        # A square matrix may have to stay square.
        shapes = (spec.shape for spec in call.specs.values())
        guesses.append(tuple(_replacing(shape, leader[axis], length) for shape in shapes))
    return list(dict.fromkeys(guesses))


def _replacing(sizes: Shape, old: int, length: int) -> Shape:
    return tuple(length if size == old else size for size in sizes)


def _options_to_try(call: Call, name: str, axis: int, length: int) -> Iterator[dict[str, Option]]:
    shape = call.specs[name].shape
    if call.op.is_declared:
        yield _following_options(call, axis, with_length(shape, axis, length))
        return
    yield call.options
    # A size among the options may be the axis's length, a multiple of it, or one of its parts.
    for key, value in call.options.items():
        for other in _sizes_that_follow(value, shape[axis], length):
            yield {**call.options, key: other}


def _sizes_that_follow(value: Option, old: int, length: int) -> Iterator[Option]:
    if type(value) is int and value > 0:
        # A count, such as topk's k, or a place on the axis.
        yield from dict.fromkeys(size for size in (length, length - 1) if value > size > 0)
        if value == old:
            yield length
    if not isinstance(value, tuple) or not old:
        return
    places = sorted(range(len(value)), key=lambda place: (value[place] != old, -place))
    for place in places:
        if value[place] > 0 and value[place] * length % old == 0:
            yield with_length(value, place, value[place] * length // old)
    if sum(value) == old and value[-1] + length - old > 0:
        yield with_length(value, len(value) - 1, value[-1] + length - old)


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _followers(own: Shape, first: Shape, axis: int, length: int) -> list[Shape]:
    """What another tensor's shape may become, the likeliest first."""
    old, from_the_end = first[axis], axis + len(own) - len(first)
    likely = [from_the_end] if len(own) == len(first) else [from_the_end, axis, *range(len(own))]
    # Twice as long is how a GLU's input relates to its gradient.
    changed = [
        with_length(own, place, length * factor)
        for factor in (1, 2)
        for place in likely
        if 0 <= place < len(own) and own[place] == old * factor
    ]
    # An axis of length 1 that only meets another by chance is more likely not to follow.
    is_aligned = 0 <= from_the_end < len(own) and own[from_the_end] == old
    return list(dict.fromkeys([*changed, own] if old != 1 or is_aligned else [own, *changed]))


def _fitted(spec: TensorSpec, shape: Shape, old: int, length: int) -> TensorSpec:
    spec = replace(spec, shape=shape)
    low, high = spec.low or 0, spec.high or 0
    if spec.is_float or spec.dtype == "bool" or high >= old:
        return spec
    # They may index the axis that got shorter, from either end.
    if -old <= low < -length:
        spec = replace(spec, low=-length, high=max(high, -length), example=())
    if high >= length:
        spec = replace(spec, low=min(spec.low or 0, length - 1), high=length - 1, example=())
    return spec


def _following_options(call: Call, axis: int, shape: Shape) -> dict[str, Option]:
    options, old = dict(call.options), call.shape
    if isinstance(row := options.get("normalized_shape"), tuple) and row:
        options["normalized_shape"] = shape[-len(row) :]
    if call.op.kernel == "ctc_loss" and isinstance(blank := options.get("blank"), int):
        options["blank"] = min(blank, shape[-1] - 1)
    sizes, steps = options.get("output_size"), options.get("stride") or options.get("kernel_size")
    if call.op.kernel in UNPOOL_RANKS and isinstance(sizes, tuple) and isinstance(steps, tuple):
        scales = (1,) * (len(old) - len(steps)) + steps
        place = axis + len(sizes) - len(old)
        if place >= 0:
            size = sizes[place] + (shape[axis] - old[axis]) * scales[axis]
            options["output_size"] = with_length(sizes, place, size)
    return options


def call_of(op: Op, specs: Specs, options: Mapping[str, Option]) -> Call:
    """With labels, lengths and indices held to what the shapes allow."""
    arguments: dict[str, Any] = by_argument(specs | _valid_integers(op.kernel, specs, options))
    return Call(op, {**arguments, **options})


def _valid_integers(kernel: str, specs: Specs, options: Mapping[str, Option]) -> Specs:
    if kernel == "ctc_loss":
        steps, *_, classes = specs["log_probs"].shape
        return {
            "targets": _labels(specs["targets"], classes),
            "input_lengths": _at_most(specs["input_lengths"], steps),
            "target_lengths": _at_most(specs["target_lengths"], specs["targets"].shape[-1]),
        }
    if rank := UNPOOL_RANKS.get(kernel):
        pooling = pooling_for(rank, specs["indices"].shape, options)
        indices = _labels(specs["indices"], math.prod(pooling.source))
        return {
            "indices": replace(
                indices, pooling=pooling if pools_to(pooling, indices.shape) else None
            )
        }
    if not kernel or "target" not in specs or specs["target"].is_float:
        return {}
    special: Option = None
    if kernel in LOSSES_WITH_IGNORED_LABELS:
        special = options.get("ignore_index", DEFAULT_IGNORE_INDEX)
    elif kernel == "multilabel_margin_loss":
        special = END_OF_LABELS
    return {"target": _labels(specs["target"], class_count(specs["input"].shape), special)}


def _labels(spec: TensorSpec, classes: int, special: Option = None) -> TensorSpec:
    dtype = spec.dtype if spec.dtype and holds(spec.dtype, classes - 1) else "int64"
    kinks = (special,) if isinstance(special, int) and holds(dtype, special) else ()
    return replace(spec, dtype=dtype, low=0, high=max(classes - 1, 0), kinks=kinks)


def _at_most(spec: TensorSpec, most: int) -> TensorSpec:
    return replace(spec, low=min(spec.low or 0, most), high=min(spec.high or 0, most), kinks=())
