"""Drawing how operands lie in memory, and fitting that to their shapes."""

from dataclasses import replace
from math import prod
from typing import Any

from hypothesis import strategies as st

from gradfuzz.model import formats
from gradfuzz.model.case import Strides
from gradfuzz.strategies.shapes import Shape
from gradfuzz.strategies.styles import OperandStyle, Style, Support
from gradfuzz.strategies.tables import below, draw_subset, one_of, weighted

# One private operand sends a whole call down another route, so the route is drawn first.
_BASE_ROUTES = {"no format": 8, "all labelled": 6, "some labelled": 6}
_PRIVATE_ROUTES = {"all alike": 11, "first only": 2, "first and others": 4, "any one": 3}
# By whether the route must be private, must not be, or may be either. Likewise for views.
_ROUTES = {
    True: weighted(_PRIVATE_ROUTES),
    False: weighted(_BASE_ROUTES),
    None: weighted(_BASE_ROUTES | _PRIVATE_ROUTES),
}
_SOME_VIEWS = {"first": 4, "upstream": 5, "all": 4, "some": 7}
_VIEWS = {True: weighted(_SOME_VIEWS), None: weighted({"none": 26} | _SOME_VIEWS)}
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
    """A contiguous `style` in no format, laid out. `format` is the one that the shapes suit.

    `private` and `strided` decide what is otherwise drawn, as far as `support` allows.
    """
    names = list(style.operands)
    drawn_formats = _draw_formats(draw, names, support, format, private)
    views = [] if strided is False or not support.strided else _draw_views(draw, names, strided)
    operands = {}
    for name, old in style.operands.items():
        changes: dict[str, Any] = {"format": drawn_formats[name]} if name in drawn_formats else {}
        if name in views:
            kinds = draw(_UPSTREAM_STRIDES if name == names[-1] else _STRIDES)
            changes |= {"strides": kinds, "stride_seed": draw(_STRIDE_SEEDS)}
        operands[name] = replace(old, **changes) if changes else old
    return Style(style.dtype, operands)


def _draw_views(draw: st.DrawFn, names: list[str], strided: bool | None) -> list[str]:
    """The operands that are to have strides."""
    which = draw(_VIEWS[strided])
    if which == "some":
        return draw_subset(draw, names) or names[-2:-1]
    return {"none": [], "first": names[:1], "upstream": names[-1:], "all": names}[which]


def _draw_formats(
    draw: st.DrawFn, names: list[str], support: Support, format: int, private: bool | None
) -> dict[str, int]:
    if not support.base:
        return dict.fromkeys(names, format)
    if not support.labelled and not support.formats:
        return {}
    route = draw(_ROUTES[private if support.formats else False])
    if route == "some labelled":
        return dict.fromkeys(draw_subset(draw, names), formats.BASE)
    if route in _BASE_ROUTES:
        return dict.fromkeys(names, formats.BASE) if route == "all labelled" else {}
    if format == formats.NO_CAST:
        format = draw(one_of(support.formats))
    if route == "all alike":
        return dict.fromkeys(names, format)
    if route == "first and others":
        every = one_of((formats.NO_CAST, formats.BASE, *support.formats))
        return {names[0]: format} | {name: draw(every) for name in names[1:]}
    return {draw(one_of(tuple(names))) if route == "any one" else names[0]: format}


def fit_layout(
    shape: Shape, style: OperandStyle, *, may_expand: bool
) -> tuple[int, Strides | None]:
    """The style's format and strides, as far as the shape and memory allow."""
    format = style.format
    if format in formats.PRIVATE and not formats.can_hold(format, shape):
        format = formats.NO_CAST
    kinds = [kind for kind in style.strides if may_expand or kind != "expanded"]
    exact = style.exact_strides
    is_as_given = exact and exact.kinds == tuple(kinds) and not style.stride_seed
    if exact and is_as_given and len(exact.order) == len(shape) and 0 not in shape:
        return format, exact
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
