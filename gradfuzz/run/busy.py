"""The share of a run in which its cards had a case to work on."""

import math
from collections import defaultdict
from collections.abc import Iterable

# Time is sampled at these steps, so that workers which overlap on one card count once.
_STEP_SECONDS = 0.002
_STEPS_PER_BLOCK = 4096


class BusyTime:
    def __init__(self) -> None:
        # By card and block of time: a bit for each step at which the card was busy.
        self._bits: defaultdict[tuple[str, int], int] = defaultdict(int)
        self._cards: set[str] = set()
        self._steps = 0

    def note(self, card: str, spans: Iterable[tuple[float, float]]) -> None:
        self._cards.add(card)
        for start, end in spans:
            for step in range(math.ceil(start / _STEP_SECONDS), math.ceil(end / _STEP_SECONDS)):
                block, place = divmod(step, _STEPS_PER_BLOCK)
                bit = 1 << place
                if not self._bits[card, block] & bit:
                    self._bits[card, block] |= bit
                    self._steps += 1

    def share_of(self, seconds: float) -> float | None:
        """The mean over the cards. None where nothing ran."""
        if not (seconds and self._cards):
            return None
        busy_seconds = self._steps * _STEP_SECONDS
        card_seconds = seconds * len(self._cards)
        return round(min(1.0, busy_seconds / card_seconds), 3)
