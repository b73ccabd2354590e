"""Arithmetic, comparisons and reductions: what PyTorch's decompositions come down to."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from gradfuzz.model.dtypes import FLOAT_INFO, Array
from gradfuzz.model.pytorch import torch
from gradfuzz.oracle import branches, choices, mode
from gradfuzz.oracle import functions as fn
from gradfuzz.oracle.approx import STEP, Approx, Number, compare, lift, one_more_step, stored
from gradfuzz.oracle.elementary import exp, maximum, minimum, monotone, sign, where
from gradfuzz.oracle.movement import on_arrays
from gradfuzz.oracle.rules.table import EXACT, PLAIN, Like, rule

Dims = int | Sequence[int] | None

# Up to here, fp32 holds every whole number.
_LARGEST_WHOLE = 2**24

for _function in (exp, fn.log, fn.log1p, fn.expm1, fn.sqrt, fn.tanh, fn.erf, fn.sigmoid):
    rule(_function.__name__)(_function)
for _name, _test in {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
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


@rule("eq")
def _eq(a: Number, b: Number) -> Array:
    """The gradient of a maximum goes where the input equals it. Rounding cannot part an element
    from its own copy, so that is in doubt only where another element comes close."""
    a, b = lift(a), lift(b)
    result = compare(np.equal, a, b)
    if a.error is None or b.error is None or a.value.size == b.value.size:
        return result
    smaller = min(a, b, key=lambda x: x.value.size).shape
    sizes = (1,) * (result.ndim - len(smaller)) + smaller
    reduced = tuple(axis for axis, size in enumerate(sizes) if size == 1)
    is_alone = choices.may_be_equal(a, b).sum(reduced, keepdims=True) == 1
    return np.asarray(result | (is_alone & (a.value == b.value) & (a.error * b.error > 0)))


def _as_stored(x: Approx, dtype: str) -> Approx:
    """A step that PyTorch's kernel holds in its storage dtype, and not in fp32."""
    if dtype == "float32" or mode.current.get().fused:
        return x
    x, largest = stored(x, dtype, PLAIN)[0], FLOAT_INFO[dtype].largest
    overflows = np.isfinite(x.value) & (np.abs(x.value) + x.errors > largest)
    return Approx(x.value, np.where(overflows, np.inf, x.errors))


def _scaled(x: Number, alpha: Number, like: Like) -> Approx:
    return lift(x) * alpha if alpha in (1, -1) else _as_stored(lift(x) * alpha, like.dtype)


@rule("add", roundings=PLAIN, wants_tensor=True)
def _add(a: Number, b: Number, alpha: Number = 1, *, like: Like) -> Approx:
    return lift(a) + _scaled(b, alpha, like)


@rule("sub", roundings=PLAIN, wants_tensor=True)
def _sub(a: Number, b: Number, alpha: Number = 1, *, like: Like) -> Approx:
    return lift(a) - _scaled(b, alpha, like)


@rule("rsub", roundings=PLAIN, wants_tensor=True)
def _rsub(a: Number, b: Number, alpha: Number = 1, *, like: Like) -> Approx:
    return _sub(b, a, alpha, like=like)


@rule("div", roundings=PLAIN, wants_tensor=True)
def _div(a: Number, b: Number, rounding_mode: str | None = None, *, like: Like) -> Approx:
    a, b = lift(a), lift(b)
    if rounding_mode is not None:
        # PyTorch's kernels store the quotient before they make it whole.
        whole = np.floor if rounding_mode == "floor" else np.trunc
        return _whole_quotient(a, b, whole, like.dtype)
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
        return _any_power(base, exponent)
    power = float(exponent.value)
    if power == 0:
        return Approx(np.ones(base.shape))
    if power < 0:
        return 1 / _pow(base, -power)
    if power in (1, 2, 3):
        return base if power == 1 else _pow(base, power - 1) * base
    return monotone(lambda value: value**power, abs(base) if power % 2 == 0 else base, steps=3)


