from collections.abc import Iterator

from gradfuzz import BoundCall, Case, Device, assert_within_bound, for_all
from gradfuzz.catalog import find_op
from gradfuzz.model.property import NotApplicable
from gradfuzz.model.pytorch import torch
from gradfuzz.model.steps import EARLIER_CALL, Named, same_bits
from gradfuzz.strategies import cases
from gradfuzz.strategies.neighbours import earlier_calls


def after_a_neighbour(call: BoundCall, neighbour: BoundCall) -> Iterator[Named]:
    call.stage = EARLIER_CALL
    kept = neighbour.results()
    before = {name: result.detach().cpu().clone() for name, result in kept.items()}
    outputs = call.forward()
    yield outputs
    yield call.backward(outputs)
    for name, result in kept.items():
        if not same_bits(result, before[name]):
            call.complain(name, "it overwrote that result of the earlier call")


def twice(call: BoundCall, again: BoundCall) -> Iterator[Named]:
    # A random op must draw the same both times.
    torch.manual_seed(0)
    first = {name: result.detach().cpu().clone() for name, result in call.results().items()}
    torch.manual_seed(0)
    for name, result in again.results().items():
        if not same_bits(result, first[name]):
            call.complain(name, "two runs differ under torch.use_deterministic_algorithms(True)")
    yield {}


def once(call: BoundCall) -> Iterator[Named]:
    yield call.results()


def skip_if_it_may_raise(neighbour: Case, case: Case, device: Device) -> None:
    """No strategy drew the neighbour, so it may be a call that the op never promised to take."""
    # Without a reference it cannot be checked as a plain call, and the property does not apply.
    device.reference(neighbour, once)
    if neighbour.options == case.options:
        return
    if device.on_cpu(neighbour, once).error:
        raise NotApplicable
    # A custom kernel may take fewer combinations of options than its reference does.
    if find_op(case.op).is_custom:
        alone = device.attempt(neighbour, once)
        if alone.error:
            raise alone.gap(f"it does not take the earlier call's options: {alone.error.message}")


@for_all(cases, neighbour=earlier_calls(), share=9)
def test_repeatable(case: Case, device: Device, neighbour: Case | None) -> None:
    """A call is still right after a neighbour that differs in one thing, and leaves the neighbour's
    results as they were. With deterministic algorithms, two runs give the same bits."""
    if neighbour is None or not device.takes(neighbour):
        raise NotApplicable
    run = device.attempt(case, after_a_neighbour, neighbour=neighbour)
    if run.error and run.error.result == EARLIER_CALL:
        skip_if_it_may_raise(neighbour, case, device)
    assert_within_bound(run.succeeded())
    run = device.attempt(case, twice, deterministic=True, again=case)
    # PyTorch refuses an op that has no deterministic form.
    if not run.refused:
        run.succeeded()
