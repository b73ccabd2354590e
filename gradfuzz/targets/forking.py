"""A process that imports torch once and forks workers, so that replacing one takes milliseconds.

It never touches a device. When the fuzzer goes, however it goes, it ends every worker.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import secrets
import shutil
import signal
import socket
import sys
import tempfile
import traceback
from pathlib import Path
from typing import NoReturn

from gradfuzz.catalog import all_ops
from gradfuzz.model.errors import GradfuzzError
from gradfuzz.targets.ascend import import_torch_npu
from gradfuzz.targets.memory import keep_freed_memory
from gradfuzz.targets.messages import receive, send
from gradfuzz.targets.spec import TargetSpec
from gradfuzz.targets.worker import serve

_PR_SET_PDEATHSIG = 1


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    # Made by the first target that needs it.
    scratch = Path(tempfile.gettempdir(), f"gradfuzz-{secrets.token_hex(8)}")
    workers: set[int] = set()
    try:
        _import_ahead(receive(control))
        while True:
            request, argument, cache = receive(control)
            if request == "fork":
                workers.add(pid := _fork(control, argument, scratch / cache))
                send(control, pid)
            else:
                workers.discard(argument)
                send(control, _end(argument))
    except (EOFError, ConnectionError):
        pass
    finally:
        for pid in workers:
            _end(pid)
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def _import_ahead(spec: TargetSpec) -> None:
    keep_freed_memory()
    all_ops()
    # What a first backward pass, and a first dispatch mode, would each import in every worker.
    importlib.import_module("torch.fx.experimental.symbolic_shapes")
    if spec.preload or spec.kind == "decomp":
        importlib.import_module("torch._dynamo")
    # On a card torch_npu is imported after the fork, so that no driver state is ever inherited.
    if spec.kind == "emulator":
        # The worker meets the same error, and reports it.
        with contextlib.suppress(GradfuzzError):
            import_torch_npu(spec.kind, spec.chip)
    gc.freeze()


def _fork(control: socket.socket, spec: TargetSpec, scratch: Path) -> int:
    _, (connection, log), _, _ = socket.recv_fds(control, 1, 2)
    pid = os.fork()
    if pid == 0:
        control.close()
        _become_worker(connection, log, spec, scratch)
    os.close(connection)
    os.close(log)
    return pid


def _become_worker(connection: int, log: int, spec: TargetSpec, scratch: Path) -> NoReturn:
    try:
        # A group of its own, so that ending it also ends any compiler it started.
        os.setpgid(0, 0)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.set_inheritable(connection, False)
        os.dup2(log, 1)
        os.dup2(log, 2)
        serve(socket.socket(fileno=connection), spec, scratch)
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)
    os._exit(0)


def _end(pid: int) -> int:
    """The worker's exit code, negative for a signal."""
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
