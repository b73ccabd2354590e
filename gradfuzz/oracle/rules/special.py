"""Special functions of one variable. PyTorch's float64 kernels give their values."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from gradfuzz.model.dtypes import Array
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.oracle.approx import STEP, Approx, one_step
from gradfuzz.oracle.movement import on_arrays
from gradfuzz.oracle.rules.table import rule

_EXP_OVERFLOWS = 88


def _nowhere(x: Array) -> Array:
    return np.full(np.shape(x), np.inf)


def _from_gammas_poles(x: Array) -> Array:
    return np.where(x > 0, x, np.abs(x - np.rint(x)))


def _from_tangents_poles(x: Array) -> Array:
    return np.asarray(np.abs(np.cos(x)))


class Special(NamedTuple):
    """Between two poles it is monotone, or bends only one way near each of its extremes."""

    function: Callable[[Tensor], Tensor]
    # In fp32 operations, of the result.
    steps: float
    # In fp32 operations, of the argument: the kernel squares or scales it before anything else.
    steps_before: float = 0
    # The size of the terms that cancel near a zero, where the error is therefore absolute.
    cancelling: float = 0
    # At most the distance to the nearest pole.
    pole_distance: Callable[[Array], Array] = _nowhere
    # Past this, a step overflows fp32 though the result may not.
    largest_argument: float = np.inf

    def apply(self, x: Approx) -> Approx:
        value = on_arrays(self.function, x.value)
        finite = np.isfinite(value)
        shift = x.errors + np.where(finite & np.isfinite(x.value), np.abs(x.value), 0) * (
            self.steps_before * STEP
        )
        carried = np.where(finite, self.steps * STEP * self.cancelling, 0)
        if shift.any():
            above, below = (on_arrays(self.function, x.value + s) for s in (shift, -shift))
            # The last term keeps an unknown element unknown where the function levels off.
            moved = np.maximum(np.abs(above - value), np.abs(below - value)) + 0 * shift
            moved = np.where(shift < self.pole_distance(x.value), moved, np.inf)
            carried = carried + np.where(shift == 0, 0, moved)
        overflows = np.isfinite(x.value) & (np.abs(x.value) > self.largest_argument)
        carried = np.where(overflows, np.inf, carried)
        return one_step(value, carried, lambda: x.errors == 0, steps=self.steps)


_SPECIAL = {
    "acos": Special(torch.acos, 2),
    "asin": Special(torch.asin, 2),
    "atan": Special(torch.atan, 2),
    "tan": Special(torch.tan, 3, pole_distance=_from_tangents_poles),
    "acosh": Special(torch.acosh, 3),
    "asinh": Special(torch.asinh, 3),
    "atanh": Special(torch.atanh, 3),
    "cosh": Special(torch.cosh, 3, largest_argument=_EXP_OVERFLOWS),
    "sinh": Special(torch.sinh, 3, largest_argument=_EXP_OVERFLOWS),
    "exp2": Special(torch.exp2, 1.5),
    "log2": Special(torch.log2, 1.5),
    "log10": Special(torch.log10, 2),
    "erfc": Special(torch.erfc, 4, steps_before=1),
    "erfinv": Special(torch.erfinv, 4, steps_before=1),
    "special_erfcx": Special(torch.special.erfcx, 4, steps_before=1),
    "special_ndtri": Special(torch.special.ndtri, 4, steps_before=1),
    # Chebyshev series of up to 30 terms, which alternate.
    "i0": Special(torch.i0, 8, largest_argument=_EXP_OVERFLOWS),
    "special_i0e": Special(torch.special.i0e, 8),
    "special_i1": Special(torch.special.i1, 16, largest_argument=_EXP_OVERFLOWS),
    "special_i1e": Special(torch.special.i1e, 16),
    # A recurrence leads up to an asymptotic series at 10, where the logarithms are 2 to 3.
    "lgamma": Special(torch.lgamma, 4, 1, 3, _from_gammas_poles),
    "digamma": Special(torch.digamma, 4, 1, 3, _from_gammas_poles),
}
for _name, _special in _SPECIAL.items():
    rule(_name)(_special.apply)


@rule("polygamma")
def _polygamma(n: int, x: Approx) -> Approx:
    if n == 0:
        return _SPECIAL["digamma"].apply(x)
    # A sum of powers of x + k, from either side of zero if x is negative. Its factor n! comes
    # from exp(lgamma(n + 1)), which magnifies a rounding by log(n!).
    steps = 8 + n * np.log(n + 1)
    return Special(partial(torch.polygamma, n), steps, 2, 0, _from_gammas_poles).apply(x)
