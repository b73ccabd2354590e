"""Running the loop on real workers, forked on this host."""

import contextlib
from collections.abc import Callable, Iterator

from gradfuzz.engine.schedule import Clock
from gradfuzz.model.pytorch import torch
from gradfuzz.run.loop import Loop
from gradfuzz.run.plan import Plan
from gradfuzz.run.seats import Seat
from gradfuzz.store.update import Update
from gradfuzz.targets.memory import keep_freed_memory
from gradfuzz.targets.nursery import Nursery
from gradfuzz.targets.spec import TargetSpec
from gradfuzz.targets.target import Target


def run_here(
    plan: Plan,
    clock: Clock,
    emit: Callable[[Update], None],
    seat: Seat,
    nursery: Nursery | None = None,
) -> None:
    keep_freed_memory()
    threads = torch.get_num_threads()
    # The worker needs the other core, and small tensors gain nothing from threads.
    torch.set_num_threads(1)
    try:
        with launcher(clock, nursery, spare=bool(plan.searches)) as launch:
            Loop(plan, clock, emit, launch, seat).run()
    finally:
        torch.set_num_threads(threads)


@contextlib.contextmanager
def launcher(
    clock: Clock, nursery: Nursery | None = None, *, spare: bool = False
) -> Iterator[Callable[[TargetSpec], Target]]:
    """Starts targets, and ends them all with its block. The first is the one under test."""
    with contextlib.ExitStack() as stack:
        targets: list[Target] = []

        def launch(spec: TargetSpec) -> Target:
            nonlocal nursery
            if nursery is None:
                nursery = stack.enter_context(contextlib.closing(Nursery(spec)))
            is_under_test = not targets
            target = Target(spec, nursery, clock.pulse, spare=spare and is_under_test)
            targets.append(target)
            stack.callback(target.close)
            return target

        yield launch
