"""How many workers a host bears, and which of them share a card."""

import glob
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from gradfuzz.model.memory import available_bytes
from gradfuzz.targets.spec import EMULATED_CARDS, TargetInfo, TargetSpec, visible_cards

T = TypeVar("T")

# The loop, which draws and judges, takes one, and the process that drives the card another.
_CORES_PER_WORKER = 2
# This holds both processes with torch loaded, and the reference of a large case.
_BYTES_PER_WORKER = 3 * 2**30
# Each worker has up to five processes on its card, and every crash makes the others restart.
_MOST_PER_CARD = 4


@dataclass(frozen=True)
class Seat:
    """Which of a run's workers this is."""

    worker: int = 0
    workers: int = 1
    # Its place among the `peers` workers of its host. None leaves the target as it was named.
    place: int | None = None
    peers: int = 1
    # The same for all the workers of a run, and for no other run's.
    run: str = ""
    # Where a file that the plan names lies on this host.
    locate: Callable[[Path], Path] = Path

    def part_of(self, items: Sequence[T]) -> Sequence[T]:
        """Those that fall to this worker, when all are dealt round."""
        return items[self.worker :: self.workers]

    def sharers(self, spec: TargetSpec, info: TargetInfo) -> int:
        """How many workers its card has, itself included."""
        if self.place is None or not spec.has_cards:
            return 1
        cards = info.devices - (spec.index or 0)
        return len(range(self.place % cards, self.peers, cards))

    def meeting_place(self, info: TargetInfo) -> Path:
        return Path(tempfile.gettempdir(), f"gradfuzz-{self.run}-{info.name.replace(':', '')}")


def workers_for(cores: int, memory: int, cards: int | None) -> int:
    """`cards` is None where the target is the CPU."""
    workers = max(1, min(cores // _CORES_PER_WORKER, memory // _BYTES_PER_WORKER))
    if cards is None or workers <= cards:
        return workers
    # Each card gets the same number, so that no card is tested less.
    return cards * min(workers // cards, _MOST_PER_CARD)


def automatic_workers(spec: TargetSpec) -> int:
    # joblib is slow to import, and only this needs it. It heeds a container's quota of cores.
    import joblib

    cards = None
    if spec.has_cards:
        # The cards before the one that the target names are left alone.
        cards = max(1, _cards(spec) - (spec.index or 0))
    return workers_for(joblib.cpu_count(), available_bytes(), cards)


def _cards(spec: TargetSpec) -> int:
    """It counts without loading Ascend's driver, which this process must stay clear of."""
    if spec.kind == "emulator":
        return visible_cards() or EMULATED_CARDS
    if spec.kind == "npu":
        return visible_cards() or len(glob.glob("/dev/davinci[0-9]*"))
    from gradfuzz.model.pytorch import torch

    try:
        return int(torch.get_device_module(spec.kind).device_count())
    except RuntimeError:
        # The run reports a target that does not exist.
        return 1
