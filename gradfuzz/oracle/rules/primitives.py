"""Arithmetic, comparisons and reductions: what PyTorch's decompositions come down to."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from gradfuzz.model.dtypes import Array
from gradfuzz.model.pytorch import torch
from gradfuzz.oracle import branches
from gradfuzz.oracle import functions as fn
from gradfuzz.oracle.approx import STEP, Approx, Number, compare, lift, one_more_step
from gradfuzz.oracle.elementary import exp, maximum, minimum, monotone, sign, where
from gradfuzz.oracle.movement import on_arrays
from gradfuzz.oracle.rules.table import EXACT, PLAIN, rule
from gradfuzz.oracle.summation import summation_error

Dims = int | Sequence[int] | None

for _function in (exp, fn.log, fn.log1p, fn.expm1, fn.sqrt, fn.tanh, fn.erf, fn.sigmoid):
    rule(_function.__name__)(_function)
for _name, _test in {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}.items():
    rule(_name)(partial(compare, _test))
rule("abs", roundings=EXACT)(abs)
rule("neg", roundings=EXACT)(Approx.__neg__)
rule("sign", "sgn", roundings=EXACT)(sign)
rule("maximum", "clamp_min", roundings=EXACT)(maximum)
rule("minimum", "clamp_max", roundings=EXACT)(minimum)
rule("isnan")(lambda x: np.isnan(x.value))
rule("isinf")(lambda x: np.isinf(x.value))
rule("reciprocal")(lambda x: 1 / x)
rule("rsqrt")(lambda x: 1 / fn.sqrt(x))
rule("mul", roundings=PLAIN)(lambda a, b: lift(a) * b)
rule("cosh")(lambda x: monotone(np.cosh, abs(x), steps=3))
rule("sinh")(lambda x: monotone(np.sinh, x, steps=3))
rule("atan")(lambda x: monotone(np.arctan, x, steps=2))
rule("log2")(lambda x: monotone(np.log2, x))
rule("exp2")(lambda x: monotone(np.exp2, x))


@rule("add", roundings=PLAIN)
def _add(a: Number, b: Number, alpha: Number = 1) -> Approx:
    return lift(a) + lift(b) * alpha


@rule("sub", roundings=PLAIN)
def _sub(a: Number, b: Number, alpha: Number = 1) -> Approx:
    return lift(a) - lift(b) * alpha


@rule("rsub", roundings=PLAIN)
def _rsub(a: Number, b: Number, alpha: Number = 1) -> Approx:
    return _sub(b, a, alpha)


@rule("div", roundings=PLAIN)
def _div(a: Number, b: Number, rounding_mode: str | None = None) -> Approx:
    if rounding_mode is not None:
        raise NotImplementedError(f"with rounding_mode={rounding_mode!r}")
    a, b = lift(a), lift(b)
    quotient = a / b
    # 0 / 0 is how derivative formulas meet a removable singularity, which a kernel may remove.
    if b.value.all():
        return quotient
    return Approx(
        quotient.value, np.where((a.value == 0) & (b.value == 0), np.inf, quotient.errors)
    )


@rule("pow")
def _pow(base: Number, exponent: Number) -> Approx:
    base, exponent = lift(base), lift(exponent)
    if exponent.shape or exponent.error is not None:
        return exp(fn.log(base) * exponent)
    power = float(exponent.value)
    if power == 0:
        return Approx(np.ones(base.shape))
    if power < 0:
        return 1 / _pow(base, -power)
    if power in (1, 2, 3):
        return base if power == 1 else _pow(base, power - 1) * base
    return monotone(lambda value: value**power, abs(base) if power % 2 == 0 else base, steps=3)


@rule("sin")
def _sin(x: Approx) -> Approx:
    value = np.sin(x.value)
    return Approx(value, x.errors + 2 * STEP * np.abs(value))


@rule("cos")
def _cos(x: Approx) -> Approx:
    value = np.cos(x.value)
    return Approx(value, x.errors + 2 * STEP * np.abs(value))


@rule("clamp", roundings=EXACT)
def clamp(x: Approx, min: Number | None = None, max: Number | None = None) -> Approx:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


@rule("where", roundings=EXACT)
def _where(condition: Array, a: Number, b: Number) -> Approx:
    if lift(b).shape:
        return _masked_fill(lift(b), condition, a)
    return _masked_fill(lift(a), ~condition.astype(bool), b)


@rule("masked_fill", roundings=EXACT)
def _masked_fill(x: Approx, mask: Array, value: Number) -> Approx:
    """A kernel may apply a mask of -Inf by adding it. It then hides no NaN, forward or backward."""
    result, fill, run = where(mask, value, x), lift(value), branches.current.get()
    run.masked |= not fill.shape and bool(fill.value == -np.inf)
    if not run.masked or fill.shape:
        return result
    hidden = mask & ~np.isfinite(x.errors + np.where(x.value == fill.value, 0, x.value))
    return Approx(result.value, np.where(hidden, np.inf, result.errors)) if hidden.any() else result


def _stepped(exact: Callable[[Array], Array], x: Approx, offset: float = 0) -> Approx:
    """A function that is constant between its jumps, which are at whole numbers plus `offset`."""
    jump = np.rint(x.value - offset) + offset
    side = sign(Approx(x.value - jump, x.error)).value
    value = np.where(np.isfinite(x.value), exact(jump + side / 4), x.value)
    # An error that reaches over several jumps is no choice between two branches.
    far = ~(x.errors < 0.5)
    return Approx(value, np.where(far, x.errors + 1, 0) if far.any() else None)


floor = rule("floor", roundings=EXACT)(partial(_stepped, np.floor))
rule("ceil", roundings=EXACT)(partial(_stepped, np.ceil))
rule("trunc", roundings=EXACT)(partial(_stepped, np.trunc))


@rule("round", roundings=EXACT)
def _round(x: Approx, decimals: int = 0) -> Approx:
    if decimals:
        raise NotImplementedError("with decimals")
    return _stepped(np.rint, x, 0.5)


@rule("atan2")
def _atan2(y: Approx, x: Approx) -> Approx:
    value, shift = np.arctan2(y.value, x.value), y.errors + x.errors
    turn = np.where(shift == 0, 0, shift / np.maximum(np.hypot(y.value, x.value) - shift, 0))
    # The angle jumps from pi to -pi where y changes its sign to the left of the origin.
    at_cut = (x.value < 0) & (y.errors > 0) & (np.abs(y.value) <= y.errors)
    rounding = np.nan_to_num(2 * STEP * np.abs(value))
    return one_more_step(Approx(value, np.where(at_cut, np.inf, turn + rounding)))


@rule("fill", "copy", roundings=EXACT)
def _fill(x: Approx, value: Number, non_blocking: bool = False) -> Approx:
    return lift(value).expand(x.shape)


@rule("constant_pad_nd", roundings=EXACT)
def _pad(x: Approx, widths: Sequence[int], value: Number = 0) -> Approx:
    def padded(inside: Array, outside: Array) -> Array:
        return on_arrays(torch.constant_pad_nd, np.asarray(inside), widths, float(outside))

    fill = lift(value)
    is_exact = x.error is None and fill.error is None
    error = None if is_exact else padded(x.errors, fill.errors)
    return Approx(padded(x.value, fill.value), error)


@rule("zero", roundings=EXACT)
def _zero(x: Approx) -> Approx:
    return Approx(np.zeros(x.shape))


@rule("xlogy")
def _xlogy(x: Number, y: Number) -> Approx:
    x, y = lift(x), lift(y)
    return where((x.value == 0) & (x.errors == 0) & ~np.isnan(y.value), 0, x * fn.log(y))


@rule("logit")
def _logit(x: Approx, eps: Approx | None = None) -> Approx:
    x = x if eps is None else clamp(x, eps, 1 - eps)
    return fn.log(x / (1 - x))


@rule("logit_backward")
def _logit_backward(grad: Approx, x: Approx, eps: Approx | None = None) -> Approx:
    slopes = grad / (x * (1 - x))
    if eps is not None:
        return where((x >= eps) & (x <= 1 - eps), slopes, 0)
    # At the pole, the kernel takes -0 for 0 and the decomposition does not: Inf of either sign.
    defined = ~np.signbit(x.value) & (x.value <= 1)
    return Approx(np.where(defined, slopes.value, np.nan), slopes.error)


def _axes(dim: Dims) -> tuple[int, ...] | None:
    return (dim,) if isinstance(dim, int) else tuple(dim) if dim else None


@rule("sum", roundings=PLAIN)
def _sum(x: Approx, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Approx:
    return x.sum(_axes(dim), keepdims=keepdim)


@rule("mean")
def _mean(x: Approx, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Approx:
    return x.mean(_axes(dim), keepdims=keepdim)


@rule("var_mean")
def _var_mean(
    x: Approx, dim: Dims = None, correction: Number | None = None, keepdim: bool = False
) -> tuple[Approx, Approx]:
    mean = x.mean(_axes(dim), keepdims=True, running=True)
    squares = _sum(_pow(x - mean, 2), dim, keepdim)
    count = lift(x.value.size // max(mean.value.size, 1)) - (
        1 if correction is None else correction
    )
    return squares / count, mean.reshape(squares.shape)


rule("var")(lambda *args, **kwargs: _var_mean(*args, **kwargs)[0])


@rule("amax", roundings=EXACT)
def _amax(x: Approx, dim: Dims = None, keepdim: bool = False) -> Approx:
    return x.moved(lambda array: np.max(array, _axes(dim) if x.shape else None, keepdims=keepdim))


@rule("amin", roundings=EXACT)
def _amin(x: Approx, dim: Dims = None, keepdim: bool = False) -> Approx:
    return -_amax(-x, dim, keepdim)


@rule("logsumexp")
def _logsumexp(x: Approx, dim: Dims, keepdim: bool = False) -> Approx:
    peak = _amax(x, dim, True).value
    peak = np.where(np.isinf(peak), 0, peak)
    total = exp(x - peak).sum(_axes(dim), keepdims=keepdim)
    return fn.log(total) + peak.reshape(total.shape)


@rule("cumsum")
def _cumsum(x: Approx, dim: int, dtype: Any = None) -> Approx:
    if not x.shape:
        return x
    rounding = np.cumsum(np.abs(x.value), dim) * summation_error(x.shape[dim] + 1)
    return Approx(np.cumsum(x.value, dim), np.cumsum(x.errors, dim) + rounding)
