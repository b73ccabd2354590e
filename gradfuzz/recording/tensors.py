"""Describing a live tensor, without changing it or computing on its device."""

import math
from dataclasses import replace

import numpy as np

from gradfuzz.model import formats
from gradfuzz.model.case import Strides
from gradfuzz.model.dtypes import FLOATS, INTEGERS, dtype_name
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.model.values import EXACT_ELEMENTS, host_array
from gradfuzz.recording.seen import SeenTensor, Statistics, is_mask

# Statistics are taken piece by piece, so that a large tensor is never widened as a whole.
_PIECE_ELEMENTS = 2**20


def layout(tensor: Tensor) -> SeenTensor:
    """All but the values, which takes no copy."""
    return SeenTensor(
        tuple(tensor.shape),
        dtype_name(tensor.dtype),
        tensor.requires_grad,
        format=format_of(tensor),
        strides=strides_like(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())),
    )


def format_of(tensor: Tensor) -> int:
    if tensor.is_cpu or tensor.device.type != "npu":
        return formats.NO_CAST
    format = int(torch.ops.npu.get_npu_format(tensor))
    return formats.NO_CAST if formats.canonical(format) == formats.BASE else format


def with_values(seen: SeenTensor, tensor: Tensor) -> SeenTensor:
    if seen.dtype not in (*FLOATS, *INTEGERS) or not tensor.numel():
        return seen
    flat = tensor.detach().cpu().reshape(-1)
    small = len(flat) <= EXACT_ELEMENTS
    # A tensor that has not been filled yet may hold signalling NaNs.
    with np.errstate(all="ignore"):
        values = tuple(host_array(flat).astype(np.float64).tolist()) if small else None
        return replace(seen, values=values, statistics=_statistics(flat))


def strides_like(shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Strides | None:
    """A view with these very strides, unless its elements overlap or its rows end mid-step.

    A gap between rows comes before each row, and of the offset only its presence is kept.
    """
    rank = len(shape)
    if rank == 0 or 0 in shape:
        return None
    order, starts = list(range(rank)), [0] * rank
    steps = [int(stride != 0 or size == 1) for size, stride in zip(shape, strides, strict=True)]
    # Strides mean nothing on an axis of length 1, so those axes stay where they are.
    moving = [axis for axis in range(rank) if shape[axis] > 1 and strides[axis]]
    outermost_first = sorted(moving, key=lambda axis: -strides[axis])
    for place, axis in zip(moving, outermost_first, strict=True):
        order[place] = axis
    unit, inner = 1, None
    for axis in reversed(outermost_first):
        if inner is None:
            steps[axis] = strides[axis]
        else:
            filled = shape[inner] * steps[inner]
            starts[inner] = max(strides[axis] // unit - filled, 0)
            unit *= starts[inner] + filled
        inner = axis
    if offset and not any(starts):
        starts[outermost_first[0] if moving else 0] = 1
    described = Strides(tuple(order), tuple(steps), tuple(starts))
    return described if described.kinds else None


def _statistics(flat: Tensor) -> Statistics:
    if len(flat) > _PIECE_ELEMENTS and flat.is_floating_point():
        least, most = map(float, torch.aminmax(flat))
        if math.isfinite(least + most) and not is_mask(least, most):
            # A sample tells the mean and the spread. An odd step keeps it out of any one column.
            sample = flat[:: len(flat) // _PIECE_ELEMENTS | 1]
            return replace(_apart_from(sample, None), low=least, high=most)
    statistics = _apart_from(flat, None)
    low, high = statistics.low, statistics.high
    if flat.is_floating_point() and low is not None and high is not None and is_mask(low, high):
        return _apart_from(flat, low)
    return statistics


def _apart_from(flat: Tensor, mask: float | None) -> Statistics:
    low, high, total, squares, count = math.inf, -math.inf, 0.0, 0.0, 0
    specials: dict[str, float] = {}
    for piece in flat.split(_PIECE_ELEMENTS):  # type: ignore[no-untyped-call]
        values = host_array(piece).astype(np.float64)
        ordinary = np.isfinite(values) if mask is None else np.isfinite(values) & (values != mask)
        if not ordinary.all():
            specials |= {str(value): float(value) for value in np.unique(values[~ordinary])}
            values = values[ordinary]
        if values.size:
            low, high = min(low, float(values.min())), max(high, float(values.max()))
            total, squares = total + float(values.sum()), squares + float(np.square(values).sum())
            count += values.size
    listed, rate = tuple(specials[name] for name in sorted(specials)), 1 - count / len(flat)
    if not count:
        return Statistics(specials=listed, rate=rate)
    mean = total / count
    deviation = math.sqrt(max(squares / count - mean * mean, 0))
    return Statistics(low, high, mean, deviation, listed, rate)
