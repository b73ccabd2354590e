from collections.abc import Iterator

from gradfuzz import BoundCall, Case, Device, assert_within_bound, for_all
from gradfuzz.catalog import find_op
from gradfuzz.model.steps import Named, labelled, same_bits
from gradfuzz.strategies import cases


def backward_twice(call: BoundCall) -> Iterator[Named]:
    outputs = call.forward()
    yield outputs
    before = {name: output.detach().cpu().clone() for name, output in outputs.items()}
    yield call.backward(outputs, retain_graph=True)
    for name, output in outputs.items():
        if not same_bits(output, before[name]):
            call.complain(name, "the backward pass changed it")
    yield labelled(call.backward(outputs), "second pass")


def keeps_its_inputs(case: Case) -> bool:
    """An op that stores its gradient over an input has said that it has one pass only."""
    return not find_op(case.op).overwrites


@for_all(cases, where=keeps_its_inputs, share=8)
def test_backward_twice(case: Case, device: Device) -> None:
    """Backward leaves the output as it was, and a second pass through the graph is right too."""
    assert_within_bound(device.run(case, backward_twice))
