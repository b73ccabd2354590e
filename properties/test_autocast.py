from collections.abc import Iterable, Iterator
from functools import partial

from hypothesis import strategies as st

from gradfuzz import BoundCall, Case, Device, assert_within_bound, for_all
from gradfuzz.catalog import find_op
from gradfuzz.model.case import Operand
from gradfuzz.model.property import NotApplicable
from gradfuzz.model.pytorch import torch
from gradfuzz.model.steps import Named
from gradfuzz.model.values import EXACT_ELEMENTS, with_exact_values
from gradfuzz.strategies import cases

# Which float inputs arrive in fp32, as weights and the results of other ops do under autocast.
_IN_FP32 = {"all": slice(None), "all but the first": slice(1, None), "none": slice(0)}


def under_autocast(call: BoundCall, dtype: str) -> Iterator[Named]:
    with torch.autocast(call.place.device.partition(":")[0], getattr(torch, dtype)):
        outputs = call.forward()
    yield outputs
    call.upstream = {name: grad.to(outputs[name].dtype) for name, grad in call.upstream.items()}
    gradients = call.backward(outputs)
    for name, leaf in call.leaves.items():
        if (gradient := gradients.get(f"{name}.grad")) is not None and gradient.dtype != leaf.dtype:
            call.complain(f"{name}.grad", f"it lacks its leaf's dtype: it is {gradient.dtype}")
    yield gradients


def is_small_and_uniform(case: Case) -> bool:
    """Only then can its values be listed, and be the same in every dtype."""
    uniform = all(o.dtype == case.dtype for o in case.operands if o.is_float)
    return uniform and case.elements <= EXACT_ELEMENTS


def widened(case: Case, operands: Iterable[Operand]) -> Case:
    """With those in fp32. The values stay 16-bit ones, so no cast on the way in changes them."""
    names = {operand.name for operand in operands if operand.is_float}
    case = with_exact_values(find_op(case.op), case)
    for operand in case.operands:
        if (operand.same_as or operand.name) in names:
            case = case.with_operand(operand.name, dtype="float32")
    return case


@for_all(
    partial(cases, dtypes=["float16", "bfloat16"]),
    where=is_small_and_uniform,
    in_fp32=st.sampled_from(list(_IN_FP32)),
    share=5,
)
def test_autocast(case: Case, device: Device, in_fp32: str) -> None:
    """Under fp16 and bf16 autocast the op runs, its result is within the bound of the dtype that it
    came in, and each gradient has its leaf's dtype."""
    op = find_op(case.op)
    wide = widened(case, case.operands)
    given = widened(case, [o for o in case.inputs if o.is_float][_IN_FP32[in_fp32]])
    dtypes = {operand.dtype for operand in given.inputs if operand.is_float}
    # Autocast casts nothing for a custom kernel, so that gets only what it is declared to take.
    if not dtypes <= set(op.dtypes) or (len(dtypes) > 1 and op.is_custom):
        raise NotApplicable
    run = device.attempt(given, under_autocast, dtype=case.dtype)
    if run.error and "unsafe to autocast" in run.error.message:
        raise run.gap(run.error.message)
    if run.error and device.on_cpu(given, under_autocast, dtype=case.dtype).error:
        raise NotApplicable
    output = run.get("output")
    came_in_fp32 = output is not None and output.dtype == torch.float32
    if came_in_fp32:
        device.shares_issues_with(wide, widened(given, given.upstreams.values()))
    # Elsewhere a 16-bit step may lie behind an fp32 result, as a user's matmul does behind a loss.
    if came_in_fp32 and dtypes == {"float32"} and op.built_in:
        assert_within_bound(run.succeeded(), device.reference(wide))
    else:
        assert_within_bound(run.succeeded(), device.reference(case), or_fp32=True)
