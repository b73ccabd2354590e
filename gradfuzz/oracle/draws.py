"""The mask that a random op such as dropout drew. Any mask is right, unless chance rules it out.

The reference is run with every element kept, and with every element dropped. Each element of the
target's results is nearer to one of the two, which gives the mask away. The reference is then run
with that mask, so the gradient must follow the same mask as the output.
"""

from collections.abc import Callable, Mapping
from math import log
from typing import NamedTuple

import numpy as np

from gradfuzz.model.dtypes import Array
from gradfuzz.model.failure import Failure, WrongElement
from gradfuzz.oracle import branches
from gradfuzz.oracle.approx import Approx
from gradfuzz.oracle.branches import Draw

Results = Mapping[str, Approx | None]

# A mask is ruled out if a sound generator gives its like less often than this.
_RAREST = 1e-12
# A kernel may hold the chance, or its uniform numbers, in bf16.
_CHANCE_SLACK = 2.0**-7
_ELEMENTS_KEPT = 1024


def draw(shape: tuple[int, ...], chance: float) -> Approx:
    """A mask of ones and zeros, each of which is a one by that chance."""
    run = branches.current.get()
    if chance in (0, 1) or 0 in shape:
        return Approx(np.full(shape, float(chance)))
    if run.draw is not None:
        raise NotImplementedError("more than once, as the masks cannot be told apart")
    run.draw = Draw(shape, chance)
    return Approx(_checkered(shape) * 1.0) if run.mask is None else run.mask.expand(shape)


def _checkered(shape: tuple[int, ...]) -> Array:
    return np.asarray(sum(np.indices(shape, sparse=True)) % 2 == 0)


class _Outcomes(NamedTuple):
    """A result in which each element depends on its own element of the mask alone."""

    dropped: Approx
    kept: Approx

    def votes(self, got: Array) -> Array:
        """1 where `got` looks kept, -1 where it looks dropped, and 0 where both look alike."""
        # The mask itself may be a result, and of booleans.
        dropped = self.dropped.value * 1.0
        gap = self.kept.value - dropped
        differ = np.abs(gap) > self.kept.errors + self.dropped.errors
        looks_kept = (got - dropped) / gap > 0.5
        return np.where(differ & np.isfinite(gap), np.where(looks_kept, 1, -1), 0)


class Recovery:
    """Reads the mask from the results of a call."""

    def __init__(self, drawn: Draw, own: Results, results_for: Callable[[Approx], Results]) -> None:
        """`own` are the results for the mask that `draw` gives by default."""
        self._chance = drawn.chance
        # An unbatched input gets a batch axis for the draw.
        self._shape = drawn.shape
        while self._shape[:1] == (1,):
            self._shape = self._shape[1:]
        dropped, kept = (results_for(Approx(np.array(fill))) for fill in (0.0, 1.0))
        self._outcomes: dict[str, _Outcomes] = {}
        for name, result in own.items():
            low, high = dropped[name], kept[name]
            if result and low and high and self._is_chosen_from(result, _Outcomes(low, high)):
                self._outcomes[name] = _Outcomes(low, high)
        first = next((name for name, result in own.items() if result), None)
        self.is_possible = first is None or first in self._outcomes

    def _is_chosen_from(self, result: Approx, outcomes: _Outcomes) -> bool:
        if not result.shape == outcomes.kept.shape == outcomes.dropped.shape:
            return False
        try:
            mask = np.broadcast_to(_checkered(self._shape), result.shape)
        except ValueError:
            return False
        chosen = np.where(mask, outcomes.kept.value, outcomes.dropped.value)
        return np.array_equal(result.value, chosen, equal_nan=True)

    def mask_behind(self, results: Mapping[str, Array]) -> Approx:
        """An element that no result gives away, as where all are 0, is anything from 0 to 1."""
        sides = np.zeros(self._shape)
        for name, got in self._telling(results).items():
            sides = np.where(sides == 0, self._sides(name, got), sides)
        return Approx(np.asarray((sides + 1) / 2), np.where(sides == 0, 0.5, 0))

    def ruled_out(self, results: Mapping[str, Array]) -> list[Failure]:
        """A failure if too many or too few are kept, or too many in a row are alike."""
        for name, got in list(self._telling(results).items())[:1]:
            sides = self._sides(name, got).ravel()
            told = np.flatnonzero(sides)
            kept = sides[told] > 0
            if self._is_wrong_share(kept):
                return [self._failure(name, got, told, kept, "")]
            if streak := self._wrong_streak(kept):
                return [self._failure(name, got, told[streak], kept[streak], " in a row")]
        return []

    def _telling(self, results: Mapping[str, Array]) -> dict[str, Array]:
        return {
            name: results[name]
            for name, outcomes in self._outcomes.items()
            if name in results and results[name].shape == outcomes.kept.shape
        }

    def _sides(self, name: str, got: Array) -> Array:
        """By element of the mask: how most of the elements that it covers vote."""
        votes = self._outcomes[name].votes(got)
        shape = (1,) * (votes.ndim - len(self._shape)) + self._shape
        shared = tuple(axis for axis, size in enumerate(shape) if size == 1)
        return np.asarray(np.sign(votes.sum(shared))).reshape(self._shape)

    def _is_wrong_share(self, kept: Array) -> bool:
        """By Chernoff's bound."""
        share = float(kept.mean()) if kept.size else self._chance
        chance = np.clip(share, self._chance - _CHANCE_SLACK, self._chance + _CHANCE_SLACK)
        pairs = (share, chance), (1 - share, 1 - chance)
        surprise = sum(seen * log(seen / due) for seen, due in pairs if seen)
        return bool(kept.size * surprise > -log(_RAREST))

    def _wrong_streak(self, kept: Array) -> slice | None:
        """Such as a tail that a kernel left at zero, which hardly changes the share."""
        edges = np.flatnonzero(np.diff(kept * 1, prepend=-1, append=-1))
        starts, lengths = edges[:-1], np.diff(edges)
        chances = np.where(kept[starts], self._chance, 1 - self._chance) + _CHANCE_SLACK
        for at in np.flatnonzero(kept.size * chances**lengths < _RAREST):
            return slice(starts[at], starts[at] + lengths[at])
        return None

    def _failure(self, name: str, got: Array, places: Array, kept: Array, how: str) -> Failure:
        """`places` are in the flattened mask."""
        chance, outcomes = self._chance, self._outcomes[name]
        message = (
            f"of {kept.size:,} draws{how}, {int(kept.sum()):,} were kept, "
            f"though each is kept with probability {chance:g}"
        )
        # For the script: each element's mean size, and half as much as it leans from that.
        allowance = abs(kept.mean() - chance) / 2
        owners = np.arange(np.prod(self._shape, dtype=int)).reshape(self._shape)
        low, high = np.abs(outcomes.dropped.value), np.abs(outcomes.kept.value)
        usable = np.isin(owners, places) & (outcomes.votes(got) != 0) & (low != high)
        indices = np.argwhere(usable)
        elements = []
        for row in indices[:: len(indices) // _ELEMENTS_KEPT + 1]:
            at = tuple(map(int, row))
            gap = float(high[at] - low[at])
            answer = float(low[at]) + chance * gap, float(allowance * gap)
            elements.append(WrongElement(at, float(got[at]), (answer,)))
        return Failure("biased", name, message, tuple(elements))
