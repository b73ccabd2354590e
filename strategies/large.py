"""An op's medium and large cases, which a kernel has to split among its cores and buffers.

They are too few to leave to chance, so their traits take turns.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from math import prod
from random import Random
from typing import Literal, NamedTuple

from gradfuzz.model import formats
from gradfuzz.model.case import CHEAP_ELEMENTS, LARGE
from gradfuzz.model.op import Op
from gradfuzz.strategies.calls import Call
from gradfuzz.strategies.cases import draw_style
from gradfuzz.strategies.draft import Draft
from gradfuzz.strategies.drawing import (
    DRAWS_BEFORE_GIVING_UP,
    Origin,
    call_from,
    draw_with,
    new_seed,
)
from gradfuzz.strategies.ordinary import unwasted
from gradfuzz.strategies.shapes import Wanted
from gradfuzz.strategies.styles import Support

_CANDIDATES = 4
# Each draw runs the op's reference, so an op that limits its own sizes must not be asked for long.
_DRAWS_FOR_A_FIRST = 150
# For a format or a later shape, which the op may well have no call for. Another call will do then.
_DRAWS_FOR_A_PREFERENCE = 40
# A result is never this many times the size of the inputs.
_MOST_GROWTH = 100
# The most that a format may multiply a large tensor's storage by.
_MODEST_PADDING = 6
# Kernels fold further axes into these.
_MOST_RANK_TOLD_APART = 4
# A tiling has one plan for rows below a block, and one for those that no buffer holds.
_NARROWEST_TOLD_APART, _WIDEST_TOLD_APART = 16, 2**14
_STRIDES = [("permuted",), ("stepped",), ("permuted", "offset"), ("expanded",), ("offset",)]
_SPECIALS = [(), ("kink",), (), ("non-finite",), ("large", "tiny"), (), ("masked",), ("zero",)]

Layout = Literal["plain", "tiled", "strided"]


class Band(NamedTuple):
    """A range of sizes, by the elements in a call's largest tensor."""

    above: int
    most: int
    # An op gets one call of the band for this many cases.
    cases_apart: int
    # The layouts that a call is run in. The entries take turns.
    layouts: tuple[tuple[Layout, ...], ...]
    # In a timed run, the most that the band takes of an op's time.
    share_of_time: float


# Many rows and a width past a buffer both fit in this. It is the pairs of them that need covering,
# so each call is run once.
MEDIUM_BAND = Band(
    above=CHEAP_ELEMENTS,
    most=2**19 + 2**18,
    cases_apart=20,
    layouts=(("plain",), ("tiled",), ("plain",), ("strided",), ("plain",), ("plain",), ("tiled",)),
    share_of_time=0.2,
)
# The reference holds a few dozen float64 copies of each tensor, so no drawn shape is larger.
LARGE_BAND = Band(
    above=LARGE,
    most=2**22 + 2**20,
    cases_apart=280,
    layouts=(("plain", "tiled", "strided"),),
    share_of_time=0.2,
)


