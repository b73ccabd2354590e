"""Asking whether a case fails in one particular way, even if only now and then."""

import math
from collections.abc import Callable

from gradfuzz.engine.bench import CHEAP_ELEMENTS, Bench
from gradfuzz.engine.bugs import Hit
from gradfuzz.engine.sample import Sample
from gradfuzz.engine.verdict import Verdict
from gradfuzz.model.case import Case
from gradfuzz.model.failure import FATAL, FLAKY_TRIES, NUMERIC
from gradfuzz.model.giant import is_slow
from gradfuzz.strategies.calls import InvalidCallError

# Runs of a case: after it first fails again, to learn whether it is flaky; and for each question
# about a flaky one. The second of each pair is for a case or a restart that is slow.
_REPEATS, _FLAKY_REPEATS, _CONFIRMATIONS = (4, 1), (12, 3), (FLAKY_TRIES, 6)
_CONFIRMATIONS_OF_A_GIANT = 2
# A fault is called fixed once it would have escaped less than one time in this many.
_ESCAPE_ODDS = 3000
MOST_TRIES = 200


class Reproducer:
    def __init__(self, bench: Bench, seen: Hit) -> None:
        self._bench, self._workers, self._seen = bench, bench.shared.judge.workers, seen
        self._costly = seen.spoilt or seen.failure.kind in FATAL
        # How many passes it takes to call the failure fixed.
        self.tries = 1
        # Failures to treat as passes, because another finding accounts for them.
        self.spoken_for: Callable[[Hit], bool] = lambda hit: False

    @property
    def flaky(self) -> bool:
        return self.tries > 1

    def confirm(self, subject: Sample | Case, *, patiently: bool = False) -> Hit | None:
        """Runs it in a fresh worker, a few times over to learn whether it is flaky."""
        # A warning is not worth a card's restart.
        if self._workers.restarts_are_cheap or not self._bench.shared.is_warning(
            self._seen.failure
        ):
            self._workers.refresh()
        slow = self._is_slow(subject)
        # Memory that runs out only after more calls is a leak, which is traced in another way.
        attempts = 1 if self._seen.out_of_memory else _CONFIRMATIONS[slow]
        giant = is_slow(subject.case if isinstance(subject, Sample) else subject)
        attempts = min(attempts, _CONFIRMATIONS_OF_A_GIANT) if giant else attempts
        for attempt in range(1, attempts + 1):
            if hit := self._once(subject, patiently=patiently)[0]:
                repeats = 0 if patiently or giant or (slow and self._costly) else _REPEATS[slow]
                failed = 1 + sum(bool(self._once(subject)[0]) for _ in range(repeats))
                self._note_rate(failed / (attempt + repeats))
                return hit
        return None

    def hit(self, sample: Sample) -> Hit | None:
        try:
            hit = self._try(sample)[0]
        except InvalidCallError:
            return None
        return None if hit and self.spoken_for(hit) else hit

    def passes(self, sample: Sample, *, made_up: bool = False) -> bool | None:
        """Whether the failure goes away. None where the case cannot tell."""
        try:
            hit, verdict = self._try(sample, made_up=made_up)
        except InvalidCallError:
            return None
        ours = self._seen.failure
        # A wrong value that turns merely imprecise has not gone away.
        wrong = {failure.result for failure in verdict.failures if failure.kind in NUMERIC}
        if hit is not None or (ours.kind in NUMERIC and ours.result in wrong):
            return False
        blocked = any(failure.kind in ("error", *FATAL) for failure in verdict.failures)
        blocked |= verdict.case.property_name != sample.property_name
        # Nor has one whose result has merely become all zeros.
        hidden = ours.kind in NUMERIC and made_up and not verdict.informative
        return None if blocked or hidden or verdict.excuse or verdict.reply.downgraded else True

    def _is_slow(self, subject: Sample | Case) -> bool:
        case = subject.case if isinstance(subject, Sample) else subject
        restarts_slowly = self._costly and not self._workers.restarts_are_cheap
        return case.elements > CHEAP_ELEMENTS or restarts_slowly

    def _note_rate(self, rate: float) -> None:
        if rate < 1:
            needed = math.ceil(math.log(_ESCAPE_ODDS) / -math.log1p(-rate))
            self.tries = min(max(self.tries, FLAKY_TRIES, needed), MOST_TRIES)

    def _try(self, sample: Sample, *, made_up: bool = False) -> tuple[Hit | None, Verdict]:
        if not (sample.call.op.base_formats or self._bench.sampler.support.allows(sample.case)):
            raise InvalidCallError("the op takes no base formats")
        is_warning = self._bench.shared.is_warning(self._seen.failure)
        if (
            is_warning
            and self._workers.pace.is_slow
            and self._workers.pace.may_compile(sample.case)
        ):
            raise InvalidCallError("a warning is not worth a slow compilation")
        for repeat in range(_FLAKY_REPEATS[self._is_slow(sample)] if self.flaky else 1):
            hit, verdict = self._once(sample, made_up=made_up, is_repeat=repeat > 0)
            if hit:
                break
        return hit, verdict

    def _once(
        self,
        subject: Sample | Case,
        *,
        patiently: bool = False,
        made_up: bool = False,
        is_repeat: bool = False,
    ) -> tuple[Hit | None, Verdict]:
        case, ours = subject.case if isinstance(subject, Sample) else subject, self._seen.failure
        if case.companions and self._workers.restarts_are_cheap and not is_repeat:
            # The failure is a matter of what ran before, so nothing else may have.
            self._workers.refresh()
        timeout = self._bench.short_timeout if ours.kind == "hang" and not patiently else None
        checked = self._bench.check(
            subject, timeout=timeout, made_up=made_up, even_if_avoided=subject is self._seen.case
        )
        alike = (h for h in checked.hits if h.failure.signature == ours.signature)
        return next(
            (hit for hit in alike if hit.case.property_name == case.property_name), None
        ), checked.verdict
