"""Fitting a style of values to what an argument admits."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

from gradfuzz.model.dtypes import FLOAT_INFO
from gradfuzz.model.recipes import Recipe, Run
from gradfuzz.strategies.specs import TensorSpec
from gradfuzz.strategies.styles import ValueStyle

# Just inside the ends of a bounded range, where logarithms and quotients are delicate.
_NEAR_LIMIT = (2.0**-7, 2.0**-11, 2.0**-24, 2.0**-60)
# The kinds of special value that come in runs.
_RUNS: dict[str, Literal["leading", "causal", "blocks"]] = {
    "left-padded": "leading",
    "causal": "causal",
    "blocks": "blocks",
}
_BLOCK_LENGTHS = (16, 32, 64, 128)
# How many times its scale a recipe reaches from its offset.
_REACH = {"normal": 3}


def fill(
    spec: TensorSpec, style: ValueStyle, dtype: str, option_values: Iterable[float]
) -> Recipe | tuple[float, ...]:
    if spec.pooling is not None:
        return Recipe("pooled", style.seed, pooling=spec.pooling)
    if style.exact and all(map(spec.admits, style.exact)):
        return style.exact[: math.prod(spec.shape)]
    if style.recipe and not style.recipe.pooling and admits(spec, style.recipe):
        return replace(style.recipe, seed=style.seed)
    if spec.choices:
        return Recipe("choice", style.seed, specials=spec.choices)
    recipe = _bulk(spec, style, dtype) if spec.is_float else _labels(spec, style)
    if style.specials and style.specials[0] in _RUNS:
        return _with_run(recipe, spec, style)
    if not spec.is_float:
        return recipe
    specials = tuple(
        value
        for kind in style.specials
        for value in _specials(kind, spec, dtype, option_values)
        if spec.admits(value)
    )
    if not specials or recipe.distribution == "choice":
        return recipe
    # Tails and first elements are where tiling goes wrong.
    spots = [-1, 0, style.seed >> 8]
    spots = spots[style.seed % 3 :] + spots[: style.seed % 3]
    pool = (1.0, 0.75) if style.rate == 1 else specials
    placed = tuple(
        (spot, pool[(style.seed >> 4 + 5 * turn) % len(pool)])
        for turn, spot in enumerate(spots[: style.placed])
    )
    placed = tuple(entry for entry in placed if spec.admits(entry[1]))
    scattered = specials if style.rate else ()
    return replace(recipe, specials=scattered, rate=style.rate, placed=placed)


def finite_range(values: Recipe | tuple[float, ...]) -> tuple[float, float]:
    """Limits that hold every finite value. Nothing is expanded."""
    listed = listed_values(values)
    if isinstance(values, Recipe) and values.distribution not in ("choice", "pooled"):
        reach = abs(values.scale) * _REACH.get(values.distribution, 1)
        low = -math.inf if values.low is None else values.low
        high = math.inf if values.high is None else values.high
        listed += tuple(min(max(values.offset + side, low), high) for side in (-reach, reach))
    finite = [value for value in listed if math.isfinite(value)]
    return min(finite, default=0.0), max(finite, default=0.0)


def admits(spec: TensorSpec, values: Recipe | tuple[float, ...]) -> bool:
    if isinstance(values, Recipe) and values.distribution not in ("choice", "pooled"):
        bulk = replace(values, specials=(), placed=(), run=None)
        ends = finite_range(bulk) if spec.is_float else map(math.floor, finite_range(bulk))
        if spec.choices or not all(map(replace(spec, kinks=()).admits, ends)):
            return False
    return all(map(spec.admits, listed_values(values)))


def listed_values(values: Recipe | tuple[float, ...]) -> tuple[float, ...]:
    """Those that are written out, as opposed to made from noise."""
    if not isinstance(values, Recipe):
        return values
    run = (values.run.value,) if values.run else ()
    return (*values.specials, *(value for _, value in values.placed), *run)


def _with_run(recipe: Recipe, spec: TensorSpec, style: ValueStyle) -> Recipe:
    pattern = _RUNS[style.specials[0]]
    if spec.is_float:
        value = 0.0 if pattern == "blocks" else -math.inf
    else:
        # The label to ignore, where there is one. In a mask, True.
        value = spec.kinks[0] if spec.kinks else spec.high or 0
    if not spec.admits(value):
        return recipe
    if spec.dtype == "bool":
        recipe = Recipe("choice", style.seed, specials=(0,))
    length = _BLOCK_LENGTHS[style.seed % len(_BLOCK_LENGTHS)]
    return replace(recipe, run=Run(pattern, value, length))


def _labels(spec: TensorSpec, style: ValueStyle) -> Recipe:
    low, high = spec.low or 0, spec.high or 0
    # The last class is where an off-by-one shows, and a uniform draw rarely reaches it.
    specials = spec.kinks if spec.kinks and style.seed % 5 < 3 else (low, high)
    # A lone sample that is ignored proves nothing.
    rate = (0.1, 0.3)[style.seed % 2] if math.prod(spec.shape) > 1 else 0.05
    return Recipe(
        "whole", style.seed, (high - low) / 2, (high + low) / 2, low, high, specials, rate
    )


def _bulk(spec: TensorSpec, style: ValueStyle, dtype: str) -> Recipe:
    distribution, scale, offset = style.distribution, style.scale, style.offset
    if spec.cutoff is not None:
        # About three quarters of the values then lie above it. "spread" clusters at its offset.
        offset = spec.cutoff + abs(offset) + (0 if distribution == "spread" else scale / 2)
    if dtype == "float16":
        scale = min(max(scale, 2.0**-16), 2.0**15) if scale else 0.0
        offset = max(-(2.0**15), min(offset, 2.0**15))
    if spec.low is not None and spec.high is not None:
        half = (spec.high - spec.low) / 2
        if distribution == "whole" and half == 0.5:
            # Quarters: exact in every dtype, and they tie.
            quarters = tuple(spec.low + step / 4 for step in (0, 1, 1, 2, 2, 3, 3, 4))
            return Recipe("choice", style.seed, specials=quarters)
        if distribution == "spread":
            end = spec.high if scale > 1 else spec.low
            return Recipe("spread", style.seed, half, end, spec.low, spec.high)
        distribution, scale, offset = "uniform", half, spec.low + half
        if half > 1 and style.scale < half:
            scale, offset = max(style.scale, 1.0), spec.high - max(style.scale, 1.0)
    elif spec.low is not None:
        offset = spec.low + max(abs(offset), scale if distribution != "spread" else 0)
    elif spec.high is not None:
        offset = spec.high - max(abs(offset), scale if distribution != "spread" else 0)
    return Recipe(distribution, style.seed, scale, offset, spec.low, spec.high)


def _specials(kind: str, spec: TensorSpec, dtype: str, options: Iterable[float]) -> list[float]:
    info = FLOAT_INFO[dtype]
    if kind == "kink":
        limits = [limit for limit in (spec.low, spec.high) if limit is not None]
        exact = [0.0, *spec.kinks, *limits, *options]
        beside = [v * (1 + side * 2 * info.roundoff) for v in exact if v for side in (1, -1)]
        return [*exact, *exact, -0.0, 1.0, -1.0, *(-v for v in options), *beside]
    if kind == "large":
        sizes = [12.0, 90.0, 800.0, 8192.0, 60000.0, 2.0**27, 1e20, 1e30]
        inside = [spec.high - gap for gap in _NEAR_LIMIT] if spec.high is not None else []
        return [sign * size for size in sizes if size < info.largest for sign in (1, -1)] + inside
    if kind == "tiny":
        smallest = 2.0**-24 if dtype == "float16" else 2.0**-120
        return [sign * size for size in (1e-4, 1e-7, 1e-20, smallest) for sign in (1, -1)]
    return {"zero": [0.0], "masked": [-math.inf]}.get(
        kind, [math.nan, math.nan, math.inf, -math.inf]
    )
