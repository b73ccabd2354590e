"""The fuzzer's handle on a target: hands cases to a worker, and replaces it when needed."""

import contextlib
import re
import signal
import time
from pathlib import Path
from typing import Any

from gradfuzz.model.case import Case
from gradfuzz.model.errors import GradfuzzError, TargetError
from gradfuzz.model.failure import Failure
from gradfuzz.model.values import Arrays
from gradfuzz.targets.messages import Reply, receive, send, socket_pair
from gradfuzz.targets.nursery import (
    ANSWER_SECONDS,
    START_SECONDS,
    Nursery,
    Pulse,
    last_words,
    log_file,
    readable,
)
from gradfuzz.targets.spec import TargetInfo, TargetSpec

# A card may need a moment to release a killed process.
_PAUSES_BEFORE_RESTART = (0.0, 1.0, 3.0)


class Target:
    def __init__(self, spec: TargetSpec, nursery: Nursery, pulse: Pulse) -> None:
        self.spec, self._nursery, self._pulse = spec, nursery, pulse
        self._pid: int | None = None
        self._busy = False
        self._interruptions = 0
        self._fell_back: str | None = None
        self._start()

    def _start(self) -> None:
        self._connection, theirs = socket_pair()
        self._connection.settimeout(ANSWER_SECONDS)
        self._log = log_file()
        self._fell_back, self._oom_kills = None, _oom_kills()
        with theirs:
            fds = [theirs.fileno(), self._log.fileno()]
            self._pid = self._nursery.fork(self.spec, str(self._interruptions), fds, self._pulse)
        try:
            if not readable(self._connection, START_SECONDS, self._pulse):
                raise TargetError(f"{self.spec.name} did not start in {START_SECONDS:.0f} seconds")
            self.info: TargetInfo = self._receive()
        except (EOFError, OSError):
            raise TargetError(f"{self.spec.name} did not start: {self._obituary()}") from None
        except BaseException:
            self.retire()
            raise

    @property
    def is_running(self) -> bool:
        return self._pid is not None

    def _restart(self) -> None:
        for pause in _PAUSES_BEFORE_RESTART:
            time.sleep(pause)
            try:
                self._start()
                return
            except TargetError as error:
                cause = error
        raise TargetError(f"{self.spec.name} did not come back after a restart: {cause}")

    def submit(self, case: Case, arrays: Arrays) -> None:
        # A fallback is announced once per process, so another op needs a new one to hear it.
        if self._busy or self._fell_back not in (None, case.op):
            self.retire()
        if self._pid is None:
            self._restart()
        self._busy, self._op = True, case.op
        # If the worker has died, `collect` finds out.
        with contextlib.suppress(OSError):
            send(self._connection, (case, arrays))

    def collect(self, timeout: float) -> Reply:
        try:
            if not readable(self._connection, timeout, self._pulse):
                self.retire()
                hang = Failure("hang", "call", f"no answer after {timeout:.3g} seconds")
                return Reply(failures=[hang], seconds=timeout)
            reply: Reply = self._receive()
        except (EOFError, OSError):
            killed_for_memory = _oom_kills() > self._oom_kills
            obituary = self._obituary()
            if killed_for_memory and "SIGKILL" in obituary:
                return Reply(excuse="out-of-memory", detail="the worker was killed for memory")
            return Reply(failures=[Failure("crash", "call", obituary)])
        self._busy = False
        if reply.fallback and self.info.kind != "inductor":
            self._fell_back = self._op
        if reply.spoilt:
            self.retire()
        return reply

    def retire(self) -> int:
        """Ends the worker, if any; the next case gets a fresh one. Returns its exit code."""
        if self._pid is None:
            return 0
        pid, self._pid = self._pid, None
        self._interruptions += self._busy
        self._busy = False
        code = self._nursery.end(pid)
        self._connection.close()
        self._log.close()
        return code

    def _receive(self) -> Any:
        message = receive(self._connection)
        if isinstance(message, GradfuzzError):
            raise message
        return message

    def _obituary(self) -> str:
        printed = last_words(self._log)
        code = self.retire()
        named = -code in set(signal.Signals)
        how = (
            f"was killed by {signal.Signals(-code).name}" if named else f"exited with status {code}"
        )
        return f"the worker {how}" + (f": {printed}" if printed else "")


def _oom_kills() -> int:
    with contextlib.suppress(OSError):
        if count := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(count[1])
    return 0