class BandCases:
    def __init__(
        self, band: Band, op: Op, support: Support, rng: Random, most_elements: int
    ) -> None:
        self.band = band
        self._op = op
        self._support = support
        self._rng = rng
        self._most_elements = min(most_elements, band.most)
        self.turns = 0
        self.exist = most_elements > band.above and not support.shapes and not support.is_empty
        self._has_drawn_one = False
        # Which draws of `shapes()` the op may make after its first.
        self._later_places = [1, 2]
        self._traits_had: Counter[object] = Counter()
        self._formats = rng.sample(support.formats, len(support.formats)) or [formats.NO_CAST]
        # The first dtype is not bf16, which not every fused kernel is built for.
        self._dtypes = sorted(support.dtypes, key=lambda dtype: (dtype == "bfloat16", rng.random()))

    def next(self) -> list[Draft]:
        """One call, in the layouts whose turn it is."""
        turn = self.turns
        layouts = self.band.layouts[turn % len(self.band.layouts)]
        # The format skips a step every third turn, so that it meets each of the three dtypes.
        format = self._formats[(turn + turn // 3) % len(self._formats)]
        if "tiled" not in layouts and self._support.base:
            format = formats.NO_CAST
        is_for_later_shapes = turn > 0 and self._later_places and self._rng.random() < 0.5
        candidates = self._with_a_later_shape_large(format) if is_for_later_shapes else []
        candidates = candidates or list(islice(self._calls(format), _CANDIDATES))
        if not candidates and self._support.base and format != formats.NO_CAST:
            candidates = list(islice(self._calls(formats.NO_CAST), _CANDIDATES))
        if not candidates:
            self.exist = False
            return []
        call, origin = max(candidates, key=lambda candidate: self._novelty(candidate[0]))
        self._traits_had.update(_traits(call))
        self.turns += 1
        return self._in_layouts(self._styled(call, origin, turn), layouts, format, turn)

    def _with_a_later_shape_large(self, format: int) -> list[tuple[Call, Origin]]:
        """For an op that draws a shape for another operand, such as a weight."""
        place = self._rng.choice(self._later_places)
        calls = self._calls(formats.NO_CAST if self._support.base else format, place)
        candidates = list(islice(calls, _CANDIDATES))
        if not candidates:
            # The op does not draw that many shapes.
            self._later_places = [each for each in self._later_places if each < place]
        return candidates

    def _styled(self, call: Call, origin: Origin, turn: int) -> Draft:
        specials = _SPECIALS[turn % len(_SPECIALS)]
        style = draw_with(
            self._rng,
            lambda draw: draw_style(draw, call, self._support, specials=specials),
            f"op {self._op.name!r}",
        )
        style = replace(style, dtype=self._dtypes[turn % len(self._dtypes)])
        return Draft(call, unwasted(call, style), origin)

    def _in_layouts(
        self, plain: Draft, layouts: tuple[Layout, ...], format: int, turn: int
    ) -> list[Draft]:
        tiled = plain.changing(format=format)
        first = plain if self._support.base else tiled
        strides = _STRIDES[turn % len(_STRIDES)] if self._support.strided else ()
        drafts = {"plain": first, "tiled": tiled, "strided": first.changing(strides=strides)}
        chosen, *others = (drafts[layout] for layout in layouts)
        return [chosen, *(draft for draft in others if draft.case != chosen.case)]

    def _novelty(self, call: Call) -> float:
        return sum(4.0 ** -self._traits_had[trait] for trait in _traits(call))

    def _calls(self, format: int, place: int = 0) -> Iterator[tuple[Call, Origin]]:
        """Those whose first tensor takes `format` at a modest cost in padding."""
        if self._support.is_empty:
            return
        above, most = self.band.above, self._most_elements
        is_preference = place > 0 or (format != formats.NO_CAST and self._support.base)
        for attempt in range(_DRAWS_FOR_A_PREFERENCE if is_preference else DRAWS_BEFORE_GIVING_UP):
            if attempt == _DRAWS_FOR_A_FIRST and not self._has_drawn_one:
                return
            origin = Origin(new_seed(self._rng), Wanted(most, above=above, place=place))
            call = call_from(origin, self._op, self._support)
            if call is None or not above // _MOST_GROWTH <= call.input_elements <= most:
                continue
            # To learn `call.elements` means running the call, so it is asked as seldom as may be.
            if not self._has_drawn_one and call.elements > above:
                self._has_drawn_one = True
            if not formats.can_hold(format, call.shape):
                continue
            stored = formats.stored_elements(call.shape, format)
            if stored <= _MODEST_PADDING * prod(call.shape) and above < call.elements <= most:
                yield call, origin


def _traits(call: Call) -> list[object]:
    """What the calls should differ in. Switches are listed twice, so that they count double."""
    shape = call.shape
    switches = [item for item in call.options.items() if isinstance(item[1], bool | str)]
    longest_axis = shape.index(max(shape)) - len(shape) if shape else 0
    works_along_it = call.options.get("dim") in (longest_axis, longest_axis + len(shape))
    layout = (longest_axis == -1, works_along_it)
    rank = ("rank", min(len(shape), _MOST_RANK_TOLD_APART))
    width = _width(call)
    octave = min(max(width, _NARROWEST_TOLD_APART), _WIDEST_TOLD_APART).bit_length()
    row = ("width", octave, width % formats.TILE == 0)
    return [*switches, *switches, tuple(call.specs), rank, layout, row]


def _width(call: Call) -> int:
    """The length of a row: along `dim`, or what another operand covers, or the last axis."""
    shape, dim = call.shape or (1,), call.options.get("dim")
    if isinstance(dim, int) and -len(shape) <= dim < len(shape):
        return shape[dim]
    ends = [shape[axis:] for axis in range(len(shape))]
    _, *others = call.specs.values()
    covered = [prod(spec.shape) for spec in others if spec.shape in ends]
    return min(covered, default=shape[-1])
