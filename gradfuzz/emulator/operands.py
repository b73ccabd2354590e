"""A tensor as the host describes it. All access to device memory goes through here."""

import ctypes
import math
from collections.abc import Sequence

import numpy as np

from gradfuzz.emulator import dtypes, layouts
from gradfuzz.emulator.dtypes import Array
from gradfuzz.emulator.errors import InconsistentCall, require

# One ctypes type for every buffer, as ctypes builds and keeps a new type for each length.
_Memory = ctypes.c_char * (1 << 48)


class Operand:
    """An aclnn tensor (which has strides) or an aclop desc with its buffer (which is dense)."""

    def __init__(
        self,
        handle: int,
        dtype_code: int,
        format: int,
        shape: Sequence[int],
        storage_shape: Sequence[int],
        address: int,
        capacity: int,
        strides: Sequence[int] | None = None,
        offset: int = 0,
    ) -> None:
        self.handle = handle
        self.dtype_code = dtype_code
        self.format = format
        self.shape = tuple(shape)
        self.storage_shape = tuple(storage_shape)
        # Set on an output whose chip turns an overflow into the largest finite value.
        self.saturates = False
        self._address = address
        self._capacity = capacity
        self._strides = strides
        self._offset = offset

    @property
    def dtype(self) -> dtypes.Dtype:
        return dtypes.from_code(self.dtype_code)

    def read(self) -> Array:
        """The logical values; read-only, as they may be the device's own memory."""
        values = dtypes.decode(self.elements(), self.dtype)
        values.flags.writeable = False
        return values

    def write(self, values: Array) -> None:
        self.store(dtypes.encode(values, self.dtype))

    def elements(self) -> Array:
        """The stored elements, unconverted, in their logical shape."""
        if self.format in layouts.BASE_FORMATS:
            return self.window(self.shape, self._strides, self._offset)
        return self._tiling().unpack(self.window(self.storage_shape)).reshape(self.shape)

    def store(self, elements: Array) -> None:
        """Write elements that already have this operand's dtype."""
        if elements.shape != self.shape:
            # CANN and the host disagree harmlessly about unit dims, such as () against (1,).
            if _without_unit_dims(elements.shape) != _without_unit_dims(self.shape):
                raise InconsistentCall(
                    f"the result has shape {elements.shape} but the output has {self.shape}"
                )
            elements = elements.reshape(self.shape)
        if self.format in layouts.BASE_FORMATS:
            self.window(self.shape, self._strides, self._offset)[...] = elements
        else:
            self._tiling().pack(elements, self.window(self.storage_shape))

    def window(
        self, shape: Sequence[int], strides: Sequence[int] | None = None, offset: int = 0
    ) -> Array:
        """A writable view of the buffer, checked to lie inside it. Units are elements."""
        stored_as = self.dtype.stored_as
        itemsize = stored_as.itemsize
        require(min(shape, default=0) >= 0, "a size is negative")
        if 0 in shape:
            return np.empty(shape, stored_as)
        if strides is None:
            span, byte_strides = math.prod(shape), None
        else:
            require(len(strides) == len(shape), "sizes and strides differ in number")
            require(min(strides, default=0) >= 0, "a stride is negative")
            span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
            byte_strides = [step * itemsize for step in strides]
        available = min(self._capacity // itemsize, math.prod(self.storage_shape))
        if offset < 0 or offset + span > available:
            raise InconsistentCall(
                f"elements {offset} to {offset + span} lie outside a buffer of {available}"
            )
        memory = _Memory.from_address(self._address)
        return np.ndarray(shape, stored_as, memoryview(memory), offset * itemsize, byte_strides)

    def _tiling(self) -> layouts.Tiling:
        tiling = layouts.tiling(self.format, self.shape, self.dtype.stored_as.itemsize)
        if tiling.storage_shape != self.storage_shape:
            raise InconsistentCall(
                f"storage shape {self.storage_shape} contradicts shape {self.shape} "
                f"in format {self.format}"
            )
        return tiling


def _without_unit_dims(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
