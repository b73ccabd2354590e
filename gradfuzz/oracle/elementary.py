"""The operations on an `Approx` that all others are built from, besides its arithmetic."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradfuzz.model.dtypes import Array
from gradfuzz.model.pytorch import torch
from gradfuzz.oracle.approx import (
    STEP,
    VECTORISE,
    Approx,
    Number,
    compare,
    largest_of,
    lift,
    one_step,
)

# Below this, exp(error) - 1 is the error itself, to within the same fraction.
_SMALL_ERROR = 2**-10


def where(condition: Array, a: Number, b: Number) -> Approx:
    a, b = lift(a), lift(b)
    value = np.where(condition, a.value, b.value)
    if a.error is None and b.error is None:
        return Approx(value)
    error = np.where(
        condition, 0 if a.error is None else a.error, 0 if b.error is None else b.error
    )
    return Approx(value, np.broadcast_to(error, value.shape))


def maximum(a: Number, b: Number) -> Approx:
    a, b = lift(a), lift(b)
    value = np.maximum(a.value, b.value)
    error = None
    for side in (a, b):
        if side.error is not None:
            # A side that stays below the other, error and all, costs nothing.
            own = np.fmax(side.error - (value - side.value), 0) + 0 * side.error
            error = own if error is None else np.maximum(error, own)
    return Approx(value, error)


def minimum(a: Number, b: Number) -> Approx:
    return -maximum(-lift(a), -lift(b))


def sign(x: Approx) -> Approx:
    """0 at NaN, as on all of PyTorch's code paths."""
    above, below = (compare(test, x, 0, either_at_nan=False) for test in (np.greater, np.less))
    return Approx(above * 1.0 - below)


def distributed(x: Approx) -> Approx:
    """A product with a sum. Multiplied out, its Inf may be Inf - Inf, so NaN passes too."""
    return Approx(np.where(np.isinf(x.value), np.nan, x.value), x.error)


def exp(x: Approx) -> Approx:
    value = vectorised(np.exp, torch.exp, x.value)
    if x.error is None:
        return one_step(value, None, lambda: ~np.isfinite(x.value), steps=1.5)
    if largest_of(x.error) < _SMALL_ERROR:
        carried = value * x.error
        carried *= 1 + _SMALL_ERROR
    else:
        carried = np.exp(x.value + x.error) - value
    return one_step(value, carried, lambda: ~np.isfinite(x.value) & (x.errors == 0), steps=1.5)


def monotone(function: Callable[[Array], Array], x: Approx, *, steps: float = 1.5) -> Approx:
    """Applies a function that only rises or only falls, and is computed in `steps` steps."""
    value, carried = function(x.value), None
    if x.error is not None:
        above, below = function(x.value + x.error), function(x.value - x.error)
        # The last term keeps an unknown element unknown where the function levels off.
        carried = np.maximum(np.abs(above - value), np.abs(below - value)) + 0 * x.error
    return one_step(value, carried, lambda: x.errors == 0, steps=steps)


def log_add_exp(a: Approx, b: Approx) -> Approx:
    value = np.logaddexp(a.value, b.value)
    carried = np.logaddexp(a.value + a.errors, b.value + b.errors) - value
    # Computed as max + log(1 + exp(min - max)), whose logarithm has an absolute error.
    carried = carried + 2 * STEP * (np.isfinite(a.value) & np.isfinite(b.value))
    return one_step(value, carried, lambda: np.isfinite(a.errors + b.errors))


def vectorised(small: Callable[[Array], Array], large: Callable[[Any], Any], x: Array) -> Array:
    if x.size < VECTORISE or not x.flags.writeable:
        return small(x)
    return np.asarray(large(torch.from_numpy(x)).numpy())
