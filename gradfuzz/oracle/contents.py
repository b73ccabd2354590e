"""What a tracked tensor holds. A view holds nothing itself, so it sees every write to its base."""

from typing import NamedTuple

import numpy as np

from gradfuzz.model.dtypes import FLOAT_INFO, Array
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.oracle import mode
from gradfuzz.oracle.approx import Approx, PartOfSum, stored
from gradfuzz.oracle.rules.table import EXACT, FUSED

_NAMES = {getattr(torch, name): name for name in FLOAT_INFO}


class Layout(NamedTuple):
    """Which elements of a row-major array a view shows."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def cut(self, flat: Array) -> Array:
        if 0 in self.shape:
            return np.zeros(self.shape, flat.dtype)
        size = flat.itemsize
        strides = [stride * size for stride in self.strides]
        return np.ndarray(self.shape, flat.dtype, flat.data, self.offset * size, strides)


class Contents:
    """The elements of a tensor that is no view, shared with its detached aliases."""

    __slots__ = ("_flat", "onward", "result")

    def __init__(self, result: Approx, onward: Approx) -> None:
        self.result = result
        # What later ops get. Where `result` overflows its dtype, nothing is known of that.
        self.onward = onward
        self._flat: Approx | None = None

    @property
    def flat(self) -> Approx:
        """In row-major order. It is the same object until the next write."""
        if self._flat is None:
            self._flat = self.onward.moved(np.ravel)
        return self._flat

    def write(self, new: "Contents") -> None:
        self.result, self.onward, self._flat = new.result, new.onward, None


class View:
    """Some elements of `whole`, which is itself a view only if no strides could say which."""

    __slots__ = ("_cut", "_cut_from", "layout", "whole")

    def __init__(self, whole: "Contents | View", layout: Layout) -> None:
        self.whole, self.layout = whole, layout
        self._cut_from = whole.flat
        self._cut = self._new_cut()

    @property
    def onward(self) -> Approx:
        return self._current().onward

    @property
    def result(self) -> Approx:
        return self._current().result

    @property
    def flat(self) -> Approx:
        return self._current().flat

    def write(self, new: Contents) -> None:
        def spliced(around: Array, part: Array) -> Array:
            # A copy, since results that were worked out earlier may share the array.
            flat = around.copy()
            self.layout.cut(flat)[...] = part
            return flat.reshape(self.whole.onward.shape)

        def whole_with(part: Approx) -> Approx:
            is_exact = old.error is None and part.error is None
            error = None if is_exact else spliced(old.errors, part.errors)
            return Approx(spliced(old.value, part.value), error)

        old = self.whole.flat
        result = whole_with(new.result)
        onward = result if new.onward is new.result else whole_with(new.onward)
        self.whole.write(Contents(result, onward))

    def _current(self) -> Contents:
        if self._cut_from is not self.whole.flat:
            self._cut_from = self.whole.flat
            self._cut = self._new_cut()
        return self._cut

    def _new_cut(self) -> Contents:
        x = self._cut_from.moved(self.layout.cut)
        return Contents(x, x)


def storage_name(dtype: torch.dtype) -> str:
    """float64 counts as fp32, as it does on a device that has none."""
    return _NAMES.get(dtype, "float32")


def held(x: Approx, dtype: torch.dtype, roundings: int = FUSED) -> Contents:
    """`x` as the result of a kernel that writes `dtype`."""
    name = storage_name(dtype)
    if name == "float32" or roundings == EXACT:
        return Contents(x, x)
    how = mode.current.get()
    if rounding := how.each_step or how.each_result:
        x = rounding(x)
        return Contents(x, x)
    times = x.times if type(x) is PartOfSum else 1
    x, peak = stored(x, name, roundings)
    if peak * times <= FLOAT_INFO[name].largest:
        return Contents(x, x)
    reach = (np.abs(x.value) + x.errors) * times
    overflows = np.isfinite(x.value) & (reach > FLOAT_INFO[name].largest)
    return Contents(x, Approx(x.value, np.where(overflows, np.inf, x.errors)))