def _any_power(base: Approx, exponent: Approx) -> Approx:
    """As exp(exponent * log|base|), but for the signs and the zeros, which kernels treat apart."""
    value = np.asarray(np.power(base.value, exponent.value))
    error = exp(fn.log(abs(base)) * exponent).errors
    has_whole_nearby = np.abs(exponent.value - np.rint(exponent.value)) <= exponent.errors
    may_be_negative = base.value < base.errors
    # A power of a negative number is NaN unless the exponent is whole.
    in_doubt = may_be_negative & (np.isnan(value) == has_whole_nearby)
    in_doubt &= (exponent.errors > 0) | (np.abs(base.value) <= base.errors)
    is_one = (exponent.value == 0) & (exponent.errors == 0)
    is_nan = np.isnan(value) & np.isfinite(base.errors + exponent.errors)
    return Approx(
        value, np.where(is_one, 0, np.where(in_doubt, np.inf, np.where(is_nan, 0, error)))
    )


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


@rule("round", roundings=EXACT, wants_tensor=True)
def _round(x: Approx, decimals: int = 0, *, like: Like) -> Approx:
    if not decimals:
        return _stepped(np.rint, x, 0.5)
    scale = 10.0**decimals
    return _as_stored(_stepped(np.rint, x * scale, 0.5) / scale, like.dtype)


def _whole_quotient(
    a: Approx, b: Approx, whole: Callable[[Array], Array], dtype: str = "float32"
) -> Approx:
    """Of exact numbers that divide without a rest, it must be exact: 6 // 3 is never 1."""
    quotient = _as_stored(a / b, dtype)
    divides = (a.errors + b.errors == 0) & (np.fmod(a.value, b.value) == 0)
    divides &= np.abs(quotient.value) <= _LARGEST_WHOLE
    # Next to an infinite divisor, the floor goes by the signs alone.
    error = np.where(divides, 0, np.where(np.isinf(b.value), np.inf, quotient.errors))
    return _stepped(whole, Approx(quotient.value, error))


def _rest(whole: Callable[[Array], Array], a: Number, b: Number) -> Approx:
    a, b = lift(a), lift(b)
    return a - _whole_quotient(a, b, whole) * b


rule("floor_divide", roundings=PLAIN, wants_tensor=True)(partial(_div, rounding_mode="floor"))
rule("remainder", roundings=PLAIN)(partial(_rest, np.floor))
rule("fmod", roundings=PLAIN)(partial(_rest, np.trunc))


@rule("signbit")
def _signbit(x: Approx) -> Array:
    is_plain = (x.errors == 0) | np.isnan(x.value)
    return np.where(is_plain, np.signbit(x.value), compare(np.less, x, 0, either_at_nan=False))


@rule("copysign", roundings=EXACT)
def _copysign(x: Number, other: Number) -> Approx:
    x, other = lift(x), lift(other)
    result = where(_signbit(other), -abs(x), abs(x))
    # Casts and copies need not keep the sign of a NaN.
    return Approx(result.value, np.where(np.isnan(other.value), np.inf, result.errors))


def _ignoring_nan(pick: Callable[[Approx, Approx], Approx], a: Approx, b: Approx) -> Approx:
    return pick(where(_is_nan(a), b, a), where(_is_nan(b), a, b))


def _is_nan(x: Approx) -> Array:
    return np.asarray(np.isnan(x.value) & np.isfinite(x.errors))


rule("fmax", roundings=EXACT)(partial(_ignoring_nan, maximum))
rule("fmin", roundings=EXACT)(partial(_ignoring_nan, minimum))


@rule("angle")
def _angle(x: Approx) -> Approx:
    return where(np.isnan(x.value), x, where(x < 0, np.pi, 0))


@rule("hypot")
def _hypot(a: Approx, b: Approx) -> Approx:
    value = np.asarray(np.hypot(a.value, b.value))
    rounding = np.where(np.isfinite(value), STEP * value, 0)
    return one_more_step(Approx(value, a.errors + b.errors + rounding))


@rule("atan2")
def _atan2(y: Approx, x: Approx) -> Approx:
    value, shift = np.arctan2(y.value, x.value), y.errors + x.errors
    turn = np.where(shift == 0, 0, shift / np.maximum(np.hypot(y.value, x.value) - shift, 0))
    # The angle jumps from pi to -pi where y changes its sign to the left of the origin.
    at_cut = (x.value < 0) & (y.errors > 0) & (np.abs(y.value) <= y.errors)
    rounding = np.nan_to_num(2 * STEP * np.abs(value))
    return one_more_step(Approx(value, np.where(at_cut, np.inf, turn + rounding)))


@rule("fill", roundings=EXACT)
def _fill(x: Approx, value: Number) -> Approx:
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
    return squares / maximum(count, 0), mean.reshape(squares.shape)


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
