"""The second, wider bound, which tells lost precision from a wrong answer.

It is the bound of a kernel that follows the textbook formula, such as exp(x) - 1, and rounds every
step to the storage dtype. Long sums still run in fp32, and no step may overflow.
"""

from collections.abc import Callable, Iterable
from functools import partial
from math import prod

import numpy as np

from gradfuzz.model.dtypes import FLOAT_INFO, FloatInfo, rounded
from gradfuzz.oracle import mode
from gradfuzz.oracle.approx import Approx, Number, lift, with_underflow
from gradfuzz.oracle.mode import Mode

# The largest part of a constant that rounding it to a subnormal number may cost.
_MOST_LOST = 1 / 8


def lossy_mode(dtypes: Iterable[str]) -> Mode:
    """For a case with operands of these dtypes. A step may be stored in any of them."""
    narrow = sorted({"float16", "bfloat16"}.intersection(dtypes))
    if not narrow:
        return Mode(lossy=FLOAT_INFO["float32"])
    roundoffs, limits, underflows = zip(*(FLOAT_INFO[name] for name in narrow), strict=True)
    storage = FloatInfo(max(roundoffs), min(limits), max(underflows))
    return Mode(
        each_step=partial(_step, storage), each_constant=partial(_constant, narrow), lossy=storage
    )


def or_textbook(stable: Approx, textbook: Callable[[], Approx]) -> Approx:
    """`stable`, which under the wider bound may also err as the textbook formula does."""
    if mode.current.get().lossy is None:
        return stable
    error = textbook().errors
    return Approx(stable.value, np.maximum(stable.errors, np.where(np.isfinite(error), error, 0)))


def in_any_order(first: Approx, *others: Number) -> Approx:
    """The product of the factors, which under the wider bound a kernel may multiply in any order.

    The order matters where a partial product is subnormal: that costs half a step, which the
    factors above 1 then magnify. It never costs more than the whole product.
    """
    product = first
    for factor in others:
        product = product * factor
    storage = mode.current.get().lossy
    if storage is None:
        return product
    growth = prod(np.maximum(np.abs(lift(factor).value), 1) for factor in (first, *others))
    lost = np.minimum(storage.underflow / 2 * growth, np.abs(product.value))
    partial_products = len(others) - 1
    error = product.errors + np.where(np.isfinite(lost), partial_products * lost, 0)
    return Approx(product.value, error)


def _step(storage: FloatInfo, x: Approx) -> Approx:
    rounding = np.where(np.isfinite(x.value), np.abs(x.value), 0) * storage.roundoff
    # Rounding to the nearest subnormal number costs half a step.
    return Approx(x.value, with_underflow(x.errors + rounding, storage.underflow / 2))


def _constant(dtypes: list[str], x: Approx) -> Approx:
    """It may be subnormal, but a kernel that turns 1/N into 0 is wrong, however large N is."""
    error = np.zeros(x.shape)
    for name in dtypes:
        actual = np.abs(rounded(np.asarray(x.value), name) - x.value)
        error = np.fmax(error, np.minimum(actual, np.abs(x.value) * _MOST_LOST))
    # An exact constant stays so. Otherwise x ** 2.0 would be taken for exp(2 * log(x)).
    return Approx(x.value, x.errors + error) if error.any() else x
