"""softplus, mish, hardswish and hardsigmoid, each as one fused kernel."""

import numpy as np

from gradfuzz.model.dtypes import Array
from gradfuzz.model.pytorch import torch
from gradfuzz.oracle import functions as fn
from gradfuzz.oracle.approx import Approx, Number, compare, kept_in_fp32
from gradfuzz.oracle.elementary import maximum, minimum, where
from gradfuzz.oracle.rules.masks import masked
from gradfuzz.oracle.rules.table import rule

# At a kink the CPU's convention is required, and PyTorch changed hardswish's in 2.8.
_KINKS_ARE_ON_THE_RAMP = torch.__version__ < "2.8.0.dev0"


def _is_linear(x: Approx, beta: Number, threshold: Number) -> Array:
    return x * kept_in_fp32(beta) > kept_in_fp32(threshold)


@rule("softplus")
def _softplus(x: Approx, beta: Number = 1, threshold: Number = 20) -> Approx:
    return where(_is_linear(x, beta, threshold), x, fn.softplus(x * beta) / beta)


@rule("softplus_backward")
def _softplus_backward(grad: Approx, x: Approx, beta: Number, threshold: Number) -> Approx:
    return where(_is_linear(x, beta, threshold), grad, grad * fn.sigmoid(x * beta))


@rule("mish")
def _mish(x: Approx) -> Approx:
    return x * fn.tanh(fn.softplus(x))


@rule("mish_backward")
def _mish_backward(grad: Approx, x: Approx) -> Approx:
    gate = fn.tanh(fn.softplus(x))
    return grad * (gate + x * fn.sigmoid(x) * (1 - gate * gate))


@rule("hardsigmoid")
def _hardsigmoid(x: Approx) -> Approx:
    # Kernels scale first or shift first. Scaling first errs more, as the sum then cancels.
    return minimum(maximum(x / 6 + 0.5, 0), 1)


@rule("hardsigmoid_backward")
def _hardsigmoid_backward(grad: Approx, x: Approx) -> Approx:
    # NaN is outside on all of PyTorch's code paths.
    return where(compare(np.less, abs(x), 3, either_at_nan=False), grad / 6, 0)


@rule("hardswish")
def _hardswish(x: Approx) -> Approx:
    return x * _hardsigmoid(x)


@rule("hardswish_backward")
def _hardswish_backward(grad: Approx, x: Approx) -> Approx:
    # One comparison for the ramp, so that a NaN may lie on it, as in the CPU's vector code.
    on_ramp = abs(x) <= 3 if _KINKS_ARE_ON_THE_RAMP else abs(x) < 3
    return where(on_ramp, grad * (x / 3 + 0.5), where(x <= -3, masked(grad, "hardswish"), grad))
