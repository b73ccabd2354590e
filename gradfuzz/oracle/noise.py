"""Random fills, such as those that give a model its first weights.

Each element is bounded by where its distribution can reach. That would let zeros pass, so the
elements must also be spread as the distribution says.
"""

from collections.abc import Callable
from math import log, sqrt
from typing import Any, NamedTuple

import numpy as np

from gradfuzz.model.case import OUTPUT
from gradfuzz.model.dtypes import FLOAT_INFO, Array, dtype_name
from gradfuzz.model.failure import Failure, WrongElement
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.oracle import branches
from gradfuzz.oracle.approx import Approx
from gradfuzz.oracle.contents import held

# A fill is ruled out if a sound generator gives its like less often than this.
_RAREST = 1e-12
# One of 2**36 normal numbers lies further out than this less often than that.
_MOST_DEVIATIONS = 10.0
# A kernel may start from uniform numbers of 8 bits, which moves any share by less than this.
_SHARE_SLACK = 2.0**-6
# Scaling and shifting round a few times, by this many roundoffs of the larger term in all.
_ROUNDINGS = 4
_ELEMENTS_KEPT = 1024
_STEPS = 4001


class Noise(NamedTuple):
    """Numbers of a standard distribution, times `scale`, plus `centre`."""

    centre: float
    scale: float
    # The share of standard numbers that lie below each of those given.
    share_below: Callable[[Array], Array]
    dtype: str

    def ruled_out(self, got: Array) -> list[Failure]:
        values = np.asarray(got, float).ravel()
        # A value that is not finite is out of its bound already.
        if not (values.size and self.scale > 0 and np.isfinite(values).all()):
            return []
        least, most = self._shares_around(values)
        places = np.arange(values.size)
        if streak := _wrong_streak(values, most - least):
            message = f"{places[streak].size:,} draws in a row are equal"
            return [self._failure(message, got, places[streak])]
        if distance := _wrong_spread(least, most):
            message = f"of {values.size:,} draws, {distance:.0%} are not where they should be"
            return [self._failure(message, got, places)]
        return []

    def _shares_around(self, values: Array) -> tuple[Array, Array]:
        """The least and the largest share of the distribution that lies below each value."""
        info = FLOAT_INFO[self.dtype]
        reach = _ROUNDINGS * info.roundoff * (np.abs(values) + abs(self.centre)) + info.underflow
        least = self.share_below((values - reach - self.centre) / self.scale)
        most = self.share_below((values + reach - self.centre) / self.scale)
        return least - _SHARE_SLACK, most + _SHARE_SLACK

    def _failure(self, message: str, got: Array, places: Array) -> Failure:
        """For the script: the elements' mean size, and half as much as they lean from that."""
        places = places[:: places.size // _ELEMENTS_KEPT + 1]
        values = np.asarray(got, float).ravel()[places]
        size = self._mean_size()
        answer = size, abs(float(np.abs(values).mean()) - size) / 2
        elements = (
            WrongElement(tuple(map(int, np.unravel_index(place, got.shape))), value, (answer,))
            for place, value in zip(places, values.tolist(), strict=True)
        )
        return Failure("biased", OUTPUT, message, tuple(elements))

    def _mean_size(self) -> float:
        edges = np.linspace(-_MOST_DEVIATIONS, _MOST_DEVIATIONS, _STEPS)
        middles = self.centre + self.scale * (edges[1:] + edges[:-1]) / 2
        return float(np.abs(middles) @ np.diff(self.share_below(edges)))


def _wrong_streak(values: Array, chances: Array) -> slice | None:
    """Such as a tail that a kernel left unfilled. `chances` are those of drawing each value."""
    edges = np.flatnonzero(np.diff(values, prepend=np.nan, append=np.nan))
    starts, lengths = edges[:-1], np.diff(edges)
    for at in np.flatnonzero(values.size * chances[starts] ** (lengths - 1) < _RAREST):
        return slice(starts[at], starts[at] + lengths[at])
    return None


def _wrong_spread(least: Array, most: Array) -> float | None:
    """The share that is misplaced, if Dvoretzky, Kiefer and Wolfowitz's inequality rules it out."""
    count = least.size
    ranks = np.arange(count) / count
    distance = max((np.sort(least) - ranks).max(), (ranks + 1 / count - np.sort(most)).max())
    return float(distance) if distance > sqrt(log(2 / _RAREST) / (2 * count)) else None


def uniform_(input: Tensor, from_: float = 0.0, to: float = 1.0) -> Tensor:
    def share_below(standard: Array) -> Array:
        return np.asarray((standard.clip(-1, 1) + 1) / 2)

    noise = Noise((from_ + to) / 2, (to - from_) / 2, share_below, dtype_name(input.dtype))
    return _filled(input, noise, reach=1.0)


def normal_(input: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    def share_below(standard: Array) -> Array:
        return np.asarray(torch.special.ndtr(torch.from_numpy(standard)))

    noise = Noise(mean, std, share_below, dtype_name(input.dtype))
    return _filled(input, noise, reach=_MOST_DEVIATIONS)


def rand_like(input: Tensor, **options: Any) -> Tensor:
    return uniform_(torch.zeros_like(input, **options))


def randn_like(input: Tensor, **options: Any) -> Tensor:
    return normal_(torch.zeros_like(input, **options))


def _filled(input: Any, noise: Noise, *, reach: float) -> Tensor:
    """`reach` is the size of the largest standard number."""
    branches.current.get().noise = noise
    # Autograd learns from this that the old values are gone.
    filled: Tensor = input.zero_()
    half_range = reach * noise.scale
    rounding = _ROUNDINGS * FLOAT_INFO[noise.dtype].roundoff * (abs(noise.centre) + half_range)
    centres = np.full(input.shape, noise.centre, np.float64)
    anywhere = Approx(centres, np.full(input.shape, half_range + rounding))
    input.contents.write(held(anywhere, input.dtype))
    return filled
