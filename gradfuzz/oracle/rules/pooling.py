"""Max, average and adaptive pooling, and interpolation: ops over the last one to three axes."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from math import ceil, prod
from typing import Any

import numpy as np

from gradfuzz.model.dtypes import FLOAT_INFO, Array, rounded
from gradfuzz.model.pytorch import torch
from gradfuzz.oracle import choices, mode
from gradfuzz.oracle.approx import STEP, Approx, one_more_step
from gradfuzz.oracle.elementary import where
from gradfuzz.oracle.movement import move, on_arrays
from gradfuzz.oracle.rules.table import EXACT, rule
from gradfuzz.oracle.summation import summation_error

Sizes = int | Sequence[int]

_OUTSIDE = -1


def _each(sizes: Sizes, rank: int) -> list[int]:
    listed = [sizes] if isinstance(sizes, int) else list(sizes)
    return listed * rank if len(listed) == 1 else listed


def _sliding(size: int, kernel: int, stride: int, pad: int, gap: int, ceil_mode: bool) -> Array:
    """Along one axis: the positions in each window."""
    room = size + 2 * pad - gap * (kernel - 1) - 1
    starts = np.arange((ceil(room / stride) if ceil_mode else room // stride) + 1) * stride - pad
    # A window may not start in the padding at the end.
    positions = starts[starts < size, None] + np.arange(kernel) * gap
    return np.where((positions >= 0) & (positions < size), positions, _OUTSIDE)


def _adaptive(size: int, count: int) -> Array:
    starts, ends = np.arange(count) * size // count, -(np.arange(1, count + 1) * -size // count)
    positions = starts[:, None] + np.arange((ends - starts).max())
    return np.where(positions < ends[:, None], positions, _OUTSIDE)


def _fractional(size: int, kernel: int, count: int, samples: Array) -> Array:
    """By plane. The CPU works the starts out in the storage dtype, and other kernels in fp32."""

    def starts_in(dtype: str) -> Array:
        held = partial(rounded, dtype=dtype)
        spacing = held(held(np.array(size - kernel + 0.0)) / held(np.array(max(count - 1, 1.0))))
        places = held(held(held(np.arange(count - 1.0)) + samples[:, None]) * spacing)
        return places.astype(np.int64) - held(samples[:, None] * spacing).astype(np.int64)

    starts = starts_in("float32")
    for dtype in ("float16", "bfloat16"):
        may_be_stored_so = (rounded(samples, dtype) == samples).all()
        if may_be_stored_so and not np.array_equal(starts_in(dtype), starts):
            raise NotImplementedError("with windows that rounding moves")
    last = np.full((len(samples), 1), size - kernel)
    return np.asarray(np.concatenate([starts, last], 1)[..., None] + np.arange(kernel))


def _largest_in_windows(x: Approx, axes: list[Array]) -> tuple[Approx, Array]:
    """`axes` has the positions by window and slot, and first by plane if the planes differ."""
    batch, plane = x.shape[: -len(axes)], x.shape[-len(axes) :]
    # By plane, window and slot: the position in the flattened plane.
    places = np.zeros((1, 1, 1), np.int64)
    for size, positions in zip(plane, axes, strict=True):
        outer, inner = places[..., None, :, None], positions[..., None, :, None, :]
        places = np.where((outer < 0) | (inner < 0), _OUTSIDE, outer * size + inner)
        places = places.reshape(len(places), prod(places.shape[1:3]), prod(places.shape[3:]))
    # Padding goes last, so that it is not picked from a window of -Inf.
    places = np.take_along_axis(places, np.argsort(places < 0, kind="stable"), -1)
    inside, planes = places >= 0, x.reshape((prod(batch), prod(plane)))
    members = planes[np.arange(prod(batch))[:, None, None], places]
    windows = where(inside, members, np.array(-np.inf))
    places = np.broadcast_to(places, windows.shape)
    shape = (*batch, *(positions.shape[-2] for positions in axes))
    offer = choices.offered(shape)
    if offer is not None:
        named = inside & (places == offer.reshape(*windows.shape[:2], 1))
        offer = np.where(named.any(-1), named.argmax(-1), _OUTSIDE)[..., None]
    ranking = choices.Ranking(windows)
    values, slots = ranking.first(1, offer)
    indices = np.ascontiguousarray(np.take_along_axis(places, slots, -1)).reshape(shape)

    def ties() -> tuple[Array, Array]:
        in_windows, picks = ranking.tied(slots)
        elements = np.zeros(planes.shape, bool)
        sample, window, slot = np.nonzero(in_windows & inside)
        elements[sample, places[sample, window, slot]] = True
        return elements, picks

    if offer is None:
        choices.note_ties(indices, ties)
    return values.reshape(shape), indices


def _max_pool(
    rank: int,
    x: Approx,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> tuple[Approx, Array]:
    settings = (_each(sizes, rank) for sizes in (kernel, stride or kernel, padding, dilation))
    sliding = partial(_sliding, ceil_mode=ceil_mode)
    return _largest_in_windows(x, list(map(sliding, x.shape[-rank:], *settings)))


def _adaptive_max_pool(rank: int, x: Approx, counts: Sizes) -> tuple[Approx, Array]:
    return _largest_in_windows(x, list(map(_adaptive, x.shape[-rank:], _each(counts, rank))))


def _fractional_max_pool(
    rank: int, x: Approx, kernel: Sizes, counts: Sizes, samples: Approx
) -> tuple[Approx, Array]:
    if not ((samples.value >= 0) & (samples.value < 1)).all():
        raise NotImplementedError("with samples outside [0, 1)")
    # The CPU also takes samples for more inputs than there are.
    by_axis = samples.value.reshape(-1, rank)[: prod(x.shape[:-rank])].T
    # In two dimensions the width's sample comes first, and in three it comes last.
    by_axis = by_axis[::-1] if rank == 2 else by_axis
    settings = x.shape[-rank:], _each(kernel, rank), _each(counts, rank), by_axis
    return _largest_in_windows(x, list(map(_fractional, *settings)))


def _max_pool_backward(rank: int, grad: Approx, x: Approx, *rest: Any) -> Approx:
    indices, planes = rest[-1], prod(x.shape[:-rank])
    rows = (planes, prod(grad.shape[-rank:]))
    zeros = Approx(np.zeros((planes, prod(x.shape[-rank:]))))
    arguments = [zeros, 1, indices.reshape(rows), grad.reshape(rows)]
    slopes = move("scatter_add", torch.ops.aten.scatter_add, arguments, {})
    return choices.routed(slopes, indices, gathers=False).reshape(x.shape)


def by_kernel(name: str, array: Array, options: Sequence[Any]) -> Any:
    """PyTorch's own kernel, in float64. A backward kernel needs its input only for the shape."""
    plain = (option.value if isinstance(option, Approx) else option for option in options)
    return on_arrays(getattr(torch.ops.aten, name), array, *plain)


