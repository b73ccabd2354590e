"""A target in this process, on a clock of its own, that goes wrong when and how it is told to."""

from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from gradfuzz.catalog import select_properties
from gradfuzz.engine.check import Checker
from gradfuzz.engine.schedule import Clock
from gradfuzz.engine.workers import Workers
from gradfuzz.model.dtypes import FLOATS
from gradfuzz.model.failure import Failure
from gradfuzz.run.loop import Loop
from gradfuzz.run.plan import Plan
from gradfuzz.run.recorder import Recorder
from gradfuzz.run.seats import Seat
from gradfuzz.run.settings import Settings
from gradfuzz.store.exit_status import exit_status_of
from gradfuzz.targets.adapter import Adapter
from gradfuzz.targets.execution import execute
from gradfuzz.targets.messages import Reply
from gradfuzz.targets.spec import TargetInfo, TargetSpec

SECONDS_PER_CASE = 0.1
# How many calls of a leaking op the memory holds.
MEMORY = 12


@dataclass
class Card:
    """What all the workers of all runs share: the time, the faults, and a log of the truth."""

    # By op: a function from (case, reply, worker) to the reply that is given instead.
    faults: dict = field(default_factory=dict)
    # The ops whose fp32 gradients are slightly off as well. The log counts those as true.
    imprecise: set = field(default_factory=set)
    restart_seconds: float = 0.05
    versions: dict = field(default_factory=lambda: {"torch": "2.13.0"})
    chip: str | None = None
    # The JIT mode that the chip has when no option sets it.
    jit: bool = False
    saturates: bool = False
    now: float = 0.0
    # The number of the request, within a run, at which a signal arrives.
    signal_at: int | None = None
    # (case, whether its reply was the true one), for the requests of the latest run.
    log: list = field(default_factory=list)
    starts: int = 0
    seat: Seat = field(default_factory=Seat)

    def run(self, out, ops="", *, replay=(), **given):
        """`gradfuzz run` or, given paths, `gradfuzz replay`. Returns the status and the summary."""
        defaults = {"target": "cpu", "seed": 1, "max_elements": 64, "properties": "gradients"}
        # The preload is never read, but known issues must not take this target for a plain CPU.
        given = {**defaults, "ops": ops or None, "out": out, "preload": [__file__], **given}
        plan = Plan.of(Settings.parse(given))
        properties = [property.name for property in select_properties(plan.settings.properties)]
        plan.search(dict.fromkeys(plan.chosen_ops(), properties) if ops or "like" in given else {})
        plan.replay(map(Path, replay))
        clock, recorder = Clock(lambda: self.now), Recorder(plan)
        self.log, self.starts = [], 0
        Loop(plan, clock, recorder.absorb, lambda s: FakeTarget(s, self, clock), self.seat).run()
        summary = recorder.finish(interrupted=clock.stop_requested)
        self.changes = recorder.changes(summary)
        return exit_status_of(summary).status, summary


def checker_on(card=None, issues=(), target=None, **options):
    """For checking single cases, with no run around them."""
    card = card or Card()
    clock = Clock(lambda: card.now)
    workers = Workers(TargetSpec("cpu"), lambda s: (target or FakeTarget)(s, card, clock), clock)
    return Checker(workers, list(issues), **options)


