"""Descriptions of tensor arguments: a shape, and which values are valid."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from gradfuzz.model.dtypes import FLOATS, INTEGERS, parse_dtype
from gradfuzz.model.errors import UsageError

if TYPE_CHECKING:
    from gradfuzz.model.recipes import Pooling

_RANGES = {name: (np.iinfo(name).min, np.iinfo(name).max) for name in INTEGERS if name != "bool"}
_RANGES["bool"] = (0, 1)


@dataclass(frozen=True)
class TensorSpec:
    """A tensor argument that has no values yet. Build one with `tensor` or `labels`."""

    shape: tuple[int, ...]
    # None follows the case's dtype.
    dtype: str | None = None
    low: float | None = None
    high: float | None = None
    choices: tuple[float, ...] = ()
    kinks: tuple[float, ...] = ()
    finite: bool = False
    differentiable: bool = True
    # A level below which the op gives only zeros. Values then lie around it, or above.
    cutoff: float | None = None
    pooling: "Pooling | None" = None
    # Values that are known to be valid together, where a constant may not be: a matrix to invert.
    example: tuple[float, ...] = field(default=(), compare=False, repr=False)

    @property
    def is_float(self) -> bool:
        return self.dtype not in INTEGERS

    def admits(self, value: float) -> bool:
        if self.choices:
            return value in self.choices
        if not self.is_float and (value in self.kinks or value % 1 != 0):
            return value in self.kinks
        if value - value != 0:
            return not self.finite
        return (self.low is None or value >= self.low) and (self.high is None or value <= self.high)

    def can_take(self, other: "TensorSpec") -> bool:
        """Whether any tensor made for `other` would do here too."""
        return self.is_float and self == replace(other, kinks=self.kinks, cutoff=self.cutoff)


def tensor(
    shape: Iterable[int],
    *,
    low: float | None = None,
    high: float | None = None,
    choices: Iterable[float] = (),
    kinks: Iterable[float] = (),
    finite: bool = False,
    differentiable: bool = True,
    dtype: object = None,
) -> TensorSpec:
    """A float argument.

    Args:
        low, high: inclusive limits on its values. A limit implies `finite`.
        choices: the only values it may hold.
        kinks: values worth hitting exactly, beyond zero and the call's float options.
        finite: never Inf or NaN.
        differentiable: whether its gradient is checked.
        dtype: a fixed dtype, where it does not follow the case's.
    """
    name = None if dtype is None else parse_dtype(dtype)
    if name not in (None, *FLOATS):
        raise UsageError(f"tensor(dtype={dtype!r}): use one of {FLOATS}, or labels() for integers")
    if low is not None and high is not None and low > high:
        raise UsageError(f"tensor(low={low}, high={high}): low must not be above high")
    finite = finite or low is not None or high is not None
    return TensorSpec(
        as_shape(shape), name, low, high, tuple(choices), tuple(kinks), finite, differentiable
    )


def labels(
    shape: Iterable[int], *, classes: int, also: Iterable[int] = (), dtype: object = "int64"
) -> TensorSpec:
    """An integer or bool argument with values in `range(classes)`, and sometimes from `also`."""
    if (name := parse_dtype(dtype)) not in INTEGERS:
        raise UsageError(f"labels(dtype={dtype!r}): use one of {INTEGERS}")
    if classes < 1:
        raise UsageError(
            f"labels(classes={classes}): there must be a class; try shapes(min_size=1)"
        )
    also = tuple(also)
    if unfit := [value for value in (classes - 1, *also) if not holds(name, value)]:
        raise UsageError(f"labels(dtype={dtype!r}) cannot hold {unfit[0]}: use a wider dtype")
    return TensorSpec(as_shape(shape), name, 0, classes - 1, (), also, True, False)


def holds(integer_dtype: str, value: int) -> bool:
    low, high = _RANGES[integer_dtype]
    return low <= value <= high


def as_shape(shape: Iterable[int]) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, Iterable) else (None,)
    if not all(isinstance(size, int) and size >= 0 for size in sizes):
        raise UsageError(f"{shape!r} is not a shape: give a tuple of sizes, as draw(shapes()) does")
    return tuple(size for size in sizes if size is not None)
