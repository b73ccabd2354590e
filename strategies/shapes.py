"""Shapes.

Every size is looked up in a sorted table whose repeats set the odds, so a smaller choice always
gives a smaller tensor and Hypothesis shrinks it well.
"""

from collections.abc import Iterable
from contextvars import ContextVar
from functools import cache
from math import ceil, prod
from typing import NamedTuple

from hypothesis import strategies as st

from gradfuzz.model import formats
from gradfuzz.model.case import LARGE
from gradfuzz.model.errors import UsageError
from gradfuzz.strategies.tables import weighted

__all__ = ["ANY_SIZE", "LARGE", "Shape", "Wanted", "shapes", "wanted", "weighted"]

Shape = tuple[int, ...]

MAX_RANK = 8


class Wanted(NamedTuple):
    """What `shapes()` is asked for. An op's strategy need not know, so it is told by context."""

    most_elements: int = 2**30
    # Makes shapes of more elements than this the rule. Smaller ones stay possible, for shrinking.
    above: int = 0
    # Which of the op's draws of `shapes()` is to be that large. The others stay small.
    place: int = 0
    # The private format whose ranks and tiles to aim for.
    format: int = formats.NO_CAST
    # The one shape to give.
    shape: Shape | None = None


ANY_SIZE = Wanted()
wanted: ContextVar[Wanted] = ContextVar("wanted", default=ANY_SIZE)


