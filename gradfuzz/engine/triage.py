"""Finding out by experiment what a minimal failure needs."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from gradfuzz.catalog import find_property
from gradfuzz.engine.bench import Bench
from gradfuzz.engine.bugs import Hit
from gradfuzz.engine.reproducer import Reproducer
from gradfuzz.engine.sample import Sample
from gradfuzz.model import formats
from gradfuzz.model.case import Case, Option
from gradfuzz.model.errors import UsageError
from gradfuzz.model.failure import NUMERIC
from gradfuzz.model.giant import is_slow
from gradfuzz.store.needs import Needs
from gradfuzz.store.validation import check_case
from gradfuzz.strategies.calls import Call
from gradfuzz.strategies.shapes import Shape
from gradfuzz.strategies.styles import STRIDE_KINDS, ValueStyle

# About where exponentials begin to overflow fp16.
WILD = 8.0
# Many failures need two or three elements to show at all. Only a longer axis is a matter of size.
_SHORT_AXIS = 4
# Enough draws to meet each of a dozen values.
_DRAWS_OF_AN_EXTRA, _MOST_OTHER_DRAWS = 80, 12


def with_plain_values(sample: Sample) -> Sample:
    """Small positive numbers, none equal to its neighbour or to its like in another operand."""
    for turn, operand in enumerate(sample.case.operands):
        if operand.is_float:
            pattern = tuple((5 + 3 * turn + 7 * step) % 23 / 32 + 1 / 64 for step in range(23))
            sample = sample.changing([operand.name], values=ValueStyle(exact=pattern))
    return sample


def with_tame_values(sample: Sample) -> Sample:
    """Kinks, ties and signs stay; Inf, NaN and magnitudes from `WILD` up go."""
    for name in sample.names:
        values = sample.style.of(name).values
        tame = replace(
            values,
            scale=min(values.scale, 7.0 if values.distribution == "whole" else 2.0),
            offset=values.offset if abs(values.offset) < 2 else 0.0,
            specials=tuple(kind for kind in values.specials if kind in ("kink", "zero", "tiny")),
            exact=tuple(v if abs(v) < WILD else math.copysign(1, v) for v in values.exact),
        )
        sample = sample.changing([name], values=tame)
    return sample


class Triage:
    """`symptom` and `phrases` hold what is known so far, so it can be cut short at any point."""

    def __init__(self, hit: Hit, reproducer: Reproducer, bench: Bench, *, shrunk: bool) -> None:
        assert hit.sample is not None
        self._failure, self._sample, self._case = hit.failure, hit.sample, hit.case
        self._passes, self._bench, self._support = reproducer.passes, bench, bench.sampler.support
        self.symptom = hit.symptom.model_copy(update={"needs": Needs(), "shrunk": shrunk})
        self.phrases: list[str] = []

    def run(self) -> None:
        if is_slow(self._case):
            smaller = "nothing much smaller failed; " if self.symptom.shrunk else ""
            phrase = f"size ({smaller}too large to try other dtypes, layouts and options)"
            self._need(phrase, min_elements=self._case.elements)
            self._cpu()
            return
        self._size()
        self._formats()
        self._strides()
        self._dtypes()
        self._arguments()
        self._extras()
        self._values()
        self._other_results()
        self._cpu()

    def _need(self, phrase: str | None, **keys: Any) -> None:
        self.phrases += [phrase] if phrase else []
        self.symptom.needs = (self.symptom.needs or Needs()).model_copy(update=keys)

    def _size(self) -> None:
        case = self._case
        longest = max((size for operand in case.inputs for size in operand.shape), default=1)
        if case.has_empty:
            # Some axes, such as glu's, take no odd length.
            filled = (partial(_filled, length) for length in (1, 2))
            if False not in map(self._passes_reshaped, filled):
                self._need("an empty tensor", empty=True)
        elif case.elements > 1:
            phrase = self._length(longest) if longest > _SHORT_AXIS else None
            self._need(phrase, min_elements=case.elements)
        elif not any(o.shape for o in case.operands) and self._passes_reshaped(lambda _: (2,)):
            # Any bug can shrink to 0-D, but this one exists only there.
            self._need("0-D tensors", ranks=[0])

    def _length(self, length: int) -> str | None:
        """Whether it takes an axis this long, or only this many elements."""

        def passes_with(*sizes: int) -> bool | None:
            return self._passes_reshaped(
                lambda shape: tuple(
                    n for size in shape for n in (sizes if size == length else [size])
                )
            )

        half = (length + 1) // 2
        shorter = next((n for n in (length - 1, length - 2, half) if passes_with(n)), None)
        elements = self._case.elements
        if shorter is None:
            return (
                f"size (nothing under {elements:,} elements failed)"
                if self.symptom.shrunk
                else None
            )
        if False in (passes_with(2, half), passes_with(2, half + 1)):
            return f"more than {elements // length * shorter:,} elements"
        return f"an axis longer than {shorter:,}"

    def _passes_reshaped(self, reshape: Callable[[Shape], Shape], **options: int) -> bool | None:
        call = self._sample.call
        specs = {
            name: replace(spec, shape=reshape(spec.shape)) for name, spec in call.specs.items()
        }
        return self._passes_as(Call(call.op, {**call.arguments, **specs, **options}))

    def _formats(self) -> None:
        private = [o for o in self._case.operands if o.format in formats.PRIVATE]
        names = [operand.name for operand in private] or self._sample.names
        outcomes: dict[int, bool | None] = {}
        for format in (formats.BASE, *self._support.formats) if self._support.formats else ():
            variant = self._sample.changing(names, format=format)
            if format == formats.BASE or format in variant.case.private_formats:
                outcomes[format] = self._passes(variant)
        passing = [format for format, passed in outcomes.items() if passed]
        if not passing:
            self._need("any format" if list(outcomes.values()).count(False) > 1 else None)
            return
        own = self._case.private_formats or {formats.BASE}
        failing = own | {format for format, passed in outcomes.items() if passed is False}
        if len(failing) > 1 and passing == [formats.BASE] and private:
            # What fails in every tiled format that could be tried is a matter of the aclop route.
            failing = set(self._support.formats)
        phrase = f"format {_listed(sorted(failing), 'or')}"
        if private:
            phrase += f" on {', '.join(names)}"
        if len(own) > 1:
            phrase = ", ".join(f"{o.name} in format {o.format}" for o in private)
        self._need(f"{phrase} (passes in {_listed(passing)})", formats=sorted(failing))

    def _strides(self) -> None:
        strided = [operand for operand in self._case.operands if operand.strides]
        if not strided or not self._passes(self._sample.changing(strides=())):
            can_have = self._support.strided and self._case.elements > 1
            self._need("any strides" if can_have else None)
            return
        names = [operand.name for operand in strided]
        failing = {kind for operand in strided for kind in operand.stride_kinds}
        self.symptom.strided = list(names)
        contiguous = self._sample.changing(strides=())
        for name in sorted(set(self._sample.names) - set(names)):
            if self._passes(contiguous.changing([name], strides=strided[0].stride_kinds)) is False:
                self.symptom.strided.append(name)
        passing = []
        for kind in sorted(set(STRIDE_KINDS) - failing):
            variant = self._sample.changing(names, strides=(kind,))
            laid_out = all(o.strides for o in variant.case.operands if o.name in names)
            if laid_out and self._passes(variant):
                passing.append(kind)
            else:
                # Shapes too small to show a kind of stride cannot clear it either.
                failing.add(kind)
        what = ", ".join(f"{o.name} {' and '.join(o.stride_kinds)}" for o in strided)
        self._need(f"{what} (passes {_listed(['contiguous', *passing])})", strides=sorted(failing))

    def _dtypes(self) -> None:
        own = {operand.dtype for operand in self._case.inputs if operand.is_float}
        outcomes = {d: self._passes(self._sample.in_dtype(d)) for d in self._support.dtypes}
        passing = [dtype for dtype, passed in outcomes.items() if passed]
        mixed = (
            any(self._sample.style.of(name).dtype for name in self._sample.names) and len(own) > 1
        )
        if mixed and passing:
            self._need(f"mixed dtypes (passes in {_listed(passing)})", mixed_dtypes=True)
        elif passing and (failing := [d for d in self._support.dtypes if d not in passing]):
            # A dtype that could not tell is not ruled out, nor is it said to fail.
            shown = [dtype for dtype in failing if outcomes[dtype] is False] or failing
            self._need(f"{_listed(shown, 'or')} (passes in {_listed(passing)})", dtypes=failing)
        else:
            self._need("any dtype" if list(outcomes.values()).count(False) > 1 else None)

    def _arguments(self) -> None:
        call, cures, given = self._sample.call, {}, []
        for name, values in self._bench.sampler.alternatives().items():
            current = call.options.get(name)
            others = [value for value in values if value != current or name in call.specs]
            passing = [value for value in others if self._passes_with(name, value)]
            if passing and name in call.specs:
                given.append(name)
                self._need(f"a {name}", given=given)
            elif passing:
                cures[name] = passing
                shown = _listed([repr(value) for value in passing[:3]])
                self._need(f"{name}={current!r} (passes with {shown})", except_options=cures)
        wanted = [operand.name for operand in self._case.inputs[1:] if operand.requires_grad]
        if wanted and ".grad" not in self._failure.result:
            self._need(f"a gradient for {_listed(wanted)}", requires_grad=wanted)
        if self.symptom.shrunk and any(operand.same_as for operand in self._case.inputs):
            self._need("one tensor as two operands", same_tensor=True)

    def _extras(self) -> None:
        """What else the property drew. The need holds only the values that were seen to fail."""
        failing: dict[str, list[Option]] = {}
        for name, own in self.symptom.outline.extras.items():
            if own is None or isinstance(own, Case):
                continue
            failing[name] = [own]
            self._need(None, options=failing)
            outcomes = {
                value: self._passes(
                    replace(self._sample, extras=self._sample.extras | {name: value})
                )
                for value in self._other_draws(name)
            }
            failing[name] += [value for value, passed in outcomes.items() if passed is False]
            if passing := [repr(value) for value, passed in outcomes.items() if passed]:
                shown = _listed([repr(value) for value in failing[name]], "or")
                self._need(f"{name}={shown} (passes with {_listed(passing[:3])})")

    def _other_draws(self, name: str) -> list[Option]:
        strategy, drawer = (
            find_property(self._case.property_name).extras[name],
            self._bench.sampler.drawer,
        )
        values: dict[Option, None] = {}
        for seed in range(_DRAWS_OF_AN_EXTRA):
            for drawn in drawer.run(lambda draw: [draw(strategy)], seed) or ():
                value = drawn(self._case.plain) if callable(drawn) else drawn
                if isinstance(value, str | int | float) and value != self._case.extras[name]:
                    values[value] = None
        return list(values)[:_MOST_OTHER_DRAWS]

    def _passes_with(self, name: str, value: Option) -> bool | None:
        call, rank = self._sample.call, len(self._case.inputs[0].shape)
        current = call.options.get(name)
        names_an_axis = name in (call.op.coupled_axes or ()) or name == "dim"
        if not (names_an_axis and type(current) is int and type(value) is int):
            return self._passes_as(call.changing(name, value))
        if not -rank <= value < rank:
            return None

        def swapped(shape: Shape) -> Shape:
            """Another axis has another length, so the lengths change places too."""
            sizes = list(shape)
            if len(sizes) == rank:
                sizes[current], sizes[value] = sizes[value], sizes[current]
            return tuple(sizes)

        return self._passes_reshaped(swapped, **{name: value})

    def _passes_as(self, call: Call) -> bool | None:
        variant = replace(self._sample, call=call)
        try:
            # An invalid case must never reach a device, so it is checked first.
            check_case(call.op, variant.case.plain)
            return self._passes(variant, made_up=True)
        except (UsageError, ValueError, LookupError):
            return None

    def _values(self) -> None:
        if not self._passes(with_plain_values(self._sample)):
            return
        self.symptom.particular_values, extremes = True, self.symptom.extremes
        if extremes.non_finite:
            self._need("Inf or NaN", non_finite=True)
        elif extremes.magnitude >= WILD and self._passes(with_tame_values(self._sample)):
            self._need("large values", min_magnitude=WILD)
        else:
            self._need("these values")

    def _other_results(self) -> None:
        """The minimal case may spare a result only because it is not asked for, or is 0."""
        if self._failure.kind not in NUMERIC:
            return
        asking_all = self._sample.changing(requires_grad=True)
        for sample in (asking_all, with_plain_values(asking_all)):
            failures = self._bench.check(sample).verdict.unexcused
            wrong = {failure.result for failure in failures if failure.kind in NUMERIC}
            if self._failure.result in wrong:
                self.symptom.also = sorted({*self.symptom.also, *wrong} - {self._failure.result})

    def _cpu(self) -> None:
        judge, ours = self._bench.shared.judge, self._failure
        verdict = judge.check(self._case, role="cpu")
        kinds = NUMERIC if ours.kind in NUMERIC else (ours.kind,)
        # On the CPU itself, what was asked is the reference in place of the implementation.
        subject = "plain PyTorch in" if judge.workers.info.kind == "cpu" else "CPU"
        cpu = f"{subject} {self._case.dtype}"
        if any(f.kind in kinds and f.result == ours.result for f in verdict.failures):
            self._need(f"{cpu} shares the fault")
        elif verdict.passed:
            self._need(f"{cpu} is right")
        else:
            self._need(f"{cpu} fails in another way" if verdict.failures else "no CPU kernel")


def _filled(length: int, shape: Shape) -> Shape:
    return tuple(size or length for size in shape)


def _listed(items: list[Any], conjunction: str = "") -> str:
    words = list(map(str, items))
    if conjunction and len(words) > 1:
        return f"{', '.join(words[:-1])} {conjunction} {words[-1]}"
    return ", ".join(words)
