"""Recipes for values like those that were seen: a few numbers, whatever the tensor's size."""

import math
from dataclasses import replace

from gradfuzz.model.recipes import Recipe
from gradfuzz.recording.seen import SeenTensor, Statistics
from gradfuzz.strategies.specs import TensorSpec

# The share of masked scores, or of ignored labels, where a dump says only that there are some.
USUAL_RATE = 0.25
# The chance that a made-up mask covers some row wholly, which would turn that row into NaN.
_CHANCE_OF_AN_EMPTY_ROW = 0.001
# A "normal" recipe reaches three deviations to each side.
_DEVIATIONS_IN_RANGE = 6


def floats_like(tensor: SeenTensor, declared: TensorSpec | None, seed: int, row: int) -> Recipe:
    """`declared` fills in for missing statistics. `row` is the length of the op's own axis."""
    seen = tensor.statistics
    low, high = _range(seen, declared)
    if declared and {seen.low, seen.high} <= {None, *declared.choices} and declared.choices:
        within = [c for c in declared.choices if seen.low is None or low <= c <= high]
        return Recipe("choice", seed, specials=tuple(within))
    mean = (low + high) / 2 if seen.mean is None else min(max(seen.mean, low), high)
    # Statistics in 16 bits can lose a small deviation altogether.
    deviation = min(seen.deviation or (high - low) / _DEVIATIONS_IN_RANGE, high - low)
    rate = 0.0
    if seen.specials:
        rows = max(math.prod(tensor.shape) / max(row, 1), 1)
        safe = (_CHANCE_OF_AN_EMPTY_ROW / rows) ** (1 / max(row, 1))
        rate = 1.0 if seen.rate == 1 else min(seen.rate or USUAL_RATE, safe)
    recipe = Recipe("normal", seed, deviation, mean, low, high, seen.specials, rate)
    if rate == 1:
        return recipe
    # In so small a tensor the ends would be all there is, and an input would equal its target.
    ends = (low, high) if math.prod(tensor.shape) > 2 else ()
    return _holding(recipe, tensor, (*ends, *seen.specials))


def integers_between(
    tensor: SeenTensor, low: float, high: float, seed: int, also: float | None = None
) -> Recipe:
    recipe = Recipe("whole", seed, scale=(high - low) / 2, offset=(high + low) / 2)
    if also is None:
        return _holding(recipe, tensor, (low, high))
    return _holding(replace(recipe, specials=(also,), rate=USUAL_RATE), tensor, (low, high, also))


def _range(seen: Statistics, declared: TensorSpec | None) -> tuple[float, float]:
    """Where Inf or a mask hides one end, the values are taken to lie around zero."""
    known = [abs(end) for end in (seen.low, seen.high) if end is not None]
    reach = max(known, default=0) or _DEVIATIONS_IN_RANGE / 2
    least = -math.inf if declared is None or declared.low is None else declared.low
    most = math.inf if declared is None or declared.high is None else declared.high
    low = min(max(-reach, least), most) if seen.low is None else seen.low
    high = max(min(reach, most), least) if seen.high is None else seen.high
    return (min(low, high), high) if seen.low is None else (low, max(low, high))


def _holding(recipe: Recipe, tensor: SeenTensor, values: tuple[float, ...]) -> Recipe:
    """With each value certainly present, evenly spaced, so that the range is the recorded one."""
    elements = math.prod(tensor.shape)
    places = (elements * index // len(values) for index in range(len(values)))
    return replace(recipe, placed=tuple(zip(places, values, strict=True)))
