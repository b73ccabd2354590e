"""How a recorded script hands over what it did: event by event, so that a crash loses nothing.

Only `gradfuzz record` writes and reads these files, within one run.
"""

import os
import pickle
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from gradfuzz.recording.collector import Collector, Recording
from gradfuzz.recording.seen import SeenCall, SeenTensor


@dataclass(frozen=True)
class Called:
    number: int
    call: SeenCall


@dataclass(frozen=True)
class Returned:
    number: int
    outputs: dict[int, SeenTensor]


@dataclass(frozen=True)
class Differentiated:
    number: int
    output: int
    upstream: SeenTensor


@dataclass(frozen=True)
class Skipped:
    api: str
    why: str
    # So far, in all.
    calls: int


Event = Called | Returned | Differentiated | Skipped


class Journal:
    def __init__(self, path: Path) -> None:
        self._path, self._process = path, os.getpid()
        # Backward passes run on threads of their own.
        self._lock = threading.Lock()

    def write(self, event: Event) -> None:
        # A forked child, such as a data loader's, would use the same numbers.
        if os.getpid() == self._process:
            with self._lock, self._path.open("ab") as file:
                file.write(pickle.dumps(event))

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
    kept: dict[int, SeenCall] = {}
    skipped: dict[tuple[str, str], int] = {}
    for event in events:
        if isinstance(event, Called):
            if collector.add(event.call, (event.number,)) is not None:
                kept[event.number] = event.call
        elif isinstance(event, Skipped):
            skipped[event.api, event.why] = event.calls
        elif isinstance(event, Returned) and event.number in kept:
            kept[event.number].outputs = event.outputs
        elif isinstance(event, Differentiated) and event.number in kept:
            kept[event.number].upstreams.setdefault(event.output, event.upstream)
    for (api, why), calls in skipped.items():
        collector.leave_out(api, why, calls)
    return collector.recording()
