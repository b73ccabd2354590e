"""Ending what a dead worker left running, such as the process pool of CANN's compiler."""

import contextlib
import os
import signal

import psutil

# Python starts this beside a pool. Left alive, it removes the pool's semaphores and shared memory
# from /dev/shm as soon as the pool is gone, and then ends by itself.
_CLEANER = "multiprocessing.resource_tracker"


def end_group(group: int) -> None:
    """Kills every process in a process group, except Python's resource tracker."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        # Raises if the group is empty, as it mostly is.
        os.killpg(group, 0)
        killed: set[int] = set()
        # Again and again, since one may fork before it is killed.
        while doomed := _members(group) - killed:
            for pid in doomed:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            killed |= doomed


def _members(group: int) -> set[int]:
    members = set()
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(pid) == group and not _is_cleaner(pid):
                members.add(pid)
    return members


def _is_cleaner(pid: int) -> bool:
    return any(_CLEANER in word for word in psutil.Process(pid).cmdline())
