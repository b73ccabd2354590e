"""The private (tiled) storage formats.

Each is the same recipe: pad some logical axes to whole blocks, split those axes into
(block, position in block), and store the resulting axes in another order.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from gradfuzz.emulator.dtypes import Array
from gradfuzz.emulator.errors import NotEmulated, require

Shape = tuple[int, ...]

NC1HWC0 = 3
FRACTAL_Z = 4
FRACTAL_NZ = 29
# NCHW, NHWC, ND, NCDHW and NCL are all labels on plain strided memory.
BASE_FORMATS = frozenset({0, 1, 2, 30, 47})

_BLOCK = 16


@dataclass(frozen=True)
class Tiling:
    """How one logical shape is stored in one private format."""

    shape: Shape  # the logical shape, with unit dims added to suit the format
    padded: Shape
    tiled: Shape  # the axes of `shape` that are split
    split: Shape
    order: Shape  # the axes of `split`, in storage order
    storage_shape: Shape

    def unpack(self, storage: Array) -> Array:
        return self._used(storage).reshape(self._used_shape)[tuple(map(slice, self.shape))]

    def pack(self, elements: Array, storage: Array) -> None:
        padded = elements.reshape(self.shape)
        if self._used_shape != self.shape:
            padded = np.zeros(self._used_shape, elements.dtype)
            padded[tuple(map(slice, self.shape))] = elements.reshape(self.shape)
        if self._used_shape != self.padded:
            # The elements may be a view of this very storage, as in `x.copy_(x)`.
            padded = padded.copy()
            storage[...] = 0
        tiles = self._used(storage)
        tiles[...] = padded.reshape(tiles.shape)

    def _used(self, storage: Array) -> Array:
        """A view in the order of `split`, without the padding of axes shorter than one block."""
        tiles = storage.reshape([self.split[axis] for axis in self.order])
        logical = tiles.transpose([self.order.index(axis) for axis in range(len(self.order))])
        return logical[self._used_part]

    @cached_property
    def _used_part(self) -> tuple[slice, ...]:
        part: list[slice] = []
        for axis, size in enumerate(self.shape):
            within_block = slice(size if size < _BLOCK else None)
            part += [slice(None), within_block] if axis in self.tiled else [slice(None)]
        return tuple(part)

    @cached_property
    def _used_shape(self) -> Shape:
        pairs = zip(self.shape, self.padded, strict=True)
        return tuple(size if size < _BLOCK else padded for size, padded in pairs)


@lru_cache(maxsize=64)
def tiling(storage_format: int, shape: Shape, itemsize: int) -> Tiling:
    if storage_format == NC1HWC0:
        return _nc1hwc0(shape)
    if storage_format == FRACTAL_Z:
        return _fractal_z(shape)
    if storage_format == FRACTAL_NZ:
        return _fractal_nz(shape, itemsize)
    raise NotEmulated(f"format {storage_format}")


def _blocks(size: int, block: int = _BLOCK) -> int:
    return -(-size // block)


def _as_nchw(shape: Shape) -> Shape:
    require(len(shape) <= 4, f"formats 3 and 4 cannot hold shape {shape}")
    return shape if len(shape) == 4 else (1, *shape, 1, 1, 1)[:4]


def _nc1hwc0(shape: Shape) -> Tiling:
    n, c, h, w = _as_nchw(shape)
    c1 = _blocks(c)
    return Tiling(
        shape=(n, c, h, w),
        padded=(n, c1 * _BLOCK, h, w),
        tiled=(1,),
        split=(n, c1, _BLOCK, h, w),
        order=(0, 1, 3, 4, 2),
        storage_shape=(n, c1, h, w, _BLOCK),
    )


def _fractal_z(shape: Shape) -> Tiling:
    n, c, h, w = _as_nchw(shape)
    n1, c1 = _blocks(n), _blocks(c)
    return Tiling(
        shape=(n, c, h, w),
        padded=(n1 * _BLOCK, c1 * _BLOCK, h, w),
        tiled=(0, 1),
        split=(n1, _BLOCK, c1, _BLOCK, h, w),
        order=(2, 4, 5, 0, 1, 3),
        storage_shape=(c1 * h * w, n1, _BLOCK, _BLOCK),
    )


def _fractal_nz(shape: Shape, itemsize: int) -> Tiling:
    *batch, rows, columns = shape if len(shape) >= 2 else (*shape, 1, 1)[:2]
    width = 2 * _BLOCK if itemsize == 1 else _BLOCK
    row_blocks, column_blocks = _blocks(rows), _blocks(columns, width)
    first = len(batch)
    return Tiling(
        shape=(*batch, rows, columns),
        padded=(*batch, row_blocks * _BLOCK, column_blocks * width),
        tiled=(first, first + 1),
        split=(*batch, row_blocks, _BLOCK, column_blocks, width),
        order=(*range(first), first + 2, first, first + 1, first + 3),
        storage_shape=(*batch, column_blocks, row_blocks, _BLOCK, width),
    )
