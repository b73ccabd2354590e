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
_ALWAYS_AFFORDABLE, _MOST_PADDED = 2**21, 2**25
# No larger tensor is drawn by chance. One that is asked for is limited by the memory that there is.
_LARGEST_DRAWN = 2**22 + 2**20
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


def tiled_axes(format: int, rank: int) -> tuple[int, ...]:
    """The axes that `format` cuts into tiles, counted from the end."""
    if format not in PRIVATE or not takes_rank(format, rank):
        return ()
    if format == 29:
        return (-2, -1)
    # With fewer than four axes, the first is the channels.
    return (-rank,) if rank < 4 else (-3,) if format == 3 else (-4, -3)


def storage_budget(elements: int) -> int:
    """The most storage to spend on a tensor. Padding and steps can multiply it by hundreds."""
    if elements > _LARGEST_DRAWN:
        return (TILE + 1) * elements
    modest = min(max(_ALWAYS_AFFORDABLE, (TILE + 1) * elements), _MOST_PADDED)
    return max(modest, 3 * elements)


def can_hold(format: int, shape: tuple[int, ...]) -> bool:
    """Whether a tensor can take `format`, by its rank and by the memory that padding costs."""
    if not takes_rank(format, len(shape)):
        return False
    return stored_elements(shape, format) <= storage_budget(prod(shape))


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
