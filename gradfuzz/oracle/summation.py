"""What adding up many terms in fp32 can cost."""

from math import prod
from typing import Any

import numpy as np

from gradfuzz.model.dtypes import FLOAT_INFO, Array
from gradfuzz.oracle import mode

Axes = int | tuple[int, ...] | None

# A sum may lose a rounding per term, up to 2**-10 of its magnitude, CANN's own limit for fp32.
LONGEST_SERIAL_SUM = 2**14
_ROUNDOFF = FLOAT_INFO["float32"].roundoff
_SIGNIFICAND_BITS = 24
# A look at this many terms turns most sums away.
_GLANCE = 8
# What the roundings of a short running total come to. Most of them cancel.
_NARROW_TOTAL_ROUNDINGS = 2
# How many running totals a scalar loop, AVX2, AVX-512 and an NPU's vector unit keep.
_LANES = (1, 8, 16, 64)


def summation_error(terms: Any) -> Any:
    """The worst error of adding this many terms in any order, relative to their magnitudes."""
    storage = mode.current.get().lossy
    if isinstance(terms, int) and storage is None:
        return min(max(terms - 1, 0), LONGEST_SERIAL_SUM) * _ROUNDOFF
    additions = np.maximum(terms - 1, 0)
    error = np.minimum(additions, LONGEST_SERIAL_SUM) * _ROUNDOFF
    if storage is None:
        return error
    # Under the wider bound a running total may be kept in 16 bits, but only in a sum so short that
    # a dropped term costs twice as much.
    narrow = np.minimum(additions, _NARROW_TOTAL_ROUNDINGS) * storage.roundoff
    return np.where(2 * narrow * terms <= 1, np.maximum(error, narrow), error)


def running_total_error(magnitude: Array, inherited: Array, terms: Array, dtype: str) -> Array:
    """What it costs to add each term to a total that is stored as `dtype`, as a scatter does.

    `magnitude` and `inherited` are the sums of the terms' sizes and of their errors.
    """
    error = magnitude * 2 * summation_error(terms)
    how = mode.current.get()
    info = FLOAT_INFO["float32" if how.fused else dtype]
    if info.roundoff > _ROUNDOFF:
        # The last addition is the rounding of the result. No addition loses more than its term.
        share = np.clip((terms - 2) * info.roundoff, 0, 1)
        error = error + np.where(share > 0, share * (magnitude + inherited), 0)
    # Partial sums can overflow even where the whole does not.
    return np.where((terms > 1) & (magnitude > info.largest), np.inf, error)


def is_exact_in_any_order(terms: Array, magnitude: Array, axes: Axes) -> Array | None:
    """By sum: whether its terms are multiples of a power of two that leaves every partial sum
    within 24 bits. `magnitude` is the sum of their sizes. None if the first terms say no."""
    unit = np.ldexp(1.0, np.frexp(magnitude)[1] - _SIGNIFICAND_BITS)
    if np.fmod(terms.flat[:_GLANCE], unit.min(initial=np.inf)).any():
        return None
    if axes is not None and unit.ndim < terms.ndim:
        unit = np.expand_dims(unit, axes)
    units = terms / unit
    exact = (units == np.rint(units)).all(axes).reshape(np.shape(magnitude))
    return np.asarray(exact & np.isfinite(magnitude))


def serial_drift(terms: Array, axes: Axes) -> Array:
    """By sum, flattened: how far a loop in fp32 really strays on these terms.

    Like terms all round the same way, so the error can far exceed the limit above. The worst case
    for a million terms is 6%, which would excuse a dropped tail, so the loop is tried instead.
    """
    summed = tuple(range(terms.ndim)) if axes is None else tuple(np.atleast_1d(axes))
    count = prod(terms.shape[axis] for axis in summed)
    rows = np.moveaxis(terms, summed, range(-len(summed), 0)).reshape(-1, count)
    drift = np.zeros(len(rows))
    # A mean may scale its terms before it adds them.
    for scale in (1, count):
        single = np.pad(rows / scale, ((0, 0), (0, -count % max(_LANES)))).astype(np.float32)
        exact = single.sum(1, dtype=np.float64)
        for lanes in _LANES:
            totals = np.cumsum(single.reshape(len(rows), -1, lanes), 1)[:, -1]
            drift = np.fmax(drift, np.abs(totals.sum(1, dtype=np.float64) - exact) * scale)
    return drift
