"""The ways to edit a case, which shrinking, explaining and neighbours all use.

Each edit takes a draft and gives another. None needs the op's strategy, so they also work on a
stored or recorded case of an op that has none. Layouts and dtypes are edited by `Draft.changing`
and `Draft.in_dtype`.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from gradfuzz.model import formats
from gradfuzz.model.case import Option
from gradfuzz.model.device_settings import BASELINE
from gradfuzz.model.failure import Failure
from gradfuzz.model.giant import period_of
from gradfuzz.model.recipes import Recipe
from gradfuzz.model.values import arrays_of
from gradfuzz.strategies.calls import Call
from gradfuzz.strategies.draft import Draft
from gradfuzz.strategies.drawing import Origin, differences, examples_of, redraw
from gradfuzz.strategies.filling import finite_range, listed_values
from gradfuzz.strategies.resizing import resized
from gradfuzz.strategies.shapes import Shape
from gradfuzz.strategies.styles import Support, ValueStyle

# About where exponentials begin to overflow fp16.
LARGE_MAGNITUDE = 8.0
# A prime, so that no two turns of two operands get the same seed.
_SEED_STEP = 104729


def with_shape(draft: Draft, shape: Shape, support: Support) -> list[Draft]:
    """Drafts whose first tensor has `shape`, the most like `draft` first.

    A strategy knows limits of a kernel that the CPU does not have. So where the op has one, the
    shape must be one that it draws, and a call that it drew stays one that it draws.
    """
    call = draft.call
    redrawn = redraw(call, draft.origin or Origin(0), shape, support)
    if draft.origin is None and (edited := resized(call, shape)):
        is_allowed = not examples_of(call.op) or any(redrawn)
        return [draft.with_call(edited)] if is_allowed else []
    drafts = [draft.with_call(other, origin) for other, origin in redrawn]
    return sorted(drafts, key=lambda other: differences(call, other.call))


def reshaped(draft: Draft, reshape: Callable[[Shape], Shape]) -> Draft:
    """With every tensor's shape changed alike, which may make the call invalid."""
    call = draft.call
    specs = {name: replace(spec, shape=reshape(spec.shape)) for name, spec in call.specs.items()}
    return draft.with_call(Call(call.op, {**call.arguments, **specs}))


def with_option(draft: Draft, name: str, value: Option) -> Draft:
    """With another value for one argument, which may make the call invalid. None leaves it out."""
    return draft.with_call(draft.call.changing(name, value))


def without_dropout(draft: Draft) -> Draft | None:
    """Attention and recurrent layers hide the mask that they draw, so with it they have no bound.

    None if the call has no such dropout.
    """
    for name in ("dropout_p", "dropout"):
        if draft.call.options.get(name):
            return with_option(draft, name, 0.0)
    return None


def along_axis(draft: Draft, name: str, axis: int) -> Draft:
    """With the option `name` naming another axis, which changes lengths with the old one."""
    old_axis = draft.call.options[name]
    assert isinstance(old_axis, int)
    rank = len(draft.call.shape)

    def swapped(shape: Shape) -> Shape:
        sizes = list(shape)
        if len(sizes) == rank:
            sizes[old_axis], sizes[axis] = sizes[axis], sizes[old_axis]
        return tuple(sizes)

    return with_option(reshaped(draft, swapped), name, axis)


def simpler(draft: Draft, support: Support) -> Iterator[tuple[str, Draft]]:
    """Each single step toward a simpler style, with a name for it. The boldest come first."""
    case = draft.case
    yield "no settings", draft.with_settings(BASELINE)
    for name in case.settings.changed:
        yield (
            f"no {name}",
            draft.with_settings(case.settings.with_value(name, getattr(BASELINE, name))),
        )
    yield "no format", draft.changing(format=formats.NO_CAST)
    yield "no strides", draft.changing(strides=())
    yield "no aliases", draft.changing(same_as=None)
    for operand in reversed(case.operands):
        name = operand.name
        if operand.format != formats.NO_CAST:
            yield f"no format on {name}", draft.changing([name], format=formats.NO_CAST)
        if operand.strides:
            yield f"no strides on {name}", draft.changing([name], strides=())
    tiled = [operand for operand in case.operands if operand.format in formats.PRIVATE]
    if len(tiled) == 1 and tiled[0] is not case.inputs[0]:
        # Otherwise an optional tensor that merely carries the format would seem to be needed.
        untiled = draft.changing(format=formats.NO_CAST)
        yield "format first", untiled.changing([case.inputs[0].name], format=tiled[0].format)
    for operand in reversed(case.operands):
        name = operand.name
        if len(operand.stride_kinds) > 1:
            for kind in operand.stride_kinds:
                yield f"{name} only {kind}", draft.changing([name], strides=(kind,))
        for format in support.formats:
            if format < operand.format:
                yield f"{name} in {format}", draft.changing([name], format=format)
        if operand.requires_grad:
            yield f"no gradient for {name}", draft.changing([name], requires_grad=False)
        if operand not in case.inputs and len(case.upstreams) > 1:
            yield f"no {name}", draft.changing([name], omitted=True)
    for dtype in support.dtypes:
        if dtype == draft.style.dtype and not has_mixed_dtypes(draft):
            break
        yield f"all in {dtype}", draft.in_dtype(dtype)


