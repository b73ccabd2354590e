"""Deciding what to run next: ordinary cases by chance, large ones by schedule.

Every case is drawn by the strategies that `cases()` is made of. Only their seeds are chosen here.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice
from math import inf, prod
from random import Random
from typing import TypeVar

from hypothesis import strategies as st

from gradfuzz.engine.drawing import Drawer, Origin
from gradfuzz.engine.plain import plain_in, plain_samples
from gradfuzz.engine.sample import Sample
from gradfuzz.model import formats as storage_formats
from gradfuzz.model.case import Option
from gradfuzz.model.errors import UsageError
from gradfuzz.model.giant import is_giant
from gradfuzz.model.op import Op
from gradfuzz.strategies.calls import Call
from gradfuzz.strategies.cases import check_drawable, draw_style, support_for
from gradfuzz.strategies.layouts import draw_layout
from gradfuzz.strategies.shapes import ANY_SIZE, LARGE, Wanted, has_rows_of_a_model
from gradfuzz.strategies.styles import OperandStyle, Style, Support, ValueStyle
from gradfuzz.strategies.tables import one_of, packed
from gradfuzz.strategies.values import draw_counting_values, draw_values, has_hiding_sum
from gradfuzz.targets.spec import ASCEND, TargetInfo

T = TypeVar("T")

# Above this a case costs tens of milliseconds, so its call gets a single style.
_COSTLY = 2**19
# The memory budget: the reference of a whole case holds a few dozen float64 copies.
_MOST_ELEMENTS = 2**22 + 2**20
_DRAWS_BEFORE_GIVING_UP = 1500
_DRAWS_BEFORE_TAKING_LARGE = 100
_LARGE_CANDIDATES = 4
# Each draw runs the op's reference, so an op that limits its own sizes must not be asked for long.
_DRAWS_FOR_A_FIRST_LARGE = 150
# A result is never this many times the size of the inputs.
_MOST_GROWTH = 100
# The most that a format may multiply a large tensor's storage by.
_MODEST_PADDING = 6
# Large cases are too few to leave to chance, so these take turns.
_LARGE_STRIDES = [("permuted",), ("stepped",), ("permuted", "offset"), ("expanded",), ("offset",)]
_LARGE_SPECIALS = [
    (),
    ("kink",),
    (),
    ("non-finite",),
    ("large", "tiny"),
    (),
    ("masked",),
    ("zero",),
]
_DRAWS_FOR_ALTERNATIVES, _OPTION_VALUES_KEPT = 80, 12


def support_of(
    op: Op,
    target: TargetInfo,
    dtypes: Iterable[object] | None = None,
    formats: Iterable[object] | None = None,
    shapes: Iterable[Iterable[int]] | None = None,
) -> Support:
    """What the op and the target both take, among what was asked for. It may be empty."""
    whole = support_for(op)
    return replace(
        whole,
        dtypes=tuple(dtype for dtype in whole.dtypes if dtype in target.dtypes),
        formats=tuple(format for format in whole.formats if format in target.formats),
        labelled=target.kind in ASCEND,
        non_finite=not target.saturates,
    ).narrowed(dtypes, formats, shapes)


class Sampler:
    def __init__(self, op: Op, support: Support, seed: str, max_elements: int | None) -> None:
        """Raises a `UsageError` if the op cannot take one of the support's shapes."""
        self.drawer, self.support = Drawer(op, support), support
        self.draws = self.large_turns = 0
        self._rng = Random(seed)
        self._max_elements = max_elements
        self._cap = min(max_elements or _MOST_ELEMENTS, _MOST_ELEMENTS)
        # A shape that was asked for has no limit but the user's own.
        self._limit = (max_elements or inf) if support.shapes else self._cap
        self.has_large = self._cap > LARGE and not support.shapes and not support.is_empty
        self._has_only_large = self._has_drawn_large = False
        self._large_traits: Counter[object] = Counter()
        self._large_formats = self._rng.sample(support.formats, len(support.formats))
        # The first dtype is not bf16, which not every fused kernel is built for.
        self._large_dtypes = sorted(
            support.dtypes, key=lambda dtype: (dtype == "bfloat16", self._rng.random())
        )
        for shape in () if support.is_empty else support.shapes:
            check_drawable(op, support, Wanted(LARGE, shape=shape), max_elements)

    def ordinary(self) -> list[Sample]:
        """One call in a few styles; none if the support or `max_elements` leaves nothing."""
        if self.support.is_empty:
            return []
        shapes = self.support.shapes
        shape = shapes[self.draws % len(shapes)] if shapes else None
        size, smallest = Wanted(min(self._cap, LARGE), shape=shape), inf

        def styled_if_within(draw: st.DrawFn, call: Call, format: int) -> tuple[Call, list[Style]]:
            if call.input_elements > limit or call.elements > limit:
                return call, []
            return call, self._draw_styles(packed(draw), call, format)

        for attempt in range(_DRAWS_BEFORE_GIVING_UP):
            self._has_only_large |= attempt == _DRAWS_BEFORE_TAKING_LARGE and smallest > LARGE
            limit = self._limit if shapes or self._has_only_large else size.most_elements
            origin = self._new_origin(size)
            if drawn := self.drawer.draw_then(origin, styled_if_within):
                call, styles = drawn
                if styles:
                    self.draws += 1
                    return self._distinct([Sample(call, style, origin) for style in styles])
                too_large = call.input_elements > limit
                smallest = min(smallest, call.input_elements if too_large else call.elements)
        if smallest < inf and smallest <= (self._max_elements or inf):
            raise UsageError(
                f"op {self.drawer.op.name!r}: its smallest call has {smallest:,} elements, and the "
                f"limit for a drawn shape is {self._cap:,}. Ask for that shape with --shape"
            )
        return []

    def _draw_styles(self, draw: st.DrawFn, call: Call, format: int) -> list[Style]:
        """Two sets of dtypes and values, each in two layouts, which share one reference."""
        support = self.support
        if call.elements > _COSTLY:
            style = draw_layout(draw, draw_style(draw, call, support), support, format)
            if not is_giant(call.elements):
                return [style]
            is_first_of_two = self.draws // max(len(support.shapes), 1) % 2 == 0
            return [_frugal(call, _varied(style) if is_first_of_two else style)]
        styles, extras = [], []
        is_empty = prod(call.shape) == 0
        # The first of all is contiguous, which is how most kernels are used.
        sets: list[bool | None] = [None] if is_empty else [False, None]
        if has_rows_of_a_model(call.shape) and not support.shapes:
            # These are costly, and it is their many row counts that need covering.
            sets = [False]
        for first_strided in sets:
            style = draw_style(draw, call, support)
            first = draw_layout(draw, style, support, format, private=False, strided=first_strided)
            # The second is in a private format, or else strided.
            private = True if format in support.formats else None
            strided = None if private else True
            if is_empty:
                # It has no values to share a reference over.
                style = draw_style(draw, call, support)
            second = draw_layout(draw, style, support, format, private=private, strided=strided)
            styles += [first, second]
            if lesser := _formats_of_lesser_operands(call, support):
                extras.append(style.changing(call.specs, format=draw(one_of(lesser))))
        if len(sets) > 1 and "float32" in support.dtypes and has_hiding_sum(call):
            # A 16-bit result would round a dropped term away, and such sums are too rare for luck.
            values = draw_counting_values(draw, call)
            exact = Style("float32", {name: OperandStyle(own) for name, own in values.items()})
            extras.append(draw_layout(draw, exact, support, format))
        # These come last, since `_distinct` takes the others in pairs.
        return styles + extras

    def _distinct(self, samples: list[Sample]) -> list[Sample]:
        """Where another layout makes no difference, other values take its place."""
        for index in range(1, len(samples), 2):
            if samples[index].case == samples[index - 1].case:
                samples[index] = self.with_new_values(samples[index])
        return samples

    def with_new_values(self, sample: Sample) -> Sample:
        """The same shapes, dtypes and layout, which a device that compiles has ready."""
        call, style, non_finite = sample.call, sample.style, self.support.non_finite
        values = self._drawn(lambda draw: draw_values(packed(draw), call, non_finite=non_finite))
        operands = {name: replace(style.of(name), values=own) for name, own in values.items()}
        return sample.styled(Style(style.dtype, operands))

    def draw_extra(self, strategy: st.SearchStrategy[T]) -> T:
        """One seeded value from any strategy."""
        return self._drawn(lambda draw: draw(strategy))

    def _drawn(self, function: Callable[[st.DrawFn], T]) -> T:
        for _ in range(_DRAWS_BEFORE_GIVING_UP):
            # In a list, since None may be what was drawn.
            if drawn := self.drawer.run(lambda draw: [function(draw)], self._new_origin().seed):
                return drawn[0]
        raise UsageError(
            f"op {self.drawer.op.name!r}: a strategy gave no value in {_DRAWS_BEFORE_GIVING_UP} "
            "draws: its filters reject too much, or its values are too large"
        )

    def _new_origin(self, size: Wanted = ANY_SIZE) -> Origin:
        return Origin(self._rng.getrandbits(48), size)

    def large(self) -> list[Sample]:
        """One large call: plain, then in a private format, then with strides."""
        turn, support = self.large_turns, self.support
        cycle = self._large_formats or [storage_formats.NO_CAST]
        format = cycle[(turn + turn // 3) % len(cycle)]
        drawn = list(islice(self._large_calls(format), _LARGE_CANDIDATES))
        if not drawn and support.base and self._has_drawn_large:
            drawn = list(islice(self._large_calls(storage_formats.NO_CAST), _LARGE_CANDIDATES))
        if not drawn:
            self.has_large = False
            return []
        call, origin = max(drawn, key=lambda candidate: self._novelty(candidate[0]))
        self._large_traits.update(_traits(call))
        self.large_turns += 1
        self.draws += 1
        specials = _LARGE_SPECIALS[turn % len(_LARGE_SPECIALS)]
        style = self._drawn(lambda draw: draw_style(draw, call, support, specials=specials))
        style = replace(style, dtype=self._large_dtypes[turn % len(self._large_dtypes)])
        # One tensor passed twice, or a first input without a gradient, would waste the turn.
        style = style.changing(call.specs, same_as=None)
        plain = Sample(call, style.changing(list(call.specs)[:1], requires_grad=True), origin)
        tiled = plain.changing(format=format)
        first = plain if support.base else tiled
        others = [tiled]
        if support.strided:
            others.append(first.changing(strides=_LARGE_STRIDES[turn % len(_LARGE_STRIDES)]))
        return [first, *(sample for sample in others if sample.case != first.case)]

    def _novelty(self, call: Call) -> float:
        return sum(4.0 ** -self._large_traits[trait] for trait in _traits(call))

    def _large_calls(self, format: int) -> Iterator[tuple[Call, Origin]]:
        """Those whose first tensor takes `format` at a modest cost in padding."""
        for attempt in range(0 if self.support.is_empty else _DRAWS_BEFORE_GIVING_UP):
            if attempt == _DRAWS_FOR_A_FIRST_LARGE and not self._has_drawn_large:
                return
            origin = self._new_origin(Wanted(self._cap, large=True))
            call = self.drawer.draw(origin)
            if call is None or not LARGE // _MOST_GROWTH <= call.input_elements <= self._cap:
                continue
            self._has_drawn_large = self._has_drawn_large or call.elements > LARGE
            if not storage_formats.can_hold(format, call.shape):
                continue
            stored = storage_formats.stored_elements(call.shape, format)
            if stored <= _MODEST_PADDING * prod(call.shape) and LARGE < call.elements <= self._cap:
                yield call, origin

    def plain(self, dtype: str, format: int) -> list[Sample]:
        """Up to three small, ordinary samples in that cell. Every cell gets the same calls."""
        return plain_in(self._plain, dtype, format)

    @cached_property
    def _plain(self) -> list[Sample]:
        if self.support.is_empty:
            return []
        return plain_samples(self.drawer, self.support.shapes, self._limit)

    def alternatives(self) -> dict[str, list[Option]]:
        """Other values that each argument takes; None where it can be left out."""
        seen: dict[str, dict[Option, None]] = {}
        for call in filter(
            None, map(self.drawer.draw, map(Origin, range(_DRAWS_FOR_ALTERNATIVES)))
        ):
            for name, value in call.arguments.items():
                is_option = name in call.options and not isinstance(call.options[name], tuple)
                if is_option or value is None:
                    seen.setdefault(name, {})[call.options.get(name)] = None
        return {name: list(values)[:_OPTION_VALUES_KEPT] for name, values in seen.items()}


def _formats_of_lesser_operands(call: Call, support: Support) -> tuple[int, ...]:
    """Those that a weight or a broadcast operand can take, where another has too many axes.

    Shapes are drawn to suit a format, so chance hardly ever gives such a call one of these.
    """
    ranks, takes = {len(spec.shape) for spec in call.specs.values()}, storage_formats.takes_rank
    return tuple(
        format
        for format in (support.formats if support.base else ())
        if not takes(format, max(ranks)) and any(takes(format, rank) for rank in ranks)
    )


def _varied(style: Style) -> Style:
    """Values that all differ. Among zeros, or after a NaN, a misplaced result looks right."""
    for name, own in style.operands.items():
        style = style.changing([name], values=ValueStyle("uniform", own.values.seed))
    return style


def _frugal(call: Call, style: Style) -> Style:
    """Without what would waste one of the few giant cases, or cost it the most memory."""
    style = style.changing(call.specs, same_as=None)
    style = style.changing(list(call.specs)[:1], requires_grad=True)
    # Kernels copy views, and here the copies would be twice as wide as the input.
    if call.case(style).upstream.dtype == "float32" != style.dtype:
        return style.changing(style.operands, strides=())
    # Steps would triple the storage, and an expanded input gives equal results, which hide a
    # misplaced one. An offset does neither.
    for name, own in style.operands.items():
        unwanted = ("stepped", "expanded") if name in call.specs else ("stepped",)
        kinds = ("offset" if kind in unwanted else kind for kind in own.strides)
        style = style.changing([name], strides=tuple(dict.fromkeys(kinds)))
    return style


def _traits(call: Call) -> list[object]:
    """What large calls should differ in. Switches count twice."""
    shape = call.shape
    longest = shape.index(max(shape)) - len(shape) if shape else 0
    switches = [(k, v) for k, v in call.options.items() if isinstance(v, bool | str)]
    dim = call.options.get("dim")
    along = dim is not None and dim in (longest, longest + len(shape))
    return [*switches, *switches, tuple(call.specs), ("rank", len(shape)), (longest == -1, along)]
