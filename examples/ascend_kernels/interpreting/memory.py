"""Keeps a kernel inside its arguments. The interpreter follows raw pointers, so a stray one would
corrupt the worker, or read something else each time.

A stray store raises. A stray load gives NaN, or -1, and so fails only if its value is used.
"""

from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from interpreting.arithmetic import cast

_launch = GridExecutor.__call__
_load = InterpreterBuilder.create_masked_load
_store = InterpreterBuilder.create_masked_store
_update = InterpreterBuilder.create_atomic_rmw
# The first address of each storage that the running kernel was given, and the one after its last.
_storages: list[tuple[int, int]] = []


def install() -> None:
    GridExecutor.__call__ = _launch_noting_storages
    InterpreterBuilder.create_masked_load = _checked_load
    InterpreterBuilder.create_masked_store = _checked_store
    InterpreterBuilder.create_atomic_rmw = _checked_update


def _launch_noting_storages(self: GridExecutor, *arguments: Any, **named: Any) -> None:
    given = [a.untyped_storage() for a in (*arguments, *named.values()) if torch.is_tensor(a)]
    _storages[:] = [(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in given]
    _launch(self, *arguments, **named)


def _strays(pointers: TensorHandle, mask: TensorHandle) -> np.ndarray | None:
    used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if not used.size:
        return None
    lowest, highest = int(used.min()), int(used.max())
    if any(first <= lowest and highest < end for first, end in _storages):
        return None
    # One access belongs to one storage, even where it runs on into the next.
    first, end = next(((f, e) for f, e in _storages if f <= lowest < e), (0, 0))
    if not end:
        first, end = next(((f, e) for f, e in _storages if f <= highest < e), (0, 0))
    return mask.data.astype(bool) & ((pointers.data < first) | (pointers.data >= end))


def _checked_load(
    self: InterpreterBuilder, pointers: TensorHandle, mask: TensorHandle, *rest: Any
) -> TensorHandle:
    strays = _strays(pointers, mask)
    if strays is None:
        return _load(self, pointers, mask, *rest)
    loaded = _load(self, pointers, TensorHandle(mask.data & ~strays, tl.int1), *rest)
    poison = np.array([np.nan if loaded.dtype.is_floating() else -1], np.float32)
    loaded.data[strays] = cast(TensorHandle(poison, tl.float32), loaded.dtype).data
    return loaded


def _refuse_strays(pointers: TensorHandle, mask: TensorHandle) -> None:
    if _strays(pointers, mask) is not None:
        raise IndexError("the kernel stores outside the tensors that it was given")


def _checked_store(
    self: InterpreterBuilder,
    pointers: TensorHandle,
    value: TensorHandle,
    mask: TensorHandle,
    cache_policy: object,
) -> None:
    _refuse_strays(pointers, mask)
    _store(self, pointers, value, mask, cache_policy)


def _checked_update(
    self: InterpreterBuilder,
    operation: Any,
    pointers: TensorHandle,
    value: TensorHandle,
    mask: TensorHandle,
    *order: Any,
) -> TensorHandle:
    _refuse_strays(pointers, mask)
    if value.dtype not in (tl.float16, tl.bfloat16) or operation.name != "FADD":
        return _update(self, operation, pointers, value, mask, *order)
    # The interpreter's own lacks bf16, and raises when fp16 overflows.
    # Lanes may share an address, so each takes its turn.
    before = _load(self, pointers, mask, None, None, False)
    waiting = np.array(mask.data, bool)
    while waiting.any():
        lanes = np.flatnonzero(waiting)
        turn = TensorHandle(np.zeros_like(waiting), tl.int1)
        turn.data.flat[lanes[np.unique(pointers.data.flat[lanes], return_index=True)[1]]] = True
        total = self.create_fadd(_load(self, pointers, turn, None, None, False), value)
        _store(self, pointers, total, turn, None)
        waiting &= ~turn.data
    return before
