"""Whether the errors of a 16-bit result lean one way, which no bound on single elements can see.

Roundings that fall on different values cancel in the mean. One that many elements share does not:
a constant, 1/N, a row's sum. How much lean those explain is found by trial. The reference is run
with every step nudged up or down by a rounding, at random, but equal values always alike.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from gradfuzz.model.dtypes import FLOAT_INFO, Array, rounded
from gradfuzz.model.failure import Failure, WrongElement
from gradfuzz.oracle.approx import Approx
from gradfuzz.oracle.mode import Mode
from gradfuzz.oracle.reference import Reference, Results

# fp32 needs no such test: its bound is far below any error of scale that matters.
NARROW = ("float16", "bfloat16")
_SMALLEST_NORMAL = {"float16": 2.0**-14, "bfloat16": 2.0**-126}
# The mean of this many roundings is known to about 0.02 ULP.
_FEWEST_ELEMENTS = 256
_MOST_ELEMENTS, _ELEMENTS_KEPT = 2**16, 1024
# An element that rounding moves further is ill conditioned. No element counts for more than this.
_FURTHEST_ULPS = 8
# Two shared roundings cancel in half of the trials. In all of them: once in 65,536.
_TRIALS = 16
# The allowance is this many ULP, plus multiples of the trials' lean and of the standard error.
_LEAST_ALLOWANCE, _TRIAL_FACTOR, _STANDARD_ERRORS = 0.1, 1.25, 4
# Odd constants of splitmix64, which spread every bit of a number over the top one.
_MIXERS = (np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB))


class _Sample(NamedTuple):
    """The elements of a result that can tell, each of a different value."""

    positions: Array
    value: Array
    dtype: str
    # The mean bound, in ULP, of the fp32 arithmetic alone. All of it might lean one way.
    fp32_error: float

    def errors(self, result: Array) -> Array:
        """In ULP from the correctly rounded value, and positive toward zero."""
        found = rounded(result.flat[self.positions], self.dtype)
        ulps = (rounded(self.value, self.dtype) - found) / _ulp(self.value, self.dtype)
        return np.asarray(
            np.clip(np.nan_to_num(ulps * np.sign(self.value)), -_FURTHEST_ULPS, _FURTHEST_ULPS)
        )


class Trials:
    """Runs of a reference in which every step is rounded. They are made as they are needed."""

    def __init__(self, reference: Reference, dtype: str, pulse: Callable[[], None]) -> None:
        self.reference, self.dtype, self._pulse = reference, dtype, pulse
        self._made: list[Results] = []

    def of(self, name: str) -> Iterator[Approx]:
        for number in range(_TRIALS + 2):
            if number == len(self._made):
                self._pulse()
                self._made.append(self.reference.in_mode(self._mode(number)).results)
            if result := self._made[number].get(name):
                yield result

    def _mode(self, number: int) -> Mode:
        if number > _TRIALS:
            # Ideal kernels, which round only what they store. Where few distinct values are
            # stored and then cancel, their roundings can all lean one way, and no nudges may.
            return Mode(each_result=partial(_nearest, self.dtype))
        # True rounding shows what steps on a common grid share, such as x minus a constant.
        step = partial(_nearest if number == 1 else partial(_nudged, number), self.dtype)
        return Mode(False, step, step)


def leaning(
    name: str, got: Array, source: str, trials: Trials, others: Sequence[Trials] = ()
) -> list[Failure] | None:
    """Holds `got` against the reference's result `source`. None if too few elements can tell.

    `trials` are in the result's dtype, and `others` in any other that a step may have had.
    """
    sample = _sample(source, trials)
    if sample is None:
        return None
    errors = sample.errors(got)
    lean = float(errors.mean())
    standard_error = errors.std() / errors.size**0.5
    allowance = noise = _LEAST_ALLOWANCE + sample.fp32_error + _STANDARD_ERRORS * standard_error
    for trial in (trial for each in (trials, *others) for trial in each.of(source)):
        allowance = max(allowance, noise + _TRIAL_FACTOR * abs(sample.errors(trial.value).mean()))
        if abs(lean) <= allowance:
            return []
    message = (
        f"over {errors.size:,} distinct elements, errors lean {abs(lean):.2f} ULP "
        f"{'toward' if lean > 0 else 'away from'} zero; rounding explains {allowance:.2f}"
    )
    # For the script: each rounded value, and the error that is as large as the allowance.
    chosen = np.linspace(0, errors.size - 1, min(errors.size, _ELEMENTS_KEPT)).astype(int)
    places, value = sample.positions[chosen], sample.value[chosen]
    answers = zip(rounded(value, sample.dtype), allowance * _ulp(value, sample.dtype), strict=True)
    elements = (
        WrongElement(
            tuple(map(int, np.unravel_index(place, got.shape))),
            float(got.flat[place]),
            ((float(right), float(unit)),),
        )
        for place, (right, unit) in zip(places, answers, strict=True)
    )
    return [Failure("biased", name, message, tuple(elements))]


def _sample(source: str, trials: Trials) -> _Sample | None:
    expected, dtype = trials.reference.results.get(source), trials.dtype
    if expected is None or expected.value.size < _FEWEST_ELEMENTS:
        return None
    positions = np.arange(0, expected.value.size)[:_MOST_ELEMENTS]
    value = expected.value.flat[positions]
    size, ulp = np.abs(value), _ulp(value, dtype)
    usable = (size >= _SMALLEST_NORMAL[dtype]) & (size < FLOAT_INFO[dtype].largest)
    usable &= np.isfinite(expected.errors.flat[positions])
    # No rounding changes a representable value, and a tie may be rounded away from zero.
    halves = size / (ulp / 2)
    usable &= halves != np.floor(halves)
    if usable.sum() < _FEWEST_ELEMENTS:
        return None
    trial = next(trials.of(source))
    fp32_error = trial.errors.flat[positions] / ulp
    usable &= (np.abs(trial.value.flat[positions] - value) <= _FURTHEST_ULPS * ulp) & (
        fp32_error <= 1
    )
    distinct, first = np.unique(value[usable], return_index=True)
    if distinct.size < _FEWEST_ELEMENTS:
        return None
    return _Sample(positions[usable][first], distinct, dtype, fp32_error[usable][first].mean())


def _ulp(value: Array, dtype: str) -> Array:
    size = np.maximum(np.abs(value), _SMALLEST_NORMAL[dtype])
    return np.asarray(np.ldexp(FLOAT_INFO[dtype].roundoff, np.frexp(size)[1]))


def _nearest(dtype: str, x: Approx) -> Approx:
    """Rounds to the dtype's precision, but never overflows."""
    ulp = _ulp(x.value, dtype)
    return Approx(np.asarray(np.rint(x.value / ulp) * ulp), x.error)


def _nudged(seed: int, dtype: str, x: Approx) -> Approx:
    """Moves each inexact value by the most that rounding could, in a direction hashed from it."""
    bits = np.abs(x.value).astype(np.float32).reshape(-1).view(np.uint32).astype(np.uint64)
    for mixer in _MIXERS:
        bits = (bits + np.uint64(seed)) * mixer
        bits ^= bits >> np.uint64(31)
    direction = np.where(bits.view(np.int64) < 0, -1, 1).reshape(x.shape)
    size = np.abs(x.value)
    most = np.maximum(size, _SMALLEST_NORMAL[dtype]) * FLOAT_INFO[dtype].roundoff
    nudged = x.value + direction * np.sign(x.value) * np.minimum(most, size)
    is_settled = (_nearest(dtype, x).value == x.value) | ~np.isfinite(size)
    return Approx(np.where(is_settled, x.value, nudged), x.error)
