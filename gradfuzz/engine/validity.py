"""Whether a case of an undeclared op can be checked at all.

No strategy vouches for such a case. So the CPU says whether it is valid, with its very values and
strides, and the oracle says whether it has a bound.
"""

import warnings
from dataclasses import replace

from gradfuzz.engine.references import References
from gradfuzz.engine.verdict import Excuse
from gradfuzz.model.calling import call
from gradfuzz.model.case import LARGE, Case
from gradfuzz.model.errors import UsageError
from gradfuzz.model.op import find_op
from gradfuzz.model.placing import tensors_on
from gradfuzz.model.pytorch import torch
from gradfuzz.model.steps import BoundCall, Place

_UNINITIALISED = ("empty_like", "new_empty", "new_empty_strided", "new", "resize_", "resize_as_")
# Their CPU kernels read past the end of an expanded tensor, which could end this process.
_OVERRUN_EXPANDED_AXES = ("median", "nanmedian", "masked_median")


def why_not_checkable(case: Case, references: References) -> Excuse | None:
    if find_op(case.op).is_declared:
        return None
    if case.op in _UNINITIALISED:
        return Excuse("no-bound", "its result is memory that nothing has written to")
    if case.op == "_pack_padded_sequence" or "batch_sizes" in case.input_names:
        return Excuse("no-bound", "a packed sequence keeps its padding in torch_npu alone")
    # The CPU lacks some 16-bit kernels that a device has, so it is asked in fp32.
    if case.elements <= LARGE and (refusal := refusal_of_the_cpu(_in_float32(case))):
        return Excuse("not-applicable", f"the CPU refuses it: {refusal}")
    try:
        references.of(case).prepare()
    except UsageError as error:
        cause = str(error).removeprefix(f"op {case.op!r}: ")
        # What follows is advice for the author of a reference.
        return Excuse("no-bound", cause.partition(". ")[0])
    return None


def refusal_of_the_cpu(case: Case) -> str | None:
    """What one forward and one backward pass raise there, if anything."""
    op = find_op(case.op)
    tensors = tensors_on("cpu", case)
    if case.op in _OVERRUN_EXPANDED_AXES:
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    bound = BoundCall(
        lambda given: call(op.reference, given, case.options),
        {name: tensors[name] for name in case.input_names},
        {output: tensors[operand.name] for output, operand in case.upstreams.items()},
        Place("cpu"),
        op.overwritten_among(case.input_names, case.options),
    )
    try:
        with warnings.catch_warnings(), torch.enable_grad():
            warnings.simplefilter("ignore")
            outputs = bound.results()
    except Exception as error:
        return str(error).strip().partition("\n")[0] or type(error).__name__
    for name, upstream in case.upstreams.items():
        if name not in outputs or outputs[name].shape != upstream.shape:
            # As in masked_select, the values decide it.
            return f"with these values its {name} has another shape"
    return None


def _in_float32(case: Case) -> Case:
    operands = (replace(o, dtype="float32") if o.is_float else o for o in case.operands)
    return replace(case, operands=tuple(operands))
