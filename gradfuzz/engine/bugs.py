"""One op's distinct bugs: several come out of a run, and each comes out once."""

import contextlib
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from gradfuzz.engine.bench import Bench
from gradfuzz.engine.reproducer import DeadlineError, Hit, Reproducer
from gradfuzz.engine.sample import Sample
from gradfuzz.engine.sampler import Sampler
from gradfuzz.engine.shrinker import Shrinker
from gradfuzz.engine.triage import Needs, Triage, with_plain_values, with_tame_values
from gradfuzz.model import formats
from gradfuzz.model.case import OUTPUT, Case
from gradfuzz.model.errors import TargetError
from gradfuzz.model.failure import FATAL, NUMERIC, Failure

# Needs that mark out a kernel's code path. The others may be accidents of the minimal case.
_FIRM = frozenset({"dtypes", "mixed_dtypes", "formats", "strides"})
# How often a repeat is examined in vain before repeats are taken at face value.
_PATIENCE = 6
_SAME_SIZE_FACTOR = 4


@dataclass
class Bug:
    # As it was first met, and at its smallest.
    first: Hit
    hit: Hit
    needs: Needs = field(default_factory=Needs)
    flaky: bool = False
    confirmed: bool = False
    shrunk: bool = False
    # Other results that go wrong in the minimal case.
    also: set[str] = field(default_factory=set)
    hits: int = 1
    false_leads: int = 0
    after_cases: int = 0
    after_seconds: float = 0.0

    @property
    def is_near_miss(self) -> bool:
        """Whether it is lost precision, whose every instance has needs and a size of its own."""
        return self.needs.particular_values and any(
            abs(element.observed - value) < 100 * bound
            for element in self.hit.failure.elements[:1]
            for value, bound in element.expected
        )

    def looks_like(self, failure: Failure) -> bool:
        ours = self.hit.failure
        if ours.kind in NUMERIC and failure.kind in (ours.kind, "imprecise"):
            # A gradient that is wrong beside a right output is not the forward pass's doing.
            return failure.result in (ours.result, *(self.also if ours.result != OUTPUT else ()))
        return failure.signature == ours.signature