def _around_powers_of_two(exponents: range, weight: int) -> dict[int, int]:
    odds: dict[int, int] = {}
    for power in (2**exponent for exponent in exponents):
        # One past is where a second tile or pass begins, with the shortest tail.
        odds |= {power - 1: weight, power: weight, power + 1: 2 * weight, power * 3 // 2: weight}
    return odds


_RANK_ODDS = {0: 2, 1: 13, 2: 20, 3: 13, 4: 14, 5: 4, 6: 2, 7: 2, 8: 2}
# Formats 3 and 4 were made for four axes.
_CONVOLUTION_RANK_ODDS = {1: 2, 2: 3, 3: 3, 4: 13}
# A tiling sees rows and a width, and at most a batch and channels before them.
_SPLIT_RANK_ODDS = {0: 1, 1: 3, 2: 36, 3: 14, 4: 14, 5: 2, 6: 1, 7: 1, 8: 1}
# In the order in which they shrink. `_draw_sizes` says what each is.
_KINDS = weighted({"small": 34, "empty": 9, "tiled": 7, "long": 39, "model": 18, "bulky": 6})
_KINDS_FOR_A_FORMAT = weighted(
    {"small": 10, "empty": 6, "tiled": 53, "long": 23, "model": 4, "bulky": 4}
)
_KINDS_FOR_MEDIUM = weighted({"small": 1, "split": 60})
_KINDS_FOR_LARGE = weighted({"small": 1, "bulky": 20, "long and bulky": 10, "split": 30})

_SIZES = weighted(
    {1: 7, 2: 13, 3: 12, 4: 6, 5: 5, 6: 2, 7: 3, 8: 3, 9: 2, 12: 1, 15: 2, 16: 4, 17: 5, 18: 1}
    | {24: 1, 31: 1, 32: 2, 33: 2}
)
# Whole tiles of 16, and a little more.
_TILED_SIZES = weighted(
    {1: 1, 2: 1, 15: 1, 16: 8, 17: 14, 18: 3, 24: 3, 31: 4, 32: 10, 33: 9, 40: 2, 48: 4, 49: 2}
    | {64: 1, 65: 1}
)
# On both sides of vector, tile and buffer limits.
_LENGTHS = weighted(
    {2: 1, 3: 1, 5: 1, 9: 1, 12: 1}
    | _around_powers_of_two(range(4, 7), 1)
    | _around_powers_of_two(range(7, 11), 4)
    | _around_powers_of_two(range(11, 16), 1)
    | {65535: 1, 65536: 1, 65537: 5, 70000: 3, 98304: 1, 131073: 1}
)
_JITTER = st.sampled_from([0] * 40 + list(range(1, 32)))
# A card splits rows among its 20 to 48 cores.
_ROWS = weighted(dict.fromkeys(range(1, 50), 1) | dict.fromkeys([20, 24, 25, 32, 40, 41, 48], 8))
_HIDDEN_SIZES = {64: 3, 128: 4, 256: 3, 512: 4, 768: 3, 1024: 4, 2048: 1, 4096: 2, 5120: 1}
_VOCABULARIES = {32000: 2, 50257: 2, 151936: 1}
# Attention scores have as many rows as columns.
_SEQUENCE_LENGTHS = {33: 2, 48: 2, 65: 2, 96: 1}
_WIDTHS = weighted(dict(sorted((_SEQUENCE_LENGTHS | _HIDDEN_SIZES | _VOCABULARIES).items())))
_FEWEST_CORES = 20
# The number of elements to reach by stretching one axis.
_MIDDLING = {2**exponent + 1: 1 for exponent in range(5, 21)}
_VOLUMES = weighted(_MIDDLING)
_LARGE_VOLUMES = weighted(_MIDDLING | {LARGE + 1: 100, LARGE + 2**16 + 3: 60, LARGE + 2**19: 20})
_MEDIUM_VOLUMES = weighted(
    # The lower ones are there for shrinking.
    {2**exponent: 1 for exponent in range(5, 16)} | {2**16 + 1: 20, 2**17: 40, 2**18: 80, 2**19: 80}
)

# The widths at which a tiling changes its plan: a block of 32 bytes, a vector of 256, and what
# fits in a local buffer of 192 or 256 KiB, which a kernel divides among a few tensors.
_WIDTH_LIMITS = weighted(
    {8: 2, 16: 2, 32: 2, 64: 3, 128: 4, 256: 4, 512: 4, 1024: 4, 2048: 3, 3072: 1, 4096: 3}
    | {6144: 1, 8192: 3, 12288: 2, 16384: 1, 24576: 1, 32768: 1, 49152: 1}
)
# How far a width lies past its limit: not at all, by a ragged tail, or by whole blocks.
_PAST_A_LIMIT = weighted({0: 7, 1: 7, -1: 1, 3: 1, 7: 1, 16: 2, 37: 1})
# Rows are dealt out among the vector cores of a chip, or in batches of a power of two.
_ROW_MULTIPLES = weighted({8: 1, 20: 1, 24: 1, 32: 2, 40: 4, 48: 4, 56: 1, 64: 2})
# With one row more, the last core has least to do. With none, no core has a tail.
_PAST_A_MULTIPLE = weighted({0: 4, 1: 4, -1: 1, 7: 1})
_FURTHER_AXES = weighted({1: 12, 2: 3, 3: 2, 8: 1, 17: 1, 32: 1, 33: 1, 64: 1, 65: 1, 129: 1})

# What keeps the average case cheap: the most elements in each kind of shape.
_MOST_IN_SMALL, _MOST_IN_TILED, _MOST_IN_LONG, _MOST_IN_MODEL = 2**11, 2**14, 2**15, 2**18
_FEWEST_LONG_ROWS, _MOST_LONG_ROWS = 3, 128
# Beside a given shape, which may be huge, an op's other shapes stay this small.
_MOST_BESIDE_GIVEN = 64
# Likewise beside a medium or large one, since a result may be the product of the two.
_MOST_BESIDE_LARGE = 256


@cache
def shapes(
    *, min_rank: int = 0, max_rank: int = MAX_RANK, min_size: int = 0, scale: int = 1
) -> st.SearchStrategy[Shape]:
    """Shapes that are small, empty, past a tile, long on one axis, as in models, or bulky.

    A run also asks them for larger ones, with many rows and a wide axis at once.

    Args:
        min_size: 1 rules out empty tensors.
        scale: how many times larger than this shape the call's largest tensor is.
    """
    if not 0 <= min_rank <= max_rank <= MAX_RANK:
        raise UsageError(f"shapes({min_rank=}, {max_rank=}): ranks must rise from 0 to {MAX_RANK}")
    if min_size not in (0, 1) or scale < 1:
        raise UsageError(f"shapes({min_size=}, {scale=}): min_size is 0 or 1, and scale at least 1")
    return _shapes(min_rank, max_rank, min_size, scale)


@st.composite
def _shapes(draw: st.DrawFn, min_rank: int, max_rank: int, min_size: int, scale: int) -> Shape:
    wish = wanted.get()
    own = wish if wish.place == 0 else Wanted(min(wish.most_elements, _MOST_BESIDE_LARGE))
    # Drawn even where a shape is given, so that the same choices give the same options after it.
    rank = draw(_ranks(min_rank, max_rank, own.format, own.above > 0))
    sizes = _draw_sizes(draw, rank, own, scale) if rank else []
    later = wish._replace(place=wish.place - 1) if wish.above else wish
    given = wish.shape
    if given is not None and min_rank <= len(given) <= max_rank and prod(given) >= min_size:
        # A later shape that is large by design stays so while the first one shrinks.
        wanted.set(later._replace(shape=None) if wish.above else Wanted(_MOST_BESIDE_GIVEN))
        return given
    if wish.above:
        wanted.set(later)
    return tuple(max(size, min_size) for size in sizes)


@cache
def _ranks(lowest: int, highest: int, format: int, is_split: bool) -> st.SearchStrategy[int]:
    usual = _SPLIT_RANK_ODDS if is_split else _RANK_ODDS
    allowed = {rank: odds for rank, odds in usual.items() if lowest <= rank <= highest}
    odds = _CONVOLUTION_RANK_ODDS if format in (3, 4) else usual
    suited = {rank: odds[rank] for rank in allowed if formats.takes_rank(format, rank)}
    if not suited:
        return weighted(allowed)
    # The lower ranks stay possible, so that a case that does not need the format can shrink.
    return weighted(
        {rank: 1 for rank in allowed if rank < min(suited)}
        | {rank: 4 * odds for rank, odds in suited.items()}
    )


@cache
def _axes(rank: int, favoured: tuple[int, ...] = ()) -> st.SearchStrategy[int]:
    # Counted from the end, so that an axis stays itself when shrinking drops a leading one.
    # In models it is the rows and the features that grow long.
    return st.sampled_from([*range(-1, -rank - 1, -1), *(favoured or (-1, -rank))])


def _draw_sizes(draw: st.DrawFn, rank: int, wish: Wanted, scale: int) -> list[int]:
    tiled_axes = formats.tiled_axes(wish.format, rank)
    is_large = wish.above >= LARGE
    if wish.above:
        kind = draw(_KINDS_FOR_LARGE if is_large else _KINDS_FOR_MEDIUM)
    else:
        kind = draw(_KINDS_FOR_A_FORMAT if tiled_axes else _KINDS)
    limit = max(1, wish.most_elements // scale)
    if kind == "split":
        volume = draw(_LARGE_VOLUMES if is_large else _MEDIUM_VOLUMES)
        return _draw_split(draw, rank, min(ceil(volume / scale), limit), limit)
    if kind == "tiled":
        # Without a format, the last two or three axes are all past a tile.
        return _draw_tiled(draw, rank, tiled_axes or (-3, -2, -1)[-rank:], limit)
    if kind == "model":
        return _draw_as_in_models(draw, rank, limit)
    if kind in ("long", "long and bulky"):
        sizes = _draw_long(draw, rank, draw(_axes(rank, 2 * tiled_axes)), limit)
    else:
        sizes = _fitted(_draw_each(draw, rank), min(_MOST_IN_SMALL, limit))
    if kind == "empty":
        sizes[draw(_axes(rank, (-rank,)))] = 0
    if kind in ("bulky", "long and bulky"):
        volume = halved(draw(_LARGE_VOLUMES if is_large else _VOLUMES), wish.most_elements)
        axis = draw(_axes(rank))
        rest = prod(sizes) // sizes[axis]
        sizes[axis] = max(sizes[axis], min(-(-volume // (rest * scale)), limit // rest))
    return sizes


def _draw_each(draw: st.DrawFn, rank: int) -> list[int]:
    # The last axis first, so that lowering the rank drops leading ones.
    return [draw(_SIZES) for _ in range(rank)][::-1]


def _draw_tiled(draw: st.DrawFn, rank: int, axes: tuple[int, ...], limit: int) -> list[int]:
    tables = (_TILED_SIZES if axis in axes else _SIZES for axis in range(-1, -rank - 1, -1))
    sizes = [draw(table) for table in tables][::-1]
    return _fitted(sizes, min(_MOST_IN_TILED, limit), sparing=axes, most=limit)


def _draw_long(draw: st.DrawFn, rank: int, axis: int, limit: int) -> list[int]:
    length = halved(draw(_LENGTHS) + draw(_JITTER), limit)
    rows = min(max(_FEWEST_LONG_ROWS, _MOST_IN_LONG // length), _MOST_LONG_ROWS, limit // length)
    sizes = _fitted(_draw_each(draw, rank - 1), rows)
    sizes.insert(rank + axis, length)
    return sizes


def _draw_as_in_models(draw: st.DrawFn, rank: int, limit: int) -> list[int]:
    """Rows of a hidden size, of a vocabulary or of attention. More axes make a batch of them."""
    width, rows = halved(draw(_WIDTHS), limit), draw(_ROWS)
    is_square = width in _SEQUENCE_LENGTHS
    most_rows = max(1, min(max(_MOST_IN_MODEL, 2 * width), limit) // width)
    rows = halved(width if is_square else rows, most_rows)
    batch = 2 if rank > 2 and rows % 2 == 0 and not is_square else 1
    return [*[1] * rank, batch, rows // batch, width][-rank:]


def _draw_split(draw: st.DrawFn, rank: int, volume: int, limit: int) -> list[int]:
    """A width around a buffer's limit, and rows around a multiple of the cores to fill `volume`."""
    round_width = halved(draw(_WIDTH_LIMITS), limit)
    # A narrow row stays below the next limit.
    past = min(draw(_PAST_A_LIMIT), round_width // 2)
    width = min(max(1, round_width + past), limit)
    further = [draw(_FURTHER_AXES) for _ in range(rank - 2)]
    # The further axes must leave the rows enough of the volume to go round the cores.
    further = _fitted(further, max(1, volume // (width * _FEWEST_CORES)))
    # Going by the round width lets both sizes lie just past a power of two, as in 2,049 by 129.
    round_rows = volume / (round_width * prod(further))
    multiple = draw(_ROW_MULTIPLES)
    rows = ceil(round_rows / multiple) * multiple + draw(_PAST_A_MULTIPLE)
    rows = halved(rows, limit // (width * prod(further)))
    if rank == 1:
        return [rows * width]
    sizes = further
    sizes.insert(rank - 1 + draw(_axes(rank - 1, (1 - rank,))), rows)
    # Channels and classes are second, and features last.
    sizes.insert(rank + draw(_axes(rank, (-1,) * 2 * rank + (1 - rank,))), width)
    return sizes


def has_rows_of_a_model(shape: Shape) -> bool:
    """Whether it is a vocabulary's, or has rows of a hidden size for every core."""
    fills_the_cores = prod(shape[:-1]) >= _FEWEST_CORES and shape[-1] in _HIDDEN_SIZES
    return fills_the_cores or any(width in _VOCABULARIES for width in shape[-1:])


def halved(size: int, limit: int) -> int:
    """Rounds up, so that one past a power of two stays one past a power of two."""
    while size > limit:
        size = (size + 1) // 2
    return size


def _fitted(sizes: list[int], limit: int, sparing: Iterable[int] = (), most: int = 0) -> list[int]:
    """Halves the longest axis until the shape fits. Spared axes give way only to fit in `most`."""
    spared = {axis % len(sizes) for axis in sparing}
    others = [axis for axis in range(len(sizes)) if axis not in spared]
    while prod(sizes) > limit and any(sizes[axis] > 1 for axis in others):
        longest = max(others, key=sizes.__getitem__)
        sizes[longest] = (sizes[longest] + 1) // 2
    return _fitted(sizes, most) if spared else sizes
