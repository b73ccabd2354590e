from collections.abc import Iterator
from dataclasses import replace

from gradfuzz import BoundCall, Case, Device, for_all
from gradfuzz.catalog import find_op
from gradfuzz.model.failure import Failure
from gradfuzz.model.op import BUILT_IN
from gradfuzz.model.property import Falsified, NotApplicable
from gradfuzz.model.steps import Named
from gradfuzz.properties.mistakes import MISTAKES, mistakes, spoilt_options, spoilt_tensors
from gradfuzz.strategies import cases


def forward_with(call: BoundCall, mistake: str) -> Iterator[Named]:
    call.forward(spoilt_tensors(call, mistake))
    yield {}


def follows_the_cpu(case: Case) -> bool:
    """Only PyTorch's own ops say what is invalid. An empty case has nothing to get wrong."""
    reference = find_op(case.op).reference
    ours = any(
        reference is op.reference for op in BUILT_IN.values() if not op.name.startswith("npu_")
    )
    # On the aclop route each refused call brings the worker nearer to a restart.
    return ours and not case.has_empty and not case.private_formats


@for_all(cases, where=follows_the_cpu, mistake=mistakes(), share=4)
def test_rejects_invalid(case: Case, device: Device, mistake: str) -> None:
    """A call that is one step from valid raises, if it does on the CPU."""
    # Values out of range can fault a card, and so can any mistake in a kernel that checks nothing.
    # With JIT on, every call takes the aclop route.
    out_of_range = MISTAKES[mistake] in ("label", "probability")
    risky = out_of_range or not find_op(case.op).built_in or device.info.jit
    if risky and not device.may_risk_faults:
        raise NotApplicable
    invalid = replace(case, options=spoilt_options(case, mistake))
    on_cpu = device.on_cpu(invalid, forward_with, mistake=mistake).error
    if on_cpu is None or device.on_cpu(case, forward_with, mistake="").error:
        raise NotApplicable
    if not device.attempt(invalid, forward_with, mistake=mistake).error:
        message = f"{mistake}: the call returned, where the CPU raises {on_cpu.message}"
        raise Falsified(Failure("accepts-invalid", MISTAKES[mistake], message))
