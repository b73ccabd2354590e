"""Converting between float16 and float32: through the shim once it is loaded, else by NumPy."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Below this a call through ctypes costs more than it saves.
_FEWEST_ELEMENTS = 2048

# By the dtype that each converts to.
_converters: dict[type, Callable[[int, int, int], int]] = {}


def use(shim: ctypes.CDLL) -> None:
    functions = {np.float32: shim.gradfuzz_widen_halves, np.float16: shim.gradfuzz_narrow_to_halves}
    for dtype, function in functions.items():
        function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
        function.restype = ctypes.c_size_t
        _converters[dtype] = function


def widened(halves: NDArray[Any]) -> NDArray[Any]:
    return _converted(halves, np.float32)


def narrowed(values: NDArray[Any]) -> NDArray[Any]:
    """By way of float32, as a kernel's result comes."""
    if values.dtype == np.float16:
        return values
    return _converted(values.astype(np.float32, copy=False), np.float16)


def _converted(array: NDArray[Any], dtype: type) -> NDArray[Any]:
    if array.size < _FEWEST_ELEMENTS or dtype not in _converters:
        return array.astype(dtype)
    source = np.ascontiguousarray(array).reshape(-1)
    result: NDArray[Any] = np.empty(source.shape, dtype)
    done = _converters[dtype](source.ctypes.data, result.ctypes.data, source.size)
    result[done:] = source[done:]
    return result.reshape(array.shape)
