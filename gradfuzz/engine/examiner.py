"""Examining a bug: confirming it, shrinking it and learning what it needs.

The bug is in the ledger already, so any step may be cut short. Each only improves the report.
"""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice

from gradfuzz.engine.bench import CHEAP_ELEMENTS, Bench
from gradfuzz.engine.bugs import Bug, Hit
from gradfuzz.engine.leaks import trace_leak
from gradfuzz.engine.like import sampler_for_shrinking
from gradfuzz.engine.reproducer import MOST_TRIES, Reproducer
from gradfuzz.engine.sample import Sample
from gradfuzz.engine.shrinker import Shrinker
from gradfuzz.engine.triage import Triage, with_plain_values, with_tame_values
from gradfuzz.model import formats
from gradfuzz.model.case import GRADIENTS, REPEATABLE, Case
from gradfuzz.model.failure import FATAL
from gradfuzz.model.giant import is_giant, is_slow
from gradfuzz.store.symptom import Symptom

# For one bug: without a deadline, and at most. With one, a part of the time left; a smaller part
# where restarts are slow, since other ops may have bugs too.
_SECONDS, _MOST_SECONDS = 180.0, 900.0
_PART, _PART_WITH_SLOW_RESTARTS, _PART_FOR_A_WARNING = 1 / 3, 1 / 7, 1 / 100
_SECONDS_FOR_A_WARNING = 5.0
_SHRINKING_PART = 0.75
# Bisecting a giant case takes about as long as this many runs of it, whatever the limits above.
_RUNS_OF_A_GIANT = 16
# How many earlier cases are tried as the cause of a failure that does not recur alone.
_SUSPECTS, _EARLIER_CALLS = 8, 3
# Repeats are spot-checked for being another bug: all at first, then a few, until that proves vain.
_ALL_REPEATS_UP_TO, _THEN_ONE_IN, _FALSE_LEADS = 40, 8, 6


