"""The workers that a run talks to, by role, and how long each request may take."""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from gradfuzz.engine.pace import Pace
from gradfuzz.engine.schedule import Clock, StoppedError
from gradfuzz.engine.verdict import History, Verdict
from gradfuzz.model.case import Case
from gradfuzz.targets.messages import Reply, Request
from gradfuzz.targets.spec import TargetInfo, TargetSpec
from gradfuzz.targets.target import Target

# Moving and padding a large case takes time that is not the kernel's.
_SECONDS_PER_STORED_ELEMENT = 1e-6
# Above this a restart is something to avoid. Forking takes milliseconds, and a card many seconds.
_CHEAP_RESTART_SECONDS = 1.0
# Far more requests than are made between two reports.
_SPANS_KEPT = 20_000

# Work to do while the target is busy. It is given a test of whether the target has answered.
Meanwhile = Callable[[Callable[[], bool]], None]


class Card:
    """A card that no other process of the run uses. run/bystanders.py has the shared kind."""

    sharers = 1

    def enter(self) -> None:
        """Comes before each request, and waits while the card is not to be used."""

    def note(self, case: Case, reply: Reply) -> None:
        """Comes after each request."""

    def during_a_check(self) -> AbstractContextManager[None]:
        return nullcontext()

    def alone(self) -> AbstractContextManager[None]:
        """In its block, no other process of the run uses the card."""
        return nullcontext()

    def weigh(self, verdict: Verdict) -> bool:
        """Looks for evidence that another process stopped the case. Returns whether there is."""
        return False

    def leave(self) -> None:
        """Comes when the run ends."""


class Workers:
    """The roles are "main", "deterministic", and "cpu" and "decomp", which get no --preload."""

    def __init__(
        self,
        spec: TargetSpec,
        launch: Callable[[TargetSpec], Target],
        clock: Clock,
        *,
        timeout: float | None = None,
        risky: bool = False,
    ) -> None:
        self.spec = spec
        self.clock = clock
        self.timeout = timeout or spec.default_timeout
        self._launch = launch
        self._main = launch(spec)
        self._targets = {"main": self._main}
        self._last_used = self._main
        self.info: TargetInfo = self._main.info
        self.may_risk_faults = risky or not self.info.hardware
        self.pace = Pace(clock, self.info)
        self.card = Card()
        # Only the main worker runs enough cases for its history to matter.
        self.history = History()
        # When the target was at work. Whoever reports these takes them away.
        self.busy_spans: deque[tuple[float, float]] = deque(maxlen=_SPANS_KEPT)

    @property
    def start_seconds(self) -> float:
        return self._main.start_seconds

    @property
    def restarts_are_cheap(self) -> bool:
        return self.start_seconds < _CHEAP_RESTART_SECONDS

    @property
    def is_fresh(self) -> bool:
        """Whether the main worker has run nothing."""
        return self._main.is_fresh

    def target(self, role: str) -> Target:
        """Begins to start it, if that has not been done."""
        if role not in self._targets:
            if role == "deterministic":
                spec = replace(self.spec, deterministic=True)
            else:
                spec = TargetSpec(role, op_files=self.spec.op_files, reference=True)
            self._targets[role] = self._launch(spec)
        return self._targets[role]

    def refresh(self) -> None:
        """The next case gets a worker that no earlier one can have spoilt."""
        self._main.retire()
        self._last_used.retire()

    def vacate_card(self) -> None:
        for target in self._targets.values():
            if not target.spec.reference:
                target.retire()

    def wait_for_restart(self) -> None:
        """Lets whoever ended the worker pay for the next, instead of the case that follows."""
        if self.clock.is_timed and self.card.sharers == 1:
            self._main.wait()

    def wait_for(self, role: str, case: Case) -> None:
        """Until that role's worker may be given the case."""
        target = self.target(role)
        self.clock.pulse()
        if target.spec.reference:
            target.wait()
            return
        self.card.enter()
        began = self.clock.now()
        target.wait()
        self.pace.note_restart(case, self.clock.now() - began)

    def exchange(
        self, role: str, request: Request, timeout: float | None, meanwhile: Meanwhile
    ) -> Reply:
        case = request.case
        target = self.target(role)
        is_under_test = not target.spec.reference
        self.wait_for(role, case)
        began = self.clock.now()
        if target is self._main and target.is_fresh:
            self.history = History()
        target.submit(request)
        meanwhile(lambda: target.has_answered)
        reply = target.collect(self._seconds_allowed(request, timeout))
        if self.clock.stop_requested and any(f.kind == "crash" for f in reply.failures):
            # A signal to the whole process tree kills the worker too, which is no finding.
            raise StoppedError
        if is_under_test:
            self._last_used = target
            self.pace.note(case, reply)
            self.busy_spans.append((began, began + reply.seconds))
            self.card.note(case, reply)
        if target is self._main:
            self.history.note(case, reply.memory or 0)
        return reply

    def _seconds_allowed(self, request: Request, timeout: float | None) -> float:
        case = request.case
        # An expanded operand stores little, and is as much work as any.
        elements = sum(max(operand.stored_elements, operand.elements) for operand in case.operands)
        each_call = (timeout or self.timeout) + elements * _SECONDS_PER_STORED_ELEMENT
        calls: int = request.arguments.get("repeats", 1)
        return each_call * calls + self.pace.allowance(case)

    def close(self) -> None:
        for target in self._targets.values():
            target.close()