def _overlap(rank: int, a: Array, b: Array, width: int = 1) -> int:
    """The most elements of one array that an element of the other can stand for."""
    pairs = zip(a.shape[-rank:], b.shape[-rank:], strict=True)
    return prod(width * ceil(max(pair) / max(min(pair), 1)) + 1 for pair in pairs)


def summed(value: Array, error: Array, magnitude: Array, terms: int | Array) -> Approx:
    error = error + magnitude * (summation_error(terms) + 2 * STEP)
    fits = magnitude * terms <= FLOAT_INFO["float32"].largest
    return one_more_step(Approx(value, np.where(fits, error, np.inf)))


def _averaged(name: str, rank: int, x: Approx, *options: Any) -> Approx:
    """An op whose weights are positive, and exact but for a division."""
    value = by_kernel(name, x.value, options)
    terms = _overlap(rank, x.value, value)
    if name.startswith("avg_pool"):
        terms = prod(_each(options[1 if name.endswith("backward") else 0], rank))
    error, magnitude = (np.abs(by_kernel(name, a, options)) for a in (x.errors, np.abs(x.value)))
    return summed(value, error, magnitude, terms)


def copied(name: str, x: Approx, *options: Any) -> Approx:
    return x.moved(lambda array: by_kernel(name, array, options))


