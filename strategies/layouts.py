"""Drawing how operands lie in memory, and fitting that to their shapes."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from hypothesis import strategies as st

from gradfuzz.model import formats
from gradfuzz.model.case import Strides
from gradfuzz.strategies.shapes import Shape
from gradfuzz.strategies.styles import OperandStyle, Style, Support
from gradfuzz.strategies.tables import below, draw_subset, one_of, weighted

# One private operand sends a whole call down another route, so the route is drawn first.
_PRIVATE_ROUTES = {"all alike": 11, "first only": 2, "first and others": 4, "any one": 3}
_ROUTES = weighted({"base": 20} | _PRIVATE_ROUTES)
_ONLY_PRIVATE_ROUTES = weighted(_PRIVATE_ROUTES)
_IS_STRIDED = weighted({False: 3, True: 2})
_STRIDES = weighted(
    {("permuted",): 6, ("stepped",): 3, ("offset",): 3, ("expanded",): 3}
    | {("permuted", other): 1 for other in ("stepped", "offset", "expanded")}
    | {("stepped", "offset"): 1}
)
# An expanded upstream gradient is what every sum and mean further on gives.
_UPSTREAM_STRIDES = weighted(
    {("permuted",): 5, ("stepped",): 2, ("offset",): 2, ("expanded",): 8}
    | {("permuted", other): 1 for other in ("stepped", "offset", "expanded")}
)
_STRIDE_SEEDS = below(2**12)
_OFFSETS = (1, 1, 3, 2)


def draw_format(draw: st.DrawFn, support: Support) -> int:
    """The private format that a call's shapes are to suit, or `NO_CAST` for none."""
    none = (formats.NO_CAST,) if support.base else ()
    tiled = tuple(format for format in support.formats for _ in range(2))
    return draw(one_of(none + tiled)) if tiled else formats.NO_CAST


def draw_layout(
    draw: st.DrawFn,
    style: Style,
    support: Support,
    format: int,
    *,
    private: bool | None = None,
    strided: bool | None = None,
) -> Style:
    """`style` with new formats and strides. `format` is the one that the shapes suit.

    `private` and `strided` decide what is otherwise drawn, as far as `support` allows.
    """
    names = list(style.operands)
    drawn_formats = _draw_formats(draw, names, support, format, private)
    if strided is None and support.strided:
        strided = draw(_IS_STRIDED)
    views = []
    if strided and support.strided:
        views = draw_subset(draw, names) or [draw(one_of(tuple(names)))]
    operands = {}
    for name, old in style.operands.items():
        kinds: tuple[str, ...] = ()
        seed = 0
        if name in views:
            kinds = draw(_UPSTREAM_STRIDES if name == names[-1] else _STRIDES)
            seed = draw(_STRIDE_SEEDS)
        operands[name] = replace(old, format=drawn_formats[name], strides=kinds, stride_seed=seed)
    return Style(style.dtype, operands)


def _draw_formats(
    draw: st.DrawFn, names: Sequence[str], support: Support, format: int, private: bool | None
) -> dict[str, int]:
    if not support.base:
        return dict.fromkeys(names, format)
    drawn = dict.fromkeys(names, formats.NO_CAST)
    route = "base"
    if support.formats and private is not False:
        route = draw(_ONLY_PRIVATE_ROUTES if private else _ROUTES)
    if route == "base":
        labelled = draw_subset(draw, names) if support.labelled else []
        return drawn | dict.fromkeys(labelled, formats.BASE)
    if format == formats.NO_CAST:
        format = draw(one_of(support.formats))
    if route == "all alike":
        return dict.fromkeys(names, format)
    if route == "first and others":
        every = one_of((formats.NO_CAST, formats.BASE, *support.formats))
        drawn |= {name: draw(every) for name in names[1:]}
    return drawn | {draw(one_of(tuple(names))) if route == "any one" else names[0]: format}


def fit_layout(
    shape: Shape, style: OperandStyle, *, may_expand: bool
) -> tuple[int, Strides | None]:
    """The style's format and strides, as far as the shape and memory allow."""
    format = style.format
    if format in formats.PRIVATE and not formats.can_hold(format, shape):
        format = formats.NO_CAST
    kinds = [kind for kind in style.strides if may_expand or kind != "expanded"]
    strides = _strides(shape, kinds, style.stride_seed) if kinds else None
    if strides is None:
        return format, None
    stored = formats.stored_elements(strides.storage_shape(shape), format)
    return format, strides if stored <= formats.storage_budget(prod(shape)) else None


def _strides(shape: Shape, kinds: list[str], seed: int) -> Strides | None:
    rank = len(shape)
    if rank == 0 or 0 in shape:
        return None
    order, steps, starts = list(range(rank)), [1] * rank, [0] * rank
    # Strides mean nothing on an axis of length 1.
    long_axes = [axis for axis in range(rank) if shape[axis] > 1][::-1] or [rank - 1]
    # Each choice reads its own bits of the seed.
    permutation, turn, step, offset = seed % 4, seed >> 2, (seed >> 8) % 4, (seed >> 10) % 4
    axis = long_axes[turn % len(long_axes)]
    if "permuted" in kinds and rank > 1:
        if permutation == 0:
            order.reverse()
        elif permutation == 1 and rank > 2:
            # Channels last.
            order.append(order.pop(1))
        else:
            other = long_axes[(turn + 1) % len(long_axes)]
            other = other if other != axis else axis - 1
            order[axis], order[other] = order[other], order[axis]
    if "stepped" in kinds:
        steps[axis] = 3 if step == 3 else 2
    if "offset" in kinds:
        # On the outermost axis the view stays contiguous, and only its storage offset tells.
        starts[order[0] if seed % 2 else axis] = _OFFSETS[offset]
    if "expanded" in kinds:
        # On every axis is what `.sum().backward()` gives.
        for expanded in long_axes if seed % 3 == 0 else [axis]:
            steps[expanded] = 0 if shape[expanded] > 1 else steps[expanded]
    strides = Strides(tuple(order), tuple(steps), tuple(starts))
    return strides if strides.kinds else None
