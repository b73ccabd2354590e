"""The workers that a run talks to, by role, and how long each request may take."""

from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from gradfuzz.engine.pace import Pace
from gradfuzz.engine.schedule import Clock, StoppedError
from gradfuzz.engine.verdict import History, Verdict
from gradfuzz.model.case import Case
from gradfuzz.targets.messages import Reply, Request
from gradfuzz.targets.spec import ASCEND, TargetInfo, TargetSpec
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
    """The roles are "main", "deterministic", and "cpu" and "decomp", which get no --preload.

    "main" has a worker for each level of the task queue, and a case goes to that of its own level.
    """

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
        # By role and level of the task queue.
        self._targets = {("main", 0): self._main}
        self._last_used = self._main
        self.info: TargetInfo = self._main.info
        self.may_risk_faults = risky or not self.info.hardware
        self.pace = Pace(clock, self.info)
        self.card = Card()
        # Only the main workers run enough cases for their histories to matter.
        self._histories: defaultdict[Target, History] = defaultdict(History)
        # That of the one that was used last.
        self.history = self._histories[self._main]
        # When the target was at work. Whoever reports these takes them away.
        self.busy_spans: deque[tuple[float, float]] = deque(maxlen=_SPANS_KEPT)

    @property
    def start_seconds(self) -> float:
        return self._main.start_seconds

    @property
    def restarts_are_cheap(self) -> bool:
        return self.start_seconds < _CHEAP_RESTART_SECONDS

    def is_fresh_for(self, case: Case) -> bool:
        """Whether the case's worker has run nothing."""
        return self._target_for("main", case).is_fresh

    def is_at_hand(self, case: Case) -> bool:
        """False while a timed run would lose much time by waiting for the case's worker."""
        if self.restarts_are_cheap or not self.clock.is_timed:
            return True
        return not self._target_for("main", case).is_starting

    def _target_for(self, role: str, case: Case) -> Target:
        has_levels = role == "main" and self.spec.kind in ASCEND
        return self.target(role, case.settings.task_queue if has_levels else 0)

    def target(self, role: str, task_queue: int = 0) -> Target:
        """Begins to start it, if that has not been done."""
        key = role, task_queue
        if key not in self._targets:
            if role == "main":
                spec = replace(self.spec, task_queue=task_queue)
            elif role == "deterministic":
                spec = replace(self.spec, deterministic=True)
            else:
                spec = TargetSpec(role, op_files=self.spec.op_files, reference=True)
            self._targets[key] = self._launch(spec)
        return self._targets[key]

    def refresh(self, case: Case | None = None) -> None:
        """The case, or else the next that blocks, gets a worker that nothing can have spoilt."""
        target = self._target_for("main", case) if case else self._main
        target.retire()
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
        target = self._target_for(role, case)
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
        reply = self._exchange_once(role, request, timeout, meanwhile)
        if not reply.failed_in_queue or reply.faulted:
            return reply
        # Known issues and refusals go by an error's words and stage, which the queue has changed.
        case = request.case.with_settings(replace(request.settings, task_queue=0))
        queued_history = self.history
        again = replace(request, case=case)
        blocking = self._exchange_once(role, again, timeout, lambda _: None, is_rerun=True)
        self.history = queued_history
        return _with_error_of(blocking, reply)

    def _exchange_once(
        self,
        role: str,
        request: Request,
        timeout: float | None,
        meanwhile: Meanwhile,
        *,
        is_rerun: bool = False,
    ) -> Reply:
        case = request.case
        target = self._target_for(role, case)
        is_under_test = not target.spec.reference
        self.wait_for(role, case)
        began = self.clock.now()
        if target.is_fresh:
            self._histories.pop(target, None)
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
            # A rerun that passes must not vouch for the card at the time of the queued failure.
            if reply.failures or not is_rerun:
                self.card.note(case, reply)
        if role == "main":
            self.history = self._histories[target]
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


def _with_error_of(blocking: Reply, queued: Reply) -> Reply:
    """The reply to a request whose launch failed in the queue, given the same with no queue."""
    late = [failure for failure in queued.failures if failure.kind == "error"]
    if not any(failure.kind == "error" for failure in blocking.failures):
        # The error needs the queue.
        return queued
    # What the queued run gave before its error may still be wrong in a way of its own.
    others = [each for each in queued.failures if each not in (*late, *blocking.failures)]
    results = blocking.results | queued.results
    return replace(blocking, results=results, failures=[*blocking.failures, *others])
