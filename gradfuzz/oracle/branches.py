"""Comparisons that rounding could flip.

The reference first runs as the CPU would decide them. If the device disagrees, it runs again with
every doubtful comparison leaning one way, and each element may match any one of those runs.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gradfuzz.model.dtypes import Array


class Tie(NamedTuple):
    """Indices that a selection gave, though it might as well have given others."""

    indices: Array
    # Masks of the selection's input and of its result.
    elements: Array
    picks: Array


class Draw(NamedTuple):
    """A random mask, and the chance that an element of it is 1."""

    shape: tuple[int, ...]
    chance: float


@dataclass
class Branches:
    # Doubtful operands are taken as less (-1), equal (0) or greater (1); None leaves them be.
    lean: int | None = None
    # The terms that each earlier run added up, in order. None when nothing is being recorded.
    earlier: list[list[Array]] | None = None
    terms: list[Array] = field(default_factory=list)
    # Whether a device may take each term of a sum from another branch. See `in_one_branch`.
    mixes_branches: bool = True
    compared: bool = False
    doubtful: bool = False
    # Whether a mask of -Inf has been applied.
    masked: bool = False
    # The target's integer outputs that no selection has taken up yet. See choices.py.
    offers: list[Array] = field(default_factory=list)
    selected: bool = False
    ties: list[Tie] = field(default_factory=list)
    # Whether a factorisation has left signs open. The offers then hold the float outputs too.
    has_open_signs: bool = False
    # The `Approx` that a random op takes for its mask, and what it asked for. See draws.py.
    mask: Any = None
    draw: Draw | None = None
    # The `Noise` that the output is, for a random fill. See noise.py.
    noise: Any = None

    def spread(self, terms: Array) -> Array | None:
        """How far these terms of a sum lie from the same terms in the earlier runs.

        A device may take each term from a different branch, so no single run need match its sum.
        """
        if self.earlier is None or not self.mixes_branches:
            return None
        position = len(self.terms)
        self.terms.append(terms)
        spread = np.zeros(np.shape(terms))
        for run in self.earlier:
            if position < len(run) and np.shape(other := run[position]) == spread.shape:
                same = (terms == other) | (np.isnan(terms) & np.isnan(other))
                spread = np.maximum(spread, np.where(same, 0, np.abs(terms - other)))
        return spread


current: ContextVar[Branches] = ContextVar("branches")


@contextmanager
def in_one_branch() -> Iterator[None]:
    """For a sum whose terms all follow one comparison, so that no device can mix their branches."""
    run = current.get()
    before, run.mixes_branches = run.mixes_branches, False
    try:
        yield
    finally:
        run.mixes_branches = before
