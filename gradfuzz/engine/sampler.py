"""Deciding what to run next: ordinary cases by chance, large ones by schedule."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from random import Random

from gradfuzz.engine.drawing import Drawer, Origin
from gradfuzz.engine.sample import Sample
from gradfuzz.model import formats
from gradfuzz.model.case import Option
from gradfuzz.model.op import Op
from gradfuzz.strategies.calls import Call
from gradfuzz.strategies.shapes import LARGE, Wanted
from gradfuzz.strategies.styles import Support, random_layout, random_style, with_other_values
from gradfuzz.targets.spec import ASCEND, TargetInfo

_VALUE_SETS_PER_CALL = 2
# Above this a case costs tens of milliseconds, so its call gets a single style.
_COSTLY = 2**19
# The memory budget: the reference of a whole case holds a few dozen float64 copies.
_MOST_ELEMENTS = 2**22 + 2**20
_DRAWS_BEFORE_GIVING_UP = 1500
_LARGE_CANDIDATES = 4
_LARGE_STRIDES = [("permuted",), ("stepped",), ("permuted", "offset"), ("expanded",), ("offset",)]
_OPTION_VALUES_KEPT = 12


def support_of(op: Op, target: TargetInfo) -> Support:
    return Support(
        tuple(dtype for dtype in op.dtypes if dtype in target.dtypes),
        tuple(format for format in target.formats if format in op.formats),
        labelled=target.kind in ASCEND,
        strided=op.strided,
        mixed_dtypes=op.mixed_dtypes,
        non_finite=not target.saturates,
    )


class Sampler:
    def __init__(self, op: Op, support: Support, seed: str, max_elements: int | None) -> None:
        self.drawer, self.support = Drawer(op), support
        self.draws = self.large_turns = 0
        self._rng = Random(seed)
        self._cap = min(max_elements or _MOST_ELEMENTS, _MOST_ELEMENTS)
        self.has_large = self._cap > LARGE
        self._large_traits: Counter[object] = Counter()
        self._large_formats = self._rng.sample(support.formats, len(support.formats))
        # The first dtype is not bf16, which not every fused kernel is built for.
        self._large_dtypes = tuple(
            sorted(support.dtypes, key=lambda dtype: (dtype == "bfloat16", self._rng.random()))
        )

    def ordinary(self) -> list[Sample]:
        """One call in a few styles; none if the strategy has nothing within the size limit.

        Each set of values runs in two layouts, which share one reference.
        """
        for first in self._within(0, min(self._cap, LARGE)):
            if first.case.elements > _COSTLY:
                return [first]
            samples = []
            for turn in range(_VALUE_SETS_PER_CALL):
                sample = self._styled(first.call, first.origin) if turn else first
                samples += [sample, self._relaid(sample)]
            return samples
        return []

    def _relaid(self, sample: Sample) -> Sample:
        """In another layout or, where that makes no difference, with other values."""
        layouts = [(o.format, o.strides) for o in sample.case.operands]
        strided = not any(strides for _, strides in layouts) and not self.support.formats
        style = random_layout(self._rng, sample.style, self.support, strided=strided or None)
        other = sample.styled(style)
        changed = [(o.format, o.strides) for o in other.case.operands] != layouts
        return other if changed else self._styled(sample.call, sample.origin)

    def with_new_values(self, sample: Sample) -> Sample:
        """The same shapes, dtypes and layout, which a device that compiles has ready."""
        return sample.styled(with_other_values(self._rng, sample.style, self.support))

    def large(self) -> list[Sample]:
        """One large call: plain, then in a private format, then with strides."""
        turn, support = self.large_turns, self.support
        cycle = self._large_formats or [formats.NO_CAST]
        format = cycle[(turn + turn // 3) % len(cycle)]
        drawn = list(islice(self._within(LARGE + 1, self._cap, format), _LARGE_CANDIDATES))
        drawn = drawn or list(islice(self._within(LARGE + 1, self._cap), _LARGE_CANDIDATES))
        if not drawn:
            self.has_large = False
            return []
        chosen = max(drawn, key=self._novelty)
        self._large_traits.update(_traits(chosen.call))
        self.large_turns += 1
        taking_turns = replace(support, dtypes=self._large_dtypes)
        style = random_style(self._rng, list(chosen.call.specs), taking_turns, turn=turn)
        plain = chosen.styled(style).changing(format=formats.NO_CAST, strides=())
        samples = [plain, plain.changing(format=format)]
        if support.strided:
            samples.append(plain.changing(strides=_LARGE_STRIDES[turn % len(_LARGE_STRIDES)]))
        return [plain, *(sample for sample in samples[1:] if sample.case != plain.case)]

    def _novelty(self, sample: Sample) -> float:
        return sum(4.0 ** -self._large_traits[trait] for trait in _traits(sample.call))

    def _within(self, least: int, cap: int, format: int = formats.NO_CAST) -> Iterator[Sample]:
        """Calls whose largest tensor is in that range, and whose first fits memory in `format`."""
        for _ in range(_DRAWS_BEFORE_GIVING_UP):
            origin = Origin(self._rng.getrandbits(48), Wanted(cap, large=least > LARGE))
            call = self.drawer.draw(origin)
            # Learning the result's size means computing it, and it is never 100 times an input's.
            if call is None or not least // 100 <= call.input_elements <= cap:
                continue
            if call.fits(format) and least <= call.elements <= cap:
                self.draws += 1
                yield self._styled(call, origin)

    def _styled(self, call: Call, origin: Origin) -> Sample:
        return Sample(call, random_style(self._rng, list(call.specs), self.support), origin)

    def alternatives(self) -> dict[str, list[Option]]:
        """Other values that each argument takes; None where it can be left out."""
        seen: dict[str, dict[Option, None]] = {}
        for seed in range(80):
            call = self.drawer.draw(Origin(seed))
            for name in call.arguments if call else ():
                if (
                    call
                    and name not in call.specs
                    and not isinstance(call.options.get(name), tuple)
                ):
                    seen.setdefault(name, {})[call.options.get(name)] = None
        return {name: list(values)[:_OPTION_VALUES_KEPT] for name, values in seen.items()}


def _traits(call: Call) -> list[object]:
    shape = next(iter(call.specs.values())).shape
    longest = shape.index(max(shape)) - len(shape) if shape else 0
    switches = [(k, v) for k, v in call.options.items() if isinstance(v, bool | str)]
    dim = call.options.get("dim")
    along = dim is not None and dim in (longest, longest + len(shape))
    return [*switches, *switches, tuple(call.specs), ("rank", len(shape)), (longest == -1, along)]
