"""Ascend's storage formats: which ranks they take and how much they pad."""

from math import prod

NO_CAST = -1
BASE = 0
PRIVATE = (3, 4, 29)
ALL = (NO_CAST, BASE, *PRIVATE)
NAMES = {BASE: "NCHW", 3: "NC1HWC0", 4: "FRACTAL_Z", 29: "FRACTAL_NZ"}

# NCHW, NHWC, ND, NCDHW and NCL: labels for the same plain, strided memory.
_BASE_LABELS = frozenset({NO_CAST, 0, 1, 2, 30, 47})
_TILE = 16


def canonical(format: int) -> int:
    """`BASE` for every label of plain memory, else the format itself."""
    return BASE if format in _BASE_LABELS else format


def takes_rank(format: int, rank: int) -> bool:
    if format in (3, 4):
        return 1 <= rank <= 4
    return rank >= 2 if format == 29 else True


def stored_elements(shape: tuple[int, ...], format: int) -> int:
    """The size of a tensor's storage, padding included."""
    if format == 29:
        return prod(shape[:-2]) * _padded(shape[-2]) * _padded(shape[-1])
    if format in (3, 4):
        batch, channels, *rest = shape if len(shape) == 4 else (1, *shape)
        return (_padded(batch) if format == 4 else batch) * _padded(channels) * prod(rest)
    return prod(shape)


def _padded(size: int) -> int:
    return -(-size // _TILE) * _TILE
