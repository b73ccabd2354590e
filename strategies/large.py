"""An op's large cases. They are too few to leave to chance, so their traits take turns."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from math import prod
from random import Random

from gradfuzz.model import formats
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
from gradfuzz.strategies.shapes import LARGE, Wanted
from gradfuzz.strategies.styles import Support

_CANDIDATES = 4
# Each draw runs the op's reference, so an op that limits its own sizes must not be asked for long.
_DRAWS_FOR_A_FIRST = 150
# A result is never this many times the size of the inputs.
_MOST_GROWTH = 100
# The most that a format may multiply a large tensor's storage by.
_MODEST_PADDING = 6
_STRIDES = [("permuted",), ("stepped",), ("permuted", "offset"), ("expanded",), ("offset",)]
_SPECIALS = [(), ("kink",), (), ("non-finite",), ("large", "tiny"), (), ("masked",), ("zero",)]


class LargeCases:
    def __init__(self, op: Op, support: Support, rng: Random, most_elements: int) -> None:
        self._op = op
        self._support = support
        self._rng = rng
        self._most_elements = most_elements
        self.turns = 0
        self.exist = most_elements > LARGE and not support.shapes and not support.is_empty
        self._has_drawn_one = False
        self._traits_had: Counter[object] = Counter()
        self._formats = rng.sample(support.formats, len(support.formats)) or [formats.NO_CAST]
        # The first dtype is not bf16, which not every fused kernel is built for.
        self._dtypes = sorted(support.dtypes, key=lambda dtype: (dtype == "bfloat16", rng.random()))

    def next(self) -> list[Draft]:
        """One large call: plain, then in a private format, then with strides."""
        turn = self.turns
        # The format skips a step every third turn, so that it meets each of the three dtypes.
        format = self._formats[(turn + turn // 3) % len(self._formats)]
        candidates = list(islice(self._calls(format), _CANDIDATES))
        if not candidates and self._support.base and self._has_drawn_one:
            candidates = list(islice(self._calls(formats.NO_CAST), _CANDIDATES))
        if not candidates:
            self.exist = False
            return []
        call, origin = max(candidates, key=lambda candidate: self._novelty(candidate[0]))
        self._traits_had.update(_traits(call))
        self.turns += 1
        return self._in_layouts(self._styled(call, origin, turn), format, turn)

    def _styled(self, call: Call, origin: Origin, turn: int) -> Draft:
        specials = _SPECIALS[turn % len(_SPECIALS)]
        style = draw_with(
            self._rng,
            lambda draw: draw_style(draw, call, self._support, specials=specials),
            f"op {self._op.name!r}",
        )
        style = replace(style, dtype=self._dtypes[turn % len(self._dtypes)])
        return Draft(call, unwasted(call, style), origin)

    def _in_layouts(self, plain: Draft, format: int, turn: int) -> list[Draft]:
        tiled = plain.changing(format=format)
        first = plain if self._support.base else tiled
        others = [tiled]
        if self._support.strided:
            others.append(first.changing(strides=_STRIDES[turn % len(_STRIDES)]))
        return [first, *(draft for draft in others if draft.case != first.case)]

    def _novelty(self, call: Call) -> float:
        return sum(4.0 ** -self._traits_had[trait] for trait in _traits(call))

    def _calls(self, format: int) -> Iterator[tuple[Call, Origin]]:
        """Those whose first tensor takes `format` at a modest cost in padding."""
        if self._support.is_empty:
            return
        most = self._most_elements
        for attempt in range(DRAWS_BEFORE_GIVING_UP):
            if attempt == _DRAWS_FOR_A_FIRST and not self._has_drawn_one:
                return
            origin = Origin(new_seed(self._rng), Wanted(most, large=True))
            call = call_from(origin, self._op, self._support)
            if call is None or not LARGE // _MOST_GROWTH <= call.input_elements <= most:
                continue
            # To learn `call.elements` means running the call, so it is asked as seldom as may be.
            if not self._has_drawn_one and call.elements > LARGE:
                self._has_drawn_one = True
            if not formats.can_hold(format, call.shape):
                continue
            stored = formats.stored_elements(call.shape, format)
            if stored <= _MODEST_PADDING * prod(call.shape) and LARGE < call.elements <= most:
                yield call, origin


def _traits(call: Call) -> list[object]:
    """What large calls should differ in. Switches are listed twice, so that they count double."""
    shape = call.shape
    switches = [item for item in call.options.items() if isinstance(item[1], bool | str)]
    longest_axis = shape.index(max(shape)) - len(shape) if shape else 0
    works_along_it = call.options.get("dim") in (longest_axis, longest_axis + len(shape))
    layout = (longest_axis == -1, works_along_it)
    return [*switches, *switches, tuple(call.specs), ("rank", len(shape)), layout]
