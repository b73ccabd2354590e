"""What the shrinker tries: shorter axes, plainer styles, other values and rounder numbers."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from gradfuzz.engine.sample import Sample
from gradfuzz.model import formats
from gradfuzz.model.failure import Failure
from gradfuzz.model.values import arrays_of
from gradfuzz.strategies.calls import Call
from gradfuzz.strategies.styles import Style, Support, ValueStyle

# An op that cannot take a length may take the next multiple of one of these.
_MULTIPLES = (1, 2, 16, 32)
_SEED_STEP = 104729
_ROUND_NUMBERS = [0.0, 1.0, -1.0, 2.0, -2.0, 0.5, 3.0]


def bisect(length: int, fails: Callable[[int], bool | None], slack: float) -> None:
    """Offers `fails` lengths below one that fails, down to the least or to within `slack` of it.

    `fails` gives None for a length that the op cannot take.
    """
    passing, failing = 0, length

    def attempt(wanted: int) -> None:
        nonlocal passing, failing
        for rounded in dict.fromkeys(-(-wanted // multiple) * multiple for multiple in _MULTIPLES):
            outcome = fails(rounded) if rounded < failing else False
            if outcome is not None:
                passing, failing = (passing, rounded) if outcome else (wanted, failing)
                return
        passing = wanted

    if length == 0:
        fails(1)
    # Halving that rounds up keeps one past a power of two so, and many faults need that.
    halves = sorted({-(-length // 2**times) for times in range(1, length.bit_length() + 1)})
    if length > 1:
        attempt(1)
    while between := [half for half in halves if passing < half < failing]:
        attempt(between[(len(between) - 1) // 2])
    while failing - passing > max(1, slack * failing):
        middle = (passing + failing) // 2
        # Likewise an odd length stays odd for as long as it can.
        attempt(middle + (failing - middle) % 2 if failing - passing > 2 else middle)
    # A kernel's path for aligned sizes takes 128 as it takes 384, and halving never gets there.
    alignment = failing & -failing
    if formats.TILE <= alignment < failing:
        fails(alignment)


def plainer_styles(sample: Sample, support: Support) -> Iterator[tuple[str, Sample]]:
    """Each single step toward a plainer style, with a name for it. The boldest come first."""
    case, backwards = sample.case, sample.case.operands[::-1]
    yield "no format", sample.changing(format=formats.NO_CAST)
    yield "no strides", sample.changing(strides=())
    yield "no aliases", sample.changing(same_as=None)
    for operand in backwards:
        name = operand.name
        if operand.format != formats.NO_CAST:
            yield f"no format on {name}", sample.changing([name], format=formats.NO_CAST)
        if operand.strides:
            yield f"no strides on {name}", sample.changing([name], strides=())
    tiled = [operand for operand in case.operands if operand.format in formats.PRIVATE]
    if len(tiled) == 1 and tiled[0] is not case.inputs[0]:
        # Otherwise an optional tensor that merely carries the format would seem to be needed.
        moved = sample.changing(format=formats.NO_CAST)
        yield "format first", moved.changing([case.inputs[0].name], format=tiled[0].format)
    for operand in backwards:
        name = operand.name
        for kind in operand.stride_kinds if len(operand.stride_kinds) > 1 else ():
            yield f"{name} only {kind}", sample.changing([name], strides=(kind,))
        for format in (format for format in support.formats if format < operand.format):
            yield f"{name} in {format}", sample.changing([name], format=format)
        if operand.requires_grad:
            yield f"no gradient for {name}", sample.changing([name], requires_grad=False)
        if operand not in case.inputs and len(case.upstreams) > 1:
            yield f"no {name}", sample.changing([name], omitted=True)
    is_mixed = any(sample.style.of(name).dtype for name in sample.names)
    for dtype in support.dtypes:
        if dtype == sample.style.dtype and not is_mixed:
            break
        yield f"all in {dtype}", sample.in_dtype(dtype)


def cropped_styles(sample: Sample, failure: Failure, call: Call) -> Iterator[Style]:
    """The sample's own values, cut down to `call`: around a wrong element, then at the far end."""
    arrays = arrays_of(sample.call.op, sample.case)
    wrong_shape = None if failure.wrong is None or not failure.elements else failure.wrong.shape
    for keeps_wrong_element in (True, False):
        cropped = sample
        for name, spec in call.specs.items():
            if name not in arrays or arrays[name].ndim < len(spec.shape) or not arrays[name].size:
                continue
            array = arrays[name]
            shape = (1,) * (array.ndim - len(spec.shape)) + spec.shape
            last = tuple(size - 1 for size in array.shape)
            if keeps_wrong_element:
                last = failure.elements[0].index if array.shape == wrong_shape else (0,) * len(last)
            starts = (max(0, index + 1 - size) for index, size in zip(last, shape, strict=True))
            window = tuple(slice(at, at + size) for at, size in zip(starts, shape, strict=True))
            exact = tuple(np.ravel(array[window]).astype(float).tolist())
            cropped = cropped.changing([name], values=ValueStyle(exact=exact))
        yield cropped.style


def reseeded_styles(sample: Sample) -> Iterator[Style]:
    """The same kinds of values and strides, from ever other seeds."""
    for turn in itertools.count(1):
        style = sample.style
        for name in sample.names:
            own = style.of(name)
            values = replace(own.values, seed=own.values.seed + turn * _SEED_STEP)
            style = style.changing([name], values=values, stride_seed=own.stride_seed + turn)
        yield style


def round_numbers(value: float) -> list[float]:
    """Values that read better than `value`, the best first."""
    if not math.isfinite(value):
        return _ROUND_NUMBERS[:3]
    powers = [math.copysign(10.0**exponent, value) for exponent in (1, 2, 3, 4, 8, 20)]
    digits = [float(f"{value:.{count}g}") for count in (1, 2, 3)]
    return _ROUND_NUMBERS + [power for power in powers if abs(power) <= abs(value)] + digits
