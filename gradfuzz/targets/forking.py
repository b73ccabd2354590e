"""A process that imports torch once and forks workers, so that replacing one takes milliseconds.

It never touches a device. When the fuzzer goes, however it goes, it ends every worker.
"""

import contextlib
import ctypes
import importlib
import os
import secrets
import select
import shutil
import signal
import socket
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from gradfuzz.catalog import all_ops, all_properties
from gradfuzz.model.errors import GradfuzzError
from gradfuzz.model.imports import import_for_backward, lasting_imports
from gradfuzz.targets.ascend_setup import import_torch_npu
from gradfuzz.targets.descendants import end_group
from gradfuzz.targets.memory import keep_freed_memory
from gradfuzz.targets.messages import receive, send
from gradfuzz.targets.spec import TargetSpec
from gradfuzz.targets.worker import serve

_PR_SET_PDEATHSIG = 1
_PR_SET_TIMERSLACK = 29
_QUEUE_SLACK_NANOSECONDS = 5_000_000
# A new worker waits for a killed one to let go of the card, unless that is stuck in the driver.
_RELEASE_SECONDS = 30.0
# Less than the fuzzer gives this process to close, so that the scratch folder still goes.
_LAST_WAIT_SECONDS = 5.0
_POLL_SECONDS = 0.5


@dataclass
class _Child:
    pid: int
    # The worker's own end. Shutting it down tells the fuzzer, whoever else has inherited it.
    connection: socket.socket
    lifeline: socket.socket
    killed_at: float | None = None

    def kill(self) -> None:
        self.killed_at = time.monotonic()
        os.kill(self.pid, signal.SIGKILL)

    def reap(self) -> bool:
        """If the worker is dead, says so to the fuzzer and ends what it left running."""
        pid, status = os.waitpid(self.pid, os.WNOHANG)
        if not pid:
            return False
        end_group(pid)
        with self.lifeline, contextlib.suppress(OSError):
            send(self.lifeline, os.waitstatus_to_exitcode(status))
        with self.connection, contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)
        return True


class _Parent:
    def __init__(self, control: socket.socket, scratch: Path) -> None:
        self._control, self._scratch = control, scratch
        self._children: list[_Child] = []
        # A child's death writes a byte here, which ends the wait in `_watch`.
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def serve(self) -> None:
        """Until the fuzzer closes the control socket, which raises EOFError."""
        while True:
            if self._watch(listen=not self._is_releasing(_RELEASE_SECONDS)):
                self._fork(*receive(self._control))

    def end_all(self) -> None:
        for child in self._children:
            child.kill()
        while self._is_releasing(_LAST_WAIT_SECONDS):
            self._watch(listen=False)
        for stuck in self._children:
            end_group(stuck.pid)

    def _is_releasing(self, patience: float) -> bool:
        since = time.monotonic() - patience
        return any(c.killed_at is not None and c.killed_at > since for c in self._children)

    def _watch(self, *, listen: bool) -> bool:
        """Waits for something to happen. Returns whether it is time to read a request."""
        living = [child for child in self._children if child.killed_at is None]
        watched = [self._woken, *(child.lifeline for child in living)]
        if listen:
            watched.append(self._control)
        ready = select.select(watched, [], [], _POLL_SECONDS)[0]
        if self._woken in ready:
            self._woken.recv(select.PIPE_BUF)
        abandoned = [child for child in living if child.lifeline in ready]
        for child in abandoned:
            child.kill()
        self._children = [child for child in self._children if not child.reap()]
        return self._control in ready and not abandoned

    def _fork(
        self, spec: TargetSpec, folder: str, working_folder: str, search_path: list[str]
    ) -> None:
        descriptors = socket.recv_fds(self._control, 1, 3)[1]
        if not descriptors:
            raise EOFError
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        connection, lifeline = (socket.socket(fileno=number) for number in descriptors[:2])
        log = descriptors[2]
        # Sent first, so that the fuzzer knows of every worker. It may have lost interest already.
        with contextlib.suppress(OSError):
            send(lifeline, time.monotonic())
        pid = os.fork()
        if pid == 0:
            lifeline.close()
            self._disown()
            _become_worker(
                connection, log, spec, self._scratch / folder, working_folder, search_path
            )
        os.close(log)
        self._children.append(_Child(pid, connection, lifeline))

    def _disown(self) -> None:
        """Drops, in a new worker, what belongs to this process."""
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for end in (self._control, self._woken, self._waker):
            end.close()
        for sibling in self._children:
            sibling.connection.close()
            sibling.lifeline.close()


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    # Made by the first target that needs it.
    scratch = Path(tempfile.gettempdir(), f"gradfuzz-{secrets.token_hex(8)}")
    parent = _Parent(control, scratch)
    try:
        with lasting_imports():
            _import_ahead(*receive(control))
        parent.serve()
    except (EOFError, ConnectionError):
        pass
    finally:
        parent.end_all()
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def _import_ahead(spec: TargetSpec, searching: bool) -> None:
    keep_freed_memory()
    all_ops()
    all_properties()
    import_for_backward()
    # What a first tangent, and a first dispatch mode or fake tensor, would import in every worker.
    if searching:
        importlib.import_module("torch._decomp.decompositions_for_jvp")
    if searching or spec.preload or spec.kind == "decomp":
        importlib.import_module("torch._dynamo")
    # On a card torch_npu is imported after the fork, so that no driver state is ever inherited.
    if spec.kind == "emulator":
        # The worker meets the same error, and reports it.
        with contextlib.suppress(GradfuzzError):
            import_torch_npu(spec.kind, spec.chip)


def _become_worker(
    connection: socket.socket,
    log: int,
    spec: TargetSpec,
    scratch: Path,
    working_folder: str,
    search_path: list[str],
) -> NoReturn:
    status = 1
    try:
        # A group of its own, so that ending it also ends any compiler it started.
        os.setpgid(0, 0)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if spec.kind == "emulator" and spec.task_queue:
            # A thread of the queue polls with the shortest sleep there is, even in an idle worker.
            # Here that would take from the cores that compute the kernels.
            ctypes.CDLL(None).prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(_QUEUE_SLACK_NANOSECONDS))
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.chdir(working_folder)
        sys.path[:] = search_path
        serve(connection, spec, scratch)
        status = 0
    except SystemExit as exit:
        print(_who_exited(exit), file=sys.stderr, flush=True)
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
    finally:
        os._exit(status)


def _who_exited(exit: SystemExit) -> str:
    """Only a user's code does this: a preload, an op's implementation or a library of theirs."""
    caller = traceback.extract_tb(exit.__traceback__)[-1]
    return (
        f"sys.exit({exit.code!r}) was called by {Path(caller.filename).name}, line {caller.lineno}"
    )
