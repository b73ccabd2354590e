"""The file that a child process prints to, which is read if the child dies."""

import fcntl
import os
import tempfile
from typing import IO

_TAIL_BYTES = 2**15
_LINE_LENGTH = 200
# What Python's clean-up process prints after a death, which says nothing about its cause.
_AFTERWORDS = "resource_tracker"


def log_file() -> IO[bytes]:
    """In memory where possible, so that a full disk cannot make a worker fail."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("gradfuzz-log")
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
        return open(descriptor, "a+b")
    return tempfile.TemporaryFile("a+b")


def last_words(log: IO[bytes]) -> str:
    start = max(0, os.fstat(log.fileno()).st_size - _TAIL_BYTES)
    text = os.pread(log.fileno(), _TAIL_BYTES, start).decode(errors="replace")
    lines = [line.strip() for line in text.splitlines() if _AFTERWORDS not in line]
    return next(filter(None, reversed(lines)), "")[:_LINE_LENGTH]
