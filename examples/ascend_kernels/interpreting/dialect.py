"""What Triton-Ascend's language has, and upstream Triton's lacks."""

import sys
from collections.abc import Callable, Sequence
from types import ModuleType

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime.interpreter import TensorHandle, interpreter_builder, interpreter_semantic

from interpreting.arithmetic import widened

# Upstream takes these in fp32 and fp64 only.
_MATH = ("exp", "exp2", "log", "log2", "cos", "sin", "sqrt", "rsqrt", "erf", "floor", "ceil")
_EXTENSION = "triton.language.extra.cann.extension"


def install() -> None:
    functions = {name: getattr(tl.math, name) for name in _MATH} | {"tanh": _tanh}
    for name, function in functions.items():
        # The interpreter's libdevice is all stubs, and Liger's generic kernels call it.
        for namespace in (tl, tl.math, tl.tensor, libdevice):
            setattr(namespace, name, _taking_16_bits(function))
    # Triton-Ascend's takes all its steps in fp32.
    tl.sigmoid = tl.tensor.sigmoid = _taking_16_bits(tl.sigmoid)
    for name in (_EXTENSION.rpartition(".")[0], _EXTENSION):
        sys.modules[name] = ModuleType(name)
    for namespace in (tl, sys.modules[_EXTENSION]):
        namespace.extract_slice, namespace.insert_slice = _extract_slice, _insert_slice
    # A block's sides need not be powers of two.
    triton._utils.is_power_of_two = lambda side: side > 0
    interpreter_semantic.arange = _arange


def _taking_16_bits(function: Callable[[tl.tensor], tl.tensor]) -> Callable[..., tl.tensor]:
    def mended(x: tl.tensor | float) -> tl.tensor:
        x = interpreter_semantic.to_tensor(x)
        return function(widened(x)).to(x.dtype)

    return mended


def _tanh(x: tl.tensor) -> tl.tensor:
    return tl.tensor(interpreter_builder.unary_op(x.handle, np.tanh), x.type)


def _block(data: np.ndarray, dtype: tl.dtype) -> tl.tensor:
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _arange(start: int, end: int) -> tl.tensor:
    if not isinstance(start, int) or not isinstance(end, int):
        raise ValueError("arange's arguments must be of type tl.constexpr")
    return _block(np.arange(start, end, dtype=np.int32), tl.int32)


def _window(*bounds: Sequence[int]) -> tuple[slice, ...]:
    axes = (map(int, axis) for axis in zip(*bounds, strict=True))
    return tuple(slice(offset, offset + size * step, step) for offset, size, step in axes)


def _extract_slice(
    whole: tl.tensor, offsets: Sequence[int], sizes: Sequence[int], strides: Sequence[int]
) -> tl.tensor:
    return _block(whole.handle.data[_window(offsets, sizes, strides)], whole.dtype)


def _insert_slice(
    whole: tl.tensor,
    part: tl.tensor,
    offsets: Sequence[int],
    sizes: Sequence[int],
    strides: Sequence[int],
) -> tl.tensor:
    data = whole.handle.data.copy()
    data[_window(offsets, sizes, strides)] = part.handle.data
    return _block(data, whole.dtype)
