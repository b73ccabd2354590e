"""Running PyTorch's Python code under a mode, as it would run without one.

Such code asks `has_torch_function` whether a mode is on. If so, a function hands itself to the mode
as one call, and a module gives up its fast path.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType
from typing import Any

from gradfuzz.model.pytorch import torch

# As they are before any is replaced.
_CHECKS: dict[str, Callable[..., bool]] = {
    name: getattr(torch.overrides, name)
    for name in ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
}


def without_dispatch(function: FunctionType) -> FunctionType:
    """A copy that runs its own lines under any mode. The functions that it calls are unchanged.

    `torch.overrides.redispatch_function` does much the same, but most of our users' torch lacks it.
    """
    names = function.__globals__ | dict.fromkeys(_CHECKS, lambda *tensors: False)
    copy = FunctionType(
        function.__code__, names, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@contextlib.contextmanager
def hidden_from_checks(mode: torch.overrides.TorchFunctionMode) -> Iterator[None]:
    """From the code that looks its check up in `torch.overrides` each time, as `torch.nn` does."""
    if torch.overrides.has_torch_function is not _CHECKS["has_torch_function"]:
        # An outer block has hidden it already.
        yield
        return
    for name, check in _CHECKS.items():
        setattr(torch.overrides, name, partial(_check_without, mode, check))
    try:
        yield
    finally:
        for name, check in _CHECKS.items():
            setattr(torch.overrides, name, check)


def _check_without(mode: object, check: Callable[..., bool], *tensors: Any) -> bool:
    overrides: Any = torch.overrides
    if overrides._get_current_function_mode() is not mode:
        return check(*tensors)
    with overrides._pop_mode_temporarily():
        return check(*tensors)
