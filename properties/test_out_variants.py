from collections.abc import Iterator

from hypothesis import strategies as st

from gradfuzz import BoundCall, Case, Device, assert_within_bound, for_all
from gradfuzz.catalog import find_op
from gradfuzz.model.property import NotApplicable
from gradfuzz.model.steps import Named
from gradfuzz.properties.buffers import BUFFERS, IntoBuffers
from gradfuzz.strategies import cases


def into_buffers(call: BoundCall, buffer: str, in_place: bool) -> Iterator[Named]:
    format = call.place.format_of(next(iter(call.inputs.values())))
    with IntoBuffers(call, buffer) as redirected:
        outputs = call.forward()
        if in_place and (now := call.place.format_of(outputs["output"])) != format:
            call.complain("output", f"the in-place operand lost its format: {format} became {now}")
        gradients = call.backward(outputs)
    if redirected.calls or (in_place and format):
        yield {**outputs, **gradients}


@for_all(cases, buffer=st.sampled_from(BUFFERS), share=10)
def test_out_variants(case: Case, device: Device, buffer: str) -> None:
    """Every `out=` and `grad_input=` overload gives the right result in a prefilled buffer, and
    touches nothing around it. A buffer that fits, and an in-place operand, keep their format."""
    formats = set(device.info.formats) & set(find_op(case.op).formats)
    if buffer.startswith("format") and int(buffer.split()[1]) not in formats:
        raise NotApplicable
    run = device.run(case, into_buffers, buffer=buffer, in_place=bool(case.options.get("inplace")))
    if not run:
        # None of its kernels has such an overload.
        raise NotApplicable
    assert_within_bound(run)
