"""Running error analysis: float64 values, each with how far an fp32 kernel may be from it.

An error of Inf or NaN means that nothing is known about the element. A value that is itself Inf or
NaN has error 0 where the device must reproduce it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradfuzz.model.dtypes import FLOAT_INFO, Array
from gradfuzz.model.pytorch import torch
from gradfuzz.oracle import branches, mode
from gradfuzz.oracle.summation import (
    LONGEST_SERIAL_SUM,
    Axes,
    is_exact_in_any_order,
    serial_drift,
    summation_error,
)

_FP32 = FLOAT_INFO["float32"]
# One fp32 operation: twice the rounding error, as a safety factor.
STEP = 2 * _FP32.roundoff
# In a shorter sum, a dropped term is beyond even the worst case, so exactness is not looked for.
_LONG_SUM = 1024
# Up to this many terms, it gains too little to count the zeros among them.
_SHORT_SUM = 8
# An error this many times the underflow floor needs no raising.
_FAR_ABOVE = 2**10
# From this size on, torch's vectorised functions repay their overhead.
VECTORISE = 2048


class Approx:
    __slots__ = ("error", "value")
    # Makes `array * approx` call __rmul__.
    __array_ufunc__ = None

    def __init__(self, value: Array, error: Array | None = None) -> None:
        self.value = value
        # None where every element is exact.
        self.error = error

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def errors(self) -> Array:
        return np.zeros(self.shape) if self.error is None else self.error

    def moved(self, move: Callable[[Array], Array]) -> "Approx":
        """Rearranges elements without arithmetic."""
        return Approx(move(self.value), None if self.error is None else move(self.error))

    def __getitem__(self, index: Any) -> "Approx":
        return self.moved(lambda array: array[index])

    def reshape(self, shape: tuple[int, ...]) -> "Approx":
        return self.moved(lambda array: array.reshape(shape))

    def expand(self, shape: tuple[int, ...]) -> "Approx":
        return self.moved(lambda array: np.broadcast_to(array, shape))

    def __neg__(self) -> "Approx":
        return Approx(-self.value, self.error)

    def __abs__(self) -> "Approx":
        return Approx(np.abs(self.value), self.error)

    def __add__(self, other: "Number") -> "Approx":
        other = lift(other)
        return _added(self.value + other.value, self, other)

    def __sub__(self, other: "Number") -> "Approx":
        other = lift(other)
        return _added(self.value - other.value, self, other)

    def __rsub__(self, other: "Number") -> "Approx":
        return lift(other) - self

    def __mul__(self, other: "Number") -> "Approx":
        if isinstance(other, (int, float)) and other == 1:
            return self
        b = lift(other)
        carried = None
        if self.error is not None:
            carried = self.error * (np.abs(b.value) if b.error is None else _reach(b))
        if b.error is not None:
            carried = _plus(carried, np.abs(self.value) * b.error)
        # Zero times Inf or NaN is not settled: a kernel may skip the product.
        return one_step(self.value * b.value, carried, lambda: _nonzero(self) & _nonzero(b))

    def __truediv__(self, other: "Number") -> "Approx":
        b = lift(other)
        value = self.value / b.value
        carried = self.error
        if b.error is not None:
            carried = _plus(carried, np.abs(value) * b.error)
        if carried is not None:
            carried = carried / np.maximum(np.abs(b.value) - b.errors, 0)
        # Two steps, as a kernel may multiply by the reciprocal.
        quotient = _fp32_step(value, carried, lambda: _definite(self) & _definite(b), 1.5)
        how = mode.current.get()
        if how.each_step is None or how.each_constant is None:
            return quotient
        reciprocal = 1 / b.value
        factor = how.each_constant(Approx(reciprocal))
        skew, spread = np.nan_to_num(factor.value / reciprocal, nan=1), factor.errors / reciprocal
        error = quotient.errors + np.nan_to_num(np.abs(value * spread), posinf=0)
        # A share of a count is held like a constant.
        last_step = how.each_constant if isinstance(other, int) else how.each_step
        rounded_quotient: Approx = last_step(Approx(value * skew, error))
        return rounded_quotient

    def __rtruediv__(self, other: "Number") -> "Approx":
        return lift(other) / self

    __radd__ = __add__
    __rmul__ = __mul__

    def __lt__(self, other: "Number") -> Array:
        return compare(np.less, self, other)

    def __le__(self, other: "Number") -> Array:
        return compare(np.less_equal, self, other)

    def __gt__(self, other: "Number") -> Array:
        return compare(np.greater, self, other)

    def __ge__(self, other: "Number") -> Array:
        return compare(np.greater_equal, self, other)

    def sum(self, axes: Axes = None, *, keepdims: bool = False, running: bool = False) -> "Approx":
        def total(array: Array) -> Array:
            return _total(array, axes if self.shape else None, keepdims)

        value = total(self.value)
        terms: Any = self.value.size // max(value.size, 1)
        if terms <= 1:
            return Approx(value, None if self.error is None else total(self.error))
        count, magnitudes = terms, np.abs(self.value)
        if terms > _SHORT_SUM and not running and not magnitudes.all():
            # Adding zero is exact, but a running mean is scaled and rounded at a zero too.
            terms = total(np.sign(magnitudes + self.errors))
        magnitude = total(magnitudes)
        repeats = mode.current.get().repeats
        times = repeats.times if repeats and count % repeats.length == 0 else 1
        rounding = magnitude * summation_error(terms * times)
        if count > LONGEST_SERIAL_SUM and value.size and mode.current.get().lossy:
            # Doubled, as a safety factor.
            rounding = np.maximum(rounding, 2 * serial_drift(self.value, axes).reshape(value.shape))
        inherited: Any = 0 if self.error is None else total(self.error)
        spread = branches.current.get().spread(self.value)
        if spread is not None:
            inherited = inherited + np.where(total((spread != 0) * 1.0) > 1, total(spread), 0)

        def settled() -> Array:
            finite_terms = total(np.where(np.isfinite(magnitudes), magnitudes, 0))
            return np.asarray(np.isfinite(total(self.errors)) & (finite_terms < _FP32.largest))

        def finished(carried: Array) -> "Approx":
            # Partial sums of fp32 can overflow even where the whole does not.
            if not largest_of(magnitude) * times <= _FP32.largest:
                carried = np.where(magnitude * times > _FP32.largest, np.inf, carried)
            return one_step(value, carried, settled, steps=0.5)

        general = finished(rounding + inherited)
        if times > 1:
            return PartOfSum(general, times)
        exact = is_exact_in_any_order(self.value, magnitude, axes) if count >= _LONG_SUM else None
        if exact is None:
            return general
        # The exact partial sums fit fp32, so rounding adds no more than the terms are off by.
        rounding = np.where(exact, np.minimum(rounding, inherited), rounding)
        return _ExactSum(finished(rounding + inherited), general)

    def mean(self, axes: Axes = None, *, keepdims: bool = False, running: bool = False) -> "Approx":
        """A `running` mean, as in Welford's variance, divides at every term and is never exact."""
        total = self.sum(axes, keepdims=keepdims, running=running)
        if running:
            total = never_exact(total)
        return total / (self.value.size // max(total.value.size, 1))


Number = Approx | float | Array


class PartOfSum(Approx):
    """One period's part of a sum across a giant case. It is the whole that must fit its dtype."""

    __slots__ = ("times",)

    def __init__(self, part: Approx, times: int) -> None:
        super().__init__(part.value, part.error)
        self.times = times


class RoundedOption(Approx):
    """A float argument, which a kernel may round to its storage dtype."""

    __slots__ = ()


class _ExactSum(Approx):
    """A sum that no order of adding can spoil, unless a kernel scales each term first."""

    __slots__ = ("general",)

    def __init__(self, exact: Approx, general: Approx) -> None:
        super().__init__(exact.value, exact.error)
        self.general = general

    def __mul__(self, other: Number) -> Approx:
        return Approx.__mul__(self._scaled_by(other), other)

    def __truediv__(self, other: Number) -> Approx:
        return Approx.__truediv__(self._scaled_by(other), other)

    def _scaled_by(self, factor: Number) -> Approx:
        is_power_of_two = (np.abs(np.frexp(lift(factor).value)[0]) == 0.5).all()
        return self if is_power_of_two else self.general


def never_exact(total: Approx) -> Approx:
    """For a sum whose terms a kernel may scale before it adds them, so that they do round."""
    return total.general if isinstance(total, _ExactSum) else total


def lift(number: Number) -> Approx:
    """Arrays are exact. A Python number is as good as its nearest fp32."""
    if isinstance(number, Approx):
        return number
    if isinstance(number, (np.ndarray, np.generic)):
        return Approx(np.asarray(number, np.float64))
    each_constant = mode.current.get().each_constant
    if each_constant and isinstance(number, float):
        rounded_constant: Approx = each_constant(_constant(number))
        return rounded_constant
    return _constant(number)


def kept_in_fp32(option: Number) -> Number:
    """For an option that places a kink. PyTorch's kernels do not round it to 16 bits, so one that
    does takes the other branch. Only the wider bound allows that."""
    return _constant(float(option.value)) if isinstance(option, RoundedOption) else option


def _constant(number: float) -> Approx:
    error = abs(float(np.float32(number)) - number)
    return Approx(np.array(number, np.float64), np.array(error) if error > 0 else None)


def stored(x: Approx, dtype: str, roundings: int) -> tuple[Approx, float]:
    """Adds what rounding `x` to a 16-bit dtype may cost. Also returns a limit on its magnitude."""
    info = FLOAT_INFO[dtype]
    error = np.abs(x.value)
    peak = largest_of(error)
    error *= roundings * info.roundoff
    if not peak < np.inf:
        error = np.where(np.isfinite(x.value), error, 0)
    if x.error is not None:
        error += x.error
    error = with_underflow(error, roundings / 2 * info.underflow)
    return Approx(x.value, error), peak + largest_of(error)


def compare(test: np.ufunc, a: Number, b: Number, *, either_at_nan: bool = True) -> Array:
    """A kernel may test the opposite and swap its branches, which gives NaN the other one.

    `either_at_nan` is off for the ops in which all of PyTorch's code paths take the same branch.
    """
    a, b = lift(a), lift(b)
    result: Array = test(a.value, b.value)
    run = branches.current.get()
    run.compared = True
    if run.earlier is None:
        return result
    slack = a.errors + b.errors
    doubtful = np.where(
        np.isnan(a.value) | np.isnan(b.value),
        either_at_nan | ~np.isfinite(slack),
        (slack != 0) & ~(np.abs(a.value - b.value) > slack),
    )
    run.doubtful |= bool(doubtful.any())
    return result if run.lean is None else np.where(doubtful, test(run.lean, 0), result)


def one_more_step(x: Approx) -> Approx:
    """Ends a rule that worked out its own error: adds a rounding, overflow and underflow."""
    return one_step(x.value, x.error, lambda: np.isfinite(x.errors))


def _total(array: Array, axes: Axes, keepdims: bool) -> Array:
    if array.size < VECTORISE or axes in (None, ()) or not array.flags.writeable:
        return np.asarray(np.add.reduce(array, axes, keepdims=keepdims))  # type: ignore[call-overload]
    return torch.from_numpy(array).sum(axes, keepdim=keepdims).numpy()


def largest_of(magnitudes: Array) -> float:
    """NaN if any is."""
    return float(np.maximum.reduce(magnitudes, None, initial=0))


def _plus(a: Array | None, b: Array | None) -> Array | None:
    return b if a is None else a if b is None else a + b


def _reach(x: Approx) -> Array:
    return np.asarray(np.abs(x.value) + x.errors)


def _nonzero(x: Approx) -> Array:
    return np.asarray(np.isfinite(x.errors) & ~(np.abs(x.value) <= x.errors + _FP32.underflow))


def _definite(x: Approx) -> Array:
    return np.asarray(_nonzero(x) | ((x.errors == 0) & (x.value == 0)))


def _added(value: Array, a: Approx, b: Approx) -> Approx:
    carried = _plus(a.error, b.error)
    run = branches.current.get()
    spread_a, spread_b = run.spread(a.value), run.spread(b.value)
    if spread_a is not None and spread_b is not None:
        both = (spread_a != 0) & (spread_b != 0)
        carried = _plus(carried, np.where(both, spread_a + spread_b, 0))
    return one_step(value, carried, lambda: np.isfinite(a.errors + b.errors))


def one_step(
    value: Array, carried: Array | None, settled: Callable[[], Array], *, steps: float = 1
) -> Approx:
    """One step. `settled` says where an Inf or NaN result does not depend on rounding."""
    result, each_step = _fp32_step(value, carried, settled, steps), mode.current.get().each_step
    return result if each_step is None else each_step(result)


def _fp32_step(
    value: Array, carried: Array | None, settled: Callable[[], Array], steps: float
) -> Approx:
    error = np.abs(value)
    in_range = largest_of(error) <= _FP32.largest
    error *= steps * STEP
    if carried is not None:
        error += carried
    if not in_range:
        # No kernel has anything wider than fp32 to hold a step that overflows it.
        error = np.where(np.abs(value) > _FP32.largest, np.inf, error)
        error = np.where(np.isfinite(value), error, np.where(settled(), 0, np.inf))
    return Approx(value, with_underflow(error, _FP32.underflow))


def with_underflow(error: Array, floor: float) -> Array:
    """Raises every error to `floor`, except that an exact zero stays exact."""
    if np.minimum.reduce(error, None, initial=np.inf) >= floor * _FAR_ABOVE:
        return error
    # In place, since a new array for each step would take longer than its arithmetic.
    raised = np.asarray(error * (1 / _FP32.roundoff))
    np.minimum(raised, floor, out=raised)
    raised += error
    return raised
