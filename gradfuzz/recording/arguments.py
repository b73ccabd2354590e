"""Describing the arguments and results of a live call."""

import numbers
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.recording.seen import Opaque, SeenCall, SeenTensor, overwrites_its_first
from gradfuzz.recording.tensors import format_of, layout, with_values

_INDEXING = ("Tensor.__getitem__", "Tensor.__setitem__")


def live_tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from live_tensors_in(item)


def float_tensors_in(value: Any) -> list[Tensor]:
    """A tensor on the meta device has no numbers in it, and no kernel runs for it."""
    tensors = live_tensors_in(value)
    return [tensor for tensor in tensors if tensor.is_floating_point() and not tensor.is_meta]


def outputs_of(api: str, args: Any, result: Any) -> dict[int, Tensor]:
    """By position. A call that overwrites its first argument may return nothing."""
    if result is None and args and overwrites_its_first(api):
        result = args[0]
    results = result if isinstance(result, tuple | list) else [result]
    return {index: item for index, item in enumerate(results) if isinstance(item, Tensor)}


class Form:
    """What tells a call from others, short of reading its tensors. It must be quick to make."""

    def __init__(self, api: str, args: Any, kwargs: Mapping[str, Any]) -> None:
        self._is_indexing = api in _INDEXING
        self._tensors: dict[int, int] = {}
        # The numbers that often change from step to step: scalars, and positions in an index.
        self.numbers: list[object] = []
        self.key: Hashable = (
            api,
            self._key_of(args),
            tuple(kwargs),
            self._key_of([*kwargs.values()]),
        )

    def _key_of(self, value: Any) -> Hashable:
        if isinstance(value, Tensor):
            identity = self._tensors.setdefault(id(value), len(self._tensors))
            storage = value.stride(), value.storage_offset() > 0, format_of(value)
            return identity, value.shape, value.dtype, value.requires_grad, storage
        if isinstance(value, tuple | list | range):
            return type(value), *map(self._key_of, value)
        if isinstance(value, float) or (self._is_indexing and type(value) is int):
            self.numbers.append(repr(value))
            return type(value).__name__
        if isinstance(value, slice):
            return self._key_of_slice(_described_slice(value))
        if isinstance(value, np.ndarray):
            return value.shape, value.dtype
        return repr(_described_plainly(value))

    def _key_of_slice(self, part: slice) -> Hashable:
        if part.start is None or part.stop is None or min(part.start, part.stop) < 0:
            return repr(part)
        self.numbers.append(part.start)
        return slice, part.stop - part.start, part.step


def seen_call(api: str, args: Any, kwargs: Mapping[str, Any]) -> SeenCall:
    """With its tensors' values, which waits for the device."""
    if api in _INDEXING:
        args = args[0], _as_an_index(args[1]), *args[2:]
    seen: dict[int, SeenTensor] = {}
    described_args = _described(args, seen)
    described_kwargs = {name: _described(value, seen) for name, value in kwargs.items()}
    return SeenCall(api, described_args, described_kwargs, may_be_autocast=False)


def _as_an_index(index: Any) -> Any:
    """x[[0, 2]] is x[(0, 2),]. It must not turn into x[0, 2] when lists become tuples."""
    if isinstance(index, np.ndarray):
        return torch.from_numpy(index.copy())
    if isinstance(index, tuple):
        return tuple(_as_an_index(i) if isinstance(i, np.ndarray) else i for i in index)
    if isinstance(index, list | range) and all(isinstance(i, numbers.Integral) for i in index):
        return (index,)
    return index


def _described(value: Any, seen: dict[int, SeenTensor]) -> Any:
    """`seen` gathers the call's tensors by their id."""
    if isinstance(value, Tensor):
        if id(value) not in seen:
            # Under no_grad, as in an optimizer's step, a parameter is a tensor like any other.
            requires_grad = value.requires_grad and torch.is_grad_enabled()
            tensor = replace(layout(value), requires_grad=requires_grad, identity=len(seen))
            seen[id(value)] = with_values(tensor, value)
        return seen[id(value)]
    if isinstance(value, tuple | list | range):
        return tuple(_described(item, seen) for item in value)
    if isinstance(value, slice):
        return _described_slice(value)
    return _described_plainly(value)


def _described_slice(part: slice) -> slice:
    """Its ends may be tensors, or NumPy's numbers."""
    ends = part.start, part.stop, part.step
    return slice(*(None if end is None else int(end) for end in ends))


def _described_plainly(value: Any) -> Any:
    if value is None or value is Ellipsis or isinstance(value, bool):
        return value
    # As plain types: NumPy's numbers and the script's own enums count too.
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, str | torch.dtype | torch.memory_format | torch.layout):
        return str(value)
    return Opaque(type(value).__name__)
