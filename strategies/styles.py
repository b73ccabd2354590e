"""How a drawn call is run: dtypes, formats, strides and values, apart from any shape.

A Hypothesis draw costs more than running a small case, so each call is run in several styles that
come from a plain seeded generator. A style fits any shape, and so stays put while a call shrinks.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

from gradfuzz.model import formats
from gradfuzz.model.case import UPSTREAM
from gradfuzz.model.recipes import Distribution


@dataclass(frozen=True)
class ValueStyle:
    distribution: Distribution = "whole"
    seed: int = 0
    # These are cut down to what the operand's dtype and limits allow.
    scale: float = 2.0
    offset: float = 0.0
    # Kinds of special value, scattered at `rate` and put in `placed` single positions.
    specials: tuple[str, ...] = ()
    rate: float = 0.0
    placed: int = 0
    # Values to repeat in place of all the above, if the operand admits them.
    exact: tuple[float, ...] = ()


@dataclass(frozen=True)
class OperandStyle:
    values: ValueStyle = field(default_factory=ValueStyle)
    # None follows the case's dtype.
    dtype: str | None = None
    format: int = formats.NO_CAST
    strides: tuple[str, ...] = ()
    # Picks the axes and steps of `strides`.
    stride_seed: int = 0
    requires_grad: bool = True


@dataclass(frozen=True)
class Style:
    dtype: str
    operands: dict[str, OperandStyle]

    def of(self, name: str) -> OperandStyle:
        return self.operands.get(name) or OperandStyle(ValueStyle(seed=len(name)))

    def changing(self, names: Iterable[str], **changes: Any) -> "Style":
        changed = {name: replace(self.of(name), **changes) for name in names}
        return Style(self.dtype, self.operands | changed)


@dataclass(frozen=True)
class Support:
    """What both the op and the target take."""

    dtypes: tuple[str, ...]
    formats: tuple[int, ...]
    # Whether there are format labels at all, which only Ascend has.
    labelled: bool
    strided: bool
    mixed_dtypes: bool
    non_finite: bool


STRIDE_KINDS = ("permuted", "stepped", "offset", "expanded")
_STRIDES = [(kind,) for kind in (*STRIDE_KINDS, "permuted")] * 3 + [
    ("permuted", "stepped"),
    ("stepped", "offset"),
    ("permuted", "offset"),
    ("permuted", "expanded"),
]
# (distribution, scale, offset). exp overflows at 11 in fp16 and at 89 in fp32; fp32 has 24 bits.
_ORDINARY: list[tuple[Distribution, float, float]] = [
    ("uniform", 1.0, 0.0),
    ("uniform", 2.0, 0.0),
    ("uniform", 5.0, 0.0),
    ("normal", 1.0, 0.0),
    ("normal", 2.0, 0.0),
    ("whole", 2.0, 0.0),
    ("whole", 7.0, 0.0),
]
_EXTREME: list[tuple[Distribution, float, float]] = [
    ("uniform", 20.0, 0.0),
    ("uniform", 20.0, 0.0),
    ("uniform", 150.0, 0.0),
    ("uniform", 1000.0, 0.0),
    ("spread", 2.0**15, 0.0),
    ("spread", 2.0**32, 0.0),
    ("spread", 1.0, 0.0),
    ("uniform", 2.0**-12, 0.0),
    ("uniform", 2.0**-30, 0.0),
    ("uniform", 1.0, 1.5),
    ("uniform", 2.0, 100.0),
    ("uniform", 2.0, -100.0),
    ("uniform", 4.0, 2000.0),
    ("uniform", 4.0, -(2.0**14)),
    ("whole", 4.0, 2.0**23),
    ("whole", 4.0, -1e7),
]
_SAME_SIGNED: list[tuple[Distribution, float, float]] = [
    ("uniform", 0.5, 1.0),
    ("uniform", 0.5, -1.0),
    ("uniform", 0.125, 0.25),
    ("whole", 0.0, 1.0),
]
# As loss scaling and deep networks give.
_SCALED: list[tuple[Distribution, float, float]] = [
    ("uniform", 2.0**-10, 0.0),
    ("uniform", 1000.0, 0.0),
    ("uniform", 2.0**13, 2.0**15),
    ("spread", 16.0, 0.0),
]


_SPECIALS = [(), ("kink",), ("zero",), ("large", "tiny"), ("masked",), ("non-finite",)]


def random_style(
    rng: Random, names: list[str], support: Support, *, turn: int | None = None
) -> Style:
    """`names` are the call's tensor arguments. Each dimension is off more often than on.

    Large cases are too few to leave to chance, so with `turn` the dimensions take turns.
    """
    extreme = rng.random() < 0.25
    shared = rng.choice(_EXTREME) if rng.random() < 0.5 else None
    odds = [52, 24, 4, 8, 5 * support.non_finite, 7 * support.non_finite]
    specials = rng.choices(_SPECIALS, odds)[0]
    dtype, mixed = rng.choice(support.dtypes), rng.random() < 0.15
    everything_requires_grad = rng.random() < 0.5
    if turn is not None:
        specials = _SPECIALS[(0, 1, 0, 5, 3, 0, 4, 2)[turn % 8]]
        specials = specials if odds[_SPECIALS.index(specials)] else ()
        dtype, mixed = support.dtypes[turn % len(support.dtypes)], turn % 7 == 4
        extreme, everything_requires_grad = turn % 7 == 5, turn % 4 != 1
    mixed &= support.mixed_dtypes
    special_one = rng.choice([names[0], *names, *names, UPSTREAM] if turn is None else names[:1])
    operands = {}
    for name in (*names, UPSTREAM):
        if name == UPSTREAM:
            pool = rng.choices([_ORDINARY[:5], _SAME_SIGNED, _SCALED], [55, 33, 12])[0]
        else:
            pool = [shared] if extreme and shared else _EXTREME if extreme else _ORDINARY
        distribution, scale, offset = rng.choice(pool)
        values = ValueStyle(distribution, rng.getrandbits(32), scale, offset)
        if specials and (name == special_one or (specials == ("kink",) and name != UPSTREAM)):
            values = _with_specials(rng, values, specials)
        operands[name] = OperandStyle(
            values,
            rng.choice(support.dtypes) if mixed else None,
            requires_grad=everything_requires_grad
            or rng.random() < (0.8 if name == names[0] else 0.3),
        )
    return random_layout(rng, Style(dtype, operands), support)


def with_other_values(rng: Random, style: Style, support: Support) -> Style:
    """The same dtypes and layout, with values of a newly drawn kind."""
    fresh = random_style(rng, [name for name in style.operands if name != UPSTREAM], support)
    operands = {n: replace(o, values=fresh.of(n).values) for n, o in style.operands.items()}
    return Style(style.dtype, operands)


def _with_specials(rng: Random, values: ValueStyle, specials: tuple[str, ...]) -> ValueStyle:
    if specials == ("zero",):
        # Mostly zeros, so that one dropped element shows even in a long sum.
        return replace(values, specials=specials, rate=1.0, placed=3)
    scattered = rng.random() < (0.2 if specials == ("non-finite",) else 0.6)
    rate = rng.choice([0.1, 0.3, 0.6]) if scattered else 0.0
    return replace(values, specials=specials, rate=rate, placed=rng.randint(1, 2))


def random_layout(
    rng: Random, style: Style, support: Support, *, strided: bool | None = None
) -> Style:
    """The route comes first: one private operand sends a whole call to aclop."""
    private = bool(support.formats) and rng.random() < 0.45
    uniform = rng.choice(support.formats) if private and rng.random() < 0.5 else None
    base = [formats.NO_CAST, formats.BASE] if support.labelled else [formats.NO_CAST]
    choices = [uniform] if uniform else [*base, *support.formats] if private else base
    strided = support.strided and (rng.random() < 0.4 if strided is None else strided)
    surely = rng.choice(list(style.operands))
    operands = {}
    for name, operand in style.operands.items():
        has_strides = strided and (name == surely or rng.random() < 0.35)
        operands[name] = OperandStyle(
            operand.values,
            operand.dtype,
            rng.choice(support.formats if private and name == surely and not uniform else choices),
            rng.choice(_STRIDES) if has_strides else (),
            rng.getrandbits(16),
            operand.requires_grad,
        )
    return Style(style.dtype, operands)
