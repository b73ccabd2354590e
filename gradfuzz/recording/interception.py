"""Showing a script's calls to an observer, and leaving their results as they would be."""

import contextlib
import functools
import importlib.abc
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import FunctionType, ModuleType
from typing import Any
from unittest import mock

from gradfuzz.catalog import all_ops
from gradfuzz.model.calling import functional_name
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.model.values import EXACT_ELEMENTS
from gradfuzz.recording.apis import op_of
from gradfuzz.recording.compiled import counting_compiled_code
from gradfuzz.recording.fast_paths import keeping_fast_paths
from gradfuzz.recording.hiding import hidden_from_checks, without_dispatch
from gradfuzz.recording.observer import Observer

# From this module's frames, through PyTorch's dispatch, to the function that the script called.
_FRAMES_SEARCHED = 8
# Functions that are plain Python to PyTorch, so that no mode hears of them: module, name, API.
_DRIVING_SDK = [
    ("mx_driving", "npu_add_relu", "mx_driving.npu_add_relu"),
    ("mx_driving.fused", "npu_add_relu", "mx_driving.npu_add_relu"),
]
# These take a tensor and never return one. They are frequent, and not worth a look.
_INQUIRIES = {"__bool__", "__format__", "__hash__", "__len__", "__reduce_ex__", "__repr__"}
_INQUIRIES |= {"__set__", "data_ptr", "dim", "element_size", "is_complex", "is_contiguous"}
_INQUIRIES |= {"is_floating_point", "item", "ndimension", "numel", "size", "stride", "tolist"}
_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
# These are no calls to check, but the calls of custom Functions and checkpoints are made in them.
_BACKWARD_PASSES = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
# The attributes that are views, and the calls that they stand for.
_TRANSPOSES: dict[str, Callable[[Tensor], Tensor]] = {
    "T": lambda tensor: tensor.permute(tuple(reversed(range(tensor.ndim)))),
    "mT": lambda tensor: tensor.transpose(-2, -1),
}


@contextlib.contextmanager
def intercepting(observer: Observer) -> Iterator[None]:
    mode = _Mode(observer)
    with (
        _wrapping_on_import(observer),
        # Its hooks come first, so that a module that runs twice still has its name the second time.
        keeping_fast_paths(observer, mode),
        observer.modules.following(),
        counting_compiled_code(observer),
        _on_new_threads(mode),
        mode,
    ):
        yield


@contextlib.contextmanager
def _on_new_threads(mode: torch.overrides.TorchFunctionMode) -> Iterator[None]:
    """Each thread has modes of its own, and starts with none."""
    start = threading.Thread.start

    def start_in_the_mode(thread: threading.Thread) -> None:
        run = thread.run

        def run_in_the_mode() -> None:
            del thread.run
            with mode:
                run()

        thread.run = run_in_the_mode  # type: ignore[method-assign]
        start(thread)

    with mock.patch.object(threading.Thread, "start", start_in_the_mode):
        yield


class _Opened(threading.local):
    # The Python function whose own lines this thread is running.
    function: object = None


class _Mode(torch.overrides.TorchFunctionMode):
    """PyTorch turns a mode off while it handles a call, unless the mode enters itself again."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._opened = _Opened()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        # To read a tensor while it is traced would add to the trace.
        if name in _INQUIRIES or self._observer.is_muted or torch._C._is_tracing():
            return func(*args, **kwargs)
        if name == "__get__":
            return self._attribute(func, args)
        api = _api_of(func)
        if not isinstance(func, FunctionType):
            result = self._observer.call(api, func, args, kwargs)
            return _cleared(result) if name in _ALLOCATIONS else result
        kwargs = _with_dropped_arguments(func, args, kwargs)
        if func in _BACKWARD_PASSES:
            return self._backward_pass(func, types, args, kwargs)
        op = op_of(api)
        # It comes here a second time if it only picks another function to act in its name.
        if func is self._opened.function or (op and op.is_declared) or not self._may_open(types):
            return self._observer.call(api, func, args, kwargs)
        if op is None:
            return self._open(func, *args, **kwargs)
        opened = functools.partial(self._open, func)
        return self._observer.call_or_look_inside(api, func, opened, args, kwargs)

    def _attribute(self, getter: Any, args: Any) -> Any:
        value = getter(*args)
        if transpose := _TRANSPOSES.get(getattr(getter.__self__, "__name__", "")):
            with self:
                transpose(args[0])
        return value

    def _backward_pass(self, func: FunctionType, types: Any, args: Any, kwargs: Any) -> Any:
        if not self._may_open(types):
            return func(*args, **kwargs)
        # Autograd's threads start with the modes of the thread that asks for the pass.
        with self:
            return without_dispatch(func)(*args, **kwargs)

    def _may_open(self, types: Any) -> bool:
        """A subclass of the script's may have a way of its own with the whole function."""
        return all(each in (Tensor, torch.nn.Parameter) for each in types)

    def _open(self, func: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
        outer = self._opened.function
        self._opened.function = func
        try:
            with self, hidden_from_checks(self):
                return without_dispatch(func)(*args, **kwargs)
        finally:
            self._opened.function = outer


def _cleared(tensor: Tensor) -> Tensor:
    """A small tensor is saved exactly, and fresh memory may hold anything of the process's."""
    if type(tensor) is Tensor and tensor.is_floating_point() and tensor.numel() <= EXACT_ELEMENTS:
        tensor.detach().zero_()
    return tensor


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


def _api_of(func: Any) -> str:
    """The name that msprobe gives it."""
    name = getattr(func, "__name__", type(func).__name__)
    if public := functional_name(func):
        return f"Functional.{public}"
    module = getattr(func, "__module__", None) or ""
    if module.startswith("torch._ops."):
        library = module.removeprefix("torch._ops.")
        return f"{ {'aten': 'Aten', 'npu': 'NPU'}.get(library, library) }.{name}"
    owner = getattr(func, "__qualname__", "").partition(".")[0]
    if owner in ("Tensor", "TensorBase"):
        return f"Tensor.{name}"
    if isinstance(func, FunctionType) and vars(torch).get(name) is not func:
        # Such as those of torch.nn.init, which must not be taken for the ops of their names.
        return f"{module.replace('.', '_')}.{name}"
    # Such as those of torch.linalg, which go by the names of their operators.
    is_operator = name not in vars(torch) and module.startswith("torch._C.")
    return f"{'Aten' if is_operator else 'Torch'}.{name}"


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
        if torch.compiler.is_compiling() or observer.is_muted:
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
