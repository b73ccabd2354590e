"""Ascend's storage formats: which ranks they take and how much they pad."""

from enum import IntEnum
from math import prod

from gradfuzz.model.errors import UsageError

NO_CAST = -1
BASE = 0
PRIVATE = (3, 4, 29)
ALL = (NO_CAST, BASE, *PRIVATE)
NAMES = {BASE: "NCHW", 3: "NC1HWC0", 4: "FRACTAL_Z", 29: "FRACTAL_NZ"}

# NCHW, NHWC, ND, NCDHW and NCL: labels for the same plain, strided memory.
_BASE_LABELS = frozenset({NO_CAST, 0, 1, 2, 30, 47})
TILE = 16
_SPELLINGS = {
    **{str(format): format for format in ALL},
    **{name: format for format, name in NAMES.items()},
    **dict.fromkeys(["BASE", "ND", "2"], BASE),
    "5HD": 3,
    "FZ": 4,
    "NZ": 29,
}


def parse_format(spelling: object) -> int:
    """The format that a user means by 29, "29", "NZ", "FRACTAL_NZ" and the like."""
    # torch_npu.Format's members are ints that print as names.
    word = str(int(spelling) if isinstance(spelling, IntEnum) else spelling)
    format = _SPELLINGS.get(word.strip().upper().removeprefix("ACL_FORMAT_"))
    if format is None:
        choices = ", ".join(f"{number} ({name})" for number, name in NAMES.items())
        raise UsageError(f"cannot use the format {spelling!r}: choose from {choices}")
    return format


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
    return -(-size // TILE) * TILE
