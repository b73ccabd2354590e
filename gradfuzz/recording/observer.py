"""Noting the calls that a running script makes. Nothing that goes wrong here reaches the script.

A call counts if it takes a float tensor and returns one.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch.utils._python_dispatch import _disable_current_modes

from gradfuzz.model.dtypes import dtype_name
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.recording.arguments import Form, float_tensors_in, outputs_of, seen_call
from gradfuzz.recording.autocast import as_the_kernel_got, autocast_dtype
from gradfuzz.recording.journal import Event
from gradfuzz.recording.ledger import Kept, Ledger, LikeCalls
from gradfuzz.recording.modules import Modules
from gradfuzz.recording.seen import SeenCall, SeenTensor
from gradfuzz.recording.tensors import layout, with_values

Function = Callable[..., Any]


@dataclass
class _Sighting:
    """One call, from before it is made until it is counted."""

    api: str
    module: str
    # None for a call that is left out, and then why it is.
    like: LikeCalls | None = None
    reason: str = ""
    # The kind of device that it runs on, if autocast is on there.
    autocast_device: str | None = None
    # Only where its values were read.
    call: SeenCall | None = None
    # Its number in the journal, for as long as it may never return.
    pending: int | None = None
    # By output: the node that will get its gradient, and which of that node's gradients it is.
    nodes: dict[int, tuple[torch.autograd.graph.Node, int]] = field(default_factory=dict)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.is_muted = False
        # The calls that have been made so far inside the Python function that is being looked into.
        self.inner: list[_Sighting] | None = None


class Observer:
    def __init__(self, write: Callable[[Event], None]) -> None:
        self.modules = Modules()
        self._ledger = Ledger(write)
        self._thread = _Thread()

    @property
    def is_muted(self) -> bool:
        return self._thread.is_muted

    @contextlib.contextmanager
    def muted(self, is_muted: bool = True) -> Iterator[None]:
        """The calls that this thread makes meanwhile are not noted."""
        was_muted = self._thread.is_muted
        self._thread.is_muted = is_muted
        try:
            yield
        finally:
            self._thread.is_muted = was_muted

    def stop(self) -> None:
        """For a forked child, such as a data loader's, which has this one thread."""
        self._thread.is_muted = True

    def call(self, api: str, function: Function, args: Any, kwargs: Mapping[str, Any]) -> Any:
        """Returns `function(*args, **kwargs)`, which is one call whatever it does inside."""
        sighting = self._before(api, args, kwargs)
        return self._as_one_call(sighting, function, args, kwargs)

    def call_or_look_inside(
        self, api: str, function: Function, opened: Function, args: Any, kwargs: Mapping[str, Any]
    ) -> Any:
        """The same for a Python function, which stands for its inner calls if it makes several.

        `opened` computes what `function` does, and shows those calls to this observer.
        """
        sighting = self._before(api, args, kwargs)
        if sighting is None or (like := sighting.like) is None or like.is_composite:
            return opened(*args, **kwargs)
        if like.is_composite is False:
            return self._as_one_call(sighting, function, args, kwargs)
        inner: list[_Sighting] = []
        outer = self._thread.inner
        self._thread.inner = inner
        try:
            result = opened(*args, **kwargs)
        except BaseException:
            self._thread.inner = outer
            self._count_all(inner)
            raise
        self._thread.inner = outer
        counts = self._after(sighting, args, result)
        like.is_composite = len(inner) > 1 or not counts
        self._count_all(inner if like.is_composite else [sighting])
        return result

    def leave_out(self, api: str, reason: str, calls: int = 1) -> None:
        self._ledger.leave_out(api, reason, calls)

    def close(self) -> None:
        self._ledger.close()

    def _as_one_call(
        self, sighting: _Sighting | None, function: Function, args: Any, kwargs: Mapping[str, Any]
    ) -> Any:
        with self.muted():
            result = function(*args, **kwargs)
        if sighting is not None and self._after(sighting, args, result):
            self._count_all([sighting])
        return result

    def _before(self, api: str, args: Any, kwargs: Mapping[str, Any]) -> _Sighting | None:
        """The call may overwrite its input, or never return. None if it takes no float tensor."""
        with torch._C.DisableTorchFunction():
            floats = float_tensors_in((args, kwargs))
            if not floats:
                return None
            sighting = _Sighting(api, self.modules.current)
            try:
                self._describe(sighting, floats, args, kwargs)
            except Exception as error:
                # Sparse, nested, fake and batched tensors, among others, cannot be read.
                sighting.like = None
                sighting.reason = f"its tensors could not be read ({type(error).__name__})"
        return sighting

    def _describe(
        self, sighting: _Sighting, floats: list[Tensor], args: Any, kwargs: Mapping[str, Any]
    ) -> None:
        # A scalar may be on the host while the others are on a card.
        device = max(floats, key=lambda tensor: not tensor.is_cpu).device.type
        autocast = autocast_dtype(device)
        sighting.autocast_device = device if autocast else None
        form = Form(sighting.api, args, kwargs)
        key = form.key, autocast, torch.is_grad_enabled()
        like = self._ledger.calls_like(key, form.numbers, sum(tensor.numel() for tensor in floats))
        if like is None:
            sighting.reason = "the script made too many distinct calls"
            return
        sighting.like = like
        if like.note_call():
            with _disable_current_modes():
                sighting.call = seen_call(sighting.api, args, kwargs)
            sighting.call.may_be_autocast = autocast is not None
            if like.calls == 1:
                sighting.pending = self._ledger.write_pending(sighting.call, sighting.module)

    def _after(self, sighting: _Sighting, args: Any, result: Any) -> bool:
        """Returns whether the call counts."""
        if sighting.pending is not None:
            self._ledger.withdraw(sighting.pending)
        with torch._C.DisableTorchFunction():
            outputs = outputs_of(sighting.api, args, result)
            counts = bool(float_tensors_in(outputs))
            if sighting.like is not None:
                sighting.like.returns_floats = counts
            if counts and sighting.call is not None:
                try:
                    _describe_outputs(sighting, sighting.call, outputs)
                except Exception as error:
                    sighting.like = None
                    sighting.reason = f"its results could not be read ({type(error).__name__})"
        return counts

    def _count_all(self, sightings: list[_Sighting]) -> None:
        if self._thread.inner is not None:
            # Whether they count is known once the function that made them has returned.
            self._thread.inner += sightings
            return
        for sighting in sightings:
            self._count(sighting)

    def _count(self, sighting: _Sighting) -> None:
        if sighting.like is None:
            self._ledger.leave_out(sighting.api, sighting.reason)
            return
        if sighting.call is None and sighting.like.latest is None:
            self._ledger.leave_out(sighting.api, "its like had returned no float tensor before")
            return
        kept = self._ledger.count(sighting.like, sighting.call, sighting.module)
        if kept is None:
            return
        for output, (node, slot) in sighting.nodes.items():
            # A hook on the tensor itself would show when the script pickles it.
            node.register_prehook(partial(self._before_backward, kept, output, slot))

    def _before_backward(self, kept: Kept, output: int, slot: int, grads: Any) -> None:
        if grads[slot] is None or kept.is_replaced:
            return
        # A call whose upstream gradient cannot be read gets a made-up one.
        with contextlib.suppress(Exception), torch._C.DisableTorchFunction():
            with _disable_current_modes():
                upstream = with_values(layout(grads[slot]), grads[slot])
            if upstream.statistics.low == upstream.statistics.high == 0:
                # Zeros would hide a wrong gradient.
                upstream = layout(grads[slot])
            self._ledger.write_upstream(kept, output, upstream)


def _describe_outputs(sighting: _Sighting, call: SeenCall, outputs: dict[int, Tensor]) -> None:
    for index, output in outputs.items():
        call.outputs[index] = SeenTensor(tuple(output.shape), dtype_name(output.dtype))
        # Asking for the node of a view that was overwritten under no_grad is an error.
        with contextlib.suppress(RuntimeError):
            if torch.is_grad_enabled() and output.grad_fn is not None:
                sighting.nodes[index] = output.grad_fn, output.output_nr
    if sighting.autocast_device is not None:
        sighting.call = as_the_kernel_got(call, sighting.autocast_device)
