"""What CANN's precision standard says of a result. It is reported, and never decides a verdict.

The standard is docs/zh/ops_precision_standard/experimental_standard.md in CANN's opbase. An element
matches within `atol + rtol * |reference|`. A result passes if 99% match and none is past the cap.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradfuzz.model.dtypes import FLOAT_INFO, Array
from gradfuzz.model.failure import CannStandard

VERSION = "2026-07-15"
_LEAST_MATCHED = 0.99
_CAP_IN_ULPS = 32


class Limits(NamedTuple):
    rtol: float
    atol: float
    cap: float


LIMITS = {
    "float32": Limits(2.0**-10, 2.0**-16, 0.01),
    "float16": Limits(2.0**-9, 2.0**-9, 0.1),
    "bfloat16": Limits(2.0**-6, 2.0**-6, 1.0),
}
_EXACT = Limits(0.0, 0.0, 0.0)


@dataclass
class Measurement:
    """Of one result, which may come in pieces."""

    elements: int = 0
    matched: int = 0
    max_error: float = 0.0
    is_past_cap: bool = False

    def add(self, got: Array, reference: Array, dtype: str) -> None:
        limits = LIMITS.get(dtype, _EXACT)
        errors = _errors(got, reference, dtype)
        self.elements += errors.size
        self.matched += errors.size
        self.max_error = max(self.max_error, float(errors.max(initial=0)))
        # Most elements match by `atol` alone, and need no closer look.
        doubtful = errors > limits.atol
        errors, reference = errors[doubtful], np.asarray(reference)[doubtful]
        size = np.where(np.isfinite(reference), np.abs(reference), 0)
        self.matched -= int((errors > limits.atol + limits.rtol * size).sum())
        # The standard gives the cap as a number "or 32 ULP". We allow the larger.
        past = errors > limits.cap
        self.is_past_cap |= bool((errors[past] > _CAP_IN_ULPS * _ulp(size[past], dtype)).any())

    def outcome(self) -> CannStandard:
        matched = self.matched / self.elements if self.elements else 1.0
        passes = matched >= _LEAST_MATCHED and not self.is_past_cap
        max_error = self.max_error if math.isfinite(self.max_error) else None
        return CannStandard(VERSION, matched, passes, max_error)


def _errors(got: Array, reference: Array, dtype: str) -> Array:
    """The standard is silent on Inf and NaN. Here each matches only itself."""
    errors = np.asarray(np.abs(np.subtract(got, reference, dtype=np.float64)))
    if np.isfinite(errors).all():
        return errors
    # A reference beyond the dtype's range is stored as Inf.
    largest = FLOAT_INFO[dtype].largest if dtype in FLOAT_INFO else np.inf
    overflows = np.abs(reference) > largest
    stored = np.where(overflows, reference * np.inf, reference)
    same = (got == stored) | (np.isnan(got) & np.isnan(reference))
    return np.where(same, 0, np.where(np.isnan(errors), np.inf, errors))


def _ulp(size: Array, dtype: str) -> Array:
    if dtype not in FLOAT_INFO:
        return np.zeros(size.shape)
    return np.asarray(2 * FLOAT_INFO[dtype].roundoff * 2 ** np.floor(np.log2(size)))
