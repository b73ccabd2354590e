"""Descriptions of tensor arguments: a shape, and which values are valid."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gradfuzz.model.dtypes import FLOATS, INTEGERS, dtype_name
from gradfuzz.model.errors import UsageError

if TYPE_CHECKING:
    from gradfuzz.model.recipes import Pooling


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
    name = None if dtype is None else dtype_name(dtype)
    if name not in (None, *FLOATS):
        raise UsageError(f"tensor(dtype={dtype!r}): use one of {FLOATS}, or labels() for integers")
    if low is not None and high is not None and low > high:
        raise UsageError(f"tensor(low={low}, high={high}): low must not be above high")
    finite = finite or low is not None or high is not None
    return TensorSpec(
        _sizes(shape), name, low, high, tuple(choices), tuple(kinks), finite, differentiable
    )


def labels(
    shape: Iterable[int], *, classes: int, also: Iterable[int] = (), dtype: object = "int64"
) -> TensorSpec:
    """An integer or bool argument with values in `range(classes)`, and sometimes from `also`."""
    if dtype_name(dtype) not in INTEGERS:
        raise UsageError(f"labels(dtype={dtype!r}): use one of {INTEGERS}")
    if classes < 1:
        raise UsageError(
            f"labels(classes={classes}): there must be a class; try shapes(min_size=1)"
        )
    return TensorSpec(
        _sizes(shape), dtype_name(dtype), 0, classes - 1, (), tuple(also), True, False
    )


def _sizes(shape: Iterable[int]) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, Iterable) else (None,)
    if not all(isinstance(size, int) and size >= 0 for size in sizes):
        raise UsageError(f"{shape!r} is not a shape: give a tuple of sizes, as draw(shapes()) does")
    return tuple(size for size in sizes if size is not None)
