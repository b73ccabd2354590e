"""Value recipes: a few numbers that expand to the same bits on every machine.

Stored cases depend on this expansion, so it must never change. Randomness comes from SHAKE-128
and only exactly rounded arithmetic follows, which keeps NumPy's version out of the result.
"""

import hashlib
from dataclasses import dataclass
from math import prod
from typing import Literal

import numpy as np

from gradfuzz.model.dtypes import Array, rounded
from gradfuzz.model.pytorch import F, torch

Distribution = Literal["uniform", "normal", "whole", "spread", "choice", "pooled"]

# Long tensors repeat their first values. A prime period lines up with no tile or row.
_PERIODS = (4093, 4091, 4079, 4073, 4057, 4051, 4049, 4027)


@dataclass(frozen=True)
class Pooling:
    """The max pooling, over planes of size `source`, that unpool indices come from."""

    source: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]


@dataclass(frozen=True)
class Recipe:
    """`offset + scale * noise`, clipped to the limits, with special values on top."""

    distribution: Distribution
    seed: int = 0
    scale: float = 1.0
    offset: float = 0.0
    low: float | None = None
    high: float | None = None
    # What "choice" picks from. Other distributions get these at a fraction `rate` of positions.
    specials: tuple[float, ...] = ()
    rate: float = 0.0
    # (flat index, value); the index wraps around, so -1 is the last element of any shape.
    placed: tuple[tuple[int, float], ...] = ()
    pooling: Pooling | None = None


def expand(recipe: Recipe, shape: tuple[int, ...], dtype: str) -> Array:
    count = prod(shape)
    if count == 0:
        return rounded(np.zeros(shape), dtype)
    if recipe.pooling is not None:
        return _pooled_indices(recipe.pooling, recipe.seed, shape).astype(dtype, copy=False)
    period = min(count, _PERIODS[recipe.seed % len(_PERIODS)])
    flat = repeated(rounded(_pattern(recipe, period), dtype), count)
    for index, value in recipe.placed:
        flat[index % count] = rounded(np.array([value]), dtype)[0]
    return flat.reshape(shape)


def repeated(pattern: Array, count: int) -> Array:
    """`pattern` over and over, to a length of `count`."""
    times = -(-count // max(len(pattern), 1))
    return np.asarray((np.tile(pattern, times) if times > 1 else pattern)[:count])


def _noise(seed: int, stream: int, count: int) -> Array:
    """Uniform on [0, 1). A longer request starts with the shorter one's values."""
    raw = hashlib.shake_128(b"%d/%d" % (seed, stream)).digest(4 * count)
    return np.asarray(np.frombuffer(raw, "<u4") * 2.0**-32)


def _pattern(recipe: Recipe, count: int) -> Array:
    noise = _noise(recipe.seed, 0, count)
    if recipe.distribution == "choice":
        return _picked(recipe.specials, noise)
    if recipe.distribution == "whole":
        values = np.floor(noise * (2 * recipe.scale + 1) + (recipe.offset - recipe.scale))
    else:
        noise = noise * 2 - 1
        if recipe.distribution == "normal":
            noise += 2 * (_noise(recipe.seed, 1, count) - _noise(recipe.seed, 2, count))
        elif recipe.distribution == "spread":
            noise = np.ldexp(noise, (_noise(recipe.seed, 1, count) * -20).astype(np.int32))
        values = noise * recipe.scale + recipe.offset
    if recipe.low is not None:
        values = np.maximum(values, recipe.low)
    if recipe.high is not None:
        values = np.minimum(values, recipe.high)
    if recipe.rate and recipe.specials:
        specials = _picked(recipe.specials, _noise(recipe.seed, 3, count))
        values = np.where(_noise(recipe.seed, 4, count) < recipe.rate, specials, values)
    return np.asarray(values)


def _picked(choices: tuple[float, ...], noise: Array) -> Array:
    return np.array(choices, np.float64)[(noise * len(choices)).astype(np.intp)]


def _pooled_indices(pooling: Pooling, seed: int, shape: tuple[int, ...]) -> Array:
    rank = len(pooling.source)
    source_shape = (prod(shape[:-rank]), *pooling.source)
    source = expand(Recipe("uniform", seed), source_shape, "float32")
    pool = getattr(F, f"max_pool{rank}d_with_indices")
    _, indices = pool(torch.from_numpy(source), pooling.kernel, pooling.stride, pooling.padding)
    return np.asarray(indices.numpy().reshape(shape))
