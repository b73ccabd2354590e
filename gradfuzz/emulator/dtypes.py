"""CANN's element types, and conversion between stored elements and NumPy values."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradfuzz.emulator import halves
from gradfuzz.emulator.errors import NotEmulated

Array = NDArray[Any]


@dataclass(frozen=True)
class Dtype:
    name: str
    stored_as: np.dtype[Any]
    largest_finite: float | None = None


def _float(name: str, stored_as: type[np.floating[Any]]) -> Dtype:
    return Dtype(name, np.dtype(stored_as), float(np.finfo(stored_as).max))


FLOAT16 = _float("DT_FLOAT16", np.float16)
# NumPy has no bfloat16, which is the upper half of a float32.
BFLOAT16 = Dtype("DT_BFLOAT16", np.dtype(np.uint16), float.fromhex("0x1.fep127"))

_BY_CODE = {
    0: _float("DT_FLOAT", np.float32),
    1: FLOAT16,
    2: Dtype("DT_INT8", np.dtype(np.int8)),
    3: Dtype("DT_INT32", np.dtype(np.int32)),
    4: Dtype("DT_UINT8", np.dtype(np.uint8)),
    6: Dtype("DT_INT16", np.dtype(np.int16)),
    9: Dtype("DT_INT64", np.dtype(np.int64)),
    11: _float("DT_DOUBLE", np.float64),
    12: Dtype("DT_BOOL", np.dtype(np.bool_)),
    27: BFLOAT16,
}


def from_code(code: int) -> Dtype:
    if code not in _BY_CODE:
        raise NotEmulated(f"dtype {code}")
    return _BY_CODE[code]


def decode(stored: Array, dtype: Dtype) -> Array:
    """The values of stored elements, with the 16-bit floats widened to float32."""
    if dtype is FLOAT16:
        return halves.widened(stored)
    if dtype is BFLOAT16:
        bits = stored.astype(np.uint32)
        bits <<= np.uint32(16)
        return bits.view(np.float32)
    return stored


def encode(values: Array, dtype: Dtype) -> Array:
    """Values as stored elements, rounded to nearest even."""
    if dtype is FLOAT16:
        return halves.narrowed(values)
    if dtype is not BFLOAT16:
        return values.astype(dtype.stored_as, copy=False)
    single = values.astype(np.float32, copy=False)
    bits = single.view(np.uint32)
    rounded = np.asarray(bits >> 16)
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    # Rounding could carry a NaN's payload into its exponent and sign.
    rounded[np.isnan(single)] = 0x7FC0
    return rounded.astype(np.uint16)


def saturate(values: Array, dtype: Dtype) -> Array:
    """What a chip without Inf and NaN produces: the largest finite value, and 0."""
    limit = dtype.largest_finite
    if limit is None or values.dtype.kind != "f":
        return values
    return np.where(np.isnan(values), 0, np.clip(values, -limit, limit))