class Examiner:
    def __init__(self, bench: Bench) -> None:
        self._bench, self._shared, self._bugs = bench, bench.shared, bench.shared.bugs
        self._workers = bench.shared.judge.workers
        self.recent: deque[Sample] = deque(maxlen=_SUSPECTS + 1)

    def catch_up(self, op: str, *, shrink: bool = True) -> None:
        while bug := next((bug for bug in self._bugs.of_op(op) if bug.pending), None):
            # Each try at such a bug could upset the neighbours on a shared card.
            is_harmful = bug.is_costly and bug.hit.failure.kind != "hang"
            try:
                with self._workers.alone() if is_harmful else nullcontext():
                    self._examine(bug, shrink=shrink)
            finally:
                self._bugs.settle(bug)

    def reconsider(self, bug: Bug, hit: Hit) -> None:
        """A repeat that needs more than `bug` does, or survives its cure, is not a repeat."""
        if not bug.pending and (lead := self._lead(bug, hit)):
            other = Bug(lead, lead, lead.symptom, hits=0)
            other.after_cases, other.after_seconds = self._bench.tally.progress
            self._bugs.open(other)

    def _seconds_for(self, bug: Bug) -> float:
        remaining, warning = self._shared.clock.remaining, self._shared.is_warning(bug.hit.failure)
        needed = (
            _RUNS_OF_A_GIANT * self._bench.giant_seconds if is_giant(bug.hit.case.elements) else 0
        )
        if remaining == math.inf:
            return _SECONDS_FOR_A_WARNING if warning else max(_SECONDS, needed)
        if warning:
            return min(remaining * _PART_FOR_A_WARNING, _SECONDS_FOR_A_WARNING)
        part = _PART if self._workers.restarts_are_cheap else _PART_WITH_SLOW_RESTARTS
        return min(remaining * part, max(_MOST_SECONDS, needed))

    def _examine(self, bug: Bug, *, shrink: bool) -> None:
        clock, seconds = self._shared.clock, self._seconds_for(bug)
        reproducer = self._confirm(bug, seconds)
        confirmed, sample = bug.hit, bug.hit.sample
        if reproducer is None or sample is None or not shrink:
            return
        # While it is examined, all that looks like it is put down to it.
        bug.symptom = confirmed.symptom.model_copy(update={"needs": None})
        ours = confirmed.symptom
        rivals = [b.symptom for b in self._bugs.found if b.looks_like(ours) and b is not bug]
        rivals = [rival for rival in rivals if rival.rules_out(ours)]
        reproducer.spoken_for = lambda hit: any(not r.unmet_by(hit.symptom) for r in rivals)
        sampler = sampler_for_shrinking(self._bench.sampler, sample)
        shrinker, shrunk = Shrinker(sampler, reproducer, confirmed), False
        # Shrinking waits only briefly for a hang, so its result needs the whole timeout once.
        hangs = confirmed.failure.kind == "hang"
        try:
            with clock.share(seconds * _SHRINKING_PART):
                shrinker.shrink()
                shrunk = True
        finally:
            if not hangs:
                self._bugs.refine(bug, shrinker.best, bug.symptom)
        best = shrinker.best
        worth_a_run = hangs or not (self._shared.is_warning(best.failure) or is_slow(best.case))
        if best.case != confirmed.case and worth_a_run:
            again = reproducer.confirm(best.sample or sample, patiently=hangs)
            best, shrunk = again or confirmed, shrunk and again is not None
        bug.tries = reproducer.tries
        self._bugs.refine(bug, best, best.symptom.model_copy(update={"shrunk": shrunk}))
        triage = Triage(best, reproducer, self._bench, shrunk=shrunk)
        try:
            with clock.share(max(seconds * (1 - _SHRINKING_PART), 1)):
                triage.run()
        finally:
            bug.symptom, bug.needs = triage.symptom, triage.phrases

    def _confirm(self, bug: Bug, seconds: float) -> Reproducer | None:
        first = bug.first
        # Until more is known, only many passes can say that it is gone.
        bug.tries = MOST_TRIES if first.case.elements <= CHEAP_ELEMENTS else 1
        reproducer = Reproducer(self._bench, first)
        with self._shared.clock.share(max(seconds, 2 * self._workers.timeout)):
            for suspect in self._suspects(bug):
                if hit := reproducer.confirm(suspect):
                    # The first sighting is kept where it can be: a hang's had the whole timeout.
                    hit = bug.hit if hit.case == first.case else hit
                    bug.confirmed, bug.tries = True, reproducer.tries
                    self._bugs.refine(bug, hit, bug.symptom if hit is bug.hit else None)
                    return reproducer
            bug.needs = ["seen once; did not recur in a fresh worker"]
            if first.out_of_memory:
                trace_leak(bug, self._bench)
        return None

    def _suspects(self, bug: Bug) -> Iterator[Sample | Case]:
        """The case itself and, if that does not fail again, what ran before it."""
        first, sample = bug.first, bug.first.sample
        unexplained = first.failure.kind in FATAL or first.out_of_memory or first.case.companions
        if first.case.property_name != GRADIENTS and unexplained:
            yield (
                replace(sample, property_name=GRADIENTS, extras={}) if sample else first.case.plain
            )
        yield sample or first.case
        if first.out_of_memory or self._shared.is_warning(first.failure) or sample is None:
            return
        if is_giant(first.case.elements):
            return
        if first.spoilt or first.failure.kind in (*FATAL, "error"):
            yield from (other for other in self.recent if other is not sample)
        # A cache that is keyed by too little serves this call what it made for an earlier one.
        shapes = [operand.shape for operand in first.case.inputs]
        earlier = [c for c in bug.history if c.op == first.case.op and c != first.case.plain]
        alike = [case for case in earlier if [o.shape for o in case.inputs] == shapes]
        for case in islice((*alike[:2], *reversed(earlier)), _EARLIER_CALLS):
            if case.options != first.case.options and case in alike:
                options = case.options
                neighbour = lambda ours, o=options: replace(ours, options=o)  # noqa: E731
                yield replace(sample, property_name=REPEATABLE, extras={"neighbour": neighbour})
            yield replace(sample, property_name=REPEATABLE, extras={"neighbour": case})

    def _lead(self, bug: Bug, hit: Hit) -> Hit | None:
        symptom, sample = bug.symptom, hit.sample
        slow = bug.is_costly and not self._workers.restarts_are_cheap
        if sample is None or slow or self._shared.is_warning(hit.failure):
            return None
        if not symptom.shrunk:
            # Little is known of it yet, so a promising repeat gets a turn of its own.
            promising = 2 * hit.case.elements <= bug.hit.case.elements or not bug.confirmed
            return hit if (promising or bug.hit.sample is None) and bug.false_leads < 2 else None
        due = bug.hits <= _ALL_REPEATS_UP_TO or bug.hits % _THEN_ONE_IN == 0
        costly = bug.is_costly or bug.tries > 1 or hit.case.elements > 4 * CHEAP_ELEMENTS
        if costly or not due or bug.false_leads >= _FALSE_LEADS:
            return None
        reproducer = Reproducer(self._bench, hit)
        if symptom.particular_values and (lead := reproducer.hit(with_plain_values(sample))):
            return lead
        stripped = _without_what_is_not_needed(sample, symptom)
        return hit if stripped.case != hit.case and reproducer.passes(stripped) else None


def _without_what_is_not_needed(sample: Sample, symptom: Symptom) -> Sample:
    needs = symptom.needs
    if needs is None:
        return sample
    if needs.formats is None:
        sample = sample.changing(format=formats.NO_CAST)
    if needs.strides is None:
        sample = sample.changing(strides=())
    if not (needs.non_finite or needs.min_magnitude or symptom.is_near_miss):
        sample = with_tame_values(sample)
    if needs.dtypes is None and not needs.mixed_dtypes:
        sample = sample.in_dtype(symptom.outline.dtype)
    return sample
