"""Putting a failure of a giant result in terms of the tensor that the target gave."""

from dataclasses import replace
from math import prod

from gradfuzz.model.case import Case
from gradfuzz.model.failure import NUMERIC, Failure, WrongElement
from gradfuzz.targets.messages import Origins, Reply


def located(failure: Failure, case: Case, reply: Reply) -> Failure:
    """`failure` is about the lowest and highest repeats, which are stacked on a first axis."""
    origins = reply.origins.get(failure.result)
    if failure.kind == "wrong-shape" and origins:
        like = case.operand_like(failure.result)
        right = f"expected {like.shape}" if like else "unlike the reference's"
        return replace(failure, message=f"shape is {origins.shape}, {right}")
    if origins is None or failure.kind not in NUMERIC or failure.wrong is None:
        return failure
    elements = tuple(dict.fromkeys(_in_place(element, origins) for element in failure.elements))
    what = failure.message.partition("] is ")[2]
    count = int(failure.wrong.any(0).sum())
    message = (
        f"at least {count:,} of {prod(origins.shape):,} elements "
        f"{'differs' if count == 1 else 'differ'}: {list(elements[0].index)} is {what}"
    )
    return replace(failure, message=message, elements=elements, is_sampled=True)


def _in_place(element: WrongElement, origins: Origins) -> WrongElement:
    assert origins.repeat is not None
    assert origins.turns is not None
    index = list(element.index[1:])
    index[origins.repeat.axis] += int(origins.turns[element.index]) * origins.repeat.period
    return replace(element, index=tuple(index))