class FakeTarget:
    has_answered = False

    def __init__(self, spec, card, clock):
        self.spec, self.card, self.clock = spec, card, clock
        self.info = TargetInfo(
            spec.name, False, card.chip, dtypes=FLOATS, jit=card.jit, versions=card.versions
        )
        self.info = replace(self.info, saturates=card.saturates)
        self.start_seconds = 0.0 if spec.reference else card.restart_seconds
        self.is_fresh, self.ready_at, self.state = True, card.now, Counter()

    def wait(self):
        self.sleep_until(self.ready_at)

    def sleep_until(self, moment):
        while self.card.now < moment:
            self.card.now = min(moment, self.card.now + 1)
            self.clock.pulse()

    def submit(self, request):
        self.request, self.is_fresh = request, False

    def collect(self, timeout):
        card, case = self.card, self.request.case
        reply = execute(Adapter(TargetSpec("cpu"), Path()), self.request)
        # The real time that it took must not steer a test.
        reply.seconds = SECONDS_PER_CASE
        card.now += SECONDS_PER_CASE
        if self.spec.reference:
            return reply
        if card.signal_at == len(card.log):
            self.clock.request_stop()
        if case.op in card.imprecise:
            reply = near_miss(case, reply, self.state)
        true = reply
        self.state["steps"] = self.request.steps and self.request.steps[1]
        for _ in range(self.request.arguments.get("repeats", 1)):
            reply = card.faults.get(case.op, healthy)(case, true, self.state)
        if self.state["leaked"] > MEMORY:
            reply = out_of_memory(case, reply, self.state)
        if reply.seconds > SECONDS_PER_CASE:
            self.sleep_until(card.now + reply.seconds)
        kinds = {failure.kind for failure in reply.failures}
        if "hang" in kinds:
            self.sleep_until(card.now + timeout)
        if kinds & {"hang", "crash"}:
            self.retire()
        card.log.append((case, reply is true))
        return reply

    def retire(self):
        if not self.is_fresh:
            self.card.starts += not self.spec.reference
            self.is_fresh, self.state = True, Counter()
            self.ready_at = self.card.now + self.start_seconds

    def close(self):
        pass


def healthy(case, reply, worker):
    return reply


def scaled(factor, names=("input.grad",), offset=0.0):
    def fault(case, reply, worker):
        results = dict(reply.results)
        for name in results.keys() & set(names):
            results[name] = results[name][0], results[name][1] * factor + offset
        return replace(reply, results=results)

    return fault


def wrong_in(name):
    """Wrong in a way that no bound allows, wherever there is an ordinary number to spoil."""

    def fault(case, reply, worker):
        _, right = reply.results.get(name) or (None, None)
        if right is None or not (abs(right) < 100).any():
            return reply
        return scaled(1, [name], offset=1000.0)(case, reply, worker)

    return fault


wrong = wrong_in("input.grad")


def near_miss(case, reply, worker):
    """Lost precision in fp32, which is a warning under --imprecise warn."""
    names = ["input.grad", "input.grad@second pass"]
    return scaled(1 + 2**-14, names)(case, reply, worker) if case.dtype == "float32" else reply


def slowly(seconds, fault):
    """A case takes that long wherever the fault shows."""

    def slow_fault(case, reply, worker):
        faulty = fault(case, reply, worker)
        return reply if faulty is reply else replace(faulty, seconds=seconds)

    return slow_fault


def crash(case, reply, worker):
    return Reply(failures=[Failure("crash", "call", "the worker was killed by SIGABRT")])


def hang(case, reply, worker):
    return Reply(failures=[Failure("hang", "call", "no answer")])


def raising(message, refusal=None, stage="forward"):
    return lambda *_: Reply(failures=[Failure("error", stage, message)], refusal=refusal)


def out_of_memory(case, reply, worker):
    failure = Failure("error", "forward", "OutOfMemoryError: NPU out of memory")
    return Reply(failures=[failure], excuse="out-of-memory")


def leak(case, reply, worker):
    worker["leaked"] += 1
    return reply


def under(steps, fault):
    """Only where the property takes the steps of that name."""

    def restricted(case, reply, worker):
        return fault(case, reply, worker) if worker["steps"] == steps else reply

    return restricted


def when(condition, fault):
    return lambda case, reply, worker: (fault if condition(case) else healthy)(case, reply, worker)


def at_calls(numbers, fault):
    """Counted over all workers and runs, from 0."""
    calls = iter(range(10**9))
    return when(lambda case: next(calls) in numbers, fault)
