"""Attention modules in inference, which take a fused path with other roundings if no mode is on.

The script gets the fused path's result, as it would without us. The recording gets the calls of the
ordinary path, since a card may not have the fused kernels. So the module runs twice.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from gradfuzz.model.pytorch import torch
from gradfuzz.recording.hiding import hidden_from_checks
from gradfuzz.recording.observer import Observer

_WITH_FAST_PATHS = (
    torch.nn.MultiheadAttention,
    torch.nn.TransformerEncoder,
    torch.nn.TransformerEncoderLayer,
)


@contextlib.contextmanager
def keeping_fast_paths(
    observer: Observer, mode: torch.overrides.TorchFunctionMode
) -> Iterator[None]:
    paths = _FastPaths(observer, mode)
    hooks = torch.nn.modules.module
    with (
        hooks.register_module_forward_pre_hook(paths.enter),
        hooks.register_module_forward_hook(paths.leave, always_call=True),
        # This one is not called if the module raises.
        hooks.register_module_forward_hook(paths.repeat, with_kwargs=True),
    ):
        yield


class _FastPaths(threading.local):
    def __init__(self, observer: Observer, mode: torch.overrides.TorchFunctionMode) -> None:
        self._observer = observer
        self._mode = mode
        # The outermost module that may be on a fast path, and what ends with its call.
        self._module: torch.nn.Module | None = None
        self._ending = contextlib.ExitStack()
        self._to_repeat: torch.nn.Module | None = None
        self._is_repeating = False

    def enter(self, module: torch.nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or not isinstance(module, _WITH_FAST_PATHS):
            return
        if self._module is not None or self._is_repeating or not _may_be_fast(module):
            return
        self._module = module
        self._ending.enter_context(hidden_from_checks(self._mode))
        if _can_run_twice(module) and not self._observer.is_muted:
            self._to_repeat = module
            self._ending.enter_context(self._observer.muted())

    def leave(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and module is self._module:
            self._module = None
            self._ending.close()

    def repeat(self, module: torch.nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or module is not self._to_repeat:
            return
        self._to_repeat = None
        self._is_repeating = True
        try:
            module.forward(*args, **kwargs)
        except Exception as error:
            # Nested tensors, for one, are only for the fast path.
            why = f"its ordinary path could not be run ({type(error).__name__})"
            self._observer.leave_out(type(module).__name__, why)
        finally:
            self._is_repeating = False


def _may_be_fast(module: torch.nn.Module) -> bool:
    with torch._C.DisableTorchFunction():
        learns = any(parameter.requires_grad for parameter in module.parameters())
    return not module.training and not (learns and torch.is_grad_enabled())


def _can_run_twice(module: torch.nn.Module) -> bool:
    """Whether that changes nothing: it runs none of the script's code, and draws no numbers."""
    return all(
        type(part).forward.__module__.startswith("torch.nn.")
        and not (part.training or part._forward_hooks or part._forward_pre_hooks)
        for part in module.modules()
    )
