"""Making a failing case small: edit it, check it, and keep the edit if it still fails.

benchmarks/shrinking.py measures what each pass is worth.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice

from gradfuzz.engine.schedule import Work, at_once
from gradfuzz.engine.sources import Source
from gradfuzz.model import formats
from gradfuzz.model.case import LARGE
from gradfuzz.model.errors import UsageError
from gradfuzz.model.failure import Failure
from gradfuzz.model.giant import is_giant, is_slow
from gradfuzz.model.values import EXACT_ELEMENTS, arrays_of
from gradfuzz.store.validation import check_case
from gradfuzz.strategies import edits
from gradfuzz.strategies.calls import Call, InvalidCallError
from gradfuzz.strategies.draft import Draft
from gradfuzz.strategies.drawing import Origin, call_from, examples_of, shrink_call
from gradfuzz.strategies.resizing import resized_axis, with_length
from gradfuzz.strategies.shapes import Shape, Wanted
from gradfuzz.strategies.styles import ValueStyle

# How many sets of values a call is tried with, by the most elements in it.
_CHANCES = {4: 16, 2**12: 5, 2**17: 2, math.inf: 1}
_CHANCES_IF_FLAKY = 2
# Above this many elements every try counts, and a length within 2% of the least is near enough.
_COSTLY = 2**17
_NEAR_ENOUGH = 0.02
_NEAR_ENOUGH_IF_SLOW = 0.08
# An op that cannot take a length may take the next multiple of one of these.
_MULTIPLES = (1, 2, 16, 32)
_ROUNDS = 6
_FRESH_DRAWS = 800
_TINY = 24
_STRETCHES_TRIED = 48
_ROUND_NUMBERS = [0.0, 1.0, -1.0, 2.0, -2.0, 0.5, 3.0]
# Values that take one line at any size, the plainest first. A ramp starts again after seven steps,
# so that it lines up with no tile.
_ONES = (1.0,)
_RAMP = (0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875)
_SIGNED_RAMP = (-3.0, -2.0, -1.0, 0.0, 1.0, 2.0, 3.0)
_PATTERNS = [_ONES, (0.0,), (-1.0,), (0.0, 1.0), (1.0, 2.0, 3.0), (0.5,), (2.0,)]
_PATTERNS_IF_COSTLY = [_ONES, (0.0,), (0.0, 1.0)]


class _TurnIsOverError(Exception):
    pass


class Shrinker:
    """`best` always fails, so shrinking can be cut short at any point."""

    def __init__(
        self,
        source: Source,
        start: Draft,
        failure: Failure,
        fails: Callable[[Draft], Failure | None],
        *,
        is_flaky: bool = False,
        turn_is_over: Callable[[], bool] = lambda: False,
    ) -> None:
        """`fails` checks a draft, and gives its failure if that is the same as `failure`."""
        self.best = start
        self._failure = failure
        self._source = source
        self._support = source.support
        self._fails = fails
        self._is_flaky = is_flaky
        self._turn_is_over = turn_is_over
        self._passed: set[str] = set()

    def shrink(self) -> Work[None]:
        if self._size <= _COSTLY:
            yield from self.simplify_style()
        for _ in range(_ROUNDS):
            before = self.best.call.arguments
            yield from self.shorten_axes()
            if is_slow(self.best.case):
                yield from self.simplify_at_once()
                return
            yield from self.merge_axes()
            yield from self.shorten_other_operands()
            yield from self.shorten_later_axes()
            yield from self.simplify_style()
            if self._size > EXACT_ELEMENTS:
                # It may well stay large, and then its script is short only if its values are plain.
                yield from self.simplify_values()
            yield from self.shrink_options()
            if self._size > LARGE:
                break
            if self.best.call.arguments == before:
                yield from self.draw_afresh()
            if self.best.call.arguments == before:
                break
        yield from self.simplify_values()
        yield from self.simplify_style()
        if self._size <= _COSTLY:
            # With plain values, and perhaps another dtype, a shorter axis may do.
            yield from self.shorten_axes()
            yield from self.simplify_values()
            yield from self.simplify_style()

    # Shapes

    def shorten_axes(self) -> Work[None]:
        """Takes each axis of the first tensor, the longest first, to where the failure starts."""
        shape = self.best.call.shape
        for axis in sorted(range(len(shape)), key=lambda axis: -shape[axis]):
            slack = _NEAR_ENOUGH if self._size > _COSTLY else 0
            if is_slow(self.best.case):
                # A failure that is a matter of size often starts just below, and one try tells.
                slack = _NEAR_ENOUGH_IF_SLOW
                shorter = self._with_length(axis, max(1, int(shape[axis] * (1 - slack))))
                was_adopted = yield from self._adopt_a_call(shorter)
                if shorter and not was_adopted:
                    continue
            yield from self._bisect(axis, slack)

    def _bisect(self, axis: int, slack: float) -> Work[None]:
        start = self.best.call.shape[axis]
        if start == 0:
            yield from self._adopt_a_call(self._with_length(axis, 1))
            return
        passing = 0
        while length := _next_length(start, passing, self.best.call.shape[axis], slack):
            if not (yield from self._adopt_length(axis, length)):
                passing = length
        # A kernel's path for aligned sizes takes 128 as it takes 384, and halving never gets there.
        failing = self.best.call.shape[axis]
        alignment = math.gcd(failing, 2**62)
        if formats.TILE <= alignment < failing:
            yield from self._adopt_a_call(self._with_length(axis, alignment))

    def _adopt_length(self, axis: int, wanted: int) -> Work[bool]:
        """Tries the first length from `wanted` up that the op takes."""
        lengths = dict.fromkeys(math.ceil(wanted / multiple) * multiple for multiple in _MULTIPLES)
        for length in lengths:
            if length >= self.best.call.shape[axis]:
                break
            if drafts := self._with_length(axis, length):
                return (yield from self._adopt_a_call(drafts))
        return False

    def _with_length(self, axis: int, length: int) -> list[Draft]:
        shape = with_length(self.best.call.shape, axis, length)
        return edits.with_shape(self.best, shape, self._support)[:1]

    def merge_axes(self) -> Work[None]:
        """The same elements in fewer axes."""
        for axis in reversed(range(len(self.best.call.shape))):
            shape = self.best.call.shape
            if shape == (1,):
                merged: Shape = ()
            elif axis + 1 < len(shape):
                merged = (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])
            else:
                continue
            # Options such as `dim` may have to change with the rank, so a few calls are tried.
            calls = 1 if self._size > _COSTLY else 4
            yield from self._adopt_a_call(
                edits.with_shape(self.best, merged, self._support)[:calls]
            )

    def shorten_other_operands(self) -> Work[None]:
        """Where another input is the largest, draws the call again under ever lower limits."""
        origin, call = self.best.origin, self.best.call
        if origin is None or not origin.size.above or call.input_elements <= math.prod(call.shape):
            return
        passing, failing = 0, call.input_elements
        while limit := _next_length(call.input_elements, passing, failing, _NEAR_ENOUGH):
            lower = Origin(origin.seed, origin.size._replace(most_elements=limit))
            smaller = call_from(lower, self._source.op, self._support)
            if smaller and (yield from self._adopt_a_call([self.best.with_call(smaller, lower)])):
                failing = limit
            else:
                passing = limit

    def shorten_later_axes(self) -> Work[None]:
        """Each axis of the tensors after the first, for an op that has no strategy to ask."""
        if self._source.op.is_declared:
            return
        for name, spec in list(self.best.call.specs.items())[1:]:
            for axis in range(len(spec.shape)):
                start = failing = self.best.call.specs[name].shape[axis]
                passing = 0
                while length := _next_length(start, passing, failing, 0):
                    shorter = resized_axis(self.best.call, name, axis, length)
                    if shorter and (yield from self._adopt_a_call([self.best.with_call(shorter)])):
                        failing = length
                    else:
                        passing = length

    # Options

    def shrink_options(self) -> Work[None]:
        """Options, optional tensors and lists, and any shape that bisection could not set."""
        if not examples_of(self._source.op):
            yield from self._leave_arguments_out()
            return
        origin = self.best.origin or Origin(0)
        # Hypothesis cannot pause. So it is stopped when the turn is over, and in the next turn it
        # starts again and is given the answers that it has had.
        answers: dict[str, bool] = {}
        while not self._let_hypothesis_shrink(origin, answers):
            yield

    def _let_hypothesis_shrink(self, origin: Origin, answers: dict[str, bool]) -> bool:
        """Returns whether it got to the end within this turn."""
        answered_before = len(answers)

        def fails(call: Call) -> bool:
            key = repr(call.arguments)
            if key not in answers:
                if self._turn_is_over() and len(answers) > answered_before:
                    raise _TurnIsOverError
                answers[key] = at_once(self._adopt_a_call([self.best.with_call(call, origin)]))
            return answers[key]

        try:
            shrink_call(origin, self._source.op, self._support, fails)
        except _TurnIsOverError:
            return False
        return True

    def _leave_arguments_out(self) -> Work[None]:
        """For an op without a strategy. The CPU says which arguments are optional."""
        for name in reversed(list(self.best.call.arguments)[1:]):
            try:
                without = edits.with_option(self.best, name, None)
                check_case(self._source.op, without.case.plain)
            except UsageError:
                continue
            yield from self._adopt_a_call([without])

    def draw_afresh(self) -> Work[None]:
        """Looks for a tiny call of the same rank: options or values may have to change too."""
        if self._size <= _TINY or self._is_flaky or not examples_of(self._source.op):
            return
        for seed in range(_FRESH_DRAWS):
            origin = Origin(seed, Wanted(_TINY))
            call = call_from(origin, self._source.op, self._support)
            if call is None or len(call.shape) != len(self.best.call.shape):
                continue
            if call.input_elements > _TINY or not self._is_no_larger(call):
                continue
            tiny = self.best.with_call(call, origin)
            if seed % 2:
                tiny = self._source.with_new_values(tiny)
            if (yield from self._adopt(tiny)):
                return

    def _adopt_a_call(self, drafts: list[Draft]) -> Work[bool]:
        """Adopts the first of these other calls that fails with some set of values."""
        for draft in drafts:
            if not self._is_no_larger(draft.call):
                continue
            elements = draft.call.input_elements
            chances = next(number for most, number in _CHANCES.items() if elements <= most)
            if self._is_flaky:
                chances = min(chances, _CHANCES_IF_FLAKY)
            if (yield from self._adopt_first(islice(self.other_chances(draft), chances))):
                return True
        return False

    def other_chances(self, draft: Draft) -> Iterator[Draft]:
        """Another shape moves the values about, so a failure that needs some gets a few chances."""
        yield draft
        if strided := [operand.name for operand in self.best.case.operands if operand.strides]:
            # This is the one kind of stride that a single axis can have.
            yield draft.changing(strided, strides=("stepped",))
        if self._size <= _COSTLY and draft.call.input_elements <= EXACT_ELEMENTS:
            yield edits.with_values_cut_from(draft, self.best, self._failure)
            yield edits.with_values_cut_from(draft, self.best, None)
        for turn in count(1):
            yield edits.reseeded(draft, turn)

    def _is_no_larger(self, call: Call) -> bool:
        shapes = [spec.shape for spec in call.specs.values()]
        # An empty tensor is an edge case of its own, not a smaller example.
        if any(0 in shape for shape in shapes) and not self.best.case.has_empty:
            return False
        try:
            return max(map(_extent, shapes)) <= self._size and call.elements <= self._size
        except InvalidCallError:
            return False

    # Styles and values

    def simplify_style(self) -> Work[None]:
        """Toward no format, no strides, separate tensors, few gradients and the first dtype."""
        tried: set[str] = set()
        while True:
            steps = dict(edits.simpler(self.best, self._support))
            untried = [step for step in steps if step not in tried]
            if not untried:
                return
            tried.add(untried[0])
            yield from self._adopt(steps[untried[0]])

    def simplify_at_once(self) -> Work[None]:
        """The boldest steps, for a case that is too slow for many."""
        yield from self._adopt(self.best.changing(format=formats.NO_CAST, strides=(), same_as=None))
        drafts = [self.best.changing(values=ValueStyle(exact=each)) for each in (_ONES, _RAMP)]
        small_integers = self.best
        for seed, name in enumerate(self.best.names):
            small_integers = small_integers.changing([name], values=ValueStyle(seed=seed))
        yield from self._adopt_first([*drafts, small_integers])

    def simplify_values(self) -> Work[None]:
        # The upstream gradients go first, while the inputs still give them something to act on.
        for name in sorted(self.best.names, key=lambda name: name in self.best.call.specs):
            for values in self._simple_values(name):
                if (yield from self._adopt_values(name, values)):
                    break
            exact = self.best.style.of(name).values.exact
            if exact in _PATTERNS:
                continue
            if len(exact) == 1:
                constants = [ValueStyle(exact=(value,)) for value in _round_numbers(exact[0])]
                drafts = [edits.with_values(self.best, name, each) for each in constants]
                yield from self._adopt_first(drafts)
            elif self._size <= _COSTLY:
                yield from self.simplify_elements(name)

    def _simple_values(self, name: str) -> Iterator[ValueStyle]:
        """Constants, short patterns and, for a tensor too long to list, ramps and one odd value."""
        for pattern in _PATTERNS if self._size <= _COSTLY else _PATTERNS_IF_COSTLY:
            yield ValueStyle(exact=pattern)
        operand = next(operand for operand in self.best.case.operands if operand.name == name)
        if operand.elements > _TINY:
            yield ValueStyle(exact=_RAMP)
            yield ValueStyle(exact=_SIGNED_RAMP)
        if operand.elements > EXACT_ELEMENTS:
            if edits.has_one_odd_element(self.best.style.of(name).values):
                return
            telling = edits.telling_elements(self.best, name, self._failure)
            for value in dict.fromkeys(telling.values()):
                yield ValueStyle(exact=(value,))
            for rest in (0.0, 1.0):
                for index, value in telling.items():
                    yield edits.one_odd_element(rest, index, value)
        yield ValueStyle()

    def simplify_elements(self, name: str) -> Work[None]:
        """Sets ever shorter stretches to 0 or 1, and rounds the single values that are left."""
        array = arrays_of(self._source.op, self.best.case)[name]
        if not 0 < array.size <= EXACT_ELEMENTS:
            return
        values: list[float] = array.astype(float).ravel().tolist()
        stretches = deque([(0, len(values))])
        for _ in range(_STRETCHES_TRIED):
            if not stretches:
                return
            start, stop = stretches.popleft()
            is_single = stop - start == 1
            candidates = _round_numbers(values[start]) if is_single else [0.0, 1.0]
            changed = yield from self._set_stretch(name, values, range(start, stop), candidates)
            if changed is not None:
                values = changed
            elif not is_single:
                middle = (start + stop) // 2
                stretches += [(start, middle), (middle, stop)]

    def _set_stretch(
        self, name: str, values: list[float], stretch: range, candidates: list[float]
    ) -> Work[list[float] | None]:
        """The values with the stretch set to the first candidate that still fails, if one does."""
        for value in candidates:
            changed = [*values[: stretch.start], *[value] * len(stretch), *values[stretch.stop :]]
            if changed == values:
                return values
            if (yield from self._adopt_values(name, ValueStyle(exact=tuple(changed)))):
                return changed
        return None

    def _adopt_values(self, name: str, values: ValueStyle) -> Work[bool]:
        return self._adopt_first([edits.with_values(self.best, name, values)])

    # Trying an edit

    @property
    def _size(self) -> int:
        """That of the largest tensor, with an empty axis counted as 1."""
        return max(_extent(operand.shape) for operand in self.best.case.operands)

    def _adopt_first(self, drafts: Iterable[Draft | None]) -> Work[bool]:
        for draft in filter(None, drafts):
            if (yield from self._adopt(draft)):
                return True
        return False

    def _adopt(self, draft: Draft) -> Work[bool]:
        """Makes the draft the best if it fails, and returns whether it did."""
        try:
            case = draft.case
        except InvalidCallError:
            return False
        if self.best.case.repeats and is_giant(case.elements) and not case.repeats:
            # With no axis to repeat, a smaller case would take far more time and memory.
            return False
        # The key is text because NaN does not equal itself.
        key = repr((case, [operand.same_as for operand in case.inputs]))
        if key in self._passed or not self._support.allows(case):
            return False
        failure = self._failure if case == self.best.case else self._fails(draft)
        if failure is None:
            self._passed.add(key)
        else:
            self.best = draft
            self._failure = failure
        yield
        return failure is not None


def _next_length(start: int, passing: int, failing: int, slack: float) -> int | None:
    """The next to try between a length that passes and one that fails. None when they are close."""
    if passing == 0 and failing == start and start > 1:
        return 1
    # Many faults need a length of one past a power of two. Rounding up, half of 513 is 257.
    halves: set[int] = {math.ceil(start / 2**times) for times in range(1, start.bit_length() + 1)}
    between = sorted(half for half in halves if passing < half < failing)
    if between:
        return between[(len(between) - 1) // 2]
    if failing - passing <= max(1, slack * failing):
        return None
    middle = (passing + failing) // 2
    if failing - passing == 2:
        return middle
    # Likewise an odd length stays odd for as long as it can.
    return middle + (failing - middle) % 2


def _round_numbers(value: float) -> list[float]:
    """Values that read better than `value`, the best first."""
    if not math.isfinite(value):
        return _ROUND_NUMBERS[:3]
    powers = [math.copysign(10.0**exponent, value) for exponent in (1, 2, 3, 4, 8, 20)]
    digits = [float(f"{value:.{count}g}") for count in (1, 2, 3)]
    return _ROUND_NUMBERS + [power for power in powers if abs(power) <= abs(value)] + digits


def _extent(shape: Shape) -> int:
    return math.prod(size or 1 for size in shape)
