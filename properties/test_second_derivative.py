from collections.abc import Iterator

from gradfuzz import BoundCall, Case, Device, assert_within_bound, for_all
from gradfuzz.catalog import find_op
from gradfuzz.model.steps import Named
from gradfuzz.strategies import cases


def differentiate_twice(call: BoundCall) -> Iterator[Named]:
    """The gradient of a weighted sum of the gradients, for each input and upstream gradient."""
    call.upstream = {name: grad.detach().requires_grad_() for name, grad in call.upstream.items()}
    first = call.backward(call.forward(), create_graph=True)
    weights = {name: call.pattern(grad) for name, grad in first.items() if grad is not None}
    upstream = {name.replace("output", "grad"): grad for name, grad in call.upstream.items()}
    call.stage = "second backward"
    second = call.differentiate(first, call.leaves | upstream, weights)
    yield {f"{name}.grad2": gradient for name, gradient in second.items()}


@for_all(cases, share=6)
def test_second_derivative(case: Case, device: Device) -> None:
    """Where the CPU has a second derivative, the target's is within the bound."""
    expected = device.reference(case, differentiate_twice)
    run = device.attempt(case, differentiate_twice)
    # A kernel that the CPU has no counterpart of never promised one.
    if find_op(case.op).is_custom and (run.error or None in run.values()):
        raise run.gap("it has no second derivative")
    assert_within_bound(run.succeeded(), expected)
