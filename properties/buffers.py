"""For `out_variants`: sends an op's kernels through their `out=` overloads, into odd buffers.

Standalone scripts embed these definitions, so they use nothing but torch.
"""

import re
from typing import Any

from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.model.steps import BoundCall

BUFFERS = ["dense", "transposed", "stepped", "offset", "empty", "format 3", "format 4", "format 29"]
# The kernels of the families under test. Plain arithmetic around them is left as it is.
_OURS = "loss|entropy|kl_div|softmax|glu|elu|threshold|hard|unpool|silu|softplus|mish|log_sig|norm"
# Conspicuous, and exact in every dtype.
_FILLER = 77


def out_overload(kernel: Any) -> Any:
    """The overload with the same arguments that also takes its results, if there is one."""
    if not re.search(_OURS, kernel.name()) or any(a.is_out for a in kernel._schema.arguments):
        return None
    arguments = [(a.name, str(a.type)) for a in kernel._schema.arguments]
    for name in kernel.overloadpacket.overloads():
        other = getattr(kernel.overloadpacket, name)
        given = [(a.name, str(a.type)) for a in other._schema.arguments if not a.is_out]
        if given == arguments and len(other._schema.arguments) > len(given):
            return other
    return None


class IntoBuffers(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self, call: BoundCall, kind: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.call, self.kind, self.calls = call, kind, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        results = list(result) if isinstance(result, tuple) else [result]
        overload = out_overload(func)
        if overload is None or not all(isinstance(each, Tensor) for each in results):
            return result
        self.calls += 1
        place, stage = self.call.place, self.call.stage
        # Saved statistics get dense buffers: the kernel's caller never chooses their layout.
        made = [self.buffer(r, "dense" if n else self.kind) for n, r in enumerate(results)]
        formats = [place.format_of(view) for _, view, _ in made]
        names = [argument.name for argument in overload._schema.arguments if argument.is_out]
        self.call.stage = overload.name()
        overload(*args, **(kwargs or {}), **{n: m[1] for n, m in zip(names, made, strict=True)})
        for (storage, view, around), like, format in zip(made, results, formats, strict=True):
            if around is not None and (storage.cpu()[around] != _FILLER).any():
                self.call.complain(overload.name(), "it wrote outside its buffer")
            if view.shape != like.shape and like is results[0]:
                shapes = f"{tuple(view.shape)}, not {tuple(like.shape)}"
                raise RuntimeError(f"the buffer was given another shape: {shapes}")
            if self.kind != "empty" and place.format_of(view) != format:
                self.call.complain(overload.name(), f"its buffer lost its format: {format}")
        self.call.stage = stage
        # Laid out as the usual overload's results are, so that what follows runs as usual.
        filled = [
            place.upload(view.cpu().contiguous(), place.format_of(like) or -1)
            for (_, view, _), like in zip(made, results, strict=True)
        ]
        return tuple(filled) if isinstance(result, tuple) else filled[0]

    def buffer(self, like: Tensor, kind: str) -> tuple[Tensor, Tensor, Any]:
        """The storage, the buffer within it, and the index of what lies around the buffer."""
        shape, format = list(like.shape), -1
        window: Any = None
        around: Any = None
        if kind == "empty":
            shape = [0]
        elif kind.startswith("format") and (2 if kind == "format 29" else 1) <= like.dim() <= 4:
            format = int(kind.split()[1])
        elif kind == "stepped" and like.dim():
            shape[-1] *= 2
            window, around = (..., slice(0, None, 2)), (..., slice(1, None, 2))
        elif kind == "offset":
            shape, window, around = [3, *shape], (1,), (slice(0, None, 2),)
        elif kind == "transposed":
            shape.reverse()
        storage = self.call.place.upload(torch.full(shape, _FILLER, dtype=like.dtype), format)
        view = storage.permute(list(range(like.dim()))[::-1]) if kind == "transposed" else storage
        return storage, view[window] if around else view, around