def has_mixed_dtypes(draft: Draft) -> bool:
    return any(draft.style.of(name).dtype for name in draft.names)


def with_values(draft: Draft, name: str, values: ValueStyle) -> Draft | None:
    """None if the operand does not admit them."""
    spec = draft.call.specs.get(name)
    fixed = listed_values(values.recipe or values.exact)
    if spec and fixed and (spec.pooling or not all(map(spec.admits, fixed))):
        return None
    return draft.changing([name], values=values)


def one_odd_element(rest: float, index: int, value: float) -> ValueStyle:
    """`value` at a flat index, and `rest` everywhere else."""
    return ValueStyle(recipe=Recipe("choice", specials=(rest,), placed=((index, value),)))


def has_one_odd_element(values: ValueStyle) -> bool:
    recipe = values.recipe
    return recipe is not None and recipe.distribution == "choice" and len(recipe.placed) == 1


def reseeded(draft: Draft, turn: int) -> Draft:
    """The same kinds of values and strides, from other seeds. Values that are written out stay."""
    for name, own in draft.style.operands.items():
        values = replace(own.values, seed=own.values.seed + turn * _SEED_STEP)
        draft = draft.changing([name], values=values, stride_seed=own.stride_seed + turn)
    return draft


def with_other_values(draft: Draft, turn: int, names: list[str] | None = None) -> Draft:
    """Values of the same kind and range, in the named operands or in all."""
    for name in draft.style.operands if names is None else names:
        values = draft.style.of(name).values
        other = replace(values, seed=values.seed + turn * _SEED_STEP, exact=())
        draft = draft.changing([name], values=other)
    return draft


def with_small_positive_values(draft: Draft) -> Draft:
    """Small positive numbers, none equal to the next one or to its like in another operand."""
    for turn, operand in enumerate(draft.case.operands):
        if operand.is_float:
            # The numbers below a prime, shuffled, and starting elsewhere in each operand.
            numbers = [(5 + 3 * turn + 7 * step) % 23 for step in range(23)]
            pattern = tuple((2 * number + 1) / 64 for number in numbers)
            draft = draft.changing([operand.name], values=ValueStyle(exact=pattern))
    return draft


def with_tame_values(draft: Draft) -> Draft:
    """Kinks, ties and signs stay. Inf, NaN and magnitudes from `LARGE_MAGNITUDE` up go."""
    for operand in draft.case.operands:
        values = draft.style.of(operand.name).values
        keeps_recipe = values.recipe and (not operand.is_float or _is_tame(values.recipe))
        tame = replace(
            values,
            scale=min(values.scale, 7.0 if values.distribution == "whole" else 2.0),
            offset=values.offset if abs(values.offset) < 2 else 0.0,
            specials=tuple(kind for kind in values.specials if kind in ("kink", "zero", "tiny")),
            exact=tuple(map(_tamed, values.exact)),
            recipe=values.recipe if keeps_recipe else None,
        )
        draft = draft.changing([operand.name], values=tame)
    return draft


def _tamed(value: float) -> float:
    return value if abs(value) < LARGE_MAGNITUDE else math.copysign(1, value)


def _is_tame(recipe: Recipe) -> bool:
    extremes = (*finite_range(recipe), *listed_values(recipe))
    return all(abs(value) < LARGE_MAGNITUDE for value in extremes)


def with_values_cut_from(smaller: Draft, draft: Draft, failure: Failure | None) -> Draft:
    """`smaller` with a window of `draft`'s values: around a wrong element, or else at the end."""
    arrays = arrays_of(draft.call.op, draft.case)
    for name, spec in smaller.call.specs.items():
        array = arrays.get(name)
        if array is None or array.ndim < len(spec.shape) or not array.size:
            continue
        shape = (1,) * (array.ndim - len(spec.shape)) + spec.shape
        if failure is None:
            last = tuple(size - 1 for size in array.shape)
        else:
            last = _wrong_index(failure, array.shape) or (0,) * array.ndim
        starts = [max(0, index + 1 - size) for index, size in zip(last, shape, strict=True)]
        window = tuple(slice(at, at + size) for at, size in zip(starts, shape, strict=True))
        exact = tuple(np.ravel(array[window]).astype(float).tolist())
        smaller = smaller.changing([name], values=ValueStyle(exact=exact))
    return smaller


def telling_elements(draft: Draft, name: str, failure: Failure) -> dict[int, float]:
    """By flat index, the few values of an operand that are the likeliest to cause the failure."""
    array = arrays_of(draft.call.op, period_of(draft.case))[name]
    flat = array.ravel()
    indices = []
    if wrong := _wrong_index(failure, array.shape):
        indices.append(int(np.ravel_multi_index(wrong, array.shape)))
    # Where there is a NaN, the first two of these are its index.
    indices += [int(flat.argmax()), int(flat.argmin()), flat.size - 1, 0]
    return {index: float(flat[index]) for index in indices}


def _wrong_index(failure: Failure, shape: Shape) -> tuple[int, ...] | None:
    """That of the worst element, if the wrong result has this shape."""
    if failure.wrong is None or failure.wrong.shape != shape or not failure.elements:
        return None
    return failure.elements[0].index
