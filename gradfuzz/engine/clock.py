"""The run's time: its end, requests to stop, and a regular tick for showing progress."""

import math
import time
from collections.abc import Callable


class StoppedError(Exception):
    """The run is over, by request or because its time is spent. Unwinds whatever is under way."""


class Clock:
    def __init__(self) -> None:
        self.end = math.inf
        # How long past the end a case under way, and its confirmation, may still take.
        self.grace = 0.0
        # Set from signal handlers and other threads.
        self.stop_requested = False
        self.on_tick: Callable[[], object] = lambda: None
        self._next_tick = 0.0

    @property
    def remaining(self) -> float:
        return self.end - time.monotonic()

    def request_stop(self) -> None:
        self.stop_requested = True

    def pulse(self) -> None:
        now = time.monotonic()
        if self.stop_requested or now > self.end + self.grace:
            raise StoppedError
        if now >= self._next_tick:
            self._next_tick = now + 0.5
            self.on_tick()
