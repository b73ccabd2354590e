"""What passes between the fuzzer and a worker, and the socket that carries it."""

import contextlib
import pickle
import socket
import struct
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from gradfuzz.emulator.packages.launches import Launch
from gradfuzz.model.case import Case, Repeat
from gradfuzz.model.device_settings import DeviceSettings
from gradfuzz.model.dtypes import Array
from gradfuzz.model.failure import Failure

# Reasons why a case says nothing about the kernel.
Gap = Literal[
    "unsupported",
    "absent",
    "not-emulated",
    "fallback",
    "out-of-memory",
    "avoided",
    "not-applicable",
]

# In the message of a wrong value, it comes before each line of a kernel that left poison.
SUSPECT = "suspect: "


@dataclass
class Request:
    case: Case
    # Those of its period, if the case repeats one.
    arrays: dict[str, Array]
    # The file and the name of the steps to take. None is one forward and one backward pass.
    steps: tuple[str, str] | None = None
    # Their other arguments: plain values, or cases.
    arguments: dict[str, Any] = field(default_factory=dict)
    # Whether it goes to the worker that uses deterministic algorithms.
    deterministic: bool = False

    @property
    def settings(self) -> DeviceSettings:
        """The case's, but for the one deterministic worker, which always blocks."""
        settings = self.case.settings
        return replace(settings, task_queue=0) if self.deterministic else settings


@dataclass
class Origins:
    """Where the values that stand for a giant result were taken from."""

    shape: tuple[int, ...]
    # None for a result of the wrong shape, which has no values.
    repeat: Repeat | None = None
    # For each value, the number of the first repeat that has it.
    turns: Array | None = None


@dataclass
class Reply:
    # (dtype, values) by result; None for a gradient that autograd did not give.
    results: dict[str, tuple[str, Array] | None] = field(default_factory=dict)
    origins: dict[str, Origins] = field(default_factory=dict)
    # Exceptions, crashes, hangs and modified inputs.
    failures: list[Failure] = field(default_factory=list)
    excuse: Gap | None = None
    detail: str = ""
    # The operands that did not get the format they asked for.
    downgraded: list[str] = field(default_factory=list)
    # The op that ran on the CPU, or eagerly, instead.
    fallback: str | None = None
    # Whether an error says in words that the call is unsupported, or only has a refusal's code.
    refusal: Literal["stated", "implied"] | None = None
    # The bytes of device memory in use after the case, where the target can tell.
    memory: int | None = None
    # Whether the device itself failed, as opposed to refusing the call.
    faulted: bool = False
    # Whether the process can no longer be trusted.
    spoilt: bool = False
    # Whether a launch failed in the task queue. Its error then came late, and in other words.
    failed_in_queue: bool = False
    # Whether the device went bad before this worker's first case, which it therefore did not run.
    stale: bool = False
    seconds: float = 0.0
    # Those of a custom-op package's Ascend C kernels, on the emulator.
    launches: list[Launch] = field(default_factory=list)
    # For the report of the case's op.
    notes: list[str] = field(default_factory=list)

    @property
    def suspicions(self) -> list[str]:
        return [SUSPECT + text for launch in self.launches for text in launch.suspicions]


@dataclass
class Compiling:
    """It comes before a reply, so that the time in which a kernel is compiled makes no hang."""

    is_done: bool


_HEADER = struct.Struct("<QI")
_SIZE = struct.Struct("<Q")
_INLINE_BYTES = 2**16
_BUFFER_BYTES = 2**21


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """With larger buffers than the default, which costs a process switch every 200 KB."""
    pair = socket.socketpair()
    for end in pair:
        # Linux caps the size without complaint; other systems may refuse.
        with contextlib.suppress(OSError):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
    return pair


def send(connection: socket.socket, message: Any) -> None:
    """Large arrays follow the pickle as they lie in memory, without a copy."""
    large: list[memoryview] = []

    def inline(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes > _INLINE_BYTES:
            large.append(buffer.raw())
            return False
        return True

    body = pickle.dumps(message, protocol=5, buffer_callback=inline)
    _write(connection, _HEADER.pack(len(body), len(large)) + body)
    for buffer in large:
        _write(connection, _SIZE.pack(buffer.nbytes))
        _write(connection, buffer)


def receive(connection: socket.socket) -> Any:
    """Raises EOFError once the other side is gone."""
    length, count = _HEADER.unpack(_read(connection, _HEADER.size))
    body = _read(connection, length)
    large = [_read(connection, *_SIZE.unpack(_read(connection, _SIZE.size))) for _ in range(count)]
    return pickle.loads(body, buffers=large)


def _write(connection: socket.socket, data: bytes | memoryview) -> None:
    rest = memoryview(data)
    while rest.nbytes:
        rest = rest[_despite_a_pause(connection.send, rest) :]


def _despite_a_pause(transfer: Callable[[memoryview], int], buffer: memoryview) -> int:
    """A socket's timeout also runs out while both of its ends are paused, so it gets two."""
    try:
        return transfer(buffer)
    except TimeoutError:
        return transfer(buffer)


def _read(connection: socket.socket, size: int) -> memoryview:
    buffer = np.empty(size, np.uint8).data
    done = 0
    while done < size:
        received = _despite_a_pause(connection.recv_into, buffer[done:])
        if not received:
            raise EOFError
        done += received
    return buffer
