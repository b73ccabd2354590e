"""Random edits of a call of an undeclared op, which are all that such an op is fuzzed with.

A seed is often tiny. So unlike a declared op's neighbours these go far: to ragged tails, to long
axes, to ties and to repeated indices. Whoever checks one asks the CPU whether it is still valid.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from random import Random

from gradfuzz.model.errors import UsageError
from gradfuzz.model.pytorch import torch
from gradfuzz.model.recipes import Recipe
from gradfuzz.model.values import arrays_of
from gradfuzz.strategies import edits
from gradfuzz.strategies.calls import Call, output_on_cpu
from gradfuzz.strategies.draft import Draft
from gradfuzz.strategies.neighbours import any_dtype, any_layout, lengths_near, within
from gradfuzz.strategies.resizing import resized_axis
from gradfuzz.strategies.specs import TensorSpec
from gradfuzz.strategies.styles import Support, ValueStyle

Mutation = Callable[[Draft, Support, Random], Draft | None]

# On and just past the sizes of blocks, tiles and buffers, with how often each is chosen.
_LENGTHS = {1: 3, 2: 1, 3: 1, 7: 1, 15: 1, 16: 2, 17: 5, 31: 1, 32: 2, 33: 5, 49: 1, 64: 1, 65: 4}
_LENGTHS |= {100: 1, 128: 1, 129: 4, 257: 4, 513: 2, 1025: 3, 2049: 2, 4097: 2, 8193: 1, 65537: 1}
_BLOCKS = (8, 16, 32, 64)
# An edit may make the largest tensor this large, or twice what it was. Most get the first limit.
_MOST_ELEMENTS = {2**13: 6, 2**16: 3, 2**18: 1}
# A result may grow with the square or the cube of a length, so a long one is reached in steps.
_GROWTH_PER_STEP = 4
# Where three tensors share an axis, as in attention, a kernel may hold its square in between.
_LONGEST_SQUARED = 513
# So do these for any one axis, in their backward formulas if not before.
_SQUARING = ("householder_product", "orgqr", "ormqr", "pinv", "pinverse", "lstsq")
_MOST_TAPS = 2**22
_WIDER = 4
_NARROWER = 8
_MOST_ELEMENTS_TO_WIDEN = 2**16
_MOST_TURNS = 2**16


def mutated(seed: Draft, support: Support, rng: Random) -> Draft | None:
    """None where the edits led to nothing new."""
    try:
        draft = within(seed, support, rng)
        for mutation, chance in _CHANCES:
            if draft is not None and rng.random() < chance:
                draft = mutation(draft, support, rng) or draft
        return draft if draft is not None and draft.case != seed.case else None
    except UsageError:
        return None


def _resized(draft: Draft, support: Support, rng: Random) -> Draft | None:
    if support.shapes:
        drafts = edits.with_shape(draft, rng.choice(support.shapes), support)
        return _with_other_values(drafts[0], support, rng) if drafts else None
    specs = draft.call.specs
    axes = [(name, axis) for name, spec in specs.items() for axis in range(len(spec.shape))]
    if not axes:
        return None
    name, axis = rng.choice(axes)
    old = specs[name].shape[axis]
    if old and rng.random() < 0.25:
        length = rng.choice(lengths_near(old, rng.choice(_BLOCKS)))
    else:
        length = _weighted(_LENGTHS, rng)
    limit = max(_weighted(_MOST_ELEMENTS, rng), 2 * draft.case.elements)
    call = _grown(draft.call, name, axis, length, limit, alone=rng.random() < 0.3)
    if call is draft.call:
        return None
    # The seed's own values would only be repeated, and a misplaced element could look right.
    return _with_other_values(draft.with_call(call), support, rng)


def _grown(call: Call, name: str, axis: int, length: int, limit: int, *, alone: bool) -> Call:
    """With that axis as near to `length` as the CPU and the limit on elements allow."""
    old = max(call.specs[name].shape[axis], 1)
    most_taps = max(_MOST_TAPS, 2 * _taps(call))
    steps = [length]
    while steps[-1] > _GROWTH_PER_STEP * old:
        # Rounding up keeps a length one past a power of two.
        steps.append(math.ceil(steps[-1] / _GROWTH_PER_STEP))
    for step in reversed(steps):
        if step > _GROWTH_PER_STEP**2 * max(call.specs[name].shape[axis], 1):
            break
        longer = resized_axis(call, name, axis, step, limit, alone=alone)
        if longer is None:
            continue
        sharing = sum(step in spec.shape for spec in longer.specs.values())
        may_square = sharing >= 3 or call.op.name in _SQUARING
        if longer.elements > limit or (may_square and step > _LONGEST_SQUARED):
            break
        if _taps(longer) > most_taps:
            break
        call = longer
    return call


def _taps(call: Call) -> int:
    """How often a convolution's kernel touches an element, which its time and memory go by."""
    if not call.op.name.startswith("conv") or "weight" not in call.specs:
        return 0
    return call.elements * math.prod(call.specs["weight"].shape[2:])


