"""Which module is making a call, by the name that `named_modules` gives it."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from torch.optim import optimizer as optimizers

from gradfuzz.model.pytorch import torch
from gradfuzz.recording.recorded import NO_MODULE


class _Running(threading.local):
    def __init__(self) -> None:
        # The modules and optimizers that are at work, each with its name. The innermost is last.
        self.stack: list[tuple[object, str]] = []


class Modules:
    def __init__(self) -> None:
        # By id, since a module need not be hashable, and must not be kept alive.
        self._names: dict[int, str] = {}
        self._running = _Running()

    @property
    def current(self) -> str:
        if self._running.stack:
            return self._running.stack[-1][1]
        # In a backward pass, the only code that makes calls is a custom Function's or a hook's.
        node = torch._C._current_autograd_node()
        return node.name() if node else NO_MODULE

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        hooks = torch.nn.modules.module
        with (
            hooks.register_module_forward_pre_hook(self._enter_module),
            hooks.register_module_forward_hook(self._leave, always_call=True),
            optimizers.register_optimizer_step_pre_hook(self._enter_optimizer),
            optimizers.register_optimizer_step_post_hook(self._leave),
        ):
            yield

    def _enter_module(self, module: torch.nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if id(module) not in self._names:
            self._name_with_its_parts(module)
        self._running.stack.append((module, self._names[id(module)]))

    def _enter_optimizer(self, optimizer: object, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            self._running.stack.append((optimizer, f"{type(optimizer).__name__}.step"))

    def _leave(self, owner: object, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        stack = self._running.stack
        # Others may lie above it: an optimizer whose step raises never says that it has ended.
        while any(running is owner for running, _ in stack):
            if stack.pop()[0] is owner:
                return

    def _name_with_its_parts(self, root: torch.nn.Module) -> None:
        """`root` is a whole model, or else a module that another has made on the spot."""
        root_name = type(root).__name__
        is_whole_model = not self._running.stack
        if not is_whole_model:
            root_name = f"{self.current}.{root_name}"
        for path, module in root.named_modules():
            if id(module) not in self._names:
                weakref.finalize(module, self._names.pop, id(module), None)
            elif not is_whole_model:
                continue
            # The "0" of a Sequential says too little by itself.
            is_telling = is_whole_model and path[:1].isidentifier()
            self._names[id(module)] = path if is_telling else f"{root_name}.{path}".rstrip(".")
