"""How the kernels are taken to round, for one run of a reference."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from gradfuzz.model.chips import Family
from gradfuzz.model.dtypes import FloatInfo

# It takes and returns an `Approx`, which cannot be named here, since its module reads the mode.
Rounding = Callable[[Any], Any]


class Repeats(NamedTuple):
    """An axis of `length` stands for one that is `times` as long, in a giant case."""

    length: int
    times: int


class Mode(NamedTuple):
    # The whole op is one kernel, so nothing is rounded to 16 bits between its aten ops.
    fused: bool = False
    # What is done to the result of every arithmetic step, in place of one rounding per kernel.
    each_step: Rounding | None = None
    # What is done to every float constant, and to the reciprocal of every divisor.
    each_constant: Rounding | None = None
    # The storage dtype, if kernels may use textbook formulas that lose precision. See lossy.py.
    lossy: FloatInfo | None = None
    repeats: Repeats | None = None
    # What is done to each kernel's 16-bit result, in place of bounding its rounding.
    each_result: Rounding | None = None
    # Gradients are masked as on these chips, and not as on the CPU. See rules/masks.py.
    masks_of: Family | None = None


ORDINARY = Mode()
current: ContextVar[Mode] = ContextVar("mode", default=ORDINARY)