def _with_other_values(draft: Draft, support: Support, rng: Random) -> Draft:
    return edits.with_other_values(draft, rng.randrange(1, _MOST_TURNS))


def _with_ties(draft: Draft, support: Support, rng: Random) -> Draft:
    """Each operand from a few values, so that floats tie or are zero, and indices repeat."""
    for name, spec in draft.call.specs.items():
        choices = _few_values(spec, rng)
        recipe = Recipe("choice", specials=choices)
        values = ValueStyle(seed=rng.randrange(_MOST_TURNS), recipe=recipe)
        draft = draft.changing([name], values=values)
    return draft


def _few_values(spec: TensorSpec, rng: Random) -> tuple[float, ...]:
    low, high = spec.low or 0, spec.high or 0
    if not spec.is_float:
        return low, high, rng.randint(int(low), int(high))
    round_ones = [value for value in (0.0, 0.5, 1.0, -1.0, 2.0, -2.0) if low <= value <= high]
    return (*round_ones, *(rng.uniform(low, high) for _ in range(2)))


def _with_wider_values(draft: Draft, support: Support, rng: Random) -> Draft | None:
    """One float operand over a larger range."""
    name = rng.choice([name for name, spec in draft.call.specs.items() if spec.is_float])
    spec = draft.call.specs[name]
    low, high = spec.low or 0.0, spec.high or 0.0
    # Values of one sign may be so for a reason that gives no NaN, as class weights are.
    low = low * _WIDER if low < 0 else low
    high = high * _WIDER if high > 0 else high
    return _over_range(draft, name, low, high, rng)


def _with_constants_varied(draft: Draft, support: Support, rng: Random) -> Draft:
    """A model starts with biases of 0 and scales of 1, which a kernel could ignore unseen."""
    for name, spec in draft.call.specs.items():
        is_constant = spec.is_float and spec.low == spec.high and math.prod(spec.shape) > 1
        if is_constant and spec.low in (0, 1):
            draft = _over_range(draft, name, spec.low or -0.5, spec.low + 0.5, rng) or draft
    return draft


def _over_range(draft: Draft, name: str, low: float, high: float, rng: Random) -> Draft | None:
    """None unless the CPU's result stays finite, which shows that those values are valid."""
    call = draft.call
    if name not in call.arguments or draft.case.elements > _MOST_ELEMENTS_TO_WIDEN:
        return None
    spec = replace(call.specs[name], low=low, high=high)
    values = ValueStyle("uniform", rng.randrange(_MOST_TURNS), scale=high - low)
    wider = draft.with_call(Call(call.op, {**call.arguments, name: spec}))
    wider = wider.changing([name], values=values)
    output = output_on_cpu(call.op, wider.case, arrays_of(call.op, wider.case))
    return wider if bool(torch.isfinite(output).all()) else None


def _with_narrower_values(draft: Draft, support: Support, rng: Random) -> Draft | None:
    """OpInfo's values reach 9, where a softmax or a sigmoid is flat and so hides errors."""
    for name, spec in draft.call.specs.items():
        low, high = (spec.low or 0.0) / _NARROWER, (spec.high or 0.0) / _NARROWER
        if spec.is_float and name in draft.call.arguments and low < -0.5 and high > 0.5:
            call = draft.call
            narrower = Call(call.op, {**call.arguments, name: replace(spec, low=low, high=high)})
            values = ValueStyle("uniform", rng.randrange(_MOST_TURNS), scale=high - low)
            draft = draft.with_call(narrower).changing([name], values=values)
    return draft


def _with_fewer_gradients(draft: Draft, support: Support, rng: Random) -> Draft | None:
    wanted = [operand.name for operand in draft.case.inputs if operand.requires_grad]
    return draft.changing([rng.choice(wanted)], requires_grad=False) if len(wanted) > 1 else None


def _without_dropout(draft: Draft, support: Support, rng: Random) -> Draft | None:
    return edits.without_dropout(draft)


def _weighted(odds: dict[int, int], rng: Random) -> int:
    return rng.choices(list(odds), list(odds.values()))[0]


# In the order in which they are applied, each with its chance.
_CHANCES: list[tuple[Mutation, float]] = [
    (_without_dropout, 1),
    (_resized, 0.7),
    (_resized, 0.35),
    (_with_constants_varied, 0.8),
    (_with_other_values, 0.3),
    (_with_wider_values, 0.12),
    (_with_narrower_values, 0.2),
    (_with_ties, 0.15),
    (_with_fewer_gradients, 0.15),
    (any_dtype, 0.5),
    (any_layout, 0.45),
]
