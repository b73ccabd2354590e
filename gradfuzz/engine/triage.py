"""Finding out by experiment what a minimal failure needs."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from gradfuzz.engine.judge import Judge
from gradfuzz.engine.reproducer import Hit, Reproducer
from gradfuzz.engine.sample import Sample
from gradfuzz.model import formats
from gradfuzz.model.case import Option
from gradfuzz.model.errors import UsageError
from gradfuzz.model.failure import NUMERIC
from gradfuzz.model.values import arrays_of
from gradfuzz.store.condition import Condition, has_non_finite, largest_magnitude
from gradfuzz.strategies.calls import Call, output_on_cpu
from gradfuzz.strategies.styles import Support, ValueStyle

# About where exponentials begin to overflow fp16.
WILD = 8.0


@dataclass
class Needs:
    condition: Condition = field(default_factory=Condition)
    phrases: list[str] = field(default_factory=list)
    # Whether the failure goes away on small whole numbers.
    particular_values: bool = False
    # The operands whose strides bring it on.
    strided: set[str] = field(default_factory=set)

    def add(self, phrase: str | None, **keys: Any) -> None:
        self.phrases += [phrase] if phrase else []
        self.condition = self.condition.model_copy(update=keys)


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
    """`needs` holds what is known so far, so the experiments can be cut short at any point."""

    def __init__(self, hit: Hit, reproducer: Reproducer, support: Support) -> None:
        self._hit, self._sample, self._case = hit, hit.sample, hit.sample.case
        self._passes, self._support = reproducer.passes, support
        self.needs = Needs()

    def run(self, judge: Judge, alternatives: dict[str, list[Option]]) -> None:
        elements = self._case.elements
        if self._case.has_empty:
            self._emptiness()
        elif elements > 1:
            self.needs.add(None, min_elements=elements)
        elif not any(operand.shape for operand in self._case.operands):
            self._rank()
        self._formats()
        self._strides()
        self._dtypes()
        self._arguments(alternatives)
        self._values(judge)
        self._cpu(judge)

    def _emptiness(self) -> None:
        call = self._sample.call
        filled = {
            name: replace(spec, shape=tuple(size or 1 for size in spec.shape))
            for name, spec in call.specs.items()
        }
        if self._passes_as(Call(call.op, {**call.arguments, **filled})) is not False:
            self.needs.add("an empty tensor", empty=True)

    def _rank(self) -> None:
        """Any bug can shrink to 0-D; this asks whether it exists only there."""
        call = self._sample.call
        vectors = {name: replace(spec, shape=(2,)) for name, spec in call.specs.items()}
        if self._passes_as(Call(call.op, {**call.arguments, **vectors})):
            self.needs.add("0-D tensors", ranks=[0])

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
            self.needs.add("any format" if len(outcomes) > 1 else None)
            return
        own = self._case.private_formats or {formats.BASE}
        failing = own | {format for format, passed in outcomes.items() if passed is False}
        if len(failing) > 1 and passing == [formats.BASE] and private:
            # What fails in every tiled format that could be tried is a matter of the aclop route.
            failing = set(self._support.formats)
        phrase = f"format {_listed(sorted(failing), 'or')}" + (
            f" on {', '.join(names)}" * bool(private)
        )
        if len(own) > 1:
            phrase = ", ".join(f"{o.name} in format {o.format}" for o in private)
        self.needs.add(f"{phrase} (passes in {_listed(passing)})", formats=sorted(failing))

    def _strides(self) -> None:
        strided = [operand for operand in self._case.operands if operand.strides]
        if not strided or not self._passes(self._sample.changing(strides=())):
            can_have = self._support.strided and self._case.elements > 1
            self.needs.add("any strides" if can_have else None)
            return
        names = [operand.name for operand in strided]
        failing = {kind for operand in strided for kind in operand.stride_kinds}
        self.needs.strided = set(names)
        contiguous = self._sample.changing(strides=())
        for name in sorted(set(self._sample.names) - set(names)):
            if self._passes(contiguous.changing([name], strides=strided[0].stride_kinds)) is False:
                self.needs.strided.add(name)
        passing = []
        for kind in sorted({"permuted", "stepped", "offset", "expanded"} - failing):
            variant = self._sample.changing(names, strides=(kind,))
            laid_out = all(o.strides for o in variant.case.operands if o.name in names)
            if laid_out and self._passes(variant):
                passing.append(kind)
            else:
                # Shapes too small to show a kind of stride cannot clear it either.
                failing.add(kind)
        what = ", ".join(f"{o.name} {' and '.join(o.stride_kinds)}" for o in strided)
        self.needs.add(
            f"{what} (passes {_listed(['contiguous', *passing])})", strides=sorted(failing)
        )

    def _dtypes(self) -> None:
        own = {operand.dtype for operand in self._case.inputs if operand.is_float}
        passing = [d for d in self._support.dtypes if self._passes(self._sample.in_dtype(d))]
        mixed = (
            any(self._sample.style.of(name).dtype for name in self._sample.names) and len(own) > 1
        )
        if mixed and passing:
            self.needs.add(f"mixed dtypes (passes in {_listed(passing)})", mixed_dtypes=True)
        elif passing and (failing := [d for d in self._support.dtypes if d not in passing]):
            self.needs.add(
                f"{_listed(failing, 'or')} (passes in {_listed(passing)})", dtypes=failing
            )
        else:
            self.needs.add("any dtype" if len(self._support.dtypes) > 1 else None)

    def _arguments(self, alternatives: dict[str, list[Option]]) -> None:
        call, cures, given = self._sample.call, {}, []
        for name, values in alternatives.items():
            current = call.options.get(name)
            passing = [
                value
                for value in values
                if (value != current or name in call.specs)
                and self._passes_as(call.changing(name, value))
            ]
            if passing and name in call.specs:
                given.append(name)
                self.needs.add(f"a {name}", given=given)
            elif passing:
                cures[name] = passing
                shown = _listed([repr(value) for value in passing[:3]])
                self.needs.add(f"{name}={current!r} (passes with {shown})", except_options=cures)
        wanted = [operand.name for operand in self._case.inputs[1:] if operand.requires_grad]
        if wanted and not self._hit.failure.result.endswith(".grad"):
            self.needs.add(f"a gradient for {_listed(wanted)}", requires_grad=wanted)

    def _passes_as(self, call: Call) -> bool | None:
        variant = Sample(call, self._sample.style, self._sample.origin)
        try:
            # An invalid case must never reach a device, so the CPU is asked first.
            case = variant.case
            output_on_cpu(variant.call.op, case, arrays_of(variant.call.op, case))
            return self._passes(variant)
        except UsageError:
            return None

    def _values(self, judge: Judge) -> None:
        arrays = judge.arrays(self._case)
        if not self._passes(with_plain_values(self._sample)):
            return
        self.needs.particular_values = True
        if has_non_finite(arrays):
            self.needs.add("Inf or NaN", non_finite=True)
        elif largest_magnitude(arrays) >= WILD and self._passes(with_tame_values(self._sample)):
            self.needs.add("large values", min_magnitude=WILD)
        else:
            self.needs.add("these values")

    def _cpu(self, judge: Judge) -> None:
        verdict, ours = judge.check_untouched("cpu", self._case), self._hit.failure
        kinds = NUMERIC if ours.kind in NUMERIC else (ours.kind,)
        cpu = f"CPU {self._case.dtype}"
        if any(f.kind in kinds and f.result == ours.result for f in verdict.failures):
            self.needs.add(f"{cpu} shares the fault")
        elif verdict.passed:
            self.needs.add(f"{cpu} is right")
        else:
            self.needs.add(f"{cpu} fails in another way" if verdict.failures else "no CPU kernel")


def _listed(items: list[Any], conjunction: str = "") -> str:
    words = list(map(str, items))
    if conjunction and len(words) > 1:
        return f"{', '.join(words[:-1])} {conjunction} {words[-1]}"
    return ", ".join(words)
