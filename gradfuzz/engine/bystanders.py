"""On a shared card, telling a case's own failure from one that a neighbour caused.

A case is cleared only on evidence: it passes with the card to itself, and a neighbour answers for
what happened. Whatever cuts this short leaves the failure as it was seen.
"""

from collections.abc import Callable, Sequence

from gradfuzz.engine.clock import Clock
from gradfuzz.engine.device import Judge
from gradfuzz.engine.shared_card import SharedCard
from gradfuzz.engine.verdict import Verdict
from gradfuzz.model.case import Case
from gradfuzz.model.errors import TargetError
from gradfuzz.model.failure import FATAL
from gradfuzz.store.update import Update

_STOPPING = {*FATAL, "error"}
_CLEARED = "Some cases failed beside another worker on their card, and passed when run alone."
_FULL = (
    "{card} ran out of memory under {sharers} workers, and no op could be named for it: "
    "use fewer workers, or one per card to trace a leak"
)


class Bystanders:
    def __init__(
        self, card: SharedCard, judge: Judge, clock: Clock, emit: Callable[[Update], None]
    ) -> None:
        self.card, self._judge, self._clock, self._emit = card, judge, clock, emit

    def own_up(self, verdict: Verdict) -> None:
        """For a failure that is this case's own, in case it has harmed a neighbour."""
        if verdict.out_of_memory:
            self.card.announce("memory")
        elif verdict.reply.faulted or _is_fatal(verdict):
            self.card.announce("fault")

    def may_be_one(self, verdict: Verdict) -> bool:
        """A neighbour can kill, stall or starve a case. It cannot write to its tensors."""
        kinds = {failure.kind for failure in verdict.unexcused}
        return bool(kinds) and kinds <= _STOPPING and not self.card.is_alone

    def weigh(
        self, verdict: Verdict, history: Sequence[Case], tries: int, rerun: Callable[[], Verdict]
    ) -> Verdict:
        """The verdict that counts: the first, or that of a run alone."""
        workers = self._judge.workers
        bookmark = workers.last_known_good
        with self._clock.patiently(), workers.alone():
            for _ in range(tries):
                if _was_stopped(again := rerun()):
                    self.own_up(again)
                    return again
            if verdict.out_of_memory and self._fills_the_card(history):
                self.own_up(verdict)
                return verdict
        with self._clock.patiently():
            incidents = self.card.incidents_since(bookmark)
        if incidents & _possible_causes(verdict):
            self._emit(Update(notes=[_CLEARED]))
        elif verdict.out_of_memory:
            # A neighbour may leak, and has now lost the evidence. That must not end in green.
            text = _FULL.format(card=workers.info.name, sharers=self.card.sharers)
            self._emit(Update.of_error(TargetError(text)))
        else:
            return verdict
        return again

    def _fills_the_card(self, history: Sequence[Case]) -> bool:
        """The neighbours run the same ops, so each will have leaked about as much."""
        for case in (*history,) * self.card.sharers:
            if self._clock.remaining < 0:
                # Undecided, so the failure stands.
                return True
            if self._judge.check(case).out_of_memory:
                return True
        return False


def _was_stopped(verdict: Verdict) -> bool:
    return any(failure.kind in _STOPPING for failure in verdict.unexcused)


def _is_fatal(verdict: Verdict) -> bool:
    return any(failure.kind in FATAL for failure in verdict.failures)


def _possible_causes(verdict: Verdict) -> set[str]:
    """Two crashes that neither recur alone must not each excuse the other."""
    if _is_fatal(verdict):
        return {"fault"}
    return {"fault", "crash", "memory"} if verdict.out_of_memory else {"fault", "crash"}
