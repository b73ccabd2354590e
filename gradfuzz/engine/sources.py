"""An op's source of drafts: ordinary, medium, large and plain ones, and recorded calls' neighbours.

They come from the strategies that `cases()` is made of. Only their seeds are chosen here.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import cycle, islice
from math import inf
from random import Random
from typing import Any

from hypothesis import strategies as st

from gradfuzz.model import formats as storage_formats
from gradfuzz.model.case import LARGE, Case
from gradfuzz.model.dtypes import FLOAT_INFO
from gradfuzz.model.errors import UsageError
from gradfuzz.model.op import Op
from gradfuzz.model.property import Property
from gradfuzz.recording.cases import MOST_ELEMENTS_COMPUTED
from gradfuzz.store.validation import check_case
from gradfuzz.strategies.calls import Call
from gradfuzz.strategies.cases import check_drawable, draw_call, support_for
from gradfuzz.strategies.draft import Draft
from gradfuzz.strategies.drawing import DRAWS_BEFORE_GIVING_UP, Origin, draw_with, new_seed
from gradfuzz.strategies.large import LARGE_BAND, MEDIUM_BAND, BandCases
from gradfuzz.strategies.neighbours import around
from gradfuzz.strategies.ordinary import draw_styles
from gradfuzz.strategies.plain import plain_drafts, plain_in
from gradfuzz.strategies.seeded import drawn
from gradfuzz.strategies.shapes import Wanted
from gradfuzz.strategies.styles import Style, Support
from gradfuzz.strategies.tables import packed
from gradfuzz.strategies.values import draw_values
from gradfuzz.targets.spec import ASCEND, TargetInfo

# If this many draws in a row are all large, the op has no small calls.
_DRAWS_BEFORE_TAKING_LARGE = 100
# After this many edits in a row that lead to no neighbour, a drawn case takes the turn.
_FUTILE_EDITS = 24


def support_of(
    op: Op,
    target: TargetInfo,
    dtypes: Iterable[object] | None = None,
    formats: Iterable[object] | None = None,
    shapes: Iterable[Iterable[int]] | None = None,
) -> Support:
    """What the op and the target both take, among what was asked for. It may be empty."""
    whole = support_for(op)
    on_target = replace(
        whole,
        dtypes=tuple(dtype for dtype in whole.dtypes if dtype in target.dtypes),
        formats=tuple(format for format in whole.formats if format in target.formats),
        labelled=target.kind in ASCEND,
        non_finite=not target.saturates,
    )
    return on_target.narrowed(dtypes, formats, shapes)


class Source:
    def __init__(
        self, op: Op, support: Support, seed: str = "", max_elements: int | None = None
    ) -> None:
        """Raises a `UsageError` if the op cannot take one of the support's shapes."""
        self.op = op
        self.support = support
        self.seed = seed
        self._rng = Random(seed)
        self._max_elements = max_elements or inf
        self._most_drawn = int(min(self._max_elements, LARGE_BAND.most))
        # A shape that was asked for has no limit but the user's own.
        self._limit = self._max_elements if support.shapes else self._most_drawn
        self._has_only_large = False
        self._ordinary_draws = 0
        self.medium = BandCases(MEDIUM_BAND, op, support, Random(f"{seed}m"), self._most_drawn)
        self.large = BandCases(LARGE_BAND, op, support, self._rng, self._most_drawn)
        if not support.is_empty:
            for shape in support.shapes:
                check_drawable(op, support, Wanted(LARGE, shape=shape), max_elements)

    @property
    def draws(self) -> int:
        return self._ordinary_draws + self.medium.turns + self.large.turns

    @property
    def has_calls(self) -> bool:
        """Whether any call of the op can be a case, whatever the limits."""
        return True

    @property
    def why_empty(self) -> str:
        return "its strategy drew no call within --max-elements"

    def ordinary(self) -> list[Draft]:
        """One call in a few styles. There is none if the support or the limits leave nothing."""
        if self.support.is_empty:
            return []
        shapes = self.support.shapes
        shape = shapes[self._ordinary_draws % len(shapes)] if shapes else None
        size = Wanted(min(self._most_drawn, LARGE), shape=shape)
        smallest = inf
        for attempt in range(DRAWS_BEFORE_GIVING_UP):
            if attempt == _DRAWS_BEFORE_TAKING_LARGE and smallest > LARGE:
                self._has_only_large = True
            limit = self._limit if shapes or self._has_only_large else size.most_elements
            origin = Origin(new_seed(self._rng), size)
            result = drawn(partial(self._draw_call_and_styles, size, limit), origin.seed)
            if result is None:
                continue
            call, styles = result
            if styles:
                self._ordinary_draws += 1
                return self._distinct([Draft(call, style, origin) for style in styles])
            smallest = min(smallest, _elements_up_to(limit, call))
        if smallest < inf and smallest <= self._max_elements:
            raise UsageError(
                f"op {self.op.name!r}: its smallest call has {smallest:,} elements, and the limit "
                f"for a drawn shape is {self._most_drawn:,}. Ask for that shape with --shape"
            )
        return []

    def plain(self, dtype: str, format: int) -> list[Draft]:
        """Up to three small, ordinary drafts. Every dtype and format gets the same calls."""
        if dtype in FLOAT_INFO:
            return plain_in(self._plain, dtype, format)
        # For an integer dtype, it is the labels that are put in the format.
        drafts = []
        for draft in plain_in(self._plain, self.support.dtypes[0], storage_formats.BASE):
            labels = [operand.name for operand in draft.case.inputs if operand.dtype == dtype]
            drafts.append(draft.changing(labels, format=format))
        return [draft for draft in drafts if draft.case.private_formats]

    def neighbours(self, recorded: list[Case]) -> Iterator[list[Draft]]:
        """A neighbour of each recorded call in turn, without end."""
        drafts = [Draft.of(self.op, case) for case in recorded]
        for edits in cycle([around(draft, self.support, self._rng) for draft in drafts]):
            candidates = filter(None, islice(edits, _FUTILE_EDITS))
            neighbour = next(filter(self._is_valid, candidates), None)
            yield [neighbour] if neighbour else self.ordinary()

    def allows(self, draft: Draft) -> bool:
        """Whether an edited draft is valid, and no larger than a drawn one may be."""
        return draft.case.elements <= self._limit and self._is_valid(draft)

    def with_new_values(self, draft: Draft) -> Draft:
        """The same shapes, dtypes and layout, which a device that compiles has ready."""

        def draw_new_values(draw: st.DrawFn) -> Style:
            values = draw_values(packed(draw), draft.call, non_finite=self.support.non_finite)
            operands = {name: replace(draft.style.of(name), values=values[name]) for name in values}
            return Style(draft.style.dtype, operands)

        return draft.with_style(draw_with(self._rng, draw_new_values, f"op {self.op.name!r}"))

    def under(self, property: Property, draft: Draft) -> Draft:
        """With whatever else the property draws."""
        extras = {name: self._draw_from(strategy) for name, strategy in property.extras.items()}
        if property.name == draft.property_name and not extras:
            return draft
        # The plain call is passed on, so that it is not built a second time.
        return replace(draft, unedited=draft.case.plain).under(property.name, extras)

    def _draw_from(self, strategy: st.SearchStrategy[Any]) -> Any:
        return draw_with(self._rng, lambda draw: draw(strategy), f"op {self.op.name!r}")

    def _draw_call_and_styles(
        self, size: Wanted, limit: float, draw: st.DrawFn
    ) -> tuple[Call, list[Style]]:
        """A call that is over the limit gets no styles."""
        call, format = draw_call(draw, self.op, self.support, size)
        if _elements_up_to(limit, call) > limit:
            return call, []
        turn = self._ordinary_draws // max(len(self.support.shapes), 1)
        return call, draw_styles(packed(draw), call, self.support, format, turn)

    def _distinct(self, drafts: list[Draft]) -> list[Draft]:
        """Where the second layout of a pair makes no difference, other values take its place."""
        for index in range(1, len(drafts), 2):
            if drafts[index].case == drafts[index - 1].case:
                drafts[index] = self.with_new_values(drafts[index])
        return drafts

    def _is_valid(self, draft: Draft) -> bool:
        try:
            check_case(self.op, draft.case, most_computed=MOST_ELEMENTS_COMPUTED)
        except UsageError:
            return False
        return True

    @cached_property
    def _plain(self) -> list[Draft]:
        if self.support.is_empty:
            return []
        return plain_drafts(self.op, self.support, self._limit)


def _elements_up_to(limit: float, call: Call) -> int:
    """To learn the results' sizes means computing them, so inputs over the limit settle it."""
    return call.input_elements if call.input_elements > limit else call.elements
