"""Ending what a dead worker left running, such as the process pool of CANN's compiler."""

import contextlib
import os
import signal
from pathlib import Path

# Python starts this beside a pool. Left alive, it removes the pool's semaphores and shared memory
# from /dev/shm as soon as the pool is gone, and then ends by itself.
_CLEANER = b"multiprocessing.resource_tracker"


def end_group(group: int) -> None:
    """Kills every process in a process group, except Python's resource tracker."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        # Raises if the group is empty, as it mostly is.
        os.killpg(group, 0)
        if not Path("/proc/self/cmdline").exists():
            os.killpg(group, signal.SIGKILL)
            return
        killed: set[int] = set()
        # Again and again, since one may fork before it is killed.
        while doomed := _members(group) - killed:
            for pid in doomed:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            killed |= doomed


def _members(group: int) -> set[int]:
    members = set()
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if os.getpgid(pid) == group and not _is_cleaner(pid):
                members.add(pid)
    return members


def _is_cleaner(pid: int) -> bool:
    return _CLEANER in Path(f"/proc/{pid}/cmdline").read_bytes()
