"""Neighbours: cases that are one edit away from another.

`--like` fuzzes round a model's calls with them. `repeatable` runs one before its case, because a
cache with too short a key mixes the two up.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from random import Random

from hypothesis import strategies as st

from gradfuzz.model import formats
from gradfuzz.model.case import Case, Option
from gradfuzz.model.dtypes import FLOAT_INFO
from gradfuzz.model.errors import UsageError
from gradfuzz.model.op import find_op
from gradfuzz.strategies import edits
from gradfuzz.strategies.calls import Call
from gradfuzz.strategies.draft import Draft
from gradfuzz.strategies.drawing import examples_of, new_seed, option_values
from gradfuzz.strategies.filling import finite_range
from gradfuzz.strategies.layouts import draw_format, draw_layout
from gradfuzz.strategies.resizing import with_length
from gradfuzz.strategies.seeded import drawn
from gradfuzz.strategies.styles import Style, Support

# More than any edit of an earlier call has choices.
_PICKS = 60
# Formats have tiles of 16. Kernels have blocks of 32 bytes and more.
_EDGES = (16, 16, 32, 64, 128)
# A rescaled axis is between a quarter and 64 times as long.
_OCTAVES = (-2, 6)
_MOST_TURNS = 2**16


def earlier_calls() -> st.SearchStrategy[Callable[[Case], Case | None]]:
    """Functions from a case to a neighbour of the same shapes, which the op need not take."""
    changes = st.sampled_from([_option, _option, _option, _values, _dtype, _strides, _format])
    picks = st.integers(0, _PICKS)
    return st.builds(lambda change, pick: partial(_earlier_call, change, pick), changes, picks)


def _earlier_call(change: Callable[[Draft, int], Draft], pick: int, case: Case) -> Case | None:
    draft = Draft.of(find_op(case.op), case)
    try:
        changed = change(draft, pick)
        if changed.case == case:
            changed = _values(draft, pick)
        neighbour = changed.changing(same_as=None).case
    except UsageError:
        return None
    return None if neighbour == case else neighbour


def _option(draft: Draft, pick: int) -> Draft:
    options = draft.call.options
    # A size must suit the shapes, and `inplace` would change what the call may write to.
    names = [name for name in options if not isinstance(options[name], tuple) and name != "inplace"]
    if not names:
        return draft
    name = names[pick % len(names)]
    others: list[Option]
    if name == "dim" and type(options[name]) is int:
        others = list(range(len(draft.call.shape)))
    else:
        seen = option_values(draft.call.op).get(name, [])
        others = [value for value in seen if value is not None and value != options[name]]
    if not others:
        return draft
    return edits.with_option(draft, name, others[pick // len(names) % len(others)])


def _values(draft: Draft, pick: int) -> Draft:
    floats = [operand.name for operand in draft.case.operands if operand.is_float]
    return edits.with_other_values(draft, 1 + pick, floats)


def _dtype(draft: Draft, pick: int) -> Draft:
    others = [dtype for dtype in draft.call.op.dtypes if dtype != draft.case.dtype]
    return draft.in_dtype(others[pick % len(others)]) if others else draft


def _strides(draft: Draft, pick: int) -> Draft:
    first = draft.case.inputs[0]
    if first.strides or not draft.call.op.strided:
        return draft.changing([first.name], strides=())
    kind = "permuted" if len(first.shape) > 1 and pick % 2 else "stepped"
    return draft.changing([first.name], strides=(kind,))


def _format(draft: Draft, pick: int) -> Draft:
    """Only a private format is changed, since only that shows that the target has formats."""
    op = draft.call.op
    choices = (formats.NO_CAST, *op.formats) if op.base_formats else op.formats
    for operand in draft.case.operands:
        others = [f for f in choices if f != operand.format and formats.can_hold(f, operand.shape)]
        if operand.format in formats.PRIVATE and others:
            draft = draft.changing([operand.name], format=others[pick % len(others)])
    return draft


def around(draft: Draft, support: Support, rng: Random) -> Iterator[Draft | None]:
    """Neighbours within `support`, without end. None stands for an edit that led nowhere."""
    for change in cycle([any_dtype, any_layout, _any_size, _any_option, _as_it_is, _any_size]):
        neighbour = None
        with contextlib.suppress(UsageError):
            start = within(draft, support, rng)
            changed = start and change(start, support, rng)
            if changed and support.allows(changed.case):
                # The same values again would show less.
                neighbour = edits.with_other_values(changed, rng.randrange(1, _MOST_TURNS))
        yield neighbour


def within(draft: Draft, support: Support, rng: Random) -> Draft | None:
    """Moved to the dtypes and formats that were asked for, and that the target has."""
    if support.is_empty:
        return None
    dtypes = {draft.style.dtype, *(own.dtype for own in draft.style.operands.values())}
    if not dtypes <= {None, *support.dtypes}:
        draft = draft.in_dtype(rng.choice(support.dtypes))
    if not support.strided:
        draft = draft.changing(strides=())
    if support.allows(draft.case):
        return draft
    return any_layout(draft, support, rng)


def _as_it_is(draft: Draft, support: Support, rng: Random) -> Draft:
    return draft


def any_dtype(draft: Draft, support: Support, rng: Random) -> Draft | None:
    floats = [operand for operand in draft.case.operands if operand.is_float]
    largest = max(abs(end) for operand in floats for end in finite_range(operand.values))
    others = [
        dtype
        for dtype in support.dtypes
        if dtype != draft.style.dtype and largest <= FLOAT_INFO[dtype].largest
    ]
    return draft.in_dtype(rng.choice(others)) if others else None


def any_layout(draft: Draft, support: Support, rng: Random) -> Draft | None:
    contiguous = draft.changing(format=formats.NO_CAST, strides=())

    def draw_style(draw: st.DrawFn) -> Style:
        format = draw_format(draw, support)
        if format in support.formats:
            return draw_layout(draw, contiguous.style, support, format, private=True)
        return draw_layout(draw, contiguous.style, support, format, private=False, strided=True)

    style = drawn(draw_style, new_seed(rng))
    return draft.with_style(style) if style else None


def _any_size(draft: Draft, support: Support, rng: Random) -> Draft | None:
    shape = draft.call.shape
    if not shape:
        return None
    axis = rng.randrange(len(shape))
    length = rng.choice(lengths_near(shape[axis], rng.choice(_EDGES)))
    resized = edits.with_shape(draft, with_length(shape, axis, length), support)
    return resized[0] if resized else None


def rescaled(draft: Draft, support: Support, rng: Random, *, most_elements: int) -> Draft | None:
    """With one axis several times as long, or as short."""
    shape = draft.call.shape
    if not shape:
        return None
    axis = rng.randrange(len(shape))
    longest = most_elements * shape[axis] // max(draft.case.elements, 1)
    length = min(round(shape[axis] * 2 ** rng.uniform(*_OCTAVES)), longest)
    if length < 1 or length == shape[axis]:
        return None
    with contextlib.suppress(UsageError):
        resized = edits.with_shape(draft, with_length(shape, axis, length), support)
        return next((other for other in resized if support.allows(other.case)), None)
    return None


def lengths_near(length: int, edge: int) -> list[int]:
    below = (length - 1) // edge * edge
    # Steps of 2 are for an axis that must stay even.
    near = [length - 1, length + 1, length - 2, length + 2]
    near += [below, below + 1, below + edge, below + edge + 1]
    longest = max(2 * length, length + 2)
    return [other for other in near if 0 < other <= longest and other != length]


def _any_option(draft: Draft, support: Support, rng: Random) -> Draft | None:
    choices: dict[str, list[Option]] = {}
    for example in examples_of(draft.call.op):
        for name, value in _options_to_borrow(draft.call, example):
            choices.setdefault(name, []).append(value)
    if not choices:
        return None
    name = rng.choice(sorted(choices))
    return edits.with_option(draft, name, rng.choice(choices[name]))


def _options_to_borrow(call: Call, example: Call) -> Iterator[tuple[str, Option]]:
    """Options can be valid only together, so the example must be like `call` in all the others."""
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
