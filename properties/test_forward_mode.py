from collections.abc import Iterator
from typing import Any

import numpy as np

from gradfuzz import BoundCall, Case, Device, assert_within_bound, for_all
from gradfuzz.catalog import find_op
from gradfuzz.model.property import NotApplicable
from gradfuzz.model.pytorch import torch
from gradfuzz.model.steps import Named
from gradfuzz.model.values import arrays_of
from gradfuzz.properties.fallbacks import assert_has_kernels
from gradfuzz.strategies import cases


def push_tangents(call: BoundCall) -> Iterator[Named]:
    forward_ad: Any = torch.autograd.forward_ad
    with forward_ad.dual_level():
        duals = {}
        for start, leaf in enumerate(call.leaves.values()):
            # A tangent is laid out like its tensor, and an expanded one would repeat its values.
            primal = leaf.detach().contiguous() if 0 in leaf.stride() else leaf.detach()
            duals[id(leaf)] = forward_ad.make_dual(primal, call.pattern(leaf, start))
        outputs = call.forward({name: duals.get(id(t), t) for name, t in call.inputs.items()})
        yield {
            f"{name}.tangent": forward_ad.unpack_dual(outputs[name]).tangent
            for name in call.upstream
        }


def ties_its_values(case: Case) -> bool:
    """Whether the op makes an input's elements agree, as unpooling does at a repeated index.
    Tangents would have to agree too, or else which of two writes wins is a race."""
    op = find_op(case.op)
    if op.constrain is None:
        return False
    distinct = {
        o.name: np.linspace(0, 1, o.elements, dtype=np.float32).reshape(o.shape)
        for o in case.inputs
        if o.requires_grad
    }
    mended = op.constrain({**arrays_of(op, case), **distinct}, case.options)
    return any(not np.array_equal(mended.get(name, own), own) for name, own in distinct.items())


@for_all(cases, where=lambda case: any(o.requires_grad for o in case.inputs), share=5)
def test_forward_mode(case: Case, device: Device) -> None:
    """Where the CPU has a JVP, the target's is within the bound."""
    if ties_its_values(case):
        raise NotApplicable
    expected = device.reference(case, push_tangents)
    run = device.attempt(case, push_tangents)
    # Only PyTorch's own ops promise one. A custom kernel may say that it has none, or give none.
    is_custom = find_op(case.op).is_custom
    if is_custom and (run.refused or run.lacks(expected)):
        raise run.gap("it has no JVP")
    if run.error and device.on_cpu(case, push_tangents).error:
        raise run.gap(run.error.message) if run.refused else NotApplicable
    assert_within_bound(run.succeeded(), expected)
    if not is_custom:
        assert_has_kernels(case, device, run)
