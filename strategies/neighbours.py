"""Calls that differ from a case in one thing: what a cache with too short a key would mix up."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

from hypothesis import strategies as st

from gradfuzz.model import formats
from gradfuzz.model.case import Case, Option, Strides
from gradfuzz.model.op import DECLARED, Op
from gradfuzz.model.recipes import Recipe
from gradfuzz.strategies.calls import Call
from gradfuzz.strategies.seeded import Seeded

_DRAWS_FOR_OPTIONS = 80
# More than any change has choices.
_PICKS = 60


def neighbours() -> st.SearchStrategy[Callable[[Case], Case | None]]:
    """Functions from a case to its neighbour, which the op need not take."""
    changes = [_option, _option, _option, _values, _dtype, _strides, _format]
    return st.builds(
        lambda *drawn: partial(_neighbour, *drawn), st.sampled_from(changes), st.integers(0, _PICKS)
    )


def _neighbour(change: Callable[[Case, int], Case], pick: int, case: Case) -> Case | None:
    changed = change(case, pick)
    changed = _values(case, pick) if changed == case else changed
    if any(operand.same_as for operand in case.inputs):
        changed = replace(
            changed, operands=tuple(replace(o, same_as=None) for o in changed.operands)
        )
    return None if changed == case else changed


def _option(case: Case, pick: int) -> Case:
    # A size must suit the shapes, and `inplace` would change what the call may write to.
    names = [n for n, v in case.options.items() if not isinstance(v, tuple) and n != "inplace"]
    if not names:
        return case
    name = names[pick % len(names)]
    others: list[Option]
    if type(case.options[name]) is int and name == "dim":
        others = list(range(len(case.inputs[0].shape)))
    else:
        seen = _option_values(DECLARED[case.op]).get(name, ())
        others = [value for value in seen if value != case.options[name]]
    if not others:
        return case
    return replace(case, options={**case.options, name: others[pick // len(names) % len(others)]})


@cache
def _option_values(op: Op) -> dict[str, list[Option]]:
    seen: dict[str, dict[Option, None]] = {}
    seeded = Seeded()
    for seed in range(_DRAWS_FOR_OPTIONS):
        for call in seeded.run(lambda draw: [Call(op, draw(op.arguments))], seed) or ():
            for name, value in call.options.items():
                seen.setdefault(name, {})[value] = None
    return {name: list(values) for name, values in seen.items()}


def _values(case: Case, pick: int) -> Case:
    """The same kind of values in other places, which keeps them valid."""
    for operand in (operand for operand in case.operands if operand.is_float):
        values = operand.values
        if isinstance(values, Recipe):
            values = replace(values, seed=values.seed + 1 + pick)
        elif len(set(values)) > 1:
            values = (*values[1:], values[0])
        else:
            values = tuple(value / 2 for value in values)
        case = case.with_operand(operand.name, values=values)
    return case


def _dtype(case: Case, pick: int) -> Case:
    others = [dtype for dtype in DECLARED[case.op].dtypes if dtype != case.dtype]
    for name in [o.name for o in case.operands if o.dtype == case.dtype] if others else ():
        case = case.with_operand(name, dtype=others[pick % len(others)])
    return case


def _strides(case: Case, pick: int) -> Case:
    first = case.inputs[0]
    if first.strides or not first.elements or not first.shape or not DECLARED[case.op].strided:
        return case.with_operand(first.name, strides=None)
    rank = len(first.shape)
    reversed_axes = Strides(tuple(range(rank))[::-1], (1,) * rank, (0,) * rank)
    stepped = Strides(tuple(range(rank)), (*[1] * (rank - 1), 2), (0,) * rank)
    return case.with_operand(
        first.name, strides=reversed_axes if rank > 1 and pick % 2 else stepped
    )


def _format(case: Case, pick: int) -> Case:
    """Only from a private format, which shows that the target has them."""
    op = DECLARED[case.op]
    choices = [*([formats.NO_CAST] if op.base_formats else []), *op.formats]
    for operand in (operand for operand in case.operands if operand.format in formats.PRIVATE):
        others = [f for f in choices if f != operand.format and formats.can_hold(f, operand.shape)]
        case = (
            case.with_operand(operand.name, format=others[pick % len(others)]) if others else case
        )
    return case
