from collections.abc import Iterator

from gradfuzz import BoundCall, Case, Device, assert_within_bound, for_all
from gradfuzz.catalog import find_op
from gradfuzz.model.property import NotApplicable
from gradfuzz.model.steps import Named
from gradfuzz.properties.fallbacks import assert_has_kernels
from gradfuzz.strategies import cases


def differentiate_twice(call: BoundCall) -> Iterator[Named]:
    """The gradient of a weighted sum of the gradients, for each input and upstream gradient."""
    call.upstream = {name: grad.detach().requires_grad_() for name, grad in call.upstream.items()}
    first = call.backward(call.forward(), create_graph=True)
    # Each gets weights of its own, or a loss's two opposite gradients would cancel.
    weights = {
        name: call.pattern(gradient, start)
        for start, (name, gradient) in enumerate(first.items())
        if gradient is not None
    }
    upstream = {name.replace("output", "grad"): grad for name, grad in call.upstream.items()}
    call.stage = "second backward"
    second = call.differentiate(first, call.leaves | upstream, weights)
    yield {f"{name}.grad2": gradient for name, gradient in second.items()}


@for_all(cases, where=lambda case: any(o.requires_grad for o in case.inputs), share=6)
def test_second_derivative(case: Case, device: Device) -> None:
    """Where the CPU has a second derivative, the target's is within the bound."""
    expected = device.reference(case, differentiate_twice)
    run = device.attempt(case, differentiate_twice)
    # Only PyTorch's own ops promise one. A custom kernel may raise, or give none.
    is_custom = find_op(case.op).is_custom
    if is_custom and (run.error or run.lacks(expected)):
        raise run.gap("it has no second derivative")
    if run.error and device.on_cpu(case, differentiate_twice).error:
        raise NotApplicable
    assert_within_bound(run.succeeded(), expected)
    if not is_custom:
        assert_has_kernels(case, device, run)
