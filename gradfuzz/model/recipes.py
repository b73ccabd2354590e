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
from gradfuzz.model.printing import PrintsBriefly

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
class Run(PrintsBriefly):
    """Stretches of one value, as padding and masks give.

    "leading" starts each row of the last axis with some, and never fills a row. "causal" puts them
    after the diagonal of the last two axes. "blocks" fills about half of the blocks of `length`
    elements, or of a shorter length if the tensor would not hold two.
    """

    pattern: Literal["leading", "causal", "blocks"]
    value: float
    length: int = 16


@dataclass(frozen=True)
class Recipe(PrintsBriefly):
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
    run: Run | None = None


def expand(recipe: Recipe, shape: tuple[int, ...], dtype: str) -> Array:
    count = prod(shape)
    if count == 0:
        return rounded(np.zeros(shape), dtype)
    if recipe.pooling is not None:
        return _pooled_indices(recipe.pooling, recipe.seed, shape).astype(dtype, copy=False)
    period = min(count, cycle_length(recipe))
    flat = repeated(rounded(_pattern(recipe, period), dtype), count)
    if recipe.run is not None:
        _write_run(flat, recipe.run, recipe.seed, shape, dtype)
    for index, value in recipe.placed:
        flat[index % count] = rounded(np.array([value]), dtype)[0]
    return flat.reshape(shape)


def cycle_length(recipe: Recipe) -> int:
    """After this many elements its values start again, apart from those placed or in runs."""
    return _PERIODS[recipe.seed % len(_PERIODS)]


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


def _write_run(flat: Array, run: Run, seed: int, shape: tuple[int, ...], dtype: str) -> None:
    value = rounded(np.array([run.value]), dtype)[0]
    if run.pattern == "blocks":
        length = max(1, min(run.length, len(flat) // 2))
        blocks = flat[: len(flat) // length * length].reshape(-1, length)
        blocks[_repeating_noise(seed, len(blocks)) < 0.5] = value
        return
    rows = flat.reshape(-1, shape[-1] if shape else 1)
    columns = np.arange(rows.shape[1])
    if run.pattern == "leading":
        covered = columns < np.floor(_repeating_noise(seed, len(rows)) * len(columns))[:, None]
    else:
        height = shape[-2] if len(shape) > 1 else 1
        # The last row sees every column, as with cached keys. Every row sees the first.
        last_seen = np.arange(len(rows)) % height + max(0, len(columns) - height)
        covered = columns > last_seen[:, None]
    rows[covered] = value


def _repeating_noise(seed: int, count: int) -> Array:
    return repeated(_noise(seed, 5, min(count, _PERIODS[0])), count)


def _picked(choices: tuple[float, ...], noise: Array) -> Array:
    return np.array(choices, np.float64)[(noise * len(choices)).astype(np.intp)]


def _pooled_indices(pooling: Pooling, seed: int, shape: tuple[int, ...]) -> Array:
    # Imported here, so that cases can be read and reported on without torch.
    from gradfuzz.model.pytorch import F, torch

    rank = len(pooling.source)
    source_shape = (prod(shape[:-rank]), *pooling.source)
    source = expand(Recipe("uniform", seed), source_shape, "float32")
    pool = getattr(F, f"max_pool{rank}d_with_indices")
    _, indices = pool(torch.from_numpy(source), pooling.kernel, pooling.stride, pooling.padding)
    return np.asarray(indices.numpy().reshape(shape))
