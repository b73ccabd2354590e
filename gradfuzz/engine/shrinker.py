"""Shrinking a failure: its shape by bisection, its call by Hypothesis, its style step by step.

benchmarks/shrinking.py measures what each pass is worth.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

from gradfuzz.engine.bugs import Hit
from gradfuzz.engine.drawing import Origin
from gradfuzz.engine.reproducer import Reproducer
from gradfuzz.engine.sample import Sample
from gradfuzz.engine.sampler import Sampler
from gradfuzz.engine.simpler import (
    bisect,
    cropped_styles,
    plainer_styles,
    reseeded_styles,
    round_numbers,
)
from gradfuzz.model import formats
from gradfuzz.model.giant import is_giant, is_slow
from gradfuzz.model.values import EXACT_ELEMENTS, arrays_of
from gradfuzz.strategies.calls import Call, InvalidCallError
from gradfuzz.strategies.shapes import LARGE, Shape, Wanted
from gradfuzz.strategies.styles import Style, ValueStyle

# How many sets of values a call is tried with, by the most elements in it.
_CHANCES = {4: 16, 2**12: 5, 2**17: 2, math.inf: 1}
# Above this every try counts, and a size within 2% of the least is near enough.
_COSTLY, _NEAR_ENOUGH = 2**17, 0.02
# The same for a case that takes many seconds.
_NEAR_ENOUGH_IF_SLOW = 0.08
_ROUNDS = 6
_FRESH_DRAWS, _TINY = 800, 24
_PATTERNS = [(1.0,), (0.0,), (-1.0,), (0.0, 1.0), (1.0, 2.0, 3.0), (0.5,), (2.0,)]
_PLAIN_VALUES = [ValueStyle(exact=pattern) for pattern in _PATTERNS] + [ValueStyle()]
_STRETCHES_TRIED = 48


class Shrinker:
    """`best` is always a case that fails, so shrinking can be cut short at any point."""

    def __init__(self, sampler: Sampler, reproducer: Reproducer, start: Hit) -> None:
        self._drawer, self._support, self._reproducer = sampler.drawer, sampler.support, reproducer
        self._with_new_values = sampler.with_new_values
        self.best = start
        self._passed: set[str] = set()

    def shrink(self) -> None:
        if self._size <= _COSTLY:
            self.simplify_style()
        for _ in range(_ROUNDS):
            before = self._sample.call.arguments
            self.shorten_axes()
            if is_slow(self._sample.case):
                self.simplify_at_once()
                return
            self.merge_axes()
            self.simplify_style()
            self.shrink_call()
            if self._size > LARGE:
                break
            if self._sample.call.arguments == before and not self.draw_afresh():
                break
        self.simplify_values()
        self.simplify_style()
        if self._size <= _COSTLY:
            # With plain values, and perhaps another dtype, a shorter axis may do.
            self.shorten_axes()
            self.simplify_values()
            self.simplify_style()

    @property
    def _sample(self) -> Sample:
        assert self.best.sample is not None
        return self.best.sample

    @property
    def _size(self) -> int:
        """That of the largest tensor, with an empty axis counted as 1."""
        return max(_extent(operand.shape) for operand in self._sample.case.operands)

    def _adopt(self, sample: Sample) -> bool:
        try:
            case = sample.case
        except InvalidCallError:
            return False
        if self._sample.case.repeats and is_giant(case.elements) and not case.repeats:
            # With no axis to repeat, a smaller case would take far more time and memory.
            return False
        key = repr((case, [operand.same_as for operand in case.inputs]))
        if key in self._passed or not self._support.allows(case):
            return False
        hit = self.best if case == self._sample.case else self._reproducer.hit(sample)
        if hit is None:
            self._passed.add(key)
            return False
        self.best = replace(hit, sample=sample)
        return True

    def shorten_axes(self) -> None:
        """Takes each axis of the first tensor, the longest first, to where the failure starts."""
        shape = self._sample.call.shape
        for axis in sorted(range(len(shape)), key=lambda axis: -shape[axis]):
            slack = _NEAR_ENOUGH if self._size > _COSTLY else 0
            if is_slow(self._sample.case):
                # A failure that is a matter of size often starts just below, and one try tells.
                slack = _NEAR_ENOUGH_IF_SLOW
                if self._adopt_length(axis, max(1, int(shape[axis] * (1 - slack)))) is False:
                    continue
            bisect(self._sample.call.shape[axis], partial(self._adopt_length, axis), slack)

    def simplify_at_once(self) -> None:
        """The two boldest steps, for a case that is too slow for many."""
        self._adopt(self._sample.changing(format=formats.NO_CAST, strides=(), same_as=None))
        plain = self._sample
        for seed, name in enumerate(plain.names):
            plain = plain.changing([name], values=ValueStyle(seed=seed))
        self._adopt(plain)

    def _adopt_length(self, axis: int, length: int) -> bool | None:
        shape = self._sample.call.shape
        return self._adopt_shape((*shape[:axis], length, *shape[axis + 1 :]))

    def merge_axes(self) -> None:
        """The same elements in fewer axes."""
        for axis in reversed(range(len(self._sample.call.shape))):
            shape = self._sample.call.shape
            merged = (*shape[:axis], math.prod(shape[axis : axis + 2]), *shape[axis + 2 :])
            if len(merged) < len(shape) or shape == (1,):
                # Options such as `dim` may have to change with the rank.
                self._adopt_shape(
                    () if shape == (1,) else merged, calls=1 if self._size > _COSTLY else 4
                )

    def _adopt_shape(self, shape: Shape, calls: int = 1) -> bool | None:
        """None if the op cannot take the shape."""
        alike = self._drawer.redraw(self._sample.call, self._sample.origin, shape)
        return any(self._adopt_call(*drawn) for drawn in alike[:calls]) if alike else None

    def shrink_call(self) -> None:
        """Options, optional tensors and lists, and any shape that bisection could not set."""
        origin = self._sample.origin
        self._drawer.shrink(origin, lambda call: self._adopt_call(call, origin))

    def draw_afresh(self) -> bool:
        """Looks for a tiny call of the same rank: options or values may have to change too."""
        if self._size <= _TINY or self._reproducer.flaky:
            return False
        sample = self._sample
        for seed in range(_FRESH_DRAWS):
            origin = Origin(seed, Wanted(_TINY))
            call = self._drawer.draw(origin)
            if call is None or len(call.shape) != len(sample.call.shape):
                continue
            if call.input_elements <= _TINY and self._is_no_larger(call):
                tiny = replace(sample, call=call, origin=origin)
                if self._adopt(self._with_new_values(tiny) if seed % 2 else tiny):
                    return True
        return False

    def _is_no_larger(self, call: Call) -> bool:
        shapes = [spec.shape for spec in call.specs.values()]
        # An empty tensor is an edge case of its own, not a smaller example.
        if any(0 in shape for shape in shapes) and not self._sample.case.has_empty:
            return False
        try:
            return max(map(_extent, shapes)) <= self._size and call.elements <= self._size
        except InvalidCallError:
            return False

    def _adopt_call(self, call: Call, origin: Origin) -> bool:
        if not self._is_no_larger(call):
            return False
        chances = next(number for most, number in _CHANCES.items() if call.input_elements <= most)
        styles = islice(
            self.other_chances(call), min(chances, 2) if self._reproducer.flaky else chances
        )
        samples = (replace(self._sample, call=call, style=style, origin=origin) for style in styles)
        return any(map(self._adopt, samples))

    def other_chances(self, call: Call) -> Iterator[Style]:
        """Another shape moves the values about, so a failure that needs some gets a few chances."""
        sample = self._sample
        yield sample.style
        if strided := [operand.name for operand in sample.case.operands if operand.strides]:
            # The one kind of stride that a single axis can have.
            yield sample.changing(strided, strides=("stepped",)).style
        if self._size <= _COSTLY and call.input_elements <= EXACT_ELEMENTS:
            yield from cropped_styles(sample, self.best.failure, call)
        yield from reseeded_styles(sample)

    def simplify_style(self) -> None:
        """Toward no format, no strides, separate tensors, few gradients and the first dtype."""
        tried: set[str] = set()
        while untried := [
            s for s in plainer_styles(self._sample, self._support) if s[0] not in tried
        ]:
            step, sample = untried[0]
            tried.add(step)
            self._adopt(sample)

    def simplify_values(self) -> None:
        # The upstream gradients go first, while the inputs still give them something to act on.
        names = sorted(self._sample.names, key=lambda name: name in self._sample.call.specs)
        for name in names:
            current = self._sample.style.of(name).values
            for values in _PLAIN_VALUES[:: len(_PATTERNS) if self._size > _COSTLY else 1]:
                if values == current or self._adopt_values(name, values):
                    break
            exact = self._sample.style.of(name).values.exact
            if len(exact) == 1 and exact not in _PATTERNS:
                any(
                    self._adopt_values(name, ValueStyle(exact=(v,)))
                    for v in round_numbers(exact[0])
                )
            elif exact not in _PATTERNS and self._size <= _COSTLY:
                self.simplify_elements(name)

    def _adopt_values(self, name: str, values: ValueStyle) -> bool:
        spec = self._sample.call.specs.get(name)
        if spec and values.exact and (spec.pooling or not all(map(spec.admits, values.exact))):
            return False
        return self._adopt(self._sample.changing([name], values=values))

    def simplify_elements(self, name: str) -> None:
        """Sets ever shorter stretches to 0 or 1, and rounds the single values that are left."""
        array = arrays_of(self._sample.call.op, self._sample.case)[name]
        if not 0 < array.size <= EXACT_ELEMENTS:
            return
        values: list[float] = array.astype(float).ravel().tolist()

        def set_to(start: int, stop: int, value: float) -> bool:
            nonlocal values
            changed = [*values[:start], *[value] * (stop - start), *values[stop:]]
            if changed == values or self._adopt_values(name, ValueStyle(exact=tuple(changed))):
                values = changed
                return True
            return False

        stretches = [(0, len(values))]
        for start, stop in islice(stretches, _STRETCHES_TRIED):
            if stop - start == 1:
                any(set_to(start, stop, value) for value in round_numbers(values[start]))
            elif not (set_to(start, stop, 0.0) or set_to(start, stop, 1.0)):
                middle = (start + stop) // 2
                stretches += [(start, middle), (middle, stop)]


def _extent(shape: Shape) -> int:
    return math.prod(size or 1 for size in shape)
