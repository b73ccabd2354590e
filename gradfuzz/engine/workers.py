"""The workers that a run talks to, by role, and how long each request may take."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace

from gradfuzz.engine.clock import Clock, StoppedError
from gradfuzz.engine.pace import Pace
from gradfuzz.model.case import Case
from gradfuzz.targets.messages import Reply, Request
from gradfuzz.targets.spec import TargetSpec
from gradfuzz.targets.target import Target

# Moving and padding a large case takes time that is not the kernel's.
_SECONDS_PER_STORED_ELEMENT = 1e-6
# Above this a restart is something to avoid. Forking takes milliseconds, and a card many seconds.
_CHEAP_RESTART_SECONDS = 1.0
# Enough to use up the memory again when a leak is traced. A case is about a kilobyte.
_HISTORY = 20_000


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

    def exchange(
        self, role: str, request: Request, timeout: float | None, meanwhile: Callable[[], None]
    ) -> Reply:
        case, target = request.case, self.target(role)
        self._clock.pulse()
        target.wait()
        if role == "main" and target.is_fresh:
            self.history, self.growth, self._memory = deque(maxlen=_HISTORY), Counter(), 0
        # An expanded operand stores little, and is as much work as any.
        stored = sum(max(operand.stored_elements, operand.elements) for operand in case.operands)
        allowed = (timeout or self.timeout) + stored * _SECONDS_PER_STORED_ELEMENT
        allowed = allowed * request.arguments.get("repeats", 1) + self.pace.allowance(case)
        target.submit(request)
        with self._clock.patiently():
            meanwhile()
            reply = target.collect(allowed)
        if self._clock.stop_requested and any(f.kind == "crash" for f in reply.failures):
            # A signal to the whole process tree kills the worker too, which is no finding.
            raise StoppedError
        if not target.spec.reference:
            self._last_used = target
            self.pace.note(case, reply)
        if role == "main":
            self.history.append(case)
            self.growth[case.op] += (reply.memory or 0) - self._memory
            self._memory = reply.memory or 0
        return reply

    def close(self) -> None:
        for target in self._targets.values():
            target.close()
