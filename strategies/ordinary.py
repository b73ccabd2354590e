"""The styles that an ordinary call is run in. A call is slow to draw, so each serves several."""

from math import prod

from hypothesis import strategies as st

from gradfuzz.model.formats import takes_rank
from gradfuzz.model.giant import is_giant
from gradfuzz.strategies.calls import Call
from gradfuzz.strategies.cases import draw_style
from gradfuzz.strategies.layouts import draw_layout
from gradfuzz.strategies.shapes import has_rows_of_a_model
from gradfuzz.strategies.styles import OperandStyle, Style, Support, ValueStyle
from gradfuzz.strategies.tables import one_of
from gradfuzz.strategies.values import draw_counting_values, has_hiding_sum

# Above this a case costs tens of milliseconds, so its call gets a single style.
_COSTLY = 2**19


def draw_styles(
    draw: st.DrawFn, call: Call, support: Support, format: int, turn: int
) -> list[Style]:
    """Pairs of styles that differ only in layout and so share a reference, then single ones.

    `format` is the one that the shapes suit, and `turn` counts the calls of this shape.
    """
    if call.elements > _COSTLY:
        return [_draw_costly_style(draw, call, support, format, turn)]
    is_empty = prod(call.shape) == 0
    # These are costly, and it is their many row counts that need covering.
    has_model_rows = has_rows_of_a_model(call.shape) and not support.shapes
    pair_count = 1 if is_empty or has_model_rows else 2
    pairs: list[Style] = []
    singles: list[Style] = []
    for _ in range(pair_count):
        style = draw_style(draw, call, support)
        if not pairs and (has_model_rows or not is_empty):
            # The first of all is contiguous, which is how most kernels are used.
            pairs.append(draw_layout(draw, style, support, format, private=False, strided=False))
        else:
            pairs.append(draw_layout(draw, style, support, format, private=False))
        if is_empty:
            # An empty case has no values to share a reference over.
            style = draw_style(draw, call, support)
        if format in support.formats:
            pairs.append(draw_layout(draw, style, support, format, private=True))
        else:
            pairs.append(draw_layout(draw, style, support, format, strided=True))
        if lesser := _formats_of_lesser_operands(call, support):
            singles.append(style.changing(call.specs, format=draw(one_of(lesser))))
    if pair_count > 1 and "float32" in support.dtypes and has_hiding_sum(call):
        # A 16-bit result would round a dropped term away, and such sums are too rare for luck.
        values = draw_counting_values(draw, call)
        exact = Style("float32", {name: OperandStyle(own) for name, own in values.items()})
        singles.append(draw_layout(draw, exact, support, format))
    return pairs + singles


def _draw_costly_style(
    draw: st.DrawFn, call: Call, support: Support, format: int, turn: int
) -> Style:
    style = draw_layout(draw, draw_style(draw, call, support), support, format)
    if not is_giant(call.elements):
        return style
    if turn % 2 == 0:
        style = _varied(style)
    return _frugal(call, style)


def _formats_of_lesser_operands(call: Call, support: Support) -> tuple[int, ...]:
    """Those that a weight or a broadcast operand can take, where another has too many axes.

    Shapes are drawn to suit a format, so chance hardly ever gives such a call one of these.
    """
    if not support.base:
        return ()
    ranks = {len(spec.shape) for spec in call.specs.values()}
    return tuple(
        format
        for format in support.formats
        if not takes_rank(format, max(ranks)) and any(takes_rank(format, rank) for rank in ranks)
    )


def _varied(style: Style) -> Style:
    """Values that all differ. Among zeros, or after a NaN, a misplaced result looks right."""
    for name, own in style.operands.items():
        style = style.changing([name], values=ValueStyle("uniform", own.values.seed))
    return style


def unwasted(call: Call, style: Style) -> Style:
    """One tensor passed twice, or a first input without a gradient, would waste a costly case."""
    style = style.changing(call.specs, same_as=None)
    return style.changing(list(call.specs)[:1], requires_grad=True)


def _frugal(call: Call, style: Style) -> Style:
    """Without what would cost a giant case the most memory."""
    style = unwasted(call, style)
    is_widened = call.case(style).upstream.dtype == "float32" and style.dtype != "float32"
    if is_widened:
        # Kernels copy views, and here the copies would be twice as wide as the input.
        return style.changing(style.operands, strides=())
    # Steps would triple the storage, and an expanded input gives equal results, which hide a
    # misplaced one. An offset does neither.
    for name, own in style.operands.items():
        unwanted = ("stepped", "expanded") if name in call.specs else ("stepped",)
        kinds = ["offset" if kind in unwanted else kind for kind in own.strides]
        style = style.changing([name], strides=tuple(dict.fromkeys(kinds)))
    return style
