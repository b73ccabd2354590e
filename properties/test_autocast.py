from collections.abc import Iterator
from functools import partial

from hypothesis import strategies as st

from gradfuzz import BoundCall, Case, Device, assert_within_bound, for_all
from gradfuzz.catalog import find_op
from gradfuzz.model.property import NotApplicable
from gradfuzz.model.steps import Named
from gradfuzz.model.values import EXACT_ELEMENTS, with_exact_values
from gradfuzz.pytorch import torch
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
    uniform = all(o.dtype == case.dtype for o in case.operands if o.is_float)
    return uniform and case.elements <= EXACT_ELEMENTS


@for_all(
    partial(cases, dtypes=["float16", "bfloat16"]),
    where=is_small_and_uniform,
    in_fp32=st.sampled_from(list(_IN_FP32)),
    share=5,
)
def test_autocast(case: Case, device: Device, in_fp32: str) -> None:
    """Under fp16 and bf16 autocast the op runs, its result is within the bound of the dtype that it
    came in, and each gradient has its leaf's dtype."""
    # The values stay those of the 16-bit case, so that no cast on the way in can change them.
    op = find_op(case.op)
    mixed = with_exact_values(op, case)
    for operand in [o for o in case.inputs if o.is_float][_IN_FP32[in_fp32]]:
        twins = [o.name for o in case.inputs if operand.name in (o.name, o.same_as)]
        for name in twins if not operand.same_as else ():
            mixed = mixed.with_operand(name, dtype="float32")
    dtypes = {operand.dtype for operand in mixed.inputs if operand.is_float}
    if not dtypes <= set(op.dtypes) or (len(dtypes) > 1 and op.is_custom):
        raise NotApplicable
    if len(dtypes) > 1 and device.on_cpu(mixed, under_autocast, dtype=case.dtype).error:
        raise NotApplicable
    run = device.attempt(mixed, under_autocast, dtype=case.dtype)
    if run.error and "unsafe to autocast" in run.error.message:
        raise run.gap(run.error.message)
    output = run.succeeded()["output"]
    if (
        op.built_in
        and dtypes == {"float32"}
        and output is not None
        and output.dtype == torch.float32
    ):
        for upstream in mixed.upstreams.values():
            mixed = mixed.with_operand(upstream.name, dtype="float32")
        assert_within_bound(run, device.reference(mixed))
    else:
        assert_within_bound(run, device.reference(case), any_dtype=True)
