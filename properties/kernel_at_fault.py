"""Which kernel makes a plain call fail. It is not searched: the engine asks it of a finding.

The target notes each kernel's arguments and results. A CPU worker that no --preload has touched
computes each again, so a kernel is blamed only for what it did with the inputs that it got.
"""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils._pytree import tree_leaves, tree_map

from gradfuzz import BoundCall, Case, Device, for_all
from gradfuzz.model.failure import Failure
from gradfuzz.model.op import find_op
from gradfuzz.model.property import Falsified
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.model.steps import Named
from gradfuzz.strategies import cases

# A result is wrong if it is off by this part of its largest element: a few dozen roundings.
_TOLERANCES = {torch.float32: 2e-5, torch.float16: 8e-3, torch.bfloat16: 4e-2}


@dataclass
class _KernelCall:
    name: str
    # The positional ones and the keywords.
    arguments: tuple[Any, Any]
    # None if it raised.
    results: list[Any] | None = None


class _Tracing(torch.utils._python_dispatch.TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[_KernelCall] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Nothing is compiled here, and hiding from the compiler would take seconds to import it.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if is_random or func.is_view or "empty" in func.name():
            return func(*args, **kwargs)
        call = _KernelCall(func.name(), tree_map(_on_host, (args, kwargs)))
        self.calls.append(call)
        result = func(*args, **kwargs)
        call.results = tree_leaves(tree_map(_on_host, result))
        return result


def _on_host(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return value.detach().cpu().clone() if isinstance(value, Tensor) else value


def trace(call: BoundCall, is_backward: bool) -> Iterator[Named]:
    outputs = call.forward() if is_backward else {}
    tracing = _Tracing()
    try:
        with tracing:
            if is_backward:
                call.backward(outputs)
            else:
                call.forward()
    except Exception:
        if tracing.calls and tracing.calls[-1].results is None:
            call.complain("kernel", _without_overload(tracing.calls[-1].name))
        return
    saved = io.BytesIO()
    torch.save([(each.name, each.arguments, each.results) for each in tracing.calls], saved)
    yield {"traced": torch.frombuffer(bytearray(saved.getvalue()), dtype=torch.uint8)}


def compute_again(call: BoundCall, traced: bytes, by_elimination: bool) -> Iterator[Named]:
    wrong, unknown = set(), set()
    for name, (args, kwargs), results in torch.load(io.BytesIO(traced), weights_only=False):
        try:
            expected = tree_leaves(_operator(name)(*tree_map(_widened, args), **kwargs))
        except Exception:
            # The CPU has no such kernel.
            unknown.add(_without_overload(name))
            continue
        pairs = zip(results, expected, strict=False)
        place = next((place for place, pair in enumerate(pairs) if _differ(*pair)), None)
        if place is not None:
            # A kernel's results are computed apart, so each may have a bug of its own.
            wrong.add(_without_overload(name) + (f", result {place}" if results[1:] else ""))
    suspects = wrong
    if by_elimination and not wrong:
        suspects = unknown
    if len(suspects) == 1:
        call.complain("kernel", suspects.pop())
    yield {}


def _operator(name: str) -> Any:
    library, _, rest = name.partition("::")
    function, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, library), function), overload or "default")


def _without_overload(name: str) -> str:
    """An in-place form has the same kernel."""
    return name.partition(".")[0].removesuffix("_")


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


def _differ(result: Any, expected: Any) -> bool:
    """Indices and workspaces may differ between devices, so only floats of one shape are held."""
    if not (isinstance(result, Tensor) and isinstance(expected, Tensor)):
        return False
    if result.dtype not in _TOLERANCES or result.shape != expected.shape or not result.numel():
        return False
    rounded = expected.to(result.dtype).double()
    allowed = _TOLERANCES[result.dtype] * float(rounded.nan_to_num(0, 0, 0).abs().max())
    return not torch.allclose(result.double(), rounded, rtol=0, atol=allowed, equal_nan=True)


@for_all(cases, share=0)
def kernel_at_fault(case: Case, device: Device, is_backward: bool) -> None:
    """Fails with the kernel's name, if exactly one kernel of that pass is to blame."""
    run = device.attempt(case, trace, is_backward=is_backward)
    if (traced := run.get("traced")) is not None:
        # In a user's op, the Python around a kernel is as likely to be wrong as the kernel is.
        by_elimination = find_op(case.op).built_in
        saved = traced.numpy().tobytes()
        run = device.on_cpu(case, compute_again, traced=saved, by_elimination=by_elimination)
    for failure in run.reply.failures:
        if failure.result == "kernel":
            raise Falsified(Failure("violation", "kernel", failure.message))
