"""An overload or a derivative that only the CPU has, of an op that does run on the target."""

from collections.abc import Iterator

from gradfuzz import BoundCall, Case, Device
from gradfuzz.engine.assertions import Run
from gradfuzz.model.pytorch import torch
from gradfuzz.model.steps import Named


def look_up_kernel(call: BoundCall, operator: str) -> Iterator[Named]:
    """An operator that has a kernel may still fall back in some calls, which is only a gap."""
    keys = ("PrivateUse1", "CompositeExplicitAutograd", "CompositeImplicitAutograd")
    if torch._C._dispatch_has_kernel(operator):
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
        if not any(has_kernel(operator, key) for key in keys):
            call.complain(operator, "the target has no kernel for it: it falls back to the CPU")
    yield {}


def assert_has_kernels(case: Case, device: Device, run: Run) -> None:
    """The run did not fall back for want of a kernel, unless the plain call falls back too."""
    operator = run.reply.fallback or ""
    # A finding's script is made from the last run, which must stay the one that failed.
    if not operator.startswith("aten::") or device.verdict.failures:
        return
    if not device.attempt(case).reply.fallback:
        device.run(case, look_up_kernel, operator=operator)
