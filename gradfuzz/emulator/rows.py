"""Kernels that are one row of a table: a name, a signature, and a function of CPU PyTorch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradfuzz.emulator import registry
from gradfuzz.emulator.errors import InconsistentCall, NotEmulated
from gradfuzz.emulator.registry import Kind
from gradfuzz.model.pytorch import Tensor, torch

aten: Any = torch.ops.aten


def row(
    name: str,
    signature: str,
    function: Callable[..., Any],
    kind: Kind = Kind.COMPUTE,
    *,
    aclop: str | None = None,
    widen: bool = True,
    inplace: bool = False,
    sets_shape: bool = False,
) -> Callable[..., Any]:
    """Register and return aclnn`name`. The kernel `aclop` is the same one on the other route.

    `function` receives tensors. Floats are widened to float64, unless the kernel only moves them,
    or `widen` is off because rounding decides on which side of a kink a value lies.
    """
    kernel = on_cpu(function, widen=widen and kind is Kind.COMPUTE)
    registry.aclnn(name, signature, kind, inplace=inplace, sets_shape=sets_shape)(kernel)
    if aclop is not None:
        registry.aclop(aclop, kind, sets_shape=sets_shape)(kernel)
    return kernel


def aclop_row(name: str, function: Callable[..., Any], kind: Kind = Kind.COMPUTE) -> None:
    """Register an aclop kernel, whose `function` takes inputs by position, attributes by name."""
    registry.aclop(name, kind)(on_cpu(function, widen=kind is Kind.COMPUTE))


def on_cpu(function: Callable[..., Any], *, widen: bool) -> Callable[..., Any]:
    """A function of tensors as a function of arrays. It may overwrite its tensors."""

    def kernel(*inputs: Any, **attributes: Any) -> Any:
        # A kernel runs inside the caller's op, and the caller's modes must not see its steps.
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            tensors = [_as_tensors(argument, widen) for argument in inputs]
            try:
                return _as_arrays(function(*tensors, **attributes))
            except (RuntimeError, IndexError, ValueError) as error:
                raise _translated(error) from None

    return kernel


def _as_tensors(argument: Any, widen: bool) -> Any:
    if isinstance(argument, list):
        return [_as_tensors(item, widen) for item in argument]
    if not isinstance(argument, np.ndarray):
        return argument
    dtype = np.float64 if widen and argument.dtype.kind == "f" else argument.dtype
    return torch.from_numpy(np.array(argument, dtype, order="C"))


def _as_arrays(result: Any) -> Any:
    """A tuple has a value for each output, and a list is the value of a tensor list."""
    if isinstance(result, tuple):
        return tuple(map(_as_arrays, result))
    if isinstance(result, list):
        return list(map(_as_arrays, result))
    return result.numpy(force=True) if isinstance(result, Tensor) else result


def _translated(error: Exception) -> Exception:
    reason = str(error).partition("\n")[0]
    if "can't allocate memory" in reason:
        return MemoryError()
    if "not implemented for" in reason:
        return NotEmulated(f"this dtype ({reason})")
    return InconsistentCall(reason)
