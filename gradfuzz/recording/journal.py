"""How a recorded script hands over what it did: event by event, so that a crash loses no call.

Only `gradfuzz record` writes and reads these files, within one run.
"""

import os
import pickle
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from gradfuzz.recording.collector import Collector
from gradfuzz.recording.recorded import Recording
from gradfuzz.recording.seen import SeenCall, SeenTensor


@dataclass(frozen=True)
class Called:
    """It takes the place of an earlier call with the same number."""

    number: int
    call: SeenCall
    module: str


@dataclass(frozen=True)
class Withdrawn:
    """A call that was written down in case it would never return, and that did."""

    number: int


@dataclass(frozen=True)
class Differentiated:
    number: int
    output: int
    upstream: SeenTensor


@dataclass(frozen=True)
class Counted:
    """The calls since the last such event."""

    # By the call's number and the module that made it.
    made: Counter[tuple[int, str]]
    # By API and reason.
    left_out: Counter[tuple[str, str]]


@dataclass(frozen=True)
class Ended:
    """The last event. A journal without it has lost some."""


Event = Called | Withdrawn | Differentiated | Counted | Ended


class Journal:
    def __init__(self, path: Path) -> None:
        self._path, self._process = path, os.getpid()
        self._has_failed = False
        # Backward passes run on threads of their own.
        self._lock = threading.Lock()

    def write(self, event: Event) -> None:
        # A forked child, such as a data loader's, would use the same numbers.
        if os.getpid() != self._process or self._has_failed:
            return
        try:
            with self._lock, self._path.open("ab") as file:
                file.write(pickle.dumps(event))
        except OSError as error:
            # The script goes on. Nothing can be read after an event that is cut short.
            self._has_failed = True
            print(
                f"gradfuzz: the rest is not recorded: {self._path}: {error.strerror}",
                file=sys.stderr,
            )

    def events(self) -> Iterator[Event]:
        with self._path.open("rb") as file:
            while True:
                try:
                    yield pickle.load(file)
                except (EOFError, pickle.UnpicklingError):
                    # The last event is cut short if the script was killed.
                    return


def recording_of(events: Iterable[Event]) -> Recording:
    collector = Collector()
    called: dict[int, Called] = {}
    modules: defaultdict[int, Counter[str]] = defaultdict(Counter)
    for event in events:
        if isinstance(event, Called):
            called[event.number] = event
        elif isinstance(event, Withdrawn):
            del called[event.number]
        elif isinstance(event, Differentiated):
            called[event.number].call.upstreams.setdefault(event.output, event.upstream)
        elif isinstance(event, Counted):
            for (number, module), calls in event.made.items():
                modules[number][module] += calls
            for (api, reason), calls in event.left_out.items():
                collector.leave_out(api, reason, calls)
    for number, event in called.items():
        # A call that never returned has not been counted.
        collector.add(event.call, (number,), modules[number] or {event.module: 1})
    return collector.recording().checked()
