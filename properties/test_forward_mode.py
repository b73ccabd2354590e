from collections.abc import Iterator
from typing import Any

from gradfuzz import BoundCall, Case, Device, assert_within_bound, for_all
from gradfuzz.model.steps import Named
from gradfuzz.pytorch import torch
from gradfuzz.strategies import cases


def push_tangents(call: BoundCall) -> Iterator[Named]:
    forward_ad: Any = torch.autograd.forward_ad
    with forward_ad.dual_level():
        # A tangent must be laid out like its tensor, and an expanded one could hold only one value.
        leaves = {n: t.detach() for n, t in call.leaves.items()}
        leaves = {n: t.contiguous() if 0 in t.stride() else t for n, t in leaves.items()}
        duals = {
            name: forward_ad.make_dual(leaf, call.pattern(leaf, start))
            for start, (name, leaf) in enumerate(leaves.items())
        }
        outputs = call.forward(duals)
        yield {
            f"{name}.tangent": forward_ad.unpack_dual(outputs[name]).tangent
            for name in call.upstream
        }


@for_all(cases, where=lambda case: not any(o.same_as for o in case.inputs), share=5)
def test_forward_mode(case: Case, device: Device) -> None:
    """Where the CPU has a JVP, the target's is within the bound, or it says that it has none."""
    expected = device.reference(case, push_tangents)
    run = device.attempt(case, push_tangents)
    if run.error and (run.refused or "jvp" in run.error.message.lower()):
        raise run.gap(run.error.message)
    assert_within_bound(run.succeeded(), expected)
