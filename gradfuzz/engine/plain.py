"""An op's plainest cases, which ask whether a dtype and a format work at all."""

import contextlib
import warnings
from math import prod

from gradfuzz.engine.drawing import Drawer, Origin
from gradfuzz.engine.sample import Sample
from gradfuzz.model import formats
from gradfuzz.model.case import UPSTREAM
from gradfuzz.model.pytorch import torch
from gradfuzz.model.values import arrays_of
from gradfuzz.strategies.calls import Call
from gradfuzz.strategies.outputs import reference_outputs
from gradfuzz.strategies.shapes import Shape, Wanted
from gradfuzz.strategies.styles import OperandStyle, Style, ValueStyle

_COUNT, _DRAWS = 3, 60
_FEWEST_ELEMENTS, _MOST_ELEMENTS = 6, 96
# A larger one is taken on trust to be informative.
_MOST_ELEMENTS_TO_TRY = 2**16
_RARE_DTYPES = ("int32", "int16", "int8", "uint8")


def plain_samples(drawer: Drawer, shapes: tuple[Shape, ...], limit: float) -> list[Sample]:
    """Up to three in fp32 and no format, as unlike each other as may be."""
    size = Wanted(int(min(_MOST_ELEMENTS, limit)))
    candidates = []
    for seed in range(_DRAWS):
        origin = Origin(seed, size._replace(shape=shapes[seed % len(shapes)] if shapes else None))
        call = drawer.draw(origin)
        if call and call.input_elements <= limit and (shapes or _is_filled(call)):
            candidates.append(Sample(call, _plain_style(call), origin))
    chosen: list[Sample] = []
    dull: list[Sample] = []
    while candidates and len(chosen) < _COUNT:
        best = min(candidates, key=lambda sample: _drawbacks(sample.call, chosen))
        candidates = [s for s in candidates if s.call.arguments != best.call.arguments]
        if best.call.elements <= limit:
            (chosen if _is_informative(best) else dull).append(best)
    return chosen or dull[:_COUNT]


def plain_in(samples: list[Sample], dtype: str, format: int) -> list[Sample]:
    """Those that can be in that cell, with every float operand that can take the format in it."""
    cell = []
    for sample in samples:
        if dtype in sample.call.op.dtypes:
            floats = [operand for operand in sample.case.operands if operand.is_float]
            if formats.can_hold(format, floats[0].shape):
                names = [operand.name for operand in floats]
                cell.append(sample.in_dtype(dtype).changing(names, format=format))
    return cell


def _is_filled(call: Call) -> bool:
    return all(prod(spec.shape) for spec in call.specs.values())


def _plain_style(call: Call) -> Style:
    # With no gradient asked for, a case has that of the first input that can have one.
    operands = {
        name: OperandStyle(ValueStyle("uniform", seed), requires_grad=False)
        for seed, name in enumerate((*call.specs, UPSTREAM))
    }
    return Style("float32", operands)


def _drawbacks(call: Call, chosen: list[Sample]) -> tuple[float, ...]:
    """The worst first."""
    others = [sample.call for sample in chosen]
    rank = len(call.shape)
    return (
        sum(not formats.takes_rank(format, rank) for format in formats.PRIVATE),
        # A target may refuse a rare label dtype, and that says nothing about the cell.
        any(spec.dtype in _RARE_DTYPES for spec in call.specs.values()),
        call.input_elements < _FEWEST_ELEMENTS,
        sum(call.shape == other.shape for other in others),
        max(call.input_elements, _MOST_ELEMENTS),
        sum(rank == len(other.shape) for other in others),
        sum(item in other.options.items() for other in others for item in call.options.items()),
        call.shape.count(1),
    )


def _is_informative(sample: Sample) -> bool:
    """Whether the CPU's gradient is finite, and not all zeros."""
    case, op = sample.case, sample.call.op
    if case.elements > _MOST_ELEMENTS_TO_TRY:
        return True
    arrays = {name: torch.tensor(array) for name, array in arrays_of(op, case).items()}
    leaves = [arrays[o.name].requires_grad_() for o in case.inputs if o.requires_grad]
    with contextlib.suppress(RuntimeError), torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        inputs = {operand.name: arrays[operand.name].clone() for operand in case.inputs}
        outputs = zip(reference_outputs(op, inputs, case.options), sample.call.outputs, strict=True)
        total = sum((output * arrays[o.upstream]).sum() for output, o in outputs if o.upstream)
        if leaves:
            gradient = torch.autograd.grad([torch.as_tensor(total)], leaves)[0]
            return bool(gradient.isfinite().all() and gradient.any())
    return False
