"""Layer normalisation, as one fused kernel each way.

rms_norm needs no rule: PyTorch writes it as fp32 steps and one final cast, which is a fused kernel.
"""

from collections.abc import Sequence

import numpy as np

from gradfuzz.oracle import functions as fn
from gradfuzz.oracle.approx import STEP, Approx, Number
from gradfuzz.oracle.elementary import distributed
from gradfuzz.oracle.rules.table import rule


def _row_axes(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(range(-len(shape), 0))


def _standardised(x: Approx, mean: Approx, rstd: Approx) -> Approx:
    """(x - mean) * rstd, which kernels also compute as x * rstd - mean * rstd."""
    result = (x - mean) * rstd
    products = (np.abs(x.value) + np.abs(mean.value)) * rstd.value
    return Approx(result.value, result.errors + np.where(np.isfinite(products), products, 0) * STEP)


@rule("native_layer_norm")
def _layer_norm(
    x: Approx, shape: Sequence[int], weight: Approx | None, bias: Approx | None, eps: Number
) -> tuple[Approx, Approx, Approx]:
    mean = x.mean(_row_axes(shape), keepdims=True, running=True)
    centred = x - mean
    variance = (centred * centred).mean(_row_axes(shape), keepdims=True)
    rstd = 1 / fn.sqrt(variance + eps)
    result = _standardised(x, mean, rstd)
    result = result if weight is None else result * weight
    return distributed(result if bias is None else result + bias), mean, rstd


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    grad: Approx,
    x: Approx,
    shape: Sequence[int],
    mean: Approx,
    rstd: Approx,
    weight: Approx | None,
    bias: Approx | None,
    wanted: Sequence[bool],
) -> tuple[Approx | None, ...]:
    def row_mean(terms: Approx) -> Approx:
        return terms.mean(_row_axes(shape), keepdims=True)

    def over_rows(terms: Approx) -> Approx:
        return terms.reshape((-1, *shape) if terms.value.size else (0, *shape)).sum(0)

    standard = _standardised(x, mean, rstd)
    scaled = grad if weight is None else grad * weight
    slopes = (scaled - row_mean(scaled) - standard * row_mean(scaled * standard)) * rstd
    return (
        distributed(slopes) if wanted[0] else None,
        distributed(over_rows(grad * standard)) if wanted[1] else None,
        over_rows(grad) if wanted[2] else None,
    )
