from collections.abc import Iterable, Iterator
from functools import partial

from hypothesis import strategies as st

from gradfuzz import BoundCall, Case, Device, assert_within_bound, for_all
from gradfuzz.catalog import find_op
from gradfuzz.engine.assertions import Run, bound_failures
from gradfuzz.model.failure import Failure
from gradfuzz.model.formats import PRIVATE, can_hold
from gradfuzz.model.property import Falsified, NotApplicable
from gradfuzz.model.steps import Named
from gradfuzz.properties.buffers import BUFFERS, IntoBuffers
from gradfuzz.properties.fallbacks import assert_has_kernels
from gradfuzz.strategies import cases


def into_buffers(
    call: BoundCall, buffer: str, public: bool, in_place: bool, aten: bool, blame: bool = False
) -> Iterator[Named]:
    """With `blame`, a buffer that ends up far from the usual overload's result is complained of."""
    format = call.place.format_of(next(iter(call.inputs.values())))
    redirected = IntoBuffers(call, buffer, public, aten, blame)
    with redirected:
        outputs = call.forward()
    if in_place and (now := call.place.format_of(outputs["output"])) != format:
        call.complain("output", f"the in-place operand lost its format: {format} became {now}")
    if redirected.calls or (in_place and format):
        yield outputs
    with redirected:
        gradients = call.backward(outputs)
    if redirected.calls:
        yield gradients


def can_have(case: Case, device: Device, format: int) -> bool:
    # A tiled buffer makes a card compile, and only these cases are given the time for that.
    compiles = bool(case.private_formats or device.info.jit) and case.settings.internal_formats
    return compiles and format in device.info.formats and format in find_op(case.op).formats


def on_aclop(case: Case, device: Device) -> list[Case]:
    """The plain call on the route that a tiled buffer selects, whatever the operands' formats."""
    first = case.inputs[0]
    held = [f for f in PRIVATE if can_have(case, device, f) and can_hold(f, first.shape)]
    return [case.plain.with_operand(first.name, format=f, strides=None) for f in held[:1]]


def usual_call_shows(failures: Iterable[Failure], case: Case, device: Device) -> bool:
    """Whether each of the results is at least as wrong without a buffer."""
    usual = bound_failures(device.attempt(case))
    return all(
        any(ours.result == theirs.result and ours.is_no_worse_than(theirs) for theirs in usual)
        for ours in failures
    )


def refused_overload(run: Run) -> str | None:
    """The overload that the target says it lacks, altogether or for these operands."""
    if run.error and run.refused and "::" in run.error.result:
        return run.error.result
    return None


@for_all(cases, buffer=st.sampled_from(BUFFERS), public=st.booleans(), share=10)
def test_out_variants(case: Case, device: Device, buffer: str, public: bool) -> None:
    """Every `out=` and `grad_input=` overload that the CPU has is there, gives the right result in
    a prefilled buffer, and touches nothing around it. A buffer that fits, and an in-place operand,
    keep their format."""
    if buffer.startswith("format") and not can_have(case, device, int(buffer.split()[1])):
        raise NotApplicable
    if buffer.startswith("format"):
        device.shares_issues_with(*on_aclop(case, device))
    # A public function calls its kernel from C++, where no decomposition can take its place.
    public = public and device.info.kind != "decomp"
    in_place = bool(case.options.get("inplace"))
    # PyTorch's overloads are no part of a user's op, and have ops of their own.
    options = {"public": public, "in_place": in_place, "aten": find_op(case.op).built_in}
    attempt = partial(device.attempt, case, into_buffers, buffer=buffer, **options)
    run = attempt()
    if not run and not run.reply.failures:
        # None of its kernels has such an overload.
        raise NotApplicable
    if public and refused_overload(run):
        # A public function fails for want of its kernel's overload, and that is the one to name.
        own = attempt(public=False)
        run = own if refused_overload(own) else attempt()
    try:
        assert_within_bound(run)
    except Falsified as wrong:
        # The finding is better if it names the overload, and so joins those of other buffers. But
        # an overload is blamed for differing from the usual call, which says nothing if that fails.
        again = attempt(blame=not usual_call_shows(wrong.failures, case, device))
        if len(again.reply.failures) <= len(run.reply.failures):
            raise
        run = again
    finally:
        # Each is kept, so that one that is a known issue hides no other.
        device.report(*(f for f in run.reply.failures if f.kind in ("error", "violation")))
    if run.error and (overload := refused_overload(run)):
        # Only PyTorch's own overloads are promised, and only those that the CPU has.
        on_cpu = partial(device.on_cpu, case, into_buffers, buffer="dense", **options)
        if not overload.startswith("aten::") or refused_overload(on_cpu()):
            raise run.gap(f"{overload}: {run.error.message}")
    assert_has_kernels(case, device, run)
