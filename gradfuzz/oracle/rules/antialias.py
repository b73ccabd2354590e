"""Antialiased interpolation: along each axis in turn, a weighted mean of the pixels in reach."""

from collections.abc import Callable, Sequence
from functools import partial
from math import ceil
from typing import NamedTuple

import numpy as np

from gradfuzz.model.dtypes import Array
from gradfuzz.oracle.approx import STEP, Approx
from gradfuzz.oracle.rules.embeddings import added_into
from gradfuzz.oracle.rules.table import rule

# No filter rises or falls faster than this.
_STEEPEST = 1.5
# A filter's terms cancel, so its error is absolute.
_FILTER_ERROR = 8 * STEP


class _Filter(NamedTuple):
    radius: int
    # By the distance from the centre, within the radius.
    weight: Callable[[Array], Array]


def _cubic(d: Array) -> Array:
    """Keys's filter with a = -0.5, where plain bicubic interpolation has -0.75."""
    return np.where(d < 1, (1.5 * d - 2.5) * d * d + 1, -0.5 * (((d - 5) * d + 8) * d - 4))


_FILTERS = {
    "bilinear": _Filter(1, lambda d: 1 - d),
    "bicubic": _Filter(2, _cubic),
    "lanczos": _Filter(3, lambda d: np.sinc(d) * np.sinc(d / 3)),
}


def _taps(
    filter: _Filter, size: int, count: int, corners: bool, factor: float | None
) -> tuple[Array, Approx]:
    """For each of `count` results: the pixels that it is made of, and their weights."""
    step = (size - 1) / max(count - 1, 1) * (count > 1) if corners else 1 / (factor or count / size)
    if size == count > 1 and step != 1:
        raise NotImplementedError("with a scale factor that leaves the size as it is")
    width = max(step, 1)
    reach = ceil(filter.radius * width) + 1
    centres = step * (np.arange(count)[:, None] + 0.5)
    pixels = centres.astype(np.int64) + np.arange(-reach, reach + 1)
    distance = np.abs(pixels + 0.5 - centres) / width
    # The centre is held in fp32, so it is off by a few roundings of its size.
    slack = 2 * STEP * (centres / width + distance)
    inside = (pixels >= 0) & (pixels < size)
    value = np.where(inside & (distance < filter.radius), filter.weight(distance), 0)
    may_count = inside & (distance <= filter.radius + slack)
    weights = Approx(value, np.where(may_count, slack * _STEEPEST + _FILTER_ERROR, 0))
    return pixels.clip(0, size - 1), weights / weights.sum(1, keepdims=True)


def _swapped(x: Approx, axis: int) -> Approx:
    return x.moved(lambda array: array.swapaxes(0, axis))


def _resized(
    filter: _Filter,
    x: Approx,
    counts: Sequence[int],
    corners: bool,
    height_factor: float | None = None,
    width_factor: float | None = None,
) -> Approx:
    for axis, factor in ((3, width_factor), (2, height_factor)):
        pixels, weights = _taps(filter, x.shape[axis], counts[axis - 2], corners, factor)
        terms = _swapped(x, axis)[pixels] * weights[:, :, None, None, None]
        x = _swapped(terms.sum(1), axis)
    return x


def _resized_backward(
    filter: _Filter,
    grad: Approx,
    counts: Sequence[int],
    shape: Sequence[int],
    corners: bool,
    height_factor: float | None = None,
    width_factor: float | None = None,
) -> Approx:
    for axis, factor in ((2, height_factor), (3, width_factor)):
        pixels, weights = _taps(filter, shape[axis], counts[axis - 2], corners, factor)
        terms = _swapped(grad, axis)[:, None] * weights[:, :, None, None, None]
        rows = terms.reshape((pixels.size, *terms.shape[2:]))
        grad = _swapped(added_into(shape[axis], pixels.ravel(), rows), axis)
    return grad


for _kind, _filter in _FILTERS.items():
    rule(f"_upsample_{_kind}2d_aa", exact_options=True)(partial(_resized, _filter))
    rule(f"_upsample_{_kind}2d_aa_backward", exact_options=True)(
        partial(_resized_backward, _filter)
    )
