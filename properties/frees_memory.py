"""How a leak is stored and replayed. It is not searched: the engine comes upon leaks by itself."""

from collections.abc import Iterator

from gradfuzz import BoundCall, Case, Device, for_all
from gradfuzz.model.failure import Failure
from gradfuzz.model.property import Falsified
from gradfuzz.model.steps import Named
from gradfuzz.strategies import cases


def again_and_again(call: BoundCall, repeats: int, then: BoundCall) -> Iterator[Named]:
    for _ in range(repeats):
        call.results()
    then.results()
    yield {}


@for_all(cases, share=0)
def frees_memory(case: Case, device: Device, repeats: int, then: Case) -> None:
    """However often a call is made, there is memory left for a small one."""
    run = device.attempt(case, again_and_again, repeats=repeats, then=then)
    if device.verdict.out_of_memory:
        message = f"{repeats:,} calls use up the memory that a small case of {then.op} needs"
        raise Falsified(Failure("leak", "memory", message))
    run.succeeded()
