"""An op's plainest cases, which ask whether a dtype and a format work at all."""

import contextlib
import warnings
from math import prod

from gradfuzz.model import formats
from gradfuzz.model.op import Op
from gradfuzz.model.pytorch import torch
from gradfuzz.model.values import arrays_of
from gradfuzz.strategies.calls import Call
from gradfuzz.strategies.draft import Draft
from gradfuzz.strategies.drawing import Origin, call_from
from gradfuzz.strategies.outputs import reference_outputs
from gradfuzz.strategies.shapes import Wanted
from gradfuzz.strategies.styles import OperandStyle, Style, Support, ValueStyle

_COUNT = 3
_DRAWS = 60
_FEWEST_ELEMENTS = 6
_MOST_ELEMENTS = 96
# A larger one is taken on trust to be informative.
_MOST_ELEMENTS_TO_TRY = 2**16
_RARE_DTYPES = ("int32", "int16", "int8", "uint8")


def plain_drafts(op: Op, support: Support, limit: float) -> list[Draft]:
    """Up to three in fp32 and no format, as unlike each other as may be."""
    candidates = _candidates(op, support, limit)
    chosen: list[Draft] = []
    uninformative: list[Draft] = []
    while candidates and len(chosen) < _COUNT:
        call, origin = min(candidates, key=lambda candidate: _drawbacks(candidate[0], chosen))
        candidates = [other for other in candidates if other[0].arguments != call.arguments]
        if call.elements > limit:
            continue
        draft = Draft(call, _plain_style(call), origin)
        if _is_informative(draft):
            chosen.append(draft)
        else:
            uninformative.append(draft)
    return chosen or uninformative[:_COUNT]


def plain_in(drafts: list[Draft], dtype: str, format: int) -> list[Draft]:
    """Those that can take the dtype and the format, with every float operand in both."""
    converted = []
    for draft in drafts:
        floats = [operand for operand in draft.case.operands if operand.is_float]
        if dtype in draft.call.op.dtypes and formats.can_hold(format, floats[0].shape):
            names = [operand.name for operand in floats]
            converted.append(draft.in_dtype(dtype).changing(names, format=format))
    return converted


def _candidates(op: Op, support: Support, limit: float) -> list[tuple[Call, Origin]]:
    shapes = support.shapes
    candidates = []
    for seed in range(_DRAWS):
        shape = shapes[seed % len(shapes)] if shapes else None
        origin = Origin(seed, Wanted(int(min(_MOST_ELEMENTS, limit)), shape=shape))
        call = call_from(origin, op, support)
        if call and call.input_elements <= limit and (shapes or _is_filled(call)):
            candidates.append((call, origin))
    return candidates


def _is_filled(call: Call) -> bool:
    return all(prod(spec.shape) for spec in call.specs.values())


def _plain_style(call: Call) -> Style:
    # With no gradient asked for, a case has that of the first input that can have one.
    operands = {
        name: OperandStyle(ValueStyle("uniform", seed), requires_grad=False)
        for seed, name in enumerate((*call.specs, *call.upstreams))
    }
    return Style("float32", operands)


def _drawbacks(call: Call, chosen: list[Draft]) -> tuple[float, ...]:
    """What speaks against a call, the weightiest first."""
    others = [draft.call for draft in chosen]
    rank = len(call.shape)
    return (
        sum(not formats.takes_rank(format, rank) for format in formats.PRIVATE),
        # A target may refuse a rare label dtype, which says nothing about the floats.
        any(spec.dtype in _RARE_DTYPES for spec in call.specs.values()),
        call.input_elements < _FEWEST_ELEMENTS,
        sum(call.shape == other.shape for other in others),
        max(call.input_elements, _MOST_ELEMENTS),
        sum(rank == len(other.shape) for other in others),
        sum(item in other.options.items() for other in others for item in call.options.items()),
        call.shape.count(1),
    )


def _is_informative(draft: Draft) -> bool:
    """Whether the CPU's gradient is finite, and not all zeros."""
    case = draft.case
    op = draft.call.op
    if case.elements > _MOST_ELEMENTS_TO_TRY:
        return True
    arrays = {name: torch.tensor(array) for name, array in arrays_of(op, case).items()}
    leaves = [arrays[o.name].requires_grad_() for o in case.inputs if o.requires_grad]
    with contextlib.suppress(RuntimeError), torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        inputs = {operand.name: arrays[operand.name].clone() for operand in case.inputs}
        outputs = zip(reference_outputs(op, inputs, case.options), draft.call.outputs, strict=True)
        total = sum((output * arrays[o.upstream]).sum() for output, o in outputs if o.upstream)
        if leaves:
            gradient = torch.autograd.grad([torch.as_tensor(total)], leaves)[0]
            return bool(gradient.isfinite().all() and gradient.any())
    return False
