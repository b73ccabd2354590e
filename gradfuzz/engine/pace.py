"""Giving compilations a bounded share of a timed run.

On a card the aclop route compiles kernels, and each takes as long as hundreds of cases.
"""

import math

from gradfuzz.engine.schedule import Clock
from gradfuzz.model.case import CHEAP_ELEMENTS, Case
from gradfuzz.targets.messages import Reply
from gradfuzz.targets.spec import TargetInfo

# Compiling gets this part of the whole run. The rest always goes to cases that are ready to run.
COMPILING_SHARE = 0.45
_PART_FOR_STORED_CASES = 0.7
# A cheap case that takes longer than this was being compiled.
_SLOW_SECONDS = 0.15
# The kernels of a composite loss with all its options, forward and backward, and of their casts.
_MOST_KERNELS = 40


class Pace:
    def __init__(self, clock: Clock, info: TargetInfo) -> None:
        self._clock = clock
        self._info = info
        self._spent = 0.0
        self._slowest = 0.0
        self._seconds = math.inf
        # The time that was left, and the time spent compiling, when the search began.
        self._search_began: tuple[float, float] | None = None

    def start(self, seconds: float) -> None:
        self._seconds = seconds

    @property
    def compiles_slowly(self) -> bool:
        """Whether compiling takes a real part of the run."""
        return self._spent > self._seconds * COMPILING_SHARE / 4

    def may_compile(self, case: Case) -> bool:
        info = self._info
        everything = info.jit or info.kind == "inductor" or case.op in info.always_aclop
        return everything or bool(case.private_formats)

    def was_compiled(self, case: Case, seconds: float) -> bool:
        small = case.elements <= CHEAP_ELEMENTS
        return small and seconds > _SLOW_SECONDS and self.may_compile(case)

    def note_restart(self, case: Case, seconds: float) -> None:
        """Where kernels are compiled, a refusal costs a fresh worker, which takes as long."""
        if self.may_compile(case):
            self._spent += seconds

    def note(self, case: Case, reply: Reply) -> None:
        hung = any(failure.kind == "hang" for failure in reply.failures)
        if not hung and self.was_compiled(case, reply.seconds):
            self._spent += reply.seconds
            self._slowest = max(self._slowest, reply.seconds)

    def allowance(self, case: Case) -> float:
        """What a case may take beyond its timeout, so that compiling is not taken for a hang."""
        return self._longest if self.may_compile(case) else 0.0

    @property
    def _longest(self) -> float:
        return max(_MOST_KERNELS * self._info.compile_seconds, 2 * self._slowest)

    def allows_plain(self, part: float) -> bool:
        """Whether a plain case may compile, while that has taken less than `part` of its share."""
        return self._fits(self._slowest, part)

    def allows_stored(self, case: Case) -> bool:
        """A shipped case must not take what is left for generated ones."""
        return not self.may_compile(case) or self._fits(self._longest, _PART_FOR_STORED_CASES)

    def allows(self, case: Case) -> bool:
        """Spreads what is left of the share evenly over what is left of the run."""
        if self._seconds == math.inf or not self.may_compile(case):
            return True
        if self._search_began is None:
            self._search_began = self._clock.remaining, self._spent
        left_then, spent_then = self._search_began
        share_left = max(0, COMPILING_SHARE * self._seconds - spent_then)
        progress = 1 - self._clock.remaining / max(left_then, 1)
        is_within_share = self._spent <= spent_then + share_left * progress
        return is_within_share and self._fits(self._longest, 1)

    def _fits(self, seconds: float, part: float) -> bool:
        within_share = self._spent + seconds <= part * COMPILING_SHARE * self._seconds
        return within_share and seconds < self._clock.remaining
