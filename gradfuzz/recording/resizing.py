"""The same call, with the same options, at another size."""

import contextlib
from dataclasses import replace
from itertools import islice, product

from gradfuzz.model.case import Option
from gradfuzz.model.pooling import UNPOOL_RANKS
from gradfuzz.recording.describing import call_of
from gradfuzz.strategies.calls import Call, InvalidCallError
from gradfuzz.strategies.shapes import Shape
from gradfuzz.strategies.specs import TensorSpec

# Each guess at how the operands' axes correspond costs a forward pass on the CPU.
_GUESSES = 16


def resized(call: Call, shape: Shape) -> Call | None:
    """With `shape` for its first tensor. None if the CPU takes no such call."""
    if len(shape) != len(call.shape):
        return None
    result: Call | None = call
    for axis, length in enumerate(shape):
        if result is not None and length != result.shape[axis]:
            result = _with_length(result, axis, length)
    return result


def _with_length(call: Call, axis: int, length: int) -> Call | None:
    first, *others = call.specs.values()
    shape = _changed(first.shape, axis, length)
    guesses = product(
        [shape], *(_followers(spec.shape, first.shape, axis, length) for spec in others)
    )
    options = _following_options(call, axis, shape)
    for shapes in islice(guesses, _GUESSES):
        specs = {
            name: _fitted(spec, own, first.shape[axis], length)
            for (name, spec), own in zip(call.specs.items(), shapes, strict=True)
        }
        # Its outputs come from running it, with the largest labels that it may hold.
        with contextlib.suppress(InvalidCallError):
            if (candidate := call_of(call.op, specs, options)).outputs:
                return candidate
    return None


def _changed(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _followers(own: Shape, first: Shape, axis: int, length: int) -> list[Shape]:
    """What another tensor's shape may become, the likeliest first."""
    old, from_the_end = first[axis], axis + len(own) - len(first)
    likely = [from_the_end] if len(own) == len(first) else [from_the_end, axis, *range(len(own))]
    # Twice as long is how a GLU's input relates to its gradient.
    changed = [
        _changed(own, place, length * factor)
        for factor in (1, 2)
        for place in likely
        if 0 <= place < len(own) and own[place] == old * factor
    ]
    # An axis of length 1 that only meets another by chance is more likely not to follow.
    is_aligned = 0 <= from_the_end < len(own) and own[from_the_end] == old
    return list(dict.fromkeys([*changed, own] if old != 1 or is_aligned else [own, *changed]))


def _fitted(spec: TensorSpec, shape: Shape, old: int, length: int) -> TensorSpec:
    spec = replace(spec, shape=shape)
    if not spec.is_float and spec.dtype != "bool" and length <= (spec.high or 0) < old:
        # They may index the axis that got shorter.
        return replace(spec, low=min(spec.low or 0, length - 1), high=length - 1)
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
            options["output_size"] = _changed(sizes, place, size)
    return options
