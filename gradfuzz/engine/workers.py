"""The workers that a run talks to, by role, and how long each request may take."""

from collections import Counter, deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from gradfuzz.engine.clock import Clock, StoppedError
from gradfuzz.engine.pace import Pace
from gradfuzz.engine.shared_card import SharedCard
from gradfuzz.model.case import Case
from gradfuzz.strategies.shapes import LARGE
from gradfuzz.targets.messages import Reply, Request
from gradfuzz.targets.spec import TargetInfo, TargetSpec
from gradfuzz.targets.target import Target

# Moving and padding a large case takes time that is not the kernel's.
_SECONDS_PER_STORED_ELEMENT = 1e-6
# Above this a restart is something to avoid. Forking takes milliseconds, and a card many seconds.
_CHEAP_RESTART_SECONDS = 1.0
# Enough to use up the memory again when a leak is traced. A case is about a kilobyte.
_HISTORY = 20_000

# Work to do while the target is busy. It is given a test of whether the target has answered.
Meanwhile = Callable[[Callable[[], bool]], None]


class Workers:
    """Roles: "main"; "deterministic", the same in that mode; "cpu" and "decomp", untouched."""

    def __init__(
        self,
        spec: TargetSpec,
        launch: Callable[[TargetSpec], Target],
        clock: Clock,
        *,
        timeout: float | None = None,
        risky: bool = False,
        share: Callable[[TargetInfo], SharedCard | None] = lambda info: None,
    ) -> None:
        self.spec, self._launch, self._clock = spec, launch, clock
        self.timeout = timeout or spec.default_timeout
        self._targets = {"main": launch(spec)}
        self.info = self._targets["main"].info
        self.may_risk_faults = risky or not self.info.hardware
        self.pace = Pace(clock, self.info)
        # What the main worker has run, and by how many bytes each op has grown its memory.
        self.history: deque[Case] = deque(maxlen=_HISTORY)
        self.growth: Counter[str] = Counter()
        self._memory = 0
        self._last_used = self._targets["main"]
        # When the target was at work, for whoever reports it to take away.
        self.busy_spans: deque[tuple[float, float]] = deque(maxlen=_HISTORY)
        # Only where other loops use the card too: it, and its bookmark before the last clean reply.
        self.card = share(self.info)
        self.last_known_good = 0

    @property
    def restarts_are_cheap(self) -> bool:
        return self._targets["main"].start_seconds < _CHEAP_RESTART_SECONDS

    def target(self, role: str) -> Target:
        """Begins to start it, if that has not been done."""
        if role not in self._targets:
            untouched = TargetSpec(role, op_files=self.spec.op_files, reference=True)
            spec = replace(self.spec, deterministic=True) if role == "deterministic" else untouched
            self._targets[role] = self._launch(spec)
        return self._targets[role]

    def refresh(self) -> None:
        """The next case gets a worker that no earlier one can have spoilt."""
        for target in (self._targets["main"], self._last_used):
            target.retire()

    def alone(self) -> AbstractContextManager[None]:
        """In its block, no other loop uses the card."""
        return self.card.alone(self._vacate) if self.card else nullcontext()

    def leave_card(self) -> None:
        """For good, so that no neighbour waits for this loop."""
        if self.card:
            self.close()
            self.card.close()
            self.card = None

    def _vacate(self) -> None:
        for target in self._targets.values():
            if not target.spec.reference:
                target.retire()

    def exchange(
        self, role: str, request: Request, timeout: float | None, meanwhile: Meanwhile
    ) -> Reply:
        case, target = request.case, self.target(role)
        self._clock.pulse()
        card = None if target.spec.reference else self.card
        if card:
            card.enter(self._vacate)
        target.wait()
        if role == "main" and target.is_fresh:
            self.history, self.growth, self._memory = deque(maxlen=_HISTORY), Counter(), 0
        # An expanded operand stores little, and is as much work as any.
        stored = sum(max(operand.stored_elements, operand.elements) for operand in case.operands)
        allowed = (timeout or self.timeout) + stored * _SECONDS_PER_STORED_ELEMENT
        allowed = allowed * request.arguments.get("repeats", 1) + self.pace.allowance(case)
        bookmark = card.bookmark if card else 0
        target.submit(request)
        began = self._clock.now()
        with self._clock.patiently():
            meanwhile(lambda: target.has_answered)
            reply = target.collect(allowed)
        if self._clock.stop_requested and any(f.kind == "crash" for f in reply.failures):
            # A signal to the whole process tree kills the worker too, which is no finding.
            raise StoppedError
        if not target.spec.reference:
            self._last_used = target
            self.pace.note(case, reply)
            self.busy_spans.append((began, began + reply.seconds))
        if card:
            self._tell_neighbours(card, case, reply, bookmark)
        if role == "main":
            self.history.append(case)
            self.growth[case.op] += (reply.memory or 0) - self._memory
            self._memory = reply.memory or 0
        return reply

    def _tell_neighbours(self, card: SharedCard, case: Case, reply: Reply, bookmark: int) -> None:
        if case.elements > LARGE:
            card.announce("memory")
        if not reply.failures:
            self.last_known_good = bookmark
            return
        if any(failure.kind == "crash" for failure in reply.failures):
            card.announce("crash")
        with self._clock.finishing():
            card.doubt()

    def close(self) -> None:
        for target in self._targets.values():
            target.close()
