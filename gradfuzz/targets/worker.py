"""A worker: starts the target, then runs cases until its socket closes."""

import os
import runpy
import socket
import sys
import time
import warnings
from dataclasses import replace
from pathlib import Path

from gradfuzz.catalog import find_op, load_op_files
from gradfuzz.emulator.packages.launches import watch
from gradfuzz.model.errors import GradfuzzError, TargetError, UnhealthyError, UsageError
from gradfuzz.model.failure import Failure
from gradfuzz.model.pytorch import torch
from gradfuzz.targets.adapter import Adapter
from gradfuzz.targets.ascend import AscendAdapter
from gradfuzz.targets.compilers import DecompAdapter, InductorAdapter
from gradfuzz.targets.execution import execute
from gradfuzz.targets.launches import CaseWatcher
from gradfuzz.targets.messages import Reply, receive, send
from gradfuzz.targets.spec import TargetInfo, TargetSpec

_ADAPTERS: dict[str, type[Adapter]] = {
    "npu": AscendAdapter,
    "emulator": AscendAdapter,
    "decomp": DecompAdapter,
    "inductor": InductorAdapter,
}
_QUEUE_STOPPED = "the task queue stopped, and no error came out of the call"
_TRUE_TO_TRITON = ("1", "true", "on", "yes", "y")
# What preload files defined, kept alive: a torch.library registration ends with its object.
_preloaded: list[object] = []


def serve(connection: socket.socket, spec: TargetSpec, scratch: Path) -> None:
    """Stdout and stderr are one file, which the fuzzer reads too if this process dies."""
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", message="Using a target size|reduction: 'mean' divides")
    try:
        adapter = _ADAPTERS.get(spec.kind, Adapter)(spec, scratch)
        send(connection, _start(adapter, spec))
        # Taken now, or a warning from the start would pass for a crash's last words.
        is_first, at_start = True, _take_printed()
        while True:
            request = receive(connection)
            # It may have waited long for this, and another process may have upset the card since.
            if is_first and not _healthy(adapter):
                send(connection, Reply(stale=True))
                return
            is_first, began = False, time.perf_counter()
            watch(watcher := CaseWatcher(connection))
            with adapter.applying(request.settings):
                reply = execute(adapter, request)
            reply.seconds = time.perf_counter() - began
            watcher.add_to(reply)
            printed, at_start = at_start + _take_printed(), ""
            reply.fallback = adapter.fallback(find_op(request.case.op), printed)
            if reply.failures and not reply.spoilt:
                reply.spoilt = reply.faulted = not _healthy(adapter)
            elif spec.task_queue and not reply.spoilt and not _healthy(adapter):
                # The queue raises its error at most once, and drops every later launch.
                reply.spoilt = reply.failed_in_queue = True
                reply.failures.append(Failure("error", "call", _QUEUE_STOPPED))
            reply.spoilt |= adapter.is_worn_out()
            reply.memory = None if reply.spoilt else adapter.memory_in_use()
            del request
            send(connection, reply)
            del reply
    except GradfuzzError as error:
        send(connection, error)
    except (EOFError, ConnectionError):
        return


def _start(adapter: Adapter, spec: TargetSpec) -> TargetInfo:
    info = adapter.start()
    for path in spec.preload:
        try:
            _preloaded.append(runpy.run_path(str(path), run_name="gradfuzz_preload"))
        except SyntaxError as error:
            raise UsageError(f"--preload {path}, line {error.lineno}: {error.msg}") from None
        except Exception as error:
            raise TargetError(f"--preload {path} raised {adapter.describe(error)}") from None
    load_op_files(spec.op_files)
    info = replace(info, interpreted=_interprets_triton(spec))
    info = replace(info, dispatch_mode=torch._C._len_torch_dispatch_stack() > 0)
    try:
        adapter.warm_up()
        adapter.check_health()
        info = replace(info, compile_seconds=adapter.time_a_compilation())
    except GradfuzzError:
        raise
    except Exception as error:
        cause = adapter.describe(error)
        raise UnhealthyError(f"{spec.name} fails on a plain copy: {cause}") from None
    return info


def _interprets_triton(spec: TargetSpec) -> bool:
    """Only a user's files bring Triton kernels. They may set the variable themselves."""
    is_on = os.environ.get("TRITON_INTERPRET", "").lower() in _TRUE_TO_TRITON
    return is_on and bool(spec.preload or spec.op_files)


def _healthy(adapter: Adapter) -> bool:
    try:
        adapter.check_health()
    except Exception:
        return False
    return True


def _take_printed() -> str:
    sys.stdout.flush()
    sys.stderr.flush()
    size = os.fstat(2).st_size
    if not size:
        return ""
    printed = os.pread(2, size, 0).decode(errors="replace")
    os.ftruncate(2, 0)
    return printed
