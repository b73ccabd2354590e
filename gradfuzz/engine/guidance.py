"""Letting the tiling of Ascend C kernels guide a search.

A kernel's paths follow from its tiling. So a case that reaches a new kind of tiling is kept, and
its edits take turns with the drawn cases. Only the emulator can see a tiling.
"""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from random import Random

from gradfuzz.emulator.packages.launches import Launch
from gradfuzz.engine.sources import Source
from gradfuzz.engine.verdict import Verdict
from gradfuzz.model import formats
from gradfuzz.model.case import CHEAP_ELEMENTS
from gradfuzz.strategies import edits
from gradfuzz.strategies.draft import Draft
from gradfuzz.strategies.neighbours import around, rescaled
from gradfuzz.targets.spec import FusedKernel

# A tiling struct says what its fields mean only by their names.
_TAIL = re.compile(r"tail|last|rem|left|rest", re.IGNORECASE)
_LOOP = re.compile(r"loop|repeat|times", re.IGNORECASE)
# A block of 32 bytes holds this many of the commonest elements.
_ALIGNMENT = 8
_ALL_CORES = 40
# After this many edits in a row that give no case, a drawn one takes the turn.
_FUTILE_EDITS = 6
# After this many edited cases that reach nothing new, they come half as often, then a third.
_PATIENCE = 20
# It gives a fused kernel's first case a tail.
_ODD_ELEMENTS = 3

TilingKind = tuple[object, ...]


def kind_of(launch: Launch) -> TilingKind:
    """Launches of one kind have the same key, and are alike in their blocks, tails and loops."""
    cores = "one" if launch.blocks == 1 else "some" if launch.blocks < _ALL_CORES else "all"
    numbers = {name: value for name, value in launch.tiling.items() if isinstance(value, int)}
    traits = [_trait(name, value) for name, value in numbers.items()]
    return launch.kernel, launch.key, cores, *filter(None, traits)


def _trait(name: str, value: int) -> str | None:
    if _LOOP.search(name):
        return "never" if value == 0 else "once" if value == 1 else "often"
    if _TAIL.search(name):
        return "none" if value == 0 else "ragged" if value % _ALIGNMENT else "aligned"
    return None


@dataclass
class _Kept:
    edits: Iterator[Draft | None]
    # What its edits have cost so far.
    spent: float = 0.0


class Guide:
    """It goes by counts of cases and elements, never by time, so that a seed repeats a run."""

    def __init__(self, source: Source, fused: FusedKernel | None) -> None:
        """`fused` is the kernel that the op reaches only from some size on, if it has one."""
        self._source = source
        self._rng = Random(f"{source.seed}g")
        self._seen: set[TilingKind] = set()
        self._kept: list[_Kept] = []
        self._openers = deque(self._just_large_enough(fused) if fused else ())
        # Each drawn case earns some, and each edited case spends its cost.
        self._credit = 0.0
        self._fruitless = 0

    def note(self, verdict: Verdict) -> None:
        kinds = set(map(kind_of, verdict.reply.launches))
        if kinds <= self._seen:
            return
        self._seen |= kinds
        self._fruitless = 0
        # Edits of a failing case would only meet its finding again.
        if not verdict.unexcused and not self._source.support.shapes:
            self._kept.append(_Kept(self._edits_of(verdict.editable.plain)))

    def next(self) -> Draft | None:
        """None where it is a drawn case's turn."""
        if self._openers:
            return self._openers.popleft()
        if not self._kept:
            return None
        if self._credit < 1:
            self._credit += 1 / (1 + self._fruitless // _PATIENCE)
            return None
        # Of those that have cost least, the latest.
        kept = min(reversed(self._kept), key=lambda each: each.spent)
        candidates = filter(None, islice(kept.edits, _FUTILE_EDITS))
        draft = next(filter(self._source.allows, candidates), None)
        cost = max(1.0, draft.case.elements / CHEAP_ELEMENTS) if draft else 1.0
        kept.spent += cost
        self._credit -= cost
        self._fruitless += 1
        return draft

    def _edits_of(self, draft: Draft) -> Iterator[Draft | None]:
        """Another key or another number of loops tends to lie further off than another tail."""
        support = self._source.support
        for near in around(draft, support, self._rng):
            yield rescaled(draft, support, self._rng, most_elements=self._source.medium.band.most)
            yield near

    def _just_large_enough(self, fused: FusedKernel) -> Iterator[Draft]:
        support = self._source.support
        if support.shapes or not support.base:
            return
        for dtype in (dtype for dtype in support.dtypes if dtype in fused.dtypes):
            for plain in self._source.plain(dtype, formats.BASE)[:1]:
                drafts = edits.with_shape(plain, (fused.elements + _ODD_ELEMENTS,), support)
                yield from filter(self._source.allows, drafts[:1])
