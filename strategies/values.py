"""Drawing what kind of values each operand holds. `filling` fits them to what it admits."""

from collections.abc import Mapping
from functools import cache
from math import prod
from typing import NamedTuple

from hypothesis import strategies as st

from gradfuzz.model.formats import TILE
from gradfuzz.model.recipes import Distribution
from gradfuzz.strategies.calls import Call
from gradfuzz.strategies.shapes import Shape
from gradfuzz.strategies.styles import ValueStyle
from gradfuzz.strategies.tables import below, one_of, weighted

# (distribution, scale, offset): what most of a tensor's values are.
Bulk = tuple[Distribution, float, float]

_ORDINARY: list[Bulk] = [
    ("whole", 2.0, 0.0),
    ("whole", 7.0, 0.0),
    ("uniform", 1.0, 0.0),
    ("uniform", 2.0, 0.0),
    ("uniform", 5.0, 0.0),
    ("normal", 1.0, 0.0),
    ("normal", 2.0, 0.0),
]
# Ones, ones and twos, and 0 to 2. Their sums are exact, so one dropped term shows in a long sum.
_COUNTING: list[Bulk] = [("whole", 0.0, 1.0), ("whole", 0.5, 1.5), ("whole", 1.0, 1.0)]
# exp overflows at 11 in fp16 and at 89 in fp32; fp32 has 24 bits.
_EXTREME: list[Bulk] = [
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
_SAME_SIGNED: list[Bulk] = [
    ("whole", 0.0, 1.0),
    ("uniform", 0.5, 1.0),
    ("uniform", 0.5, -1.0),
    ("uniform", 0.125, 0.25),
]
# As loss scaling and deep networks give.
_SCALED: dict[Bulk, int] = {
    ("uniform", 2.0**-10, 0.0): 3,
    ("uniform", 1000.0, 0.0): 3,
    ("uniform", 2.0**13, 2.0**15): 9,
    ("spread", 16.0, 0.0): 3,
}

_POOLS = {"ordinary": _ORDINARY, "counting": _COUNTING, "extreme": _EXTREME, "alike": _EXTREME}
_BULKS = {magnitude: one_of(tuple(pool)) for magnitude, pool in _POOLS.items()}


def _first_bulks(odds: dict[str, int]) -> st.SearchStrategy[tuple[str, Bulk]]:
    """The pool that a case's inputs come from, with the first one's. `odds` are for each entry."""
    return weighted({(name, bulk): odds[name] for name, pool in _POOLS.items() for bulk in pool})


_FIRST_BULKS = _first_bulks({"ordinary": 12, "counting": 1, "extreme": 1, "alike": 1})
_FIRST_BULKS_FOR_LONG_SUMS = _first_bulks({"ordinary": 9, "counting": 7, "extreme": 1, "alike": 1})
_UPSTREAMS = weighted(dict.fromkeys(_SAME_SIGNED, 8) | dict.fromkeys(_ORDINARY[2:], 10) | _SCALED)
# The upstream gradient of a loss that is one number is the loss scale itself.
_LOSS_UPSTREAMS = weighted(
    dict.fromkeys(_SAME_SIGNED, 3) | dict.fromkeys(_ORDINARY[2:], 3) | _SCALED
)
_LONG_SUM = 256
# From about this many terms on, the bound on a sum of ordinary values hides a dropped one.
_HIDING_SUM = 4096
_LABEL_RUNS = weighted({(): 7, ("blocks",): 2, ("left-padded",): 1})
_MASK_RUNS = weighted({(): 3, ("causal",): 2, ("left-padded",): 1, ("blocks",): 1})
_SEEDS = below(2**24)
# Spaces out the seeds of one case's operands.
_SEED_STEP = 7919


class _Specials(NamedTuple):
    kinds: tuple[str, ...] = ()
    rate: float = 0.0
    placed: int = 0


def _sprinkled(kinds: tuple[str, ...], *, placed: int, scattered: int) -> dict[_Specials, int]:
    """Odds for one or two such values in chosen places, and for more of them all over."""
    alone = {_Specials(kinds, 0.0, count): placed for count in (1, 2)}
    rates = ((0.1, 1), (0.3, 2), (0.6, 1))
    return alone | {_Specials(kinds, rate, count): scattered for rate, count in rates}


_FINITE_SPECIALS = {
    _Specials(): 92,
    **_sprinkled(("kink",), placed=9, scattered=9),
    # Mostly zeros, so that one dropped element shows even in a long sum.
    _Specials(("zero",), 1.0, 3): 7,
    _Specials(("blocks",)): 4,
    **_sprinkled(("large", "tiny"), placed=5, scattered=3),
}
_NON_FINITE_SPECIALS = {
    **_sprinkled(("masked",), placed=2, scattered=2),
    _Specials(("left-padded",)): 4,
    _Specials(("causal",)): 4,
    **_sprinkled(("non-finite",), placed=6, scattered=1),
}
# A run only differs from scattered values where it can fill a tile, and few shapes are square.
_ODDS_OF_A_SUITED_RUN = {"left-padded": 12, "causal": 90}


def _suited_run(shape: Shape) -> str | None:
    if not shape or shape[-1] < 2 * TILE:
        return None
    return "causal" if shape[-2:-1] == shape[-1:] else "left-padded"


@cache
def _specials(
    non_finite: bool, only: tuple[str, ...] | None, run: str | None
) -> st.SearchStrategy[_Specials]:
    """`run` is the kind of run to favour."""
    favoured = {_Specials((run,)): _ODDS_OF_A_SUITED_RUN[run]} if run else {}
    odds = _FINITE_SPECIALS | _NON_FINITE_SPECIALS | favoured if non_finite else _FINITE_SPECIALS
    allowed = {entry: odds[entry] for entry in odds if only in (None, entry.kinds)}
    return weighted(allowed or {_Specials(): 1})


def draw_values(
    draw: st.DrawFn, call: Call, *, non_finite: bool, only: tuple[str, ...] | None = None
) -> Mapping[str, ValueStyle]:
    """For each input and upstream gradient. `only` fixes the first tensor's special values."""
    is_long = call.input_elements >= _LONG_SUM
    pool, first_bulk = draw(_FIRST_BULKS_FOR_LONG_SUMS if is_long else _FIRST_BULKS)
    seed, specials = draw(_SEEDS), draw(_specials(non_finite, only, _suited_run(call.shape)))
    floats = tuple(name for name, spec in call.specs.items() if spec.is_float)
    if specials.kinds in ((), ("kink",)):
        # A kink is often where two inputs meet, so every one gets some.
        holders = floats
    else:
        candidates = (floats[0], *floats, *floats, *call.upstreams) if only is None else floats[:1]
        holders = (draw(one_of(candidates)),)
    values = {}
    for turn, name in enumerate((*call.specs, *call.upstreams)):
        own_seed, spec = seed + turn * _SEED_STEP, call.specs.get(name)
        if spec is not None and not spec.is_float:
            runs = _MASK_RUNS if spec.dtype == "bool" else _LABEL_RUNS
            values[name] = ValueStyle(seed=own_seed, specials=draw(runs) if spec.shape else ())
            continue
        if spec is None and pool != "counting":
            distribution, scale, offset = draw(
                _UPSTREAMS if call.outputs[0].shape else _LOSS_UPSTREAMS
            )
        elif name == floats[0] or pool == "alike":
            distribution, scale, offset = first_bulk
        else:
            distribution, scale, offset = draw(_BULKS[pool])
        own_specials = specials if name in holders else _Specials()
        values[name] = ValueStyle(distribution, own_seed, scale, offset, *own_specials)
    return values


def has_hiding_sum(call: Call) -> bool:
    """Whether an output or a gradient is so much smaller than the inputs that it is a long sum."""
    sizes = [prod(output.shape) for output in call.outputs]
    sizes += [prod(s.shape) for s in call.specs.values() if s.is_float and s.differentiable]
    return any(0 < size * _HIDING_SUM <= call.input_elements for size in sizes)


def draw_counting_values(draw: st.DrawFn, call: Call) -> Mapping[str, ValueStyle]:
    """Small whole numbers in every operand, and nothing special, so that sums are exact."""
    seed, values = draw(_SEEDS), {}
    for turn, name in enumerate((*call.specs, *call.upstreams)):
        distribution, scale, offset = draw(_BULKS["counting"])
        values[name] = ValueStyle(distribution, seed + turn * _SEED_STEP, scale, offset)
    return values
