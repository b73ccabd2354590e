"""Noting the calls that a running script makes. Nothing that goes wrong here reaches the script."""

import contextlib
import itertools
import numbers
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from gradfuzz.model.dtypes import dtype_name
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.recording.apis import op_of
from gradfuzz.recording.collector import UNKNOWN
from gradfuzz.recording.journal import Called, Differentiated, Event, Returned, Skipped
from gradfuzz.recording.seen import Opaque, SeenCall, SeenTensor, layout_of
from gradfuzz.recording.tensors import layout, with_values

# Reading values waits for the device. After this many like calls, only the 16th, 32nd... is read.
_CALLS_ALWAYS_READ = 8


class Observer:
    def __init__(self, write: Callable[[Event], None]) -> None:
        self._write = write
        self._numbers = itertools.count()
        self._calls: Counter[Hashable] = Counter()
        self._skipped: Counter[tuple[str, str]] = Counter()

    def call(
        self, api: str, function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]
    ) -> Any:
        """Returns `function(*args, **kwargs)`."""
        if op_of(api) is None:
            result = function(*args, **kwargs)
            # What has no gradient, such as `.size()` or `.item()`, is not worth listing.
            with self._guarded(api):
                if _differentiable(_outputs(result)):
                    self._skip(api, UNKNOWN)
            return result
        number = None
        # Before the call, which may overwrite its input or never return.
        with self._guarded(api):
            number = self._before(api, args, kwargs)
        result = function(*args, **kwargs)
        if number is not None:
            with self._guarded(api):
                self._after(api, number, result)
        return result

    def close(self) -> None:
        for (api, why), calls in self._skipped.items():
            self._write(Skipped(api, why, calls))

    def _before(self, api: str, args: Any, kwargs: Mapping[str, Any]) -> int | None:
        key = api, layout_of(described((args, kwargs), {}, read=False))
        self._calls[key] += 1
        if not _is_due(self._calls[key]):
            return None
        number = next(self._numbers)
        call = SeenCall(api, *described((args, kwargs), {}, read=True))
        call.may_be_autocast = _is_under_autocast()
        self._write(Called(number, call))
        return number

    def _after(self, api: str, number: int, result: Any) -> None:
        outputs = _outputs(result)
        shapes = {i: SeenTensor(tuple(t.shape), dtype_name(t.dtype)) for i, t in outputs.items()}
        self._write(Returned(number, shapes))
        for index, node in _differentiable(outputs).items():
            # A hook on the tensor itself would show when the script pickles it.
            hook = partial(self._before_backward, api, number, index, outputs[index].output_nr)
            node.register_prehook(hook)

    def _before_backward(self, api: str, number: int, index: int, slot: int, grads: Any) -> None:
        with self._guarded(api):
            if (grad := grads[slot]) is not None:
                self._write(Differentiated(number, index, with_values(layout(grad), grad)))

    @contextlib.contextmanager
    def _guarded(self, api: str) -> Iterator[None]:
        """Sparse, nested, meta and batched tensors, among others, cannot be read."""
        try:
            yield
        except Exception as error:
            self._skip(api, f"its tensors could not be read ({type(error).__name__})")

    def _skip(self, api: str, why: str) -> None:
        self._skipped[api, why] += 1
        if _is_due(calls := self._skipped[api, why]):
            with contextlib.suppress(OSError):
                self._write(Skipped(api, why, calls))


def _is_due(count: int) -> bool:
    return count <= _CALLS_ALWAYS_READ or count.bit_count() == 1


def _is_under_autocast() -> bool:
    devices = [device for device in ("cpu", "cuda", "npu") if hasattr(torch, device)]
    return any(map(torch.is_autocast_enabled, devices))


def _outputs(result: Any) -> dict[int, Tensor]:
    results = result if isinstance(result, tuple | list) else [result]
    return {index: item for index, item in enumerate(results) if isinstance(item, Tensor)}


def _differentiable(outputs: dict[int, Tensor]) -> dict[int, torch.autograd.graph.Node]:
    """The backward node of each output that has one."""
    # Under no_grad a call makes none, and asking a view that it has overwritten is an error.
    if not torch.is_grad_enabled():
        return {}
    return {index: output.grad_fn for index, output in outputs.items() if output.grad_fn}


def described(value: Any, seen: dict[int, SeenTensor], *, read: bool) -> Any:
    """`seen` gathers the call's tensors by their id."""
    if isinstance(value, Tensor):
        if id(value) not in seen:
            tensor = replace(layout(value), identity=len(seen))
            seen[id(value)] = with_values(tensor, value) if read else tensor
        return seen[id(value)]
    if isinstance(value, tuple | list):
        return tuple(described(item, seen, read=read) for item in value)
    if isinstance(value, dict):
        return {str(name): described(item, seen, read=read) for name, item in value.items()}
    if isinstance(value, slice):
        return slice(*described((value.start, value.stop, value.step), seen, read=read))
    if value is None or value is Ellipsis or isinstance(value, bool):
        return value
    # As plain types: NumPy's numbers and the script's own enums count too.
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    is_known_by_name = isinstance(value, str | torch.dtype | torch.memory_format | torch.layout)
    return str(value) if is_known_by_name else Opaque(type(value).__name__)
