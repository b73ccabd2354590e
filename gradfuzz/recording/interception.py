"""Showing a script's calls to an observer, and leaving their results as they would be."""

import contextlib
import functools
import importlib.abc
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import FunctionType, ModuleType
from typing import Any

from gradfuzz.catalog import all_ops
from gradfuzz.model.calling import functional_name
from gradfuzz.model.pytorch import torch
from gradfuzz.recording.observer import Observer

# In inference these take a fused path, with other roundings, only if no mode is active.
_WITH_FAST_PATHS = (
    torch.nn.MultiheadAttention,
    torch.nn.TransformerEncoder,
    torch.nn.TransformerEncoderLayer,
)
# From this module's frames, through PyTorch's dispatch, to the function that the script called.
_FRAMES_SEARCHED = 8
# Functions that are plain Python to PyTorch, so that no mode hears of them: module, name, API.
_DRIVING_SDK = [
    ("mx_driving", "npu_add_relu", "mx_driving.npu_add_relu"),
    ("mx_driving.fused", "npu_add_relu", "mx_driving.npu_add_relu"),
]


@contextlib.contextmanager
def intercepting(observer: Observer) -> Iterator[None]:
    mode = _Mode(observer)
    hooks = torch.nn.modules.module
    with (
        _wrapping_on_import(observer),
        hooks.register_module_forward_pre_hook(mode.step_aside),
        hooks.register_module_forward_hook(mode.come_back, always_call=True),
        mode,
    ):
        yield


class _Mode(torch.overrides.TorchFunctionMode):
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._aside_for: torch.nn.Module | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or (api := _api_of(func)) is None:
            return func(*args, **kwargs)
        if isinstance(func, FunctionType):
            kwargs = _with_dropped_arguments(func, args, kwargs)
        return self._observer.call(api, func, args, kwargs)

    def step_aside(self, module: torch.nn.Module, args: Any) -> None:
        if not isinstance(module, _WITH_FAST_PATHS) or module.training:
            return
        if torch.overrides._get_current_function_mode() is self:  # type: ignore[no-untyped-call]
            self._aside_for = module
            self.__exit__(None, None, None)

    def come_back(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        if module is self._aside_for:
            self._aside_for = None
            self.__enter__()  # type: ignore[no-untyped-call]


def _with_dropped_arguments(func: FunctionType, args: Any, kwargs: Mapping[str, Any]) -> Any:
    """A few functions forget to hand a mode some argument, such as l1_loss its weight.

    It is still in the function's own frame, which is waiting for this one.
    """
    frame = inspect.currentframe()
    for _ in range(_FRAMES_SEARCHED):
        if frame is None or frame.f_code is func.__code__:
            break
        frame = frame.f_back
    if frame is None or frame.f_code is not func.__code__:
        return kwargs
    names = func.__code__.co_varnames[len(args) : func.__code__.co_argcount]
    return {**{name: frame.f_locals[name] for name in names}, **kwargs}


def _api_of(func: Any) -> str | None:
    """The name that msprobe gives it. None for reading an attribute."""
    name = getattr(func, "__name__", "__get__")
    if name in ("__get__", "__set__"):
        return None
    if public := functional_name(func):
        return f"Functional.{public}"
    module = getattr(func, "__module__", None) or ""
    if module.startswith("torch._ops."):
        library = module.removeprefix("torch._ops.")
        return f"{ {'aten': 'Aten', 'npu': 'NPU'}.get(library, library) }.{name}"
    owner = getattr(func, "__qualname__", "").partition(".")[0]
    return f"{'Tensor' if owner in ('Tensor', 'TensorBase') else 'Torch'}.{name}"


@contextlib.contextmanager
def _wrapping_on_import(observer: Observer) -> Iterator[None]:
    wanted = list(_DRIVING_SDK)
    for op in all_ops().values():
        # torch_npu's functions are operators, which the mode hears of.
        if isinstance(op.implementation, str) and not op.implementation.startswith("torch"):
            module, _, name = op.implementation.partition(":")
            wanted.append((module, name, f"Custom.{op.name}"))

    def wrap_in(module: ModuleType) -> None:
        for module_name, name, api in wanted:
            if module_name == module.__name__ and callable(function := vars(module).get(name)):
                setattr(module, name, _observed(observer, api, function))

    finder = _AfterImport({module for module, _, _ in wanted}, wrap_in)
    for name in finder.names & sys.modules.keys():
        wrap_in(sys.modules[name])
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(finder)


def _observed(observer: Observer, api: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def observed(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        return observer.call(api, function, args, kwargs)

    return observed


class _AfterImport(importlib.abc.MetaPathFinder):
    """Acts on certain modules once the script imports them. Importing them sooner could matter."""

    def __init__(self, names: set[str], act: Callable[[ModuleType], None]) -> None:
        self.names, self._act = names, act

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self.names:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        # Any other kind of loader may be shared among modules.
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                self._act(module)

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
