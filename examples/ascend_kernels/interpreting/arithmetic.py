"""16-bit arithmetic as fp32 rounded once to nearest, the best that a device could do.

The interpreter keeps bf16 as its bits, adds those as integers, and truncates when it casts.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_NARROW = (tl.float16, tl.bfloat16)
_BF16_SHIFT = 16
_BF16_NAN = 0x7FC0


def install() -> None:
    # As on a device, overflow and 0/0 are silent.
    np.seterr(all="ignore")
    InterpreterBuilder.binary_op = _comparing_to_bool(InterpreterBuilder.binary_op)
    for name in ("binary_op", "unary_op", "create_clampf", "create_fma", "create_dot"):
        setattr(InterpreterBuilder, name, _in_fp32(getattr(InterpreterBuilder, name)))
    InterpreterBuilder.cast_impl = lambda self, source, to: cast(source, to.scalar)
    InterpreterBuilder.create_fp_to_fp = lambda self, source, to, rounding: cast(source, to.scalar)
    # The interpreter's own calls Python once per element.
    InterpreterBuilder.create_erf = lambda self, x: self.unary_op(x, _erf)
    for operation in (interpreter.ReduceOps, interpreter.ScanOps):
        operation.apply_impl = _accumulating_in_fp32(operation.apply_impl)
    interpreter.ReduceOps.min_max = _allowing_all_nans(interpreter.ReduceOps.min_max)


def cast(source: TensorHandle, dtype: tl.dtype) -> TensorHandle:
    data = source.data
    if _is_bf16(source):
        data = (data.astype(np.uint32) << _BF16_SHIFT).view(np.float32)
    if dtype != tl.bfloat16:
        return TensorHandle(data.astype(interpreter._get_np_dtype(dtype)), dtype)
    bits = data.astype(np.float32).view(np.uint32)
    half_to_even = (1 << _BF16_SHIFT - 1) - 1 + ((bits >> _BF16_SHIFT) & 1)
    rounded = np.where(np.isnan(data), _BF16_NAN, (bits + half_to_even) >> _BF16_SHIFT)
    return TensorHandle(rounded.astype(np.uint16), dtype)


def widened(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32) if x.dtype in _NARROW else x


def _is_bf16(value: object) -> bool:
    return isinstance(value, TensorHandle) and value.dtype.scalar == tl.bfloat16


def _comparing_to_bool(binary_op: Callable[..., TensorHandle]) -> Callable[..., TensorHandle]:
    """The interpreter gives a comparison its operands' dtype, and a broadcast casts it to that."""

    def mended(self: InterpreterBuilder, *arguments: Any) -> TensorHandle:
        result = binary_op(self, *arguments)
        result.dtype = tl.int1 if result.data.dtype == bool else result.dtype
        return result

    return mended


def _in_fp32(method: Callable[..., TensorHandle]) -> Callable[..., TensorHandle]:
    def mended(self: InterpreterBuilder, *arguments: Any) -> TensorHandle:
        if not _is_bf16(arguments[0]):
            return method(self, *arguments)
        result = method(self, *(cast(a, tl.float32) if _is_bf16(a) else a for a in arguments))
        # The last operand of a dot is its accumulator.
        last = [a for a in arguments if isinstance(a, TensorHandle)][-1]
        return cast(result, tl.bfloat16) if _is_bf16(last) and result.data.dtype != bool else result

    return mended


def _erf(data: np.ndarray) -> np.ndarray:
    return torch.tensor(data, dtype=torch.float64).erf().numpy().astype(data.dtype)


def _accumulating_in_fp32(apply: Callable[..., Any]) -> Callable[..., Any]:
    def mended(self: object, inputs: tuple[tl.tensor, ...]) -> list[tl.tensor]:
        results = apply(self, tuple(map(widened, inputs)))
        results = results if isinstance(results, list | tuple) else [results]
        return [result.to(x.dtype) for result, x in zip(results, inputs, strict=True)]

    return mended


def _allowing_all_nans(min_max: Callable[..., Any]) -> Callable[..., Any]:
    """`np.nanargmax` raises on a row of NaNs, where a device gives some index."""

    def mended(self: object, x: tl.tensor, val_reduce_op: Any, idx_reduce_op: Any = None) -> Any:
        losing = -np.inf if idx_reduce_op is np.nanargmax else np.inf

        def index(data: np.ndarray, **where: Any) -> np.ndarray:
            return idx_reduce_op(np.where(np.isnan(data), losing, data), **where)

        return min_max(self, x, val_reduce_op, idx_reduce_op and index)

    return mended
