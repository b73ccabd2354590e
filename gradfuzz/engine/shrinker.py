"""Shrinking a failure. Hypothesis shrinks the call; its style is then made plain step by step."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from gradfuzz.engine.drawing import Origin
from gradfuzz.engine.reproducer import Hit, Reproducer
from gradfuzz.engine.sample import Sample
from gradfuzz.engine.sampler import Sampler
from gradfuzz.model import formats
from gradfuzz.model.values import EXACT_ELEMENTS, arrays_of
from gradfuzz.strategies.calls import Call
from gradfuzz.strategies.shapes import Shape, Wanted
from gradfuzz.strategies.styles import Style, ValueStyle

_CHEAP_ELEMENTS = 2**12
_TINY_ELEMENTS, _STYLES_FOR_TINY = 4, 16
_RESTARTS, _DRAWS_PER_RESTART, _DRAWS_FOR_FEWER_AXES = 10, 600, 100
_PATTERNS = [(1.0,), (0.0,), (-1.0,), (0.0, 1.0), (1.0, 2.0, 3.0), (0.5,), (2.0,)]
_ROUND_NUMBERS = [0.0, 1.0, -1.0, 2.0, -2.0, 0.5, 3.0]


class Shrinker:
    """`best` is always a case that fails, so shrinking can be cut short at any point."""

    def __init__(self, sampler: Sampler, reproducer: Reproducer, start: Hit) -> None:
        self._drawer, self._support, self._reproducer = sampler.drawer, sampler.support, reproducer
        self.best = start
        self._tried: dict[str, Hit | None] = {}

    def shrink(self) -> None:
        self._simplify_layout()
        self._shrink_call()
        for _ in range(_RESTARTS):
            self._simplify_layout()
            self._simplify_dtypes()
            if not self._find_smaller_call():
                break
            self._shrink_call()
        if self._find_flatter_call():
            self._shrink_call()
        for _ in range(2):
            self._simplify_values()
            self._simplify_dtypes()
            self._simplify_layout()

    def _adopt(self, sample: Sample) -> bool:
        if not self._support.allows(sample.case):
            return False
        key = repr(sample.case)
        if key not in self._tried:
            same = sample.case == self.best.sample.case
            self._tried[key] = self.best if same else self._reproducer.hit(sample)
            if sample.case.elements > _CHEAP_ELEMENTS and self._tried[key]:
                # Its results are too large to keep around.
                self.best = replace(self._tried.pop(key) or self.best, sample=sample)
                return True
        if hit := self._tried[key]:
            self.best = replace(hit, sample=sample)
        return hit is not None

    def _shrink_call(self) -> None:
        origin = self.best.sample.origin
        self._drawer.shrink(origin, lambda call: self._adopt_call(call, origin, self._size))

    @property
    def _size(self) -> int:
        return _extent(operand.shape for operand in self.best.sample.case.operands)

    def _adopt_call(self, call: Call, origin: Origin, limit: int, luck: int = 0) -> bool:
        """A nonzero `luck` tries fewer sets of values, but other ones."""
        shapes = [spec.shape for spec in call.specs.values()]
        if _extent(shapes) > limit or call.elements > limit:
            return False
        # An empty tensor is an edge case of its own, not a smaller example.
        if any(0 in shape for shape in shapes) and not self.best.sample.case.has_empty:
            return False
        # Few elements give a value few places to turn up in, and cost little to try again.
        count = _STYLES_FOR_TINY if call.input_elements <= _TINY_ELEMENTS else 5
        if call.input_elements > _CHEAP_ELEMENTS or self._reproducer.flaky:
            count = 2 if call.input_elements <= _CHEAP_ELEMENTS * 32 else 1
        styles: Iterable[Style] = self._styles()
        if luck:
            other = self._rerolled(luck + 1)
            styles = [self._rerolled(luck), other]
        return any(
            self._adopt(replace(self.best.sample, call=call, style=style, origin=origin))
            for style in islice(styles, count)
        )

    def _styles(self) -> Iterator[Style]:
        """Another shape moves the values about, so a failure that needs some gets a few chances."""
        sample, failure = self.best.sample, self.best.failure
        yield sample.style
        if strided := [operand.name for operand in sample.case.operands if operand.strides]:
            # The one kind of stride that a single axis can have.
            yield sample.changing(strided, strides=("stepped",)).style
        if failure.elements and failure.wrong is not None and self._size <= _CHEAP_ELEMENTS * 32:
            # Every element like the one that went wrong.
            witness = sample
            for name, array in arrays_of(sample.call.op, sample.case).items():
                if array.shape == failure.wrong.shape:
                    value = float(array[failure.elements[0].index])
                    witness = witness.changing([name], values=ValueStyle(exact=(value,)))
            yield witness.style
        yield from map(self._rerolled, range(1, _STYLES_FOR_TINY))

    def _rerolled(self, turn: int) -> Style:
        style = self.best.sample.style
        for name in self.best.sample.names:
            operand = style.of(name)
            values = replace(operand.values, seed=operand.values.seed + turn * 7919)
            style = style.changing([name], values=values, stride_seed=operand.stride_seed + turn)
        return style

    def _find_smaller_call(self) -> bool:
        """Draws afresh at a smaller size, since shrinking one choice at a time can get stuck."""
        limit, effort = self._size * 2 // 3, 2**20 + 2 * self._size
        draws = min(_DRAWS_PER_RESTART, 80 * limit) // (6 if self._reproducer.flaky else 1)
        for attempt in range(draws):
            origin = Origin(self._size * _DRAWS_PER_RESTART + attempt, Wanted(limit))
            if not attempt:
                # First the same draw again, with its long axis halved.
                seed, size = self.best.sample.origin
                origin = Origin(seed, Wanted(limit, size.large))
            call = self._drawer.draw(origin)
            if call is not None and call.input_elements <= limit:
                effort -= call.input_elements
                if effort < 0:
                    break
                if self._adopt_call(call, origin, limit, luck=attempt):
                    return True
        return False

    def _find_flatter_call(self) -> bool:
        """Looks for the same size in fewer axes, which Hypothesis misses where dims must follow."""
        found = False
        affordable = self._size <= _CHEAP_ELEMENTS and not self._reproducer.flaky
        for attempt in range(_DRAWS_FOR_FEWER_AXES * affordable):
            if (rank := _rank(self.best.sample.call)) < 2:
                break
            origin = Origin(attempt, Wanted(self._size))
            if (call := self._drawer.draw(origin)) is not None and _rank(call) < rank:
                found |= self._adopt_call(call, origin, self._size)
        return found

    def _simplify_layout(self) -> None:
        for plain in ({"format": formats.NO_CAST}, {"strides": ()}):
            if not self._adopt(self.best.sample.changing(None, **plain)):
                for name in reversed(self.best.sample.names):
                    self._adopt(self.best.sample.changing([name], **plain))
        self._move_format_to_first_operand()
        for operand in self.best.sample.case.operands:
            kinds = operand.stride_kinds if len(operand.stride_kinds) > 1 else ()
            any(self._adopt(self.best.sample.changing([operand.name], strides=(k,))) for k in kinds)
            plainer = [format for format in formats.PRIVATE if format < operand.format]
            if self._size <= _CHEAP_ELEMENTS:
                any(
                    self._adopt(self.best.sample.changing([operand.name], format=f))
                    for f in plainer
                )
        for operand in reversed(self.best.sample.case.inputs):
            if operand.requires_grad:
                self._adopt(self.best.sample.changing([operand.name], requires_grad=False))

    def _move_format_to_first_operand(self) -> None:
        """Otherwise an optional tensor that merely carries the format would seem to be needed."""
        first, *others = self.best.sample.case.operands
        carriers = [operand for operand in others if operand.format in formats.PRIVATE]
        if len(carriers) == 1 and first.format not in formats.PRIVATE:
            plain = self.best.sample.changing(format=formats.NO_CAST)
            self._adopt(plain.changing([first.name], format=carriers[0].format))

    def _simplify_dtypes(self) -> None:
        current = self.best.sample.case.dtype
        for dtype in self._drawer.op.dtypes:
            if self._adopt(self.best.sample.in_dtype(dtype)) or dtype == current:
                return

    def _simplify_values(self) -> None:
        # The upstream gradient goes first, while the inputs still give it something to act on.
        for name in (*self.best.sample.call.upstreams, *self.best.sample.call.specs):
            current = self.best.sample.style.of(name).values
            plain = [ValueStyle(exact=pattern) for pattern in _PATTERNS]
            plain += [ValueStyle(seed=seed) for seed in range(3)]
            for values in plain if self._size <= _CHEAP_ELEMENTS * 32 else plain[:1] + plain[-1:]:
                if values == current or self._adopt_values(name, values):
                    break
            exact = self.best.sample.style.of(name).values.exact
            if len(exact) == 1 and exact not in _PATTERNS:
                any(self._adopt_values(name, ValueStyle(exact=(v,))) for v in _rounder(exact[0]))
            elif exact not in _PATTERNS:
                self._simplify_elements(name)

    def _adopt_values(self, name: str, values: ValueStyle) -> bool:
        spec = self.best.sample.call.specs.get(name)
        if spec and values.exact and (spec.pooling or not all(map(spec.admits, values.exact))):
            return False
        return self._adopt(self.best.sample.changing([name], values=values))

    def _simplify_elements(self, name: str) -> None:
        sample = self.best.sample
        array = arrays_of(sample.call.op, sample.case)[name]
        if not 0 < array.size <= EXACT_ELEMENTS:
            return
        values: list[float] = array.astype(float).ravel().tolist()

        def set_to(start: int, stop: int, value: float) -> bool:
            nonlocal values
            changed = [*values[:start], *[value] * len(values[start:stop]), *values[stop:]]
            if changed == values or self._adopt_values(name, ValueStyle(exact=tuple(changed))):
                values = changed
                return True
            return False

        stretches, tries = [(0, len(values))], 0
        while stretches and (tries := tries + 1) <= 48:
            start, stop = stretches.pop(0)
            if stop - start == 1:
                any(set_to(start, stop, value) for value in _rounder(values[start]))
            elif not (set_to(start, stop, 0.0) or set_to(start, stop, 1.0)):
                stretches += [(start, middle := (start + stop) // 2), (middle, stop)]


def _extent(shapes: Iterable[Shape]) -> int:
    """The size of the largest tensor, with an empty axis counted as 1."""
    return max(math.prod(size or 1 for size in shape) for shape in shapes)


def _rank(call: Call) -> int:
    return max(len(spec.shape) for spec in call.specs.values())


def _rounder(value: float) -> list[float]:
    """Values that read better than `value`, the best first."""
    if not math.isfinite(value):
        return _ROUND_NUMBERS[:3]
    powers = [math.copysign(10.0**exponent, value) for exponent in (1, 2, 3, 4, 8, 20)]
    digits = [float(f"{value:.{count}g}") for count in (1, 2, 3)]
    return _ROUND_NUMBERS + [power for power in powers if abs(power) <= abs(value)] + digits
