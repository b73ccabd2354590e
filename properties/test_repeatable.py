from collections.abc import Iterator

from gradfuzz import BoundCall, Case, Device, assert_within_bound, for_all
from gradfuzz.model.property import NotApplicable
from gradfuzz.model.steps import Named, same_bits
from gradfuzz.strategies import cases
from gradfuzz.strategies.neighbours import earlier_calls

_EARLIER = "the earlier call"


def after_a_neighbour(call: BoundCall, neighbour: BoundCall) -> Iterator[Named]:
    call.stage = _EARLIER
    kept = neighbour.results()
    before = {name: result.detach().cpu().clone() for name, result in kept.items()}
    outputs = call.forward()
    yield outputs
    yield call.backward(outputs)
    for name, result in kept.items():
        if not same_bits(result, before[name]):
            call.complain(name, "it overwrote that result of the earlier call")


def twice(call: BoundCall, again: BoundCall) -> Iterator[Named]:
    first = {name: result.detach().cpu().clone() for name, result in call.results().items()}
    for name, result in again.results().items():
        if not same_bits(result, first[name]):
            call.complain(name, "two runs differ under torch.use_deterministic_algorithms(True)")
    yield {}


@for_all(cases, neighbour=earlier_calls(), share=9)
def test_repeatable(case: Case, device: Device, neighbour: Case | None) -> None:
    """A call is still right after a neighbour that differs in one thing, and leaves the neighbour's
    results as they were. With deterministic algorithms, two runs give the same bits."""
    if neighbour is None or not device.takes(neighbour):
        raise NotApplicable
    run = device.attempt(case, after_a_neighbour, neighbour=neighbour)
    if run.error and run.error.result == _EARLIER:
        raise NotApplicable
    assert_within_bound(run.succeeded())
    run = device.attempt(case, twice, deterministic=True, again=case)
    # PyTorch refuses an op that has no deterministic form.
    if not run.refused:
        run.succeeded()
