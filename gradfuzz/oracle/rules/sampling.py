"""grid_sample: each result is a weighted sum of the pixels around a coordinate."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from math import prod
from operator import add, mul
from typing import Any, NamedTuple

import numpy as np

from gradfuzz.model.dtypes import Array
from gradfuzz.model.pytorch import torch
from gradfuzz.oracle.approx import STEP, Approx, lift
from gradfuzz.oracle.branches import in_one_branch
from gradfuzz.oracle.elementary import where
from gradfuzz.oracle.movement import move
from gradfuzz.oracle.rules.primitives import clamp, floor
from gradfuzz.oracle.rules.table import rule

LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)
# The parameter of PyTorch's cubic kernel.
_A = -0.75


class _Tap(NamedTuple):
    """Along one axis, by sample and point: a pixel, its weight, and that weight's derivative."""

    pixel: Array
    weight: Approx
    slope: Approx


def _folded(at: Approx, size: int, padding: int, corners: bool) -> tuple[Approx, Array]:
    """A coordinate brought into the picture, and its derivative: 1, -1 or 0."""
    direction = np.ones(at.shape)
    if padding == ZEROS:
        return at, direction
    low, span = (0, size - 1) if corners else (np.array(-0.5), size)
    if padding == REFLECTION and span:
        flips = floor((at - low) / np.array(float(span))).value
        rest, is_odd = at - low - flips * span, flips % 2 == 1
        at, direction = where(is_odd, span - rest, rest) + low, np.where(is_odd, -1.0, 1.0)
    return clamp(at, 0, size - 1), np.where((at <= 0) | (at >= size - 1), 0, direction)


def _cubic(distance: Approx, is_near: bool) -> tuple[Approx, Approx]:
    d = distance
    if is_near:
        return ((_A + 2) * d - (_A + 3)) * d * d + 1, (3 * (_A + 2) * d - 2 * (_A + 3)) * d
    return ((_A * d - 5 * _A) * d + 8 * _A) * d - 4 * _A, (3 * _A * d - 10 * _A) * d + 8 * _A


def _taps(grid: Approx, size: int, kind: int, padding: int, corners: bool) -> list[_Tap]:
    scale = np.array((size - 1 if corners else size) / 2)
    at = (grid + 1) * scale - np.array(0 if corners else 0.5)
    # Kernels also scale first and shift then.
    at = Approx(at.value, at.errors + STEP * size)
    if kind == CUBIC:
        left, taps = floor(at).value, []
        for offset in (-1, 0, 1, 2):
            side = 1 if offset <= 0 else -1
            weight, slope = _cubic((at - (left + offset)) * side, offset in (0, 1))
            pixel = _folded(lift(left + offset), size, padding, corners)[0].value
            taps.append(_Tap(np.rint(pixel), weight, slope * (side * scale)))
        return taps
    at, direction = _folded(at, size, padding, corners)
    if kind == NEAREST:
        left = np.floor(at.value)
        middle = left + 0.5
        pixel = np.where(at > middle, left + 1, np.where(at < middle, left, np.rint(middle)))
        return [_Tap(pixel, lift(np.ones(at.shape)), lift(np.zeros(at.shape)))]
    left, slope = floor(at).value, lift(direction * scale)
    return [_Tap(left, 1 - (at - left), -slope), _Tap(left + 1, at - left, slope)]


def _corners(x: Approx, grid: Approx, *how: Any) -> Iterator[tuple[Array, Array, Sequence[_Tap]]]:
    """For each pixel around the points: its flat position, whether it exists, and its taps."""
    # The grid lists the last axis first.
    sizes = x.shape[:1:-1]
    points = grid.reshape((grid.shape[0], 1, prod(grid.shape[1:-1]), len(sizes)))
    for taps in product(*(_taps(points[..., axis], n, *how) for axis, n in enumerate(sizes))):
        inside, place = np.ones(points.shape[:-1], bool), np.zeros(points.shape[:-1])
        for tap, size in zip(taps[::-1], sizes[::-1], strict=True):
            inside &= (tap.pixel >= 0) & (tap.pixel < size)
            place = place * size + tap.pixel
        yield np.where(inside, place, 0).astype(np.int64), inside, taps


def _pixels(x: Approx, place: Array, inside: Array) -> Approx:
    planes = x.reshape((*x.shape[:2], prod(x.shape[2:])))
    return where(inside, planes.moved(lambda array: np.take_along_axis(array, place, 2)), 0)


def _on_a_sound_grid(result: Approx, grid: Approx, *others: Approx) -> Approx:
    """Kernels differ on a coordinate that fp32 cannot count to, and on Inf times a weight of 0."""
    countable = (np.abs(grid.value) + grid.errors < STEP**-0.5).all()
    if countable and all(np.isfinite(other.value).all() for other in others):
        return result
    return Approx(result.value, np.full(result.shape, np.inf))


# A point on a pixel may count to either cell. That moves weight between terms, and keeps their sum.
@rule("grid_sampler_2d", "grid_sampler_3d")
@in_one_branch()
def _grid_sample(x: Approx, grid: Approx, *how: Any) -> Approx:
    terms = [
        reduce(mul, (tap.weight for tap in taps), _pixels(x, place, inside))
        for place, inside, taps in _corners(x, grid, *how)
    ]
    result = reduce(add, terms).reshape((*x.shape[:2], *grid.shape[1:-1]))
    return _on_a_sound_grid(result, grid, x)


@rule("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def _grid_sample_backward(
    grad: Approx, x: Approx, grid: Approx, kind: int, padding: int, corners: bool, wanted: Any
) -> tuple[Approx | None, Approx]:
    grad = grad.reshape((*grad.shape[:2], prod(grad.shape[2:])))
    places, shares = [], []
    pulls: list[list[Approx]] = [[] for _ in x.shape[2:]]
    for place, inside, taps in _corners(x, grid, kind, padding, corners):
        places.append(np.broadcast_to(place, grad.shape))
        shares.append(where(inside, reduce(mul, (tap.weight for tap in taps), grad), 0))
        pull = grad * _pixels(x, place, inside)
        for axis, terms in enumerate(pulls):
            factors = (tap.slope if axis == i else tap.weight for i, tap in enumerate(taps))
            terms.append(reduce(mul, factors, pull))
    zeros = Approx(np.zeros((*x.shape[:2], prod(x.shape[2:]))))
    arguments = [zeros, 2, np.concatenate(places, 2), _joined(np.concatenate, shares, 2)]
    by_pixel = move("scatter_add", torch.ops.aten.scatter_add, arguments, {}).reshape(x.shape)
    by_point = _joined(np.stack, [_joined(np.concatenate, terms, 1).sum(1) for terms in pulls], -1)
    return (
        _on_a_sound_grid(by_pixel, grid, grad) if wanted[0] else None,
        _on_a_sound_grid(by_point.reshape(grid.shape), grid, grad, x),
    )


def _joined(join: Any, parts: list[Approx], axis: int) -> Approx:
    return Approx(join([p.value for p in parts], axis), join([p.errors for p in parts], axis))
