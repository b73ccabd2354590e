"""The run's time: its end, requests to stop, and a regular tick for showing progress."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_TICK_SECONDS = 0.5
# How long settling what a failure is may go on once the run is over.
_GRACE_SECONDS = 5.0


class StoppedError(BaseException):
    """The run is over, by request or because its time is spent. Unwinds whatever is under way."""


class ShareSpentError(BaseException):
    """One piece of work has had its share of the time, and the run goes on."""


class Clock:
    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self.now = now
        self.end = self._share_end = math.inf
        # Set from signal handlers and other threads.
        self.stop_requested = False
        self._is_patient = False
        self._grace_end = -math.inf
        self._listeners: list[Callable[[], object]] = []
        self._next_tick = 0.0

    @property
    def remaining(self) -> float:
        return self.end - self.now()

    def request_stop(self) -> None:
        self.stop_requested = True

    def on_tick(self, listener: Callable[[], object]) -> None:
        self._listeners.append(listener)

    def pulse(self) -> None:
        """Called by all that waits or loops. It raises when that must end."""
        now = self.now()
        if now >= self._next_tick:
            self._next_tick = now + _TICK_SECONDS
            for listener in self._listeners:
                listener()
        if now < self._grace_end:
            return
        if self.stop_requested or (now > self.end and not self._is_patient):
            raise StoppedError
        if now > self._share_end and not self._is_patient:
            raise ShareSpentError

    @contextmanager
    def share(self, seconds: float) -> Iterator[None]:
        """Ends its block quietly after that long."""
        outer, self._share_end = self._share_end, min(self._share_end, self.now() + seconds)
        try:
            yield
        except ShareSpentError:
            if self.now() > outer:
                raise
        finally:
            self._share_end = outer

    @contextmanager
    def patiently(self) -> Iterator[None]:
        """For a case under way. To drop it at a deadline would hide a hang."""
        outer, self._is_patient = self._is_patient, True
        try:
            yield
        finally:
            self._is_patient = outer

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """Holds off even a signal briefly, so that a known issue is not left looking new."""
        outer = self._grace_end
        self._grace_end = outer if outer > -math.inf else self.now() + _GRACE_SECONDS
        try:
            yield
        finally:
            self._grace_end = outer