class Bugs:
    def __init__(self, bench: Bench, sampler: Sampler) -> None:
        self._bench, self._sampler = bench, sampler
        self.found: list[Bug] = []
        # Failures that were the doing of a device gone bad, with no case to blame.
        self.unattributed = 0

    def expected(self, case: Case) -> list[Bug]:
        """The costly bugs that `case` would run into again."""
        costly = [
            bug
            for bug in self.found
            if bug.hit.failure.kind in FATAL or bug.hit.verdict.reply.faulted
        ]
        return [bug for bug in costly if not self._unmet(bug, case)]

    def consider(
        self, hit: Hit, suspects: Iterable[Sample], deadline: float, *, poisoned: bool
    ) -> None:
        """`suspects` are the cases that ran just before, the latest first."""
        failure = hit.failure
        if failure.kind in NUMERIC and failure.result != OUTPUT:
            others = self._bench.excuses.unexcused(hit.verdict)
            # A wrong output is reason enough for wrong gradients, unless it is only a near miss.
            if any(f.result == OUTPUT and f.kind in (failure.kind, "wrong-value") for f in others):
                return
        alike = [bug for bug in self.found if bug.looks_like(failure)]
        match = next((bug for bug in alike if not self._unmet(bug, hit.sample.case)), None)
        if match is not None:
            match.hits += 1
            if not (lead := self._sign_of_another_bug(match, hit)):
                return
            hit = lead
        elif sum(bug.false_leads for bug in alike) > 3 * _PATIENCE:
            alike[0].hits += 1
            return
        self._investigate(hit, suspects, deadline, poisoned=poisoned)

    def _unmet(self, bug: Bug, case: Case) -> set[str]:
        return set(bug.needs.condition.unmet(case, self._bench.judge.arrays))

    def _sign_of_another_bug(self, bug: Bug, hit: Hit) -> Hit | None:
        """A repeat that needs more than `bug` does, or survives its cure, is not a repeat."""
        if not bug.shrunk:
            # Little is known of it yet, so a promising repeat gets a turn of its own.
            smaller = 2 * hit.sample.case.elements <= bug.hit.sample.case.elements
            return hit if (smaller or not bug.confirmed) and bug.false_leads < 2 else None
        due = bug.hits <= 40 or bug.hits % 8 == 0
        costly = hit.failure.kind in FATAL or bug.flaky or hit.sample.case.elements > 2**18
        if costly or not due or bug.false_leads >= _PATIENCE:
            return None
        reproducer, needs = Reproducer(self._bench, hit.failure), bug.needs.condition
        if bug.needs.particular_values and (lead := reproducer.hit(with_plain_values(hit.sample))):
            return lead
        stripped = hit.sample
        if needs.formats is None:
            stripped = stripped.changing(format=formats.NO_CAST)
        if needs.strides is None:
            stripped = stripped.changing(strides=())
        if not (needs.non_finite or needs.min_magnitude or bug.is_near_miss):
            stripped = with_tame_values(stripped)
        if needs.dtypes is None and not needs.mixed_dtypes:
            stripped = stripped.in_dtype(bug.hit.sample.case.dtype)
        return hit if stripped.case != hit.sample.case and reproducer.passes(stripped) else None

    def _investigate(
        self, first: Hit, suspects: Iterable[Sample], deadline: float, *, poisoned: bool
    ) -> None:
        reproducer = Reproducer(self._bench, first.failure)
        bug = Bug(first, first)
        try:
            confirmed = reproducer.confirm(first.sample)
            if confirmed is None and (poisoned or first.failure.kind in (*FATAL, "error")):
                confirmed = next(filter(None, map(reproducer.confirm, suspects)), None)
        except TargetError:
            # The device did not come back, and this case was the last thing it ran.
            bug.needs.add("not confirmed: the target did not come back")
            self._add(bug)
            raise
        if confirmed is None and poisoned:
            self.unattributed += 1
            return
        if confirmed is None:
            bug.flaky = True
            bug.needs.add("seen once; did not recur in a fresh worker")
            self._add(bug)
            return
        # The first sighting is kept where it can be: a hang's had the whole timeout.
        bug.first = bug.hit = first if confirmed.sample is first.sample else confirmed
        bug.confirmed = True
        try:
            self._minimise(bug, reproducer, deadline)
        finally:
            self._add(bug)

    def _minimise(self, bug: Bug, reproducer: Reproducer, deadline: float) -> None:
        case = bug.hit.sample.case
        rivals = [b for b in self.found if b.looks_like(bug.hit.failure) and self._differs(b, case)]
        reproducer.spoken_for = lambda other: any(not self._unmet(b, other) for b in rivals)
        # The last fifth of the time is for the experiments.
        reproducer.deadline = deadline - (deadline - time.monotonic()) / 5
        shrinker = Shrinker(self._sampler, reproducer, bug.hit)
        try:
            with contextlib.suppress(DeadlineError):
                shrinker.shrink()
                bug.shrunk = True
        finally:
            bug.hit, bug.flaky = shrinker.best, reproducer.flaky
        if bug.hit is not bug.first:
            # Shrinking waits only briefly for a hang, so its result gets the whole timeout once.
            patiently = bug.hit.failure.kind == "hang" and time.monotonic() < deadline
            again = reproducer.confirm(bug.hit.sample, patiently=patiently)
            bug.hit, bug.shrunk = again or bug.first, bug.shrunk and again is not None
        bug.flaky = reproducer.flaky
        reproducer.deadline = max(deadline, time.monotonic() + 1)
        triage = Triage(bug.hit, reproducer, self._sampler.support)
        bug.needs = triage.needs
        with contextlib.suppress(DeadlineError):
            triage.run(self._bench.judge, self._sampler.alternatives())
        if bug.hit.failure.kind in NUMERIC:
            verdict = self._bench.check(bug.hit.sample.changing(requires_grad=True).case)
            bug.also = {f.result for f in verdict.failures if f.kind in NUMERIC} - {OUTPUT}
            self._bench.recover(verdict)

    def _differs(self, bug: Bug, case: Case) -> bool:
        """Whether the experiments on `bug` rule out that it is what fails in `case`."""
        cures = bug.needs.condition.except_options or {}
        switches = [n for n in cures if isinstance(case.options.get(n), bool | str)]
        return bool(self._firmly_unmet(bug, case)) or any(
            case.options[n] in cures[n] for n in switches
        )

    def _firmly_unmet(self, bug: Bug, case: Case) -> set[str]:
        unmet = self._unmet(bug, case) & _FIRM
        # Which kinds of stride show a bug depends on the shape; whose strides do, does not.
        if any(operand.strides for operand in case.operands if operand.name in bug.needs.strided):
            unmet.discard("strides")
        return unmet

    def _add(self, new: Bug) -> None:
        for old in self.found:
            if not self._same_bug(old, new):
                continue
            graver = (new.hit.failure.kind, old.hit.failure.kind) == NUMERIC
            smaller = new.hit.sample.case.elements < old.hit.sample.case.elements
            same_kind = new.hit.failure.kind == old.hit.failure.kind
            if graver or (
                same_kind and (smaller or (new.shrunk, new.confirmed) > (old.shrunk, old.confirmed))
            ):
                old.hit, old.needs, old.shrunk, old.also = new.hit, new.needs, new.shrunk, new.also
                old.confirmed, old.flaky = new.confirmed, new.flaky
            for case in (new.first.sample.case, new.hit.sample.case):
                old.needs.condition = old.needs.condition.widened(case, self._bench.judge.arrays)
            old.hits, old.false_leads = old.hits + 1, old.false_leads + 1
            return
        self.found.append(new)

    def _same_bug(self, old: Bug, new: Bug) -> bool:
        if not (old.looks_like(new.hit.failure) or new.looks_like(old.hit.failure)):
            return False
        # The new one's own experiments must account for the old case.
        firm = self._firmly_unmet(new, old.hit.sample.case)
        unmet = firm | (self._unmet(new, old.hit.sample.case) - _FIRM - {"min_elements"})
        particular = old.needs.particular_values and new.needs.particular_values
        if particular and old.needs.condition.non_finite != new.needs.condition.non_finite:
            return False
        faint = any(b.is_near_miss and b.hit.failure.kind == "imprecise" for b in (old, new))
        if faint or (old.is_near_miss and new.is_near_miss):
            return not firm - {"dtypes"}
        small, large = sorted(max(bug.hit.sample.case.elements, 1) for bug in (old, new))
        if (particular or (old.shrunk and new.shrunk)) and large > _SAME_SIZE_FACTOR * small:
            return False
        if new.needs.particular_values:
            # Values that trip one 16-bit dtype need not trip the other.
            if "float32" not in (old.hit.sample.case.dtype, new.hit.sample.case.dtype):
                unmet.discard("dtypes")
            unmet |= self._unmet(old, new.hit.sample.case) & {"non_finite", "min_magnitude"}
        return not unmet
