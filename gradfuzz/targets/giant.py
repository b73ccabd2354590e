"""Building and reading the tensors of a giant case in the worker, with no copy of their size."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gradfuzz.model.case import Case, Operand, Repeat
from gradfuzz.model.dtypes import Array
from gradfuzz.model.giant import repeat_in
from gradfuzz.model.operand import shortened
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.model.values import FILLER, fill_with_repeats, host_array, unexpanded
from gradfuzz.targets.messages import Origins

# How many elements are compared at a time.
CHUNK_ELEMENTS = 2**21
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def giant_storage(operand: Operand, period: Array) -> Tensor:
    """On the CPU: the dense tensor that the operand is, or is a view of."""
    assert operand.repeat is not None
    dtype, strides = getattr(torch, operand.dtype), operand.strides
    if strides is None:
        storage = torch.empty(operand.shape, dtype=dtype)
    else:
        storage = torch.full(strides.storage_shape(operand.shape), _filler(operand), dtype=dtype)
    fill_with_repeats(_own(operand, storage), _stored(operand, period), operand.repeat.axis)
    return storage


def read_result(case: Case, name: str, tensor: Tensor) -> tuple[Array, Origins | None]:
    """For each element of the period, its lowest and its highest repeat. A total comes whole.

    A bound is an interval, so if those two are within it, then all are.
    """
    shape, like = tuple(tensor.shape), case.operand_like(name)
    repeat = repeat_in(case, name, shape)
    if like is not None and shape != like.shape:
        # It may be of any size, and its shape is all that is reported.
        return np.zeros(0), Origins(shape)
    if repeat is None:
        return host_array(tensor).copy(), None
    host = tensor.detach().cpu()
    first = host.narrow(repeat.axis, 0, repeat.period).movedim(repeat.axis, 0)
    extremes = np.ascontiguousarray(np.stack([host_array(first)] * 2))
    turns = np.zeros(extremes.shape, np.int64)
    for turn, chunk in _differing(host, first, repeat):
        values = host_array(chunk).reshape(len(chunk), -1)
        # The last repeat may be cut short.
        reached = slice(None), slice(values.shape[1])
        _widen(extremes.reshape(2, -1)[reached], turns.reshape(2, -1)[reached], values, turn)
    extremes, turns = (np.moveaxis(a, 1, repeat.axis + 1).copy() for a in (extremes, turns))
    return extremes, Origins(shape, repeat, turns)


def _differing(host: Tensor, first: Tensor, repeat: Repeat) -> Iterator[tuple[int, Tensor]]:
    """Runs of repeats that are not all `first` to the bit, each with the number of its first.

    A run has the axes (repeat, position in the period, the others), and `first` the last two.
    """
    slices = host.movedim(repeat.axis, 0)
    if _is_periodic(_bits(slices), _bits(first)):
        return
    whole, rest = divmod(len(slices), len(first))
    step = max(1, CHUNK_ELEMENTS // max(first.numel(), 1))
    spans = [(turn, min(step, whole - turn), len(first)) for turn in range(0, whole, step)]
    for turn, count, length in spans + ([(whole, 1, rest)] if rest else []):
        chunk = slices.narrow(0, turn * len(first), count * length)
        chunk = chunk.view(count, length, *first.shape[1:])
        if (_bits(chunk) != _bits(first)[:length]).any():
            yield turn, chunk


def _is_periodic(bits: Array, first: Array) -> bool:
    """The quick test, which reads memory in its own order whatever the strides."""
    shifted = [bits[len(first) :], bits[: -len(first)]]
    pairs = np.nditer(
        shifted, ["external_loop", "buffered", "zerosize_ok"], buffersize=CHUNK_ELEMENTS
    )
    return np.array_equal(bits[: len(first)], first) and all((a == b).all() for a, b in pairs)


def _widen(extremes: Array, turns: Array, values: Array, first_turn: int) -> None:
    """Takes in a row of values for each repeat. NaN counts as higher than any number."""
    low, high = extremes
    is_nan = values != values
    beyond = (values < low) | (values > high) | (is_nan & (high == high)) | (~is_nan & (low != low))
    columns = np.flatnonzero(beyond.any(0))
    # The earlier extremes come first, and so win a tie.
    rivals = np.concatenate([extremes[:, columns], values[:, columns]])
    nan_last: Any = (
        np.where(rivals != rivals, np.inf, rivals) if values.dtype.kind == "f" else rivals
    )
    earlier, each = turns[:, columns], np.arange(len(columns))
    for side, best in enumerate((nan_last.argmin(0), rivals.argmax(0))):
        extremes[side, columns] = rivals[best, each]
        turns[side, columns] = np.where(best < 2, earlier[best % 2, each], first_turn + best - 2)


def change_in(operand: Operand, period: Array, storage: Tensor, *, may_write: bool) -> str | None:
    """How an operand's storage is no longer as it was built. This spoils the storage."""
    assert operand.repeat is not None
    host, axis = storage.detach().cpu(), operand.repeat.axis
    if host.shape != (
        operand.strides.storage_shape(operand.shape) if operand.strides else operand.shape
    ):
        return f"its shape became {tuple(host.shape)}"
    own, sent = _own(operand, host), _stored(operand, period).movedim(axis, 0)
    for turn, chunk in () if may_write else _differing(own, sent, operand.repeat):
        before, now = host_array(sent)[: chunk.shape[1]], host_array(chunk)
        changed = np.argwhere((now != before) & ((now == now) | (before == before)))
        for later, position, *others in changed[:1].tolist():
            at = [*others[:axis], (turn + later) * len(sent) + position, *others[axis:]]
            was, is_now = before[(position, *others)], now[(later, position, *others)]
            return f"its elements changed: {at} was {was:g} and is now {is_now:g}"
    if own.numel() == host.numel():
        return None
    own.fill_(_filler(operand))
    bits = _bits(host)
    return None if bits.min() == bits.max() else "its storage changed outside the view"


def _own(operand: Operand, storage: Tensor) -> Tensor:
    strides = operand.strides
    return storage.permute(strides.permutation)[strides.window] if strides else storage


def _stored(operand: Operand, period: Array) -> Tensor:
    array = unexpanded(shortened(operand), period)
    return torch.from_numpy(array.copy()).to(getattr(torch, operand.dtype))


def _filler(operand: Operand) -> int:
    return FILLER if operand.is_float else 0


def _bits(tensor: Tensor) -> Array:
    return tensor.view(_BITS[tensor.element_size()]).numpy()
