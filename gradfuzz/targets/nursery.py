"""Starting the process that workers are forked from. It imports no torch, so it can go first."""

import contextlib
import fcntl
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import IO

from gradfuzz.model.errors import TargetError
from gradfuzz.targets.messages import receive, send
from gradfuzz.targets.spec import TargetSpec

# Called while waiting. It raises to abandon the wait.
Pulse = Callable[[], None]

# Starting includes CANN's compiler, which takes minutes on a cold cache.
START_SECONDS = 900.0
ANSWER_SECONDS = 30.0


class Nursery:
    """The process that workers are forked from."""

    def __init__(self, spec: TargetSpec) -> None:
        self._spec = spec
        self._launch()

    def _launch(self) -> None:
        self._has_answered = False
        self._control, theirs = socket.socketpair()
        self._log = log_file()
        environment = {
            # Huge pages where the system offers them: large tensors otherwise wait on page faults.
            "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
            **os.environ,
            "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
            # The modules that this process can see, and no others from the working folder.
            "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),
        }
        boot = "import sys; del sys.path[0]; from gradfuzz.targets.forking import main; main()"
        # A session of its own keeps Ctrl-C from the workers, where it would look like a crash.
        self._process = subprocess.Popen(
            [sys.executable, "-c", boot, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[theirs.fileno()],
            env=environment,
            start_new_session=True,
        )
        theirs.close()
        send(self._control, self._spec)

    def fork(self, spec: TargetSpec, cache: str, fds: list[int], pulse: Pulse) -> int:
        if self._process.poll() is not None:
            self.close()
            self._launch()
        try:
            send(self._control, ("fork", spec, cache))
            socket.send_fds(self._control, [b"."], fds)
            if readable(self._control, START_SECONDS, pulse):
                self._has_answered = True
                return int(receive(self._control))
        except (EOFError, OSError):
            pass
        except BaseException:
            # The answer would otherwise be taken for that of the next request.
            self.close()
            raise
        printed = last_words(self._log)
        self.close()
        raise TargetError(f"no worker process could be started: {printed or 'no reason given'}")

    def end(self, pid: int) -> int:
        with contextlib.suppress(EOFError, OSError, ValueError):
            send(self._control, ("end", pid, ""))
            if readable(self._control, ANSWER_SECONDS, lambda: None):
                return int(receive(self._control))
        # It is gone, or waits for a worker that is stuck in the driver.
        self.close()
        return -signal.SIGKILL

    def close(self) -> None:
        self._control.close()
        try:
            # Until it has answered, it has no worker to end and nothing to remove.
            self._process.wait(3 if self._has_answered else 0)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._log.close()


def readable(connection: socket.socket, seconds: float, pulse: Pulse) -> bool:
    deadline = time.monotonic() + seconds
    while not select.select([connection], [], [], min(0.1, seconds))[0]:
        pulse()
        if time.monotonic() >= deadline:
            return False
    return True


def log_file() -> IO[bytes]:
    """In memory where possible, so that a full disk cannot make a worker fail."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("gradfuzz-log")
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
        return open(descriptor, "a+b")
    return tempfile.TemporaryFile("a+b")


def last_words(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - 2**15))
    text = log.read().decode(errors="replace")
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return lines[-1][:200] if lines else ""
