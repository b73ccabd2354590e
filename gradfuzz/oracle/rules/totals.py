"""Running totals, products of many factors, reductions that scatter, and counts."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradfuzz.model.dtypes import FLOAT_INFO, Array
from gradfuzz.model.pytorch import torch
from gradfuzz.oracle import mode
from gradfuzz.oracle.approx import STEP, Approx, one_more_step
from gradfuzz.oracle.movement import on_arrays
from gradfuzz.oracle.rules.table import Like, rule
from gradfuzz.oracle.summation import running_total_error, summation_error

_FP32 = FLOAT_INFO["float32"]


@rule("cumsum")
def _cumsum(x: Approx, dim: int, dtype: Any = None) -> Approx:
    if not x.shape:
        return x
    sizes = np.abs(x.value)
    magnitude = np.cumsum(np.where(np.isfinite(sizes), sizes, 0), dim)
    terms = np.cumsum(sizes + x.errors != 0, dim)
    error = np.cumsum(x.errors, dim) + magnitude * summation_error(terms)
    error = np.where(magnitude <= _FP32.largest, error, np.inf)
    return one_more_step(Approx(np.cumsum(x.value, dim), error))


@rule("logcumsumexp", "_logcumsumexp")
def _logcumsumexp(x: Approx, dim: int) -> Approx:
    """A chain of `log_add_exp`. Each link errs by its own size, and the later ones damp that."""
    if not (x.shape and x.value.size):
        return x
    value = np.logaddexp.accumulate(x.value, dim)
    finite = np.isfinite(value)
    link = np.where(finite, STEP * (np.abs(value) + 2), 0)
    weighted = np.logaddexp.accumulate(np.where(finite, value + np.log(link), -np.inf), dim)
    rounding = np.where(finite, np.exp(weighted - value), 0)
    # A term counts by its share of the total.
    highest = np.logaddexp.accumulate(x.value + x.errors, dim)
    carried = np.where(finite, highest - value, np.maximum.accumulate(x.errors, dim))
    return one_more_step(Approx(value, carried + rounding))


def _multiplied(
    product: Callable[[Callable[[Approx], Array]], Array], dtype: str = "float32"
) -> Approx:
    """A product of many factors in any order, with each partial product stored as `dtype`.

    `product` multiplies the given part of each factor.
    """
    info = _FP32 if mode.current.get().fused else FLOAT_INFO[dtype]
    value = product(lambda x: x.value)
    # An exact zero keeps the product zero.
    highest = product(lambda x: (np.abs(x.value) + x.errors) * (1 + max(STEP, info.roundoff)))
    # The largest partial product, and so the most that a later factor can make of an underflow.
    growth = product(lambda x: np.maximum(np.abs(x.value) + x.errors, 1))
    error = highest - np.abs(value) + np.minimum(highest, growth * info.underflow)
    return one_more_step(Approx(value, np.where(growth <= info.largest, error, np.inf)))


@rule("prod")
def _prod(x: Approx, dim: int | None = None, keepdim: bool = False, dtype: Any = None) -> Approx:
    axis: Any = dim if x.shape else None
    return _multiplied(lambda part: np.asarray(np.prod(part(x), axis, keepdims=keepdim)))


@rule("cumprod")
def _cumprod(x: Approx, dim: int, dtype: Any = None) -> Approx:
    if not x.shape:
        return x
    result = _multiplied(lambda part: np.cumprod(part(x), dim))
    # prod's gradient comes from here, but kernels divide the whole product by each factor instead.
    finite = np.isfinite(x.value).all(dim, keepdims=True)
    return Approx(result.value, np.where(finite, result.errors, np.inf))


@rule("scatter_reduce", wants_tensor=True)
def _scatter_reduce(
    x: Approx,
    dim: int,
    index: Array,
    source: Approx,
    reduce: str,
    include_self: bool = True,
    *,
    like: Like,
) -> Approx:
    def carry(part: Callable[[Approx], Array], how: str = reduce) -> Any:
        operands: Sequence[Any] = (part(x), dim, index, part(source), how)
        return on_arrays(torch.scatter_reduce, *operands, include_self=include_self)

    if reduce == "prod":
        return _multiplied(carry, like.dtype)
    value = carry(lambda a: a.value)
    if reduce in ("amax", "amin"):
        exact = x.error is None and source.error is None
        return Approx(value, None if exact else carry(lambda a: a.errors, "amax"))
    terms = carry(lambda a: np.ones(a.shape), "sum")
    magnitude = carry(lambda a: np.abs(a.value), "sum")
    inherited = carry(lambda a: a.errors, "sum")
    error = inherited + running_total_error(magnitude, inherited, terms, like.dtype)
    return one_more_step(Approx(value, error / terms if reduce == "mean" else error))


@rule("histc", exact_options=True)
def _histc(x: Approx, bins: int = 100, min: float = 0, max: float = 0) -> Approx:
    """Models count the tokens of each expert with it."""
    if x.errors.any() or not np.isfinite(x.value).all():
        raise NotImplementedError("of Inf, NaN or values that have been rounded")
    if min == max and x.value.size:
        min, max = float(x.value.min()), float(x.value.max())
    if min < max:
        places = (x.value - min) * bins / (max - min)
        edges = np.rint(places)
        reach = 4 * STEP * bins * (np.abs(x.value) + abs(min)) / (max - min)
        # On an edge, the place is exact if the width of a bin is a power of two.
        is_exact = (places == edges) & (np.frexp((max - min) / bins)[0] == 0.5)
        if ((np.abs(places - edges) <= reach) & (edges > 0) & (edges < bins) & ~is_exact).any():
            raise NotImplementedError("of a value that rounding may move to the next bin")
    return Approx(on_arrays(torch.histc, x.value, bins, min, max))
