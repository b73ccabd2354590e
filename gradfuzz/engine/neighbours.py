"""Calls one step away from a model's own: other values, dtypes, layouts, sizes and options."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import cycle
from random import Random

from hypothesis import strategies as st

from gradfuzz.engine.like import at_shape
from gradfuzz.engine.sample import Sample
from gradfuzz.engine.sampler import Sampler
from gradfuzz.model import formats
from gradfuzz.model.case import Option
from gradfuzz.model.dtypes import FLOAT_INFO
from gradfuzz.model.errors import UsageError
from gradfuzz.recording.cases import MOST_ELEMENTS_COMPUTED, is_random
from gradfuzz.recording.describing import finite_range
from gradfuzz.recording.examples import examples_of
from gradfuzz.store.validation import check_case
from gradfuzz.strategies.calls import Call
from gradfuzz.strategies.layouts import draw_format, draw_layout
from gradfuzz.strategies.styles import Style

Step = Callable[[Sample], Sample | None]

_SEEDS = 2**24
# Formats have tiles of 16; kernels have blocks of 32 bytes and more.
_EDGES = (16, 16, 32, 64, 128)
# After this many steps in a row that lead nowhere, a drawn case takes the turn.
_FUTILE_STEPS = 24


def neighbours(sample: Sample, sampler: Sampler) -> Iterator[Sample]:
    """Endless, and seeded by the sampler. Each is within its support, and valid on the CPU."""
    walk = _Walk(sampler)
    steps = cycle([walk.dtype, walk.layout, walk.size, walk.option, walk.values, walk.size])
    while True:
        tries = (walk.take(next(steps), sample) for _ in range(_FUTILE_STEPS))
        if neighbour := next(filter(None, tries), None):
            yield neighbour
        else:
            yield from sampler.ordinary() or [sample]


class _Walk:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self._support = sampler, sampler.support
        self._rng = Random(sampler.draw_extra(st.integers(0, _SEEDS)))

    def take(self, step: Step, start: Sample) -> Sample | None:
        """Every neighbour gets other values too, as the same ones again would show less."""
        with contextlib.suppress(UsageError):
            inside = None if self._support.is_empty else self._within_support(start)
            if moved := inside and step(inside):
                moved = self._reseeded(moved)
                check_case(moved.call.op, moved.case, most_computed=MOST_ELEMENTS_COMPUTED)
                return moved if self._support.allows(moved.case) else None
        return None

    def _within_support(self, sample: Sample) -> Sample | None:
        """Moved to what `--dtypes`, `--formats` and `--shape` ask for, and the target has."""
        support, moved = self._support, sample
        if support.shapes:
            call = at_shape(self._sampler.drawer, sample.call, self._rng.choice(support.shapes))
            if call is None:
                return None
            moved = replace(moved, call=call)
        dtypes = {moved.style.dtype, *(own.dtype for own in moved.style.operands.values())}
        if not dtypes <= {None, *support.dtypes}:
            moved = moved.in_dtype(self._rng.choice(support.dtypes))
        if not support.strided:
            moved = moved.changing(strides=())
        return moved if support.allows(moved.case) else self.layout(moved)

    def _reseeded(self, sample: Sample) -> Sample:
        operands = {
            name: replace(own, values=replace(own.values, seed=self._seed(), exact=()))
            for name, own in sample.style.operands.items()
        }
        return sample.styled(Style(sample.style.dtype, operands))

    def _seed(self) -> int:
        return self._rng.randrange(_SEEDS)

    def values(self, sample: Sample) -> Sample:
        return sample

    def dtype(self, sample: Sample) -> Sample | None:
        floats = [operand for operand in sample.case.operands if operand.is_float]
        largest = max(abs(end) for operand in floats for end in finite_range(operand.values))
        others = [
            dtype
            for dtype in self._support.dtypes
            if dtype != sample.style.dtype and largest <= FLOAT_INFO[dtype].largest
        ]
        return sample.in_dtype(self._rng.choice(others)) if others else None

    def layout(self, sample: Sample) -> Sample | None:
        plain, support = (
            self._reseeded(sample).changing(format=formats.NO_CAST, strides=()),
            self._support,
        )

        def draw_style(draw: st.DrawFn) -> Style:
            format = draw_format(draw, support)
            private = format in support.formats
            return draw_layout(
                draw,
                plain.style,
                support,
                format,
                private=private,
                strided=None if private else True,
            )

        style = self._sampler.drawer.run(draw_style, self._seed())
        return sample.styled(style) if style else None

    def size(self, sample: Sample) -> Sample | None:
        shape = sample.call.shape
        if not shape or self._support.shapes:
            return None
        axis, edge = self._rng.randrange(len(shape)), self._rng.choice(_EDGES)
        old = shape[axis]
        below = (old - 1) // edge * edge
        # Steps of 2 are for an axis that must stay even.
        near = [
            old - 1,
            old + 1,
            old - 2,
            old + 2,
            below,
            below + 1,
            below + edge,
            below + edge + 1,
        ]
        lengths = [
            length for length in near if 0 < length <= max(2 * old, old + 2) and length != old
        ]
        changed = (*shape[:axis], self._rng.choice(lengths), *shape[axis + 1 :])
        call = at_shape(self._sampler.drawer, sample.call, changed)
        return replace(sample, call=call) if call else None

    def option(self, sample: Sample) -> Sample | None:
        call = sample.call
        examples = [Call(call.op, arguments) for arguments in examples_of(call.op)]
        changes = [change for example in examples for change in _changes(call, example)]
        if not changes:
            return None
        name = self._rng.choice(sorted({name for name, _ in changes}))
        changed = call.changing(name, self._rng.choice([v for key, v in changes if key == name]))
        return None if is_random(call.op, changed.options) else replace(sample, call=changed)


def _changes(call: Call, example: Call) -> Iterator[tuple[str, Option]]:
    """The example's options that `call` may borrow: options can be valid only together."""
    if example.specs.keys() != call.specs.keys():
        return
    names = dict.fromkeys([*call.options, *example.options])
    pairs = {name: (call.options.get(name), example.options.get(name)) for name in names}
    unlike = {name for name, pair in pairs.items() if not _are_alike(name, *pair)}
    for name, (ours, theirs) in pairs.items():
        is_size = isinstance(ours, tuple) or isinstance(theirs, tuple)
        if ours != theirs and unlike <= {name} and not is_size:
            yield name, theirs


def _are_alike(name: str, ours: Option, theirs: Option) -> bool:
    if isinstance(theirs, float) and isinstance(ours, int | float):
        return (ours > 0) == (theirs > 0)
    return ours == theirs or name == "dim" or isinstance(ours, tuple)
