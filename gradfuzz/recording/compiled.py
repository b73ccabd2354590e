"""Compiled code, whose calls no mode hears of. They are counted as left out."""

import contextlib
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from gradfuzz.model.pytorch import torch
from gradfuzz.recording.observer import Observer
from gradfuzz.store.summary import COMPILED_CODE


@contextlib.contextmanager
def counting_compiled_code(observer: Observer) -> Iterator[None]:
    compiled_before = _calls_compiled()
    hook = partial(_count_script_module, observer)
    try:
        with torch.nn.modules.module.register_module_forward_pre_hook(hook):
            yield
    finally:
        if calls := _calls_compiled() - compiled_before:
            reason = "compiled code is not seen; record with TORCHDYNAMO_DISABLE=1"
            observer.leave_out(COMPILED_CODE, reason, calls)


def _calls_compiled() -> int:
    """Each counts once, however often its graph has run."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    return int(dynamo.counters["stats"]["calls_captured"]) if dynamo else 0


def _count_script_module(observer: Observer, module: torch.nn.Module, args: Any) -> None:
    if not torch.compiler.is_compiling() and isinstance(module, torch.jit.ScriptModule):
        # Each of its parts makes one call at least.
        parts = sum(1 for _ in module.modules())
        observer.leave_out(
            "TorchScript", "compiled code is not seen; record without TorchScript", parts
        )
