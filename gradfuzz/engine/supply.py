"""Where an op's next cases come from: a model's calls, the schedule of large ones, or chance."""

import math
from collections import deque
from itertools import cycle, islice

from gradfuzz.engine.clock import Clock
from gradfuzz.engine.like import sample_of
from gradfuzz.engine.neighbours import neighbours
from gradfuzz.engine.pace import Pace
from gradfuzz.engine.sample import Sample
from gradfuzz.engine.sampler import Sampler
from gradfuzz.model.case import Case
from gradfuzz.model.giant import GIANT_CASES, is_giant
from gradfuzz.store.summary import OpSummary
from gradfuzz.strategies.shapes import LARGE

# The first large case waits for a few small ones, which make cheaper findings.
_CASES_BEFORE_LARGE, _CASES_PER_LARGE = 24, 280
_LARGE_SHARE_OF_TIME = 0.2
# A large case may be refused or avoided, so an op that is owed one gets a few tries.
_TRIES_AT_A_LARGE_CASE = 3


class Supply:
    def __init__(
        self,
        sampler: Sampler,
        pace: Pace,
        clock: Clock,
        recorded: dict[str, Case],
        ours: dict[str, Case],
    ) -> None:
        """Of the `recorded` calls, `ours` come first and as they were. Neighbours follow."""
        self._sampler, self._pace, self._clock = sampler, pace, clock
        self._recorded = deque((name, sample_of(sampler, case)) for name, case in ours.items())
        streams = (neighbours(sample_of(sampler, case), sampler) for case in recorded.values())
        self._neighbours = (sample for each in cycle(streams) for sample in islice(each, 1))
        self.is_prescribed = bool(recorded)
        # The names of the recorded calls that have been run.
        self.settled: list[str] = []
        self._large_seconds = 0.0
        self._giant_neighbours = 0

    @property
    def is_surveyed(self) -> bool:
        """Whether plain cases go first. With a giant shape they would take all the time."""
        shapes = self._sampler.support.shapes
        return not self.is_prescribed and not any(is_giant(math.prod(shape)) for shape in shapes)

    def owes(self, summary: OpSummary, *, overdue: bool) -> bool:
        """Whether a case is due however short the turn: a recorded call, or a first large one."""
        if self.is_prescribed:
            return bool(self._recorded)
        lacks_large = self._sampler.has_large and summary.largest <= LARGE
        tries_left = self._sampler.large_turns < _TRIES_AT_A_LARGE_CASE
        return overdue and lacks_large and tries_left and not self._pace.is_slow

    def owed(self) -> list[Sample]:
        return [self._recorded[0][1]] if self._recorded else self._sampler.large()[:1]

    def next(self, progress: tuple[int, float], quota: float) -> list[Sample]:
        if self.is_prescribed:
            return self._neighbour()
        cases, seconds = progress
        first = min(_CASES_BEFORE_LARGE, quota / 2)
        due = cases > first + self._sampler.large_turns * _CASES_PER_LARGE
        affordable = (
            self._clock.end == math.inf or self._large_seconds <= _LARGE_SHARE_OF_TIME * seconds
        )
        large = self._sampler.large() if self._sampler.has_large and due and affordable else []
        return large or self._sampler.ordinary()

    def _neighbour(self) -> list[Sample]:
        """Only a timed run has room for more than a few giant ones. Drawn ones take the rest."""
        samples = list(islice(self._neighbours, 1))
        if self._clock.end < math.inf or not any(is_giant(s.case.elements) for s in samples):
            return samples
        self._giant_neighbours += 1
        return samples if self._giant_neighbours < GIANT_CASES else self._sampler.ordinary()

    def take(self, sample: Sample) -> bool:
        """Whether it is a recorded call, which must run as it is."""
        return bool(self._recorded) and sample is self._recorded[0][1]

    def note(self, sample: Sample, seconds: float) -> None:
        if self.take(sample):
            self.settled.append(self._recorded.popleft()[0])
        elif sample.case.elements > LARGE:
            self._large_seconds += seconds
