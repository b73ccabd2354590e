"""A small map of where a result's wrong elements lie."""

import numpy as np

from gradfuzz.model.dtypes import Array
from gradfuzz.store.summary import Picture

_MOST_ROWS, _MOST_COLUMNS = 64, 128


def picture_of(wrong: Array) -> Picture:
    grid = wrong.reshape(-1, wrong.shape[-1] if wrong.ndim else 1)
    block = _block(grid.shape[0], _MOST_ROWS), _block(grid.shape[1], _MOST_COLUMNS)
    for axis, size in enumerate(block):
        grid = np.logical_or.reduceat(grid, np.arange(0, grid.shape[axis], size), axis)
    rows = ["".join("#" if is_wrong else "." for is_wrong in row) for row in grid]
    return Picture(shape=list(wrong.shape), block=block, rows=rows)


def _block(size: int, most: int) -> int:
    """A power of two, so that tile edges fall between blocks."""
    block = 1
    while block * most < size:
        block *= 2
    return block
