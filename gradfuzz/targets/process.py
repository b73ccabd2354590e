"""One worker as the fuzzer sees it: starting, ready, and in the end dead."""

import contextlib
import select
import signal
import socket
import threading
import time
from collections.abc import Callable

from gradfuzz.model.errors import GradfuzzError, TargetError
from gradfuzz.targets.logs import last_words, log_file
from gradfuzz.targets.messages import receive, socket_pair
from gradfuzz.targets.nursery import Nursery
from gradfuzz.targets.spec import TargetInfo, TargetSpec

# Called while waiting. It raises to abandon the wait.
Pulse = Callable[[], None]
PULSE_SECONDS = 0.1

# Starting includes CANN's compiler, which takes minutes on a cold cache.
START_SECONDS = 900.0
# For the rest of a message once it has begun, and for a dead worker's exit code.
_ANSWER_SECONDS = 30.0


class WorkerProcess:
    """Launches a worker, and returns at once.

    Cases go over `connection`. A second socket, the lifeline, goes to the nursery: that sends the
    time of the fork and later the exit code, and ends the worker when the lifeline closes.
    """

    def __init__(self, spec: TargetSpec, nursery: Nursery, folder: str) -> None:
        self.folder = folder
        self._name, self._nursery = spec.name, nursery
        # From the fork until it was ready.
        self.start_seconds = 0.0
        self._outcome: TargetInfo | GradfuzzError | None = None
        self._log = log_file()
        self.connection, their_connection = socket_pair()
        self._lifeline, their_lifeline = socket.socketpair()
        with their_connection, their_lifeline:
            theirs = [their_connection.fileno(), their_lifeline.fileno(), self._log.fileno()]
            nursery.fork(spec, folder, theirs)
        self._parent = nursery.process
        # A thread listens, so that the start is timed even while the fuzzer is at other work.
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    @property
    def info(self) -> TargetInfo | None:
        """None until it has started."""
        return self._outcome if isinstance(self._outcome, TargetInfo) else None

    @property
    def start_error(self) -> GradfuzzError | None:
        return self._outcome if isinstance(self._outcome, GradfuzzError) else None

    @property
    def has_died(self) -> bool:
        """Only for a worker that has started and owes no reply."""
        return self.has_spoken or self._parent.poll() is not None

    @property
    def has_spoken(self) -> bool:
        """Whether a message, or the end of the connection, waits to be read."""
        return _is_readable(self.connection, 0)

    def wait_for_start(self, pulse: Pulse) -> None:
        while self._outcome is None:
            self._listener.join(PULSE_SECONDS)
            if self._outcome is None:
                pulse()

    def wait_for_message(self, seconds: float, pulse: Pulse) -> bool:
        """False if the time ran out. Raises EOFError if the worker died with its nursery."""
        # The waits are added up, and the clock is not read. So a pause of the whole process, as
        # by `docker pause`, counts as one short wait and is not taken for a hang.
        step = max(0, min(PULSE_SECONDS, seconds))
        waited = 0.0
        while not _is_readable(self.connection, step):
            pulse()
            if self._parent.poll() is not None:
                raise EOFError
            waited += step
            if waited >= seconds:
                # The pulse may have taken a while.
                return _is_readable(self.connection, 0)
        return True

    def exit_code(self) -> int:
        """Of a worker whose connection has closed; negative for a signal."""
        try:
            self._lifeline.settimeout(_ANSWER_SECONDS)
            self._lifeline.shutdown(socket.SHUT_WR)
            return int(receive(self._lifeline))
        except (EOFError, OSError):
            # The nursery is gone, or the worker is stuck in the driver.
            return -signal.SIGKILL

    def obituary(self, code: int) -> str:
        if -code in set(signal.Signals):
            how = f"was killed by {signal.Signals(-code).name}"
        else:
            how = f"exited with status {code}"
        printed = last_words(self._log)
        return f"the worker {how}: {printed}" if printed else f"the worker {how}"

    def end(self) -> None:
        for end in (self._lifeline, self.connection):
            # Unlike closing, this wakes the listener.
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        self._listener.join()
        self._lifeline.close()
        self.connection.close()
        self._log.close()

    def _listen(self) -> None:
        try:
            self._outcome = self._first_message()
        except Exception as error:
            self._outcome = TargetError(f"{self._name} did not start: {error!r}")

    def _first_message(self) -> TargetInfo | GradfuzzError:
        try:
            self._lifeline.settimeout(START_SECONDS)
            forked_at = receive(self._lifeline)
        except (EOFError, OSError):
            printed = self._nursery.last_words() or "no reason given"
            return TargetError(f"no worker process could be started: {printed}")
        self._nursery.has_forked = True
        try:
            self.connection.settimeout(START_SECONDS)
            message: TargetInfo | GradfuzzError = receive(self.connection)
        except TimeoutError:
            return TargetError(f"{self._name} did not start in {START_SECONDS:.0f} seconds")
        except (EOFError, OSError):
            return TargetError(f"{self._name} did not start: {self.obituary(self.exit_code())}")
        self.start_seconds = time.monotonic() - forked_at
        self.connection.settimeout(_ANSWER_SECONDS)
        return message


def _is_readable(connection: socket.socket, seconds: float) -> bool:
    # Not select(), which fails once a process has over a thousand files open.
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(seconds * 1000))
