"""Whole cases. `cases()` and the engine are both made of the three draws here.

First a format, then a call whose shapes suit it, then a style: dtypes, values and a layout.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from math import prod

from hypothesis import event, reject
from hypothesis import strategies as st
from hypothesis.errors import UnsatisfiedAssumption

from gradfuzz.model import formats as storage_formats
from gradfuzz.model.case import Case
from gradfuzz.model.dtypes import FLOATS
from gradfuzz.model.errors import GradfuzzError, UsageError
from gradfuzz.model.op import Op, find_op
from gradfuzz.strategies.calls import Call
from gradfuzz.strategies.describing import describe
from gradfuzz.strategies.layouts import draw_format, draw_layout
from gradfuzz.strategies.seeded import drawn
from gradfuzz.strategies.shapes import Shape, Wanted, wanted
from gradfuzz.strategies.styles import OperandStyle, Style, Support
from gradfuzz.strategies.tables import draw_subset, one_of, weighted
from gradfuzz.strategies.values import draw_values

__all__ = ["cases", "describe"]

# Small enough for Hypothesis's default deadline.
_USUAL_ELEMENTS = 2**16
_DRAWS_TO_FIND_A_CALL = 120
_IS_MIXED = weighted({False: 5, True: 1})
_IS_ALIASED = weighted({False: 11, True: 1})
_LEAVES_AN_OUTPUT_UNUSED = weighted({False: 2, True: 1})
_GRADIENTS_WANTED = weighted({"all": 11, "first": 4, "some": 5})


def cases(
    op: str,
    *,
    dtypes: Iterable[object] | None = None,
    formats: Iterable[object] | None = None,
    shape: Iterable[int] | None = None,
    max_elements: int | None = None,
) -> st.SearchStrategy[Case]:
    """Cases of an op. They shrink toward small, contiguous float32 tensors in no format.

    Args:
        op: the name of a built-in op, or of one that you have declared.
        dtypes: only these, as in `["fp16", torch.bfloat16]`. By default all that the op takes.
        formats: only these, as in `[0, "NZ"]`; 0 stands for the base formats. Without 0, every
            operand that can take the format has it. By default all that the op takes.
        shape: the shape of the op's first tensor.
        max_elements: a limit on every tensor. Without one, `shapes()` stops at 65,536 elements.
    """
    if not isinstance(op, str):
        raise UsageError(f"cases({op!r}): give the op's name, as in cases('glu')")
    if max_elements is not None and (type(max_elements) is not int or max_elements < 1):
        raise UsageError(f"cases({max_elements=}): give a whole number of at least 1")
    for keyword, given in {"dtypes": dtypes, "formats": formats}.items():
        if given is not None and (isinstance(given, str) or not isinstance(given, Iterable)):
            raise UsageError(f"cases({keyword}={given!r}): give a list, as in [{given!r}]")
    declared = find_op(op)
    whole = support_for(declared)
    support = whole.narrowed(dtypes, formats, None if shape is None else [shape])
    if support.is_empty:
        taken = [*([0] if whole.base else []), *whole.formats]
        raise UsageError(
            f"cases({op!r}, {dtypes=}, {formats=}) leaves nothing: the op takes the dtypes "
            f"{list(whole.dtypes)} and the formats {taken}"
        )
    size = Wanted(max_elements or _USUAL_ELEMENTS, shape=next(iter(support.shapes), None))
    check_drawable(declared, support, size, max_elements)
    return _cases(op, support, size, max_elements)


@st.composite
def _cases(draw: st.DrawFn, name: str, support: Support, size: Wanted, limit: int | None) -> Case:
    size = size._replace(most_elements=draw(_limits_up_to(size.most_elements)))
    call, format = draw_call(draw, find_op(name), support, size)
    if not _is_within(call, limit):
        reject()
    case = call.case(draw_layout(draw, draw_style(draw, call, support), support, format))
    for label in describe(case):
        event(label)
    return case


@cache
def _limits_up_to(most: int) -> st.SearchStrategy[int]:
    """Nearly always `most`. The lower limits are there for shrinking.

    Some kinds of shape are never small: a model's row has at least 33 elements. Hypothesis seldom
    leaves such a kind, since that takes two changes at once, but a lower limit cuts down any kind.
    """
    lower = {2**exponent: 1 for exponent in range(1, 8) if 2**exponent < most}
    return weighted(lower | {most: 200})


def support_for(op: Op) -> Support:
    """All that the op takes, on a target that takes everything."""
    return Support(
        tuple(dtype for dtype in FLOATS if dtype in op.dtypes),
        tuple(format for format in storage_formats.PRIVATE if format in op.formats),
        labelled=True,
        strided=op.strided,
        mixed_dtypes=op.mixed_dtypes,
        non_finite=True,
        base=op.base_formats,
    )


def draw_call(draw: st.DrawFn, op: Op, support: Support, size: Wanted) -> tuple[Call, int]:
    """A call, and the private format that its shapes suit, if any."""
    format = draw_format(draw, support)
    size = size._replace(format=format)
    call = _draw_arguments(draw, op, size)
    if size.shape is not None and call.shape != size.shape:
        others = _shapes_behind(size.shape, call.shape)
        calls = (_draw_arguments(draw, op, size._replace(shape=other)) for other in others)
        call = next((each for each in calls if each.shape == size.shape), None) or reject()
    if storage_formats.can_hold(format, call.shape):
        return call, format
    return (call, storage_formats.NO_CAST) if support.base else reject()


def _draw_arguments(draw: st.DrawFn, op: Op, size: Wanted) -> Call:
    token = wanted.set(size)
    try:
        return Call(op, draw(op.arguments))
    except (GradfuzzError, UnsatisfiedAssumption):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise UsageError(f"op {op.name!r}: its strategy raised {cause}") from error
    finally:
        wanted.reset(token)


def _shapes_behind(shape: Shape, result: Shape) -> Iterator[Shape]:
    """What else `shapes()` might give for the first tensor to be `shape`, which led to `result`."""
    if len(result) == len(shape) and 0 not in result:
        # The op multiplies an axis, as a GLU does.
        yield tuple(size * size // got for size, got in zip(shape, result, strict=True))
    # The op adds axes of its own.
    added = max(1, len(result) - len(shape))
    yield shape[:-added]
    yield shape[added:]


def draw_style(
    draw: st.DrawFn, call: Call, support: Support, *, specials: tuple[str, ...] | None = None
) -> Style:
    """Dtypes, values, and which gradients there are. It is contiguous and in no format."""
    dtype = draw(one_of(support.dtypes))
    values = draw_values(draw, call, non_finite=support.non_finite, only=specials)
    floats = [name for name, spec in call.specs.items() if spec.is_float]
    dtypes = {}
    if support.mixed_dtypes and len(floats) > 1 and draw(_IS_MIXED):
        dtypes = {name: draw(one_of(support.dtypes)) for name in floats[1:]}
    wanted_gradients = _draw_wanted_gradients(draw, call)
    operands = {
        name: OperandStyle(own, dtypes.get(name), requires_grad=name in wanted_gradients)
        for name, own in values.items()
    }
    if len(floats) > 1 and call.twins and draw(_IS_ALIASED):
        first, second = draw(one_of(call.twins))
        operands[second] = replace(operands[second], same_as=first)
    if len(call.upstreams) > 1 and draw(_LEAVES_AN_OUTPUT_UNUSED):
        unused = draw(one_of(call.upstreams))
        operands[unused] = replace(operands[unused], omitted=True)
    return Style(dtype, operands)


def _draw_wanted_gradients(draw: st.DrawFn, call: Call) -> list[str]:
    names = [name for name, spec in call.specs.items() if spec.is_float and spec.differentiable]
    which = draw(_GRADIENTS_WANTED) if len(names) > 1 else "all"
    if which == "some":
        return draw_subset(draw, names[1:]) or names[-1:]
    return names if which == "all" else names[:1]


def _is_within(call: Call, limit: int | None) -> bool:
    # The inputs first, as learning the results' sizes means computing them.
    return limit is None or (call.input_elements <= limit and call.elements <= limit)


def check_drawable(op: Op, support: Support, size: Wanted, limit: int | None) -> None:
    """Raises a `UsageError` that says why, if the op has no such call."""
    shown = "x".join(map(str, size.shape or ())) or "()"
    if size.shape is not None and limit is not None and prod(size.shape) > limit:
        raise UsageError(
            f"the shape {shown} has {prod(size.shape):,} elements, and the limit is {limit:,}: "
            "raise the limit on elements, or leave it out"
        )
    smallest = None
    for seed in range(_DRAWS_TO_FIND_A_CALL):
        if call := drawn(lambda draw: draw_call(draw, op, support, size)[0], seed):
            if _is_within(call, limit) and call.outputs:
                return
            smallest = min(smallest or call.input_elements, call.input_elements)
    if smallest is not None:
        raise UsageError(
            f"op {op.name!r} has no call within the limit of {limit:,} elements: the smallest "
            f"that was drawn has an input of {smallest:,}"
        )
    in_format = "" if support.base else f" in format {' or '.join(map(str, support.formats))}"
    if size.shape is None:
        raise UsageError(f"op {op.name!r}: its strategy drew no call{in_format}")
    raise UsageError(
        f"op {op.name!r} cannot take the shape {shown}{in_format} for its first tensor: "
        "`gradfuzz ops` lists each op's ranks"
    )
