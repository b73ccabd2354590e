"""What a worker tells the fuzzer of the Ascend C kernels that a case runs."""

import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager

from gradfuzz.emulator.packages.launches import Launch, Watcher
from gradfuzz.targets.messages import Compiling, Reply, send


class CaseWatcher(Watcher):
    """One for each request."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._launches: list[Launch] = []
        self._notes: list[str] = []
        self._compiling_seconds = 0.0

    def launched(self, launch: Launch) -> None:
        # A property may repeat a call many times.
        if launch not in self._launches:
            self._launches.append(launch)

    def could_not_launch(self, lack: str) -> None:
        self._notes.append(f"not emulated: an Ascend C kernel with {lack}")

    @contextmanager
    def compiling(self) -> Iterator[None]:
        began = time.perf_counter()
        send(self._connection, Compiling(is_done=False))
        try:
            yield
        finally:
            send(self._connection, Compiling(is_done=True))
            self._compiling_seconds += time.perf_counter() - began

    def add_to(self, reply: Reply) -> None:
        reply.launches = self._launches
        reply.notes += self._notes
        # A kernel is compiled once, which says nothing of how long such a case takes.
        reply.seconds -= self._compiling_seconds
