"""Masked gradients. The CPU selects a zero for them, whatever comes from upstream.

Some of CANN's kernels multiply by a mask of zeros and ones instead, which turns an Inf or NaN from
upstream into NaN. That is a convention and no bug, so it passes on the chips that have it.
"""

import numpy as np

from gradfuzz.model.chips import Family
from gradfuzz.oracle import mode
from gradfuzz.oracle.approx import Approx, Number

# Read in CANN's source. The chips that are left out of hardswish's have no Inf or NaN.
_MULTIPLIED_ON: dict[str, tuple[Family, ...]] = {
    "hardswish": ("A2", "A3", "950"),
    "hardtanh": ("A2", "A3"),
    "relu": ("950",),
}


def masked(grad: Approx, activation: str) -> Number:
    """What is left of `grad` where the activation is flat."""
    if mode.current.get().masks_of not in _MULTIPLIED_ON[activation]:
        return 0
    # A gradient of which nothing is known may have overflowed.
    is_finite = np.isfinite(grad.value) & np.isfinite(grad.errors)
    return Approx(np.where(is_finite, 0.0, np.nan))
