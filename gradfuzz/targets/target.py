"""The fuzzer's handle on a target: hands requests to a worker, and replaces it when needed."""

import contextlib
import re
import signal
import time
from pathlib import Path

from gradfuzz.model.errors import GradfuzzError, TargetError, UnhealthyError
from gradfuzz.model.failure import Failure
from gradfuzz.targets.messages import Compiling, Reply, receive, send
from gradfuzz.targets.nursery import Nursery
from gradfuzz.targets.process import PULSE_SECONDS, START_SECONDS, Pulse, WorkerProcess
from gradfuzz.targets.spec import TargetInfo, TargetSpec

# Before each further try at a restart. A card may need a moment to release a killed process.
_PAUSES_BEFORE_RETRY = (1.0, 3.0)
# A start that takes longer than this is worth beginning before the worker is needed.
_SLOW_START_SECONDS = 1.0
# One failure may be a card that was full for a moment. Two in a row mean it cannot be shared.
_SPARE_FAILURES_TOLERATED = 2
# On a shared card, each may have been started just before a neighbour's crash.
_STALE_WORKERS_TOLERATED = 8


class Target:
    """Only `wait`, `submit`, `collect` and the first `info` block, and they call `pulse` meanwhile.

    With `spare`, a target that starts slowly keeps a second worker started ahead.
    """

    def __init__(
        self, spec: TargetSpec, nursery: Nursery, pulse: Pulse, *, spare: bool = False
    ) -> None:
        self.spec, self._nursery, self._pulse = spec, nursery, pulse
        # How many workers have been put to use.
        self.starts = 0
        self._info: TargetInfo | None = None
        self._start_seconds = 0.0
        self._wants_spare, self._spare_failures = spare, 0
        self._spare: WorkerProcess | None = None
        # Compiler caches that no worker is using, and that none was killed while writing to.
        self._sound_folders: list[str] = []
        self._failed_restarts, self._retry_at = 0, 0.0
        self._oom_kills = 0
        self._request: object = None
        # The worker that gets the next request, and how far it has come.
        self._worker: WorkerProcess | None = self._launch()
        self._was_spare = self._in_use = self._has_run = self._busy = False

    @property
    def info(self) -> TargetInfo:
        return self._info or self._wait()[1]

    @property
    def is_ready(self) -> bool:
        """Whether `submit` would start at once. Asking also gets a missing worker under way."""
        if self._busy:
            return self._spare is not None and _is_waiting(self._spare)
        return self._advance()

    @property
    def is_starting(self) -> bool:
        """Whether `submit` would wait for a worker. If none can start, it would raise instead."""
        return not self.is_ready and (self._worker is None or not _why_unusable(self._worker))

    @property
    def is_fresh(self) -> bool:
        """Whether the worker that would get the next request has run nothing."""
        return self._busy or not self._has_run

    @property
    def has_answered(self) -> bool:
        """Whether `collect` would return at once."""
        return self._worker is None or self._worker.has_spoken

    @property
    def start_seconds(self) -> float:
        """How long the latest start took, whether or not anything waited for it. 0 before any."""
        for worker in (self._spare, self._worker):
            if worker is not None and worker.info is not None:
                return worker.start_seconds
        return self._start_seconds

    def wait(self) -> None:
        """Blocks until a worker is ready. If the pulse raises, that worker goes on starting."""
        self._wait()

    def submit(self, request: object) -> None:
        worker, _ = self._wait()
        self._busy = self._has_run = True
        self._request = request
        # If the worker has died, `collect` finds out.
        with contextlib.suppress(OSError):
            send(worker.connection, request)

    def collect(self, timeout: float) -> Reply:
        request, self._request = self._request, None
        for _ in range(_STALE_WORKERS_TOLERATED):
            if not (reply := self._collect(timeout)).stale:
                return reply
            # The spare is as old.
            self.close()
            self.submit(request)
        self.close()
        raise TargetError(f"{self.spec.name} keeps going bad before a worker's first case")

    def _collect(self, timeout: float) -> Reply:
        worker = self._worker
        if worker is None or not self._busy:
            raise RuntimeError("there is no request to collect the reply to")
        try:
            reply = self._answer_of(worker, timeout)
        except (EOFError, OSError):
            return self._death_of(worker)
        if reply is None:
            self.retire()
            hang = Failure("hang", "call", f"no answer after {timeout:.3g} seconds")
            return Reply(failures=[hang], seconds=timeout)
        if isinstance(reply, GradfuzzError):
            self._end_worker()
            raise reply
        self._busy = False
        if reply.spoilt:
            self.retire()
        return reply

    def _answer_of(self, worker: WorkerProcess, timeout: float) -> Reply | GradfuzzError | None:
        """None if the time ran out. It starts anew after each compilation."""
        is_compiling = False
        while worker.wait_for_message(START_SECONDS if is_compiling else timeout, self._pulse):
            message: Reply | GradfuzzError | Compiling = receive(worker.connection)
            if not isinstance(message, Compiling):
                return message
            is_compiling = not message.is_done
        if is_compiling:
            return TargetError(f"a kernel did not compile in {START_SECONDS:.0f} seconds")
        return None

    def retire(self) -> None:
        """Ends the worker, unless it has run nothing. The next request gets a fresh one."""
        if not self._has_run:
            return
        self._end_worker()
        if self._start_seconds > _SLOW_START_SECONDS:
            self._advance()

    def close(self) -> None:
        """Ends every worker. A later request would start another."""
        self._end_spare()
        self._end_worker()

    def _wait(self) -> tuple[WorkerProcess, TargetInfo]:
        if self._busy:
            # Its reply was never collected, and would be taken for that of the next request.
            self.retire()
        while not self._advance():
            if self._worker is None:
                time.sleep(PULSE_SECONDS)
                self._pulse()
            elif error := _why_unusable(self._worker):
                self._give_up(error)
            else:
                self._worker.wait_for_start(self._pulse)
        assert self._worker is not None
        assert self._info is not None
        return self._worker, self._info

    def _advance(self) -> bool:
        """Does all that needs no waiting and cannot fail. Returns whether a worker is ready."""
        if self._has_run:
            # If it has died since its last reply, that is a crash for `collect` to report.
            return True
        if self._worker is not None and _why_unusable(self._worker) and not self._drop_failed():
            return False
        if self._worker is None:
            if self._spare is not None:
                self._promote_spare()
                return self._advance()
            if time.monotonic() < self._retry_at:
                return False
            self._worker = self._launch()
        if not _is_waiting(self._worker):
            return False
        if not self._in_use:
            self._put_to_use(self._worker)
        return True

    def _put_to_use(self, worker: WorkerProcess) -> None:
        self.starts += 1
        self._in_use, self._failed_restarts, self._oom_kills = True, 0, _oom_kills()
        self._info, self._start_seconds = worker.info, worker.start_seconds
        if self._was_spare:
            self._spare_failures = 0
        self._start_spare()

    def _promote_spare(self) -> None:
        self._worker, self._spare, self._was_spare = self._spare, None, True
        if self._worker is not None and not _why_unusable(self._worker):
            self._start_spare()

    def _start_spare(self) -> None:
        wanted = self._wants_spare and self._spare_failures < _SPARE_FAILURES_TOLERATED
        if wanted and self._spare is None and self._start_seconds > _SLOW_START_SECONDS:
            self._spare = self._launch()

    def _drop_failed(self) -> bool:
        """Clears the way for another try at a start that failed. False if there is to be none."""
        assert self._worker is not None
        # A broken installation fails the first start for good, as a user's mistake does any.
        retried = UnhealthyError if self._info is None else TargetError
        if self._was_spare:
            self._spare_failures += 1
        elif not isinstance(_why_unusable(self._worker), retried):
            return False
        elif self._failed_restarts < len(_PAUSES_BEFORE_RETRY):
            self._retry_at = time.monotonic() + _PAUSES_BEFORE_RETRY[self._failed_restarts]
            self._failed_restarts += 1
        else:
            return False
        # The spare goes too, so that the next try has the card to itself.
        self.close()
        return True

    def _give_up(self, error: GradfuzzError) -> None:
        # It may have failed only after `_advance` looked.
        if self._drop_failed():
            return
        self.close()
        self._failed_restarts = 0
        if self._info is None or not isinstance(error, TargetError):
            raise error
        raise TargetError(f"{self.spec.name} did not come back after a restart: {error}")

    def _launch(self) -> WorkerProcess:
        folder = self._sound_folders.pop() if self._sound_folders else self._nursery.new_folder()
        return WorkerProcess(self.spec, self._nursery, folder)

    def _end_worker(self) -> None:
        worker, was_idle = self._worker, self._in_use and not self._busy
        self._worker = None
        self._was_spare = self._in_use = self._has_run = self._busy = False
        if worker is not None:
            worker.end()
            if was_idle:
                self._sound_folders.append(worker.folder)

    def _end_spare(self) -> None:
        spare, self._spare = self._spare, None
        if spare is not None:
            spare.end()

    def _death_of(self, worker: WorkerProcess) -> Reply:
        code = worker.exit_code()
        if code == -signal.SIGKILL and _oom_kills() > self._oom_kills:
            reply = Reply(excuse="out-of-memory", detail="the worker was killed for memory")
        else:
            reply = Reply(failures=[Failure("crash", "call", worker.obituary(code))])
        self.retire()
        return reply


def _is_waiting(worker: WorkerProcess) -> bool:
    return worker.info is not None and not worker.has_died


def _why_unusable(worker: WorkerProcess) -> GradfuzzError | None:
    """Of a worker that has run nothing, so that no case is to blame."""
    if worker.info is not None and worker.has_died:
        return TargetError("the worker died before its first case")
    return worker.start_error


def _oom_kills() -> int:
    with contextlib.suppress(OSError):
        if count := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(count[1])
    return 0
