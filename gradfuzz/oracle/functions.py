"""Elementary functions of an `Approx`, each with the textbook formula that loses precision."""

import numpy as np

from gradfuzz.model.dtypes import Array
from gradfuzz.model.pytorch import torch
from gradfuzz.oracle import mode
from gradfuzz.oracle.approx import STEP, Approx
from gradfuzz.oracle.elementary import exp, maximum, monotone, vectorised
from gradfuzz.oracle.lossy import or_textbook

# Abramowitz and Stegun's 7.1.26 is within 1.5e-7, and its five terms cancel as they are rounded.
# A table of polynomials, as oneDNN has for AVX-512, is as far off, and all along the tail.
_ERF_POLYNOMIAL_ERROR = 8 * STEP
# From here on, erf rounds to 1 in fp32, and no polynomial is needed.
_ERF_SATURATES = 4


def _log(x: Array) -> Array:
    return vectorised(np.log, torch.log, x)


def _sigmoid(x: Array) -> Array:
    return vectorised(lambda small: 1 / (1 + np.exp(-small)), torch.sigmoid, x)


def _softplus(x: Array) -> Array:
    tail = vectorised(np.exp, torch.exp, -np.abs(x))
    return np.asarray(np.maximum(x, 0) + vectorised(np.log1p, torch.log1p, tail))


def log(x: Approx) -> Approx:
    return monotone(_log, x)


def log1p(x: Approx) -> Approx:
    return or_textbook(monotone(np.log1p, x), lambda: log(1 + x))


def expm1(x: Approx) -> Approx:
    stable = monotone(lambda value: vectorised(np.expm1, torch.expm1, value), x)
    return or_textbook(stable, lambda: exp(x) - 1)


def sqrt(x: Approx) -> Approx:
    return monotone(np.sqrt, x)


def tanh(x: Approx) -> Approx:
    return or_textbook(monotone(np.tanh, x, steps=2), lambda: 2 * sigmoid(2 * x) - 1)


def erf(x: Approx) -> Approx:
    return or_textbook(_accurate_erf(x), lambda: polynomial_erf(x))


def _accurate_erf(x: Approx) -> Approx:
    return monotone(lambda value: torch.tensor(value).erf().numpy(), x, steps=3)


def polynomial_erf(x: Approx) -> Approx:
    """erf as vector code has it: a polynomial, whose error is absolute."""
    result = _accurate_erf(x)
    fitting_error = np.where(np.abs(x.value) < _ERF_SATURATES, _ERF_POLYNOMIAL_ERROR, 0)
    return Approx(result.value, result.errors + fitting_error)


def sigmoid(x: Approx) -> Approx:
    stable, storage = monotone(_sigmoid, x, steps=3), mode.current.get().lossy
    if storage is None:
        return stable
    # Where the stored exp(-x) overflows, the quotient is 0: still close, in absolute terms.
    vanishing = np.where(stable.value < 2 / storage.largest, stable.value + stable.errors, 0)
    error = or_textbook(stable, lambda: 1 / (1 + exp(-x))).errors
    return Approx(stable.value, np.maximum(error, vanishing))


def sigmoid_of_minus(x: Approx) -> Approx:
    return or_textbook(sigmoid(-x), lambda: 1 - sigmoid(x))


def softplus(x: Approx) -> Approx:
    """log(1 + exp(x)), without its overflow."""
    stable = monotone(_softplus, x, steps=3)
    return or_textbook(stable, lambda: maximum(x, 0) + log(1 + exp(-abs(x))))


def shifted_by_max(x: Approx, axes: int | tuple[int, ...]) -> tuple[Approx, Array]:
    """The stable start of softmax. Any shift gives the same result, so this one counts as exact."""
    peak = np.max(x.value, axes if x.shape else None, keepdims=True, initial=-np.inf)
    return x - peak, peak


def log_softmax(x: Approx, dim: int) -> Approx:
    shifted, peak = shifted_by_max(x, dim)
    log_sum = log(exp(shifted).sum(dim, keepdims=True))
    stable = shifted - log_sum

    def with_one_offset() -> Approx:
        """x - (max + log_sum). At worst that sum is rounded back to max."""
        lost = np.minimum((log_sum + peak).errors, log_sum.value + log_sum.errors)
        return Approx(stable.value, stable.errors + lost)

    return or_textbook(stable, with_one_offset)
