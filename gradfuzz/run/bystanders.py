"""On a shared card, telling a case's own failure from one that another process caused.

A case is cleared only on evidence: it does not fail so with the card to itself, and another process
answers for what happened. Whatever cuts this short leaves the failure as it was seen.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from gradfuzz.engine.check import Checker
from gradfuzz.engine.purposes import EVIDENCE, RETRY
from gradfuzz.engine.verdict import Verdict
from gradfuzz.engine.workers import Card
from gradfuzz.model.case import CHEAP_ELEMENTS, LARGE, Case
from gradfuzz.model.errors import TargetError
from gradfuzz.model.failure import FATAL, FLAKY_TRIES
from gradfuzz.run.card_locks import CardLocks
from gradfuzz.store.update import Update
from gradfuzz.targets.messages import Reply

# Another process can kill, stall or starve a case. It cannot write to its tensors.
_STOPPING = {*FATAL, "error"}
_CLEARED = "Some cases failed beside another worker on their card, and passed when run alone."
_FULL = (
    "{card} ran out of memory under {sharers} workers, and no op could be named for it: "
    "use fewer workers, or one per card to trace a leak"
)


class SharedCard(Card):
    def __init__(self, locks: CardLocks, checker: Checker, emit: Callable[[Update], None]) -> None:
        self.sharers = locks.sharers
        self._locks = locks
        self._checker = checker
        self._workers = checker.workers
        self._clock = checker.workers.clock
        self._emit = emit
        # Places in the log of incidents: before the latest request, and the latest that went well.
        self._bookmark = 0
        self._last_known_good = 0
        # One check may run others, to look for an excuse.
        self._checks_under_way = 0

    def enter(self) -> None:
        self._locks.enter(self._workers.vacate_card)
        self._bookmark = self._locks.bookmark

    def note(self, case: Case, reply: Reply) -> None:
        if case.elements > LARGE:
            self._locks.announce("memory")
        if not reply.failures:
            self._last_known_good = self._bookmark
            return
        if any(failure.kind == "crash" for failure in reply.failures):
            self._locks.announce("crash")
        self._locks.doubt()

    @contextmanager
    def during_a_check(self) -> Iterator[None]:
        self._checks_under_way += 1
        try:
            yield
        finally:
            self._checks_under_way -= 1
            if not self._checks_under_way:
                self._locks.settle()

    def alone(self) -> AbstractContextManager[None]:
        return self._locks.alone(self._workers.vacate_card)

    def weigh(self, verdict: Verdict) -> bool:
        if not self._may_be_to_blame(verdict):
            self._own_up(verdict)
            return False
        bookmark = self._last_known_good
        with self.alone():
            fails_alone = self._fails_alone(verdict)
        if fails_alone:
            return False
        incidents = self._locks.incidents_since(bookmark)
        if incidents & _possible_causes(verdict):
            self._emit(Update(notes=[_CLEARED]))
            return True
        if verdict.out_of_memory:
            # Another process may leak, and has now lost the evidence. That must not end in green.
            text = _FULL.format(card=self._workers.info.name, sharers=self.sharers)
            self._emit(Update.of_error(TargetError(text)))
            return True
        return False

    def leave(self) -> None:
        self._workers.close()
        self._locks.close()

    def _may_be_to_blame(self, verdict: Verdict) -> bool:
        kinds = {failure.kind for failure in verdict.unexcused}
        if self._locks.is_alone or not kinds or not kinds <= _STOPPING:
            return False
        findings = self._checker.findings
        return not any(findings.accounting_for(verdict, failure) for failure in verdict.unexcused)

    def _fails_alone(self, verdict: Verdict) -> bool:
        """A run that fails alone is recorded like any other, even if it fails in another way."""
        case = verdict.case
        signatures = {failure.signature for failure in verdict.unexcused}
        earlier = list(verdict.history.cases)
        for _ in range(FLAKY_TRIES if case.elements <= CHEAP_ELEMENTS else 1):
            again = self._checker.check(case, RETRY, draft=verdict.draft)
            if any(failure.signature in signatures for failure in again.unexcused):
                return True
            if again.unexcused:
                break
        if verdict.out_of_memory and self._fills_the_card(earlier):
            self._own_up(verdict)
            return True
        return False

    def _fills_the_card(self, earlier: list[Case]) -> bool:
        """The other processes run the same ops, so each will have leaked about as much."""
        for case in earlier * self.sharers:
            if self._clock.remaining < 0:
                # It is undecided, so the failure stands.
                return True
            if self._checker.check(case, EVIDENCE).out_of_memory:
                return True
        return False

    def _own_up(self, verdict: Verdict) -> None:
        """Tells the others of a failure that is this case's own, in case it has harmed them."""
        if verdict.out_of_memory:
            self._locks.announce("memory")
        elif verdict.reply.faulted or verdict.is_fatal:
            self._locks.announce("fault")


def _possible_causes(verdict: Verdict) -> set[str]:
    """Two crashes that neither recur alone must not each excuse the other."""
    if verdict.is_fatal:
        return {"fault"}
    return {"fault", "crash", "memory"} if verdict.out_of_memory else {"fault", "crash"}
