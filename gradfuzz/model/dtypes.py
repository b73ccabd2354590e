"""The dtypes that a case can hold, and rounding to them without torch."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradfuzz.model.errors import UsageError

Array = NDArray[Any]


class FloatInfo(NamedTuple):
    roundoff: float
    largest: float
    # The most that underflow can cost. fp32 and bf16 may be flushed to zero; fp16 may not.
    underflow: float


FLOAT_INFO = {
    "float32": FloatInfo(2.0**-24, (2 - 2.0**-23) * 2.0**127, 2.0**-126),
    "float16": FloatInfo(2.0**-11, 65504.0, 2.0**-24),
    "bfloat16": FloatInfo(2.0**-8, (2 - 2.0**-7) * 2.0**127, 2.0**-126),
}
FLOATS = tuple(FLOAT_INFO)
INTEGERS = ("int64", "int32", "int16", "int8", "uint8", "bool")
OTHER_SPELLINGS = {
    "fp32": "float32",
    "float": "float32",
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "long": "int64",
    "int": "int32",
    "short": "int16",
}


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def parse_dtype(spelling: object, among: tuple[str, ...] = FLOATS + INTEGERS) -> str:
    """The name of the dtype that a user means by "fp16", "half", `torch.float16` and the like."""
    word = dtype_name(str(spelling).strip().lower())
    name = OTHER_SPELLINGS.get(word, word)
    if name not in among:
        raise UsageError(f"cannot use the dtype {spelling!r}: choose from {', '.join(among)}")
    return name


def rounded(values: Array, dtype: str) -> Array:
    """The nearest values of `dtype`. Every float dtype is carried in a float32 array."""
    if dtype not in FLOAT_INFO:
        return values.astype(dtype)
    with np.errstate(over="ignore"):
        if dtype == "float16":
            return values.astype(np.float16).astype(np.float32)
        single = values.astype(np.float32)
    if dtype == "float32":
        return single
    bits = single.reshape(-1).view(np.uint32)
    nearest_even = (bits + (np.uint32(0x7FFF) + ((bits >> 16) & 1))) & np.uint32(0xFFFF0000)
    return nearest_even.view(np.float32).reshape(values.shape)