def _nearest(resize: Callable[..., Approx], x: Approx, *options: Any) -> Approx:
    """A kernel may round a scale factor such as 1.7, and then take the other pixel at a border."""

    def readings(option: Any) -> list[Any]:
        if not isinstance(option, float) or float(np.float32(option)) == option:
            return [option]
        return [option, option * (1 - 4 * STEP), option * (1 + 4 * STEP)]

    result, *others = (resize(x, *each) for each in product(*map(readings, options)))
    for other in others:
        same = (other.value == result.value) | (np.isnan(other.value) & np.isnan(result.value))
        reach = np.where(same, 0, np.abs(other.value - result.value) + other.errors)
        result = Approx(result.value, np.maximum(result.errors, reach))
    return result


def _blurred(array: Array, rank: int, radius: int) -> Array:
    """Each element plus its neighbours."""
    for axis in range(-rank, 0):
        padded = np.pad(np.swapaxes(array, axis, -1), [(0, 0)] * (array.ndim - 1) + [(radius,) * 2])
        sums = np.lib.stride_tricks.sliding_window_view(padded, 2 * radius + 1, -1).sum(-1)
        array = np.swapaxes(sums, axis, -1)
    return array


def _interpolated(name: str, rank: int, x: Approx, *options: Any) -> Approx:
    """Weights come from a coordinate in fp32, so each is off by a few roundings of the size."""
    linear, is_cubic = name.replace("bicubic", "bilinear"), "bicubic" in name
    radius = 2 if is_cubic else 1

    def nearby(array: Array) -> Any:
        if name.endswith("backward"):
            return _blurred(by_kernel(linear, array, options), rank, radius)
        return by_kernel(linear, _blurred(array, rank, radius), options)

    value = by_kernel(name, x.value, options)
    source = value if name.endswith("backward") else x.value
    weight_error = 2 * STEP * sum(size + 4 * radius for size in source.shape[-rank:])
    if storage := mode.current.get().lossy:
        weight_error += rank * storage.roundoff
    carried = nearby(x.errors) if is_cubic else by_kernel(name, x.errors, options)
    magnitude = nearby(np.abs(x.value))
    terms = _overlap(rank, x.value, value, 2 * radius)
    return summed(value, carried + magnitude * weight_error, magnitude, terms)


for _rank in (2, 3):
    rule(f"max_pool{_rank}d_with_indices", roundings=EXACT)(partial(_max_pool, _rank))
    rule(f"adaptive_max_pool{_rank}d", roundings=EXACT)(partial(_adaptive_max_pool, _rank))
    rule(f"fractional_max_pool{_rank}d", roundings=EXACT)(partial(_fractional_max_pool, _rank))
    for _name in ("max_pool{}d_with_indices", "adaptive_max_pool{}d", "fractional_max_pool{}d"):
        rule(f"{_name.format(_rank)}_backward")(partial(_max_pool_backward, _rank))
    for _name in (f"avg_pool{_rank}d", f"_adaptive_avg_pool{_rank}d"):
        rule(_name)(partial(_averaged, _name, _rank))
        rule(f"{_name}_backward")(partial(_averaged, f"{_name}_backward", _rank))
for _rank in (1, 2, 3):
    for _name in (f"upsample_nearest{_rank}d", f"_upsample_nearest_exact{_rank}d"):
        rule(_name, roundings=EXACT, exact_options=True)(partial(_nearest, partial(copied, _name)))
        _back = f"{_name}_backward"
        rule(_back, exact_options=True)(partial(_nearest, partial(_averaged, _back, _rank)))
for _kind, _rank in {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}.items():
    for _name in (f"upsample_{_kind}{_rank}d", f"upsample_{_kind}{_rank}d_backward"):
        rule(_name, exact_options=True)(partial(_interpolated, _name, _rank))
