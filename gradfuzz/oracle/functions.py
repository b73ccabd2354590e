"""Elementary functions of an `Approx`."""

import numpy as np

from gradfuzz.model.dtypes import Array
from gradfuzz.model.pytorch import torch
from gradfuzz.oracle.approx import Approx, exp, monotone, vectorised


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
    return monotone(np.log1p, x)


def expm1(x: Approx) -> Approx:
    return monotone(lambda value: vectorised(np.expm1, torch.expm1, value), x)


def sqrt(x: Approx) -> Approx:
    return monotone(np.sqrt, x)


def tanh(x: Approx) -> Approx:
    return monotone(np.tanh, x, steps=2)


def erf(x: Approx) -> Approx:
    return monotone(lambda value: torch.tensor(value).erf().numpy(), x, steps=3)


def sigmoid(x: Approx) -> Approx:
    return monotone(_sigmoid, x, steps=3)


def softplus(x: Approx) -> Approx:
    """log(1 + exp(x)), without its overflow."""
    return monotone(_softplus, x, steps=3)


def shifted_by_max(x: Approx, axes: int | tuple[int, ...]) -> tuple[Approx, Array]:
    """The stable start of softmax. Any shift gives the same result, so this one counts as exact."""
    peak = np.max(x.value, axes if x.shape else None, keepdims=True, initial=-np.inf)
    return x - peak, peak


def log_softmax(x: Approx, dim: int) -> Approx:
    shifted, _ = shifted_by_max(x, dim)
    return shifted - log(exp(shifted).sum(dim, keepdims=True))
