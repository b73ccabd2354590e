"""Matrix products and convolutions."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from gradfuzz.model.dtypes import FLOAT_INFO, Array
from gradfuzz.model.pytorch import torch
from gradfuzz.oracle.approx import STEP, Approx, one_more_step
from gradfuzz.oracle.movement import on_arrays
from gradfuzz.oracle.rules.table import rule
from gradfuzz.oracle.summation import summation_error

_FP32 = FLOAT_INFO["float32"]


def _bilinear(product: Callable[[Array, Array], Array], a: Approx, b: Approx, terms: int) -> Approx:
    """Sums of `terms` products each. Inf and NaN settle nothing, as a kernel may skip zeros."""
    size_a, size_b = np.abs(a.value), np.abs(b.value)
    magnitude = product(size_a, size_b)
    error = magnitude * (summation_error(terms) + STEP)
    error = error + np.minimum(magnitude, terms * _FP32.underflow)
    if a.error is not None:
        error = error + product(a.error, size_b + b.errors)
    if b.error is not None:
        error = error + product(size_a, b.error)
    error = np.where(magnitude + error <= _FP32.largest, error, np.inf)
    return one_more_step(Approx(np.asarray(product(a.value, b.value)), error))


@rule("mm", "bmm", "mv", "dot")
def _matmul(a: Approx, b: Approx) -> Approx:
    return _bilinear(np.matmul, a, b, a.shape[-1])


def _padded(result: Approx, *factors: Approx) -> Approx:
    """Kernels differ in whether Inf or NaN is multiplied with the zeros of padding and strides."""
    if all(np.isfinite(factor.value + factor.errors).all() for factor in factors):
        return result
    return Approx(result.value, np.full(result.shape, np.inf))


@rule("convolution")
def _convolution(x: Approx, weight: Approx, bias: Approx | None, *geometry: Any) -> Approx:
    def convolve(a: Array, b: Array) -> Any:
        return on_arrays(torch.ops.aten.convolution, a, b, None, *geometry)

    terms = x.shape[1] // geometry[-1] * prod(weight.shape[2:])
    result = _padded(_bilinear(convolve, x, weight, terms), x, weight)
    if bias is None:
        return result
    # The running total may start from the bias, which is then rounded with every term.
    bias = Approx(bias.value, bias.errors + np.abs(bias.value) * summation_error(terms + 1))
    return result + bias.reshape((-1, *[1] * (len(x.shape) - 2)))


@rule("convolution_backward")
def _convolution_backward(
    grad: Approx, x: Approx, weight: Approx, bias_sizes: Any, *rest: Any
) -> tuple[Approx | None, ...]:
    *geometry, wanted = rest
    _, _, _, is_transposed, _, groups = geometry

    def gradient(position: int, *operands: Array) -> Any:
        mask = [index == position for index in range(3)]
        kernel = torch.ops.aten.convolution_backward
        return on_arrays(lambda *a: kernel(*a)[position], *operands, None, *geometry, mask)

    results: list[Approx | None] = [None, None, None]
    if wanted[0]:
        terms = grad.shape[1] // groups * prod(weight.shape[2:])
        slopes = _bilinear(lambda g, w: gradient(0, g, x.value, w), grad, weight, terms)
        results[0] = _padded(slopes, grad, weight)
    if wanted[1]:
        terms = grad.shape[0] * prod((x if is_transposed else grad).shape[2:])
        slopes = _bilinear(lambda g, a: gradient(1, g, a, weight.value), grad, x, terms)
        results[1] = _padded(slopes, grad, x)
    if wanted[2]:
        results[2] = grad.sum((0, *range(2, len(grad.shape))))
    return tuple(results)
