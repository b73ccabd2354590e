"""What is known of a kernel's launch, and who is told of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

# A field of a tiling struct. Those of a nested struct have dotted names.
TilingData = dict[str, int | float | list[int | float]]


@dataclass(frozen=True)
class Problem:
    """Something that a check of include/ saw the kernel do."""

    kind: str
    # The kernel's file, without its folder, and the line.
    place: str
    core: int
    message: str

    def __str__(self) -> str:
        return f"{self.kind} at {self.place}: {self.message}"


@dataclass(frozen=True)
class Launch:
    # CANN's name for the op, such as AddRelu.
    kernel: str
    # Such as "mx_driving 26.2.0.post2".
    package: str
    key: int
    # All the tiling keys that the package has built this kernel for.
    keys: tuple[int, ...]
    blocks: int
    tiling: TilingData
    warnings: tuple[Problem, ...] = ()
    # A report of each place whose doubtful bytes have left poison in an output. If a result of the
    # whole call is then wrong, this is the likely cause. If not, the caller dropped that part.
    suspicions: tuple[str, ...] = ()

    def __str__(self) -> str:
        blocks = "1 block" if self.blocks == 1 else f"{self.blocks} blocks"
        return f"{self.kernel} of {self.package} (emulated, tiling key {self.key}, {blocks})"


class Watcher:
    """It is told what the packages do. This one lets it all pass."""

    def launched(self, launch: Launch) -> None:
        """Also of a launch that ended in a fault."""

    def could_not_launch(self, lack: str) -> None:
        """`lack` is what the kernel came with, such as "cube cores"."""

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Surrounds a compilation, or the wait for another process's."""
        yield


_watcher = Watcher()


def watch(watcher: Watcher) -> None:
    """It takes the place of any earlier one."""
    global _watcher
    _watcher = watcher


def watcher() -> Watcher:
    return _watcher
