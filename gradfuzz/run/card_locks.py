"""Taking turns on a card that several loops of one host use at once.

Everything rests on file locks, which the system releases however a process ends.
"""

import fcntl
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

# What a loop tells its neighbours: it is to blame for a device fault, or for a full card; or its
# worker died, which it may yet turn out not to be to blame for.
Incident = Literal["fault", "memory", "crash"]

_POLL_SECONDS = 0.01


class _Lock:
    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)

    def take(self, *, exclusive: bool = False) -> bool:
        """Whether it was free. This never waits."""
        kind = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
        try:
            fcntl.flock(self.descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def drop(self) -> None:
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)


class CardLocks:
    def __init__(self, folder: Path, seat: int, sharers: int, pulse: Callable[[], None]) -> None:
        """`folder` is the same for the card's `sharers` loops, and `seat` differs."""
        self.sharers, self._folder, self._seat, self._pulse = sharers, folder, str(seat), pulse
        folder.mkdir(mode=0o700, exist_ok=True)
        # Every loop holds this one for as long as it runs. Its text is the list of incidents.
        self._log = _Lock(folder / "log")
        # Held by those who have a worker on the card, and by the one who wants it alone.
        self._present, self._turn = _Lock(folder / "present"), _Lock(folder / "turn")
        # Held from a failure until it is known whose it was.
        self._in_doubt = _Lock(folder / "doubt")
        self._log.take()
        self.is_alone = False

    def enter(self, vacate: Callable[[], None]) -> None:
        """Before each case. If a neighbour wants the card alone, vacates it and waits."""
        if self.is_alone:
            return
        if not self._turn.take():
            self._leave(vacate)
            self._wait(self._turn.take)
        self._present.take()
        self._turn.drop()

    @contextmanager
    def alone(self, vacate: Callable[[], None]) -> Iterator[None]:
        """In its block, no worker that has run anything is left on the card."""
        if self.is_alone:
            yield
            return
        self._leave(vacate)
        try:
            self._wait(lambda: self._turn.take(exclusive=True))
            self._wait(lambda: self._present.take(exclusive=True))
            self.is_alone = True
            yield
        finally:
            if self.is_alone:
                self._leave(vacate)
            self.is_alone = False
            self._turn.drop()

    @property
    def bookmark(self) -> int:
        """For `incidents_since`."""
        return os.fstat(self._log.descriptor).st_size

    def announce(self, incident: Incident) -> None:
        os.write(self._log.descriptor, f"{self._seat} {incident}\n".encode())

    def doubt(self) -> None:
        """Something has failed here. Until `settle`, the neighbours draw no conclusions."""
        self._wait(self._in_doubt.take)

    def settle(self) -> None:
        self._in_doubt.drop()

    def incidents_since(self, bookmark: int) -> set[str]:
        """The neighbours', once each has settled its own doubts. Only for a loop that has left."""
        self.settle()
        self._wait(lambda: self._in_doubt.take(exclusive=True))
        self.settle()
        text = os.pread(self._log.descriptor, self.bookmark - bookmark, bookmark).decode()
        return {what for who, what in map(str.split, text.splitlines()) if who != self._seat}

    def close(self) -> None:
        if self._log.take(exclusive=True):
            shutil.rmtree(self._folder, ignore_errors=True)
        for lock in (self._present, self._turn, self._in_doubt, self._log):
            os.close(lock.descriptor)

    def _leave(self, vacate: Callable[[], None]) -> None:
        vacate()
        self._present.drop()

    def _wait(self, is_over: Callable[[], bool]) -> None:
        while not is_over():
            self._pulse()
            time.sleep(_POLL_SECONDS)
