"""For `out_variants`: repeats an op's kernels through their `out=` overloads, into odd buffers.

Standalone scripts embed these definitions, so they use nothing but torch.
"""

import re
from typing import Any, ClassVar

from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.model.steps import BoundCall, Place, same_bits

BUFFERS = ["dense", "transposed", "stepped", "offset", "empty", "format 3", "format 4", "format 29"]
# The kernels of the families under test. Plain arithmetic around them is left as it is.
_OURS = "loss|entropy|kl_div|softmax|glu|elu|threshold|hard|unpool|silu|softplus|mish|log_sig|norm"
# Conspicuous, and exact in every dtype.
_FILLER = 77
# Two results further apart than this, relatively, differ by more than their last steps' rounding.
_FAR_APART = 0.05


def out_overload(kernel: Any, public: bool) -> Any:
    """The kernel's own, or that of a `public` function in front of it, such as `softmax`."""
    if not re.search(_OURS, kernel.name()) or any(a.is_out for a in kernel._schema.arguments):
        return None
    own = kernel.overloadpacket
    front = getattr(torch.ops.aten, own.__name__.removeprefix("_").removesuffix("_forward"), own)
    for packet in (front, own) if public else (own,):
        for other in (getattr(packet, name) for name in packet.overloads()):
            has_out = any(argument.is_out for argument in other._schema.arguments)
            if has_out and inputs_of(other) == inputs_of(kernel):
                return other
    return None


def inputs_of(kernel: Any) -> list[tuple[str, str]]:
    # Softmax's kernel has the first of these where its public function has the second.
    aside = ("half_to_float", "dtype")
    inputs = [a for a in kernel._schema.arguments if not a.is_out and a.name not in aside]
    return [(argument.name, str(argument.type)) for argument in inputs]


class Buffer:
    """A prefilled `view` in which `like` would fit, within a `storage` that may be larger."""

    def __init__(self, like: Tensor, kind: str, place: Place) -> None:
        shape, format, axes = list(like.shape), -1, list(range(like.dim()))
        self.window: Any = ...
        if kind == "empty":
            shape, axes = [0], [0]
        elif kind.startswith("format") and (2 if kind == "format 29" else 1) <= like.dim() <= 4:
            format = int(kind.split()[1])
        elif kind == "transposed":
            shape, axes = shape[::-1], axes[::-1]
        elif kind in ("stepped", "offset") and not shape:
            shape, axes, self.window = [3], [0], 1
        elif kind == "stepped":
            shape[-1], self.window = 2 * shape[-1], (..., slice(0, None, 2))
        elif kind == "offset":
            shape[0], self.window = shape[0] + 2, slice(1, -1)
        self.storage = place.upload(torch.full(shape, _FILLER, dtype=like.dtype), format)
        self.view = self.storage.permute(axes)[self.window] if format < 0 else self.storage
        # An empty buffer is allocated anew, in any format.
        self.format = None if kind == "empty" else place.format_of(self.view)

    def change(self, place: Place) -> str | None:
        if self.format not in (None, now := place.format_of(self.view)):
            return f"made format {self.format} into {now}"
        own, base = self.view.untyped_storage(), self.storage.untyped_storage()
        if self.window is not ... and own.data_ptr() != base.data_ptr():
            return "cut it off from its base"
        return None

    def was_overrun(self) -> bool:
        if self.window is ...:
            return False
        changed = self.storage.cpu() != _FILLER
        changed[self.window] = False
        return bool(changed.any())


class IntoBuffers(torch.utils._python_dispatch.TorchDispatchMode):
    """What a buffer got takes the place of the usual result, unless it is already complained of."""

    overloads: ClassVar[dict[Any, Any]] = {}

    def __init__(self, call: BoundCall, kind: str, public: bool, aten: bool, blame: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.call, self.kind, self.public, self.blame = call, kind, public, blame
        self.aten, self.calls = aten, 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first call imports torch._dynamo, which takes seconds.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.namespace == "aten" and not self.aten:
            return result
        if (func, self.public) not in self.overloads:
            self.overloads[func, self.public] = out_overload(func, self.public)
        overload, place = self.overloads[func, self.public], self.call.place
        results = list(result) if isinstance(result, tuple) else [result]
        if overload is None or not all(isinstance(each, Tensor) for each in results):
            return result
        given = dict(zip((a.name for a in func._schema.arguments), args, strict=False))
        given |= {"dtype": results[0].dtype} if given.get("half_to_float") else {}
        for index, got in enumerate(self.fill(overload, given | (kwargs or {}), results)):
            if not same_bits(got, results[index]):
                # In the usual result's format, so that what follows runs as usual.
                results[index] = place.upload(got, place.format_of(results[index]) or -1)
        return tuple(results) if isinstance(result, tuple) else results[0]

    def fill(self, overload: Any, given: dict[str, Any], usual: list[Tensor]) -> list[Tensor]:
        """What the buffers hold afterwards, on the CPU. Nothing, if the first is plainly wrong."""
        call, name, arguments = self.call, overload.name(), overload._schema.arguments
        outs = [argument.name for argument in arguments if argument.is_out]
        # Saved statistics get dense buffers: the kernel's caller never chooses their layout.
        buffers = [
            Buffer(usual[n], "dense" if n else self.kind, call.place) for n in range(len(outs))
        ]
        given = given | {out: buffer.view for out, buffer in zip(outs, buffers, strict=True)}
        self.calls, stage, call.stage = self.calls + 1, call.stage, name
        overload(**{a.name: given[a.name] for a in arguments if a.name in given})
        first = buffers[0]
        # The text up to the colon tells one finding from another.
        if change := first.change(call.place):
            call.complain("buffer", f"it lost its format or its storage: {name} {change}")
        fault = self.fault_in(first, usual[0].cpu())
        if fault:
            call.complain("buffer", f"it was filled wrongly: {name} {fault}")
        filled = [] if fault else [buffer.view.cpu().contiguous() for buffer in buffers]
        call.stage = stage
        return filled

    def fault_in(self, buffer: Buffer, usual: Tensor) -> str | None:
        if buffer.view.shape != usual.shape:
            return f"left it with shape {tuple(buffer.view.shape)}, not {tuple(usual.shape)}"
        if buffer.was_overrun():
            return "wrote outside it"
        if self.blame:
            got = buffer.view.cpu()
            far = ~torch.isclose(got, usual, rtol=_FAR_APART, atol=0, equal_nan=True)
            if far.any():
                return (
                    f"gave {got[far][0]:g} where the call without a buffer gives {usual[far][0]:g}"
                )
        return None
