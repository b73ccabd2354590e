"""Searching one op until a count or a deadline. It can be resumed any number of times."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice

from gradfuzz.engine.bench import CHEAP_ELEMENTS, Bench, Shared
from gradfuzz.engine.examiner import Examiner
from gradfuzz.engine.references import MOST_AHEAD
from gradfuzz.engine.room import why_no_room
from gradfuzz.engine.rota import Rota
from gradfuzz.engine.sample import Sample
from gradfuzz.engine.sampler import Sampler
from gradfuzz.engine.supply import Supply
from gradfuzz.engine.tally import Tally
from gradfuzz.engine.verdict import Verdict
from gradfuzz.model import formats
from gradfuzz.model.case import GRADIENTS, Case
from gradfuzz.model.failure import FATAL
from gradfuzz.model.op import Op
from gradfuzz.model.property import Property
from gradfuzz.store.exit_status import is_unaccounted_for
from gradfuzz.store.summary import OpSummary
from gradfuzz.strategies.describing import describe

# An op is given up once this many cases in a row could not be compared.
_FRUITLESS_CASES = 400
# What the survey wants of each dtype, and how many tries it has for that.
_SURVEY_PASSES, _SURVEY_TRIES = 4, 10
# How often a bug that costs a worker is met again before the cases that it covers are left out.
_REPEATS, _HANG_REPEATS, _REPEATS_WITH_SLOW_RESTARTS = 30, 6, 1
# Sets of values for a shape that had to be compiled, which then cost next to nothing.
_VALUE_SETS_FOR_A_SLOW_SHAPE = 8
# Enough for a slow case's wait to be spent on the references of the quick ones after it.
_DRAWN_AHEAD = 8


class Search:
    def __init__(
        self, op: Op, shared: Shared, sampler: Sampler, properties: list[Property], supply: Supply
    ) -> None:
        self.op, self._shared, self._sampler, self.supply = op, shared, sampler, supply
        self._clock, self._workers = shared.clock, shared.judge.workers
        self._rota, support = Rota(properties, sampler), sampler.support
        wanted = [formats.BASE, *support.formats] if support.base else list(support.formats)
        summary = OpSummary(op=op.name, dtypes=list(support.dtypes), formats=wanted)
        summary.family, summary.built_in = op.family, op.built_in
        self.tally = Tally(summary, self._clock.now, has_gradients=self._rota.has_gradients)
        self.bench = Bench(shared, sampler, self.tally)
        self.examiner = Examiner(self.bench)
        self._queue: deque[Sample] = deque()
        # The latest sample that passed, whose kernels the target therefore has ready.
        self._ready: Sample | None = None
        self._fruitless = 0
        if op.name in self._workers.info.absent or not support.dtypes or not wanted:
            self._give_up("absent", "this target lacks the op, or the dtypes and formats asked for")

    @property
    def exhausted(self) -> bool:
        return self._fruitless >= _FRUITLESS_CASES

    def survey(self) -> None:
        """A few plain cases in each dtype, which need no compiling wherever that can be helped."""
        format = self.tally.summary.formats[0] if not self.exhausted else None
        if format is None or not self._rota.has_gradients or not self.supply.is_surveyed:
            return
        with self._working():
            for dtype in self._sampler.support.dtypes:
                # One call may break a limit of the target's, and then the next is tried.
                for plain in self._sampler.plain(dtype, format):
                    if self._survey_with(plain):
                        break

    def _survey_with(self, plain: Sample) -> bool:
        """Returns whether the target took the call."""
        passes = self.tally.outcomes["passed"] + _SURVEY_PASSES
        variants = (self._sampler.with_new_values(plain) for _ in range(_SURVEY_TRIES))
        for sample in chain([plain], variants):
            verdict = self._run(sample)
            if verdict is None or verdict.unexcused or verdict.excuse:
                return not (verdict and verdict.excuse == "unsupported")
            if self.tally.outcomes["passed"] >= passes:
                break
        return True

    def sweep(self, part: float) -> None:
        """One plain case in each cell that has had none, while compiling has had under `part`."""
        summary, done = self.tally.summary, self.tally.snapshot()
        # Every format comes up among the first few.
        turns = range(len(summary.dtypes))
        cells = [
            (summary.dtypes[(turn + place) % len(summary.dtypes)], format)
            for turn in turns
            for place, format in enumerate(summary.formats)
        ]
        with self._working():
            for cell in cells if self._rota.has_gradients and self.supply.is_surveyed else ():
                if self.exhausted or not self._workers.pace.allows_plain(part):
                    return
                had = done.cell(*cell)
                for sample in () if had and had.compared else self._sampler.plain(*cell):
                    verdict = self._run(sample)
                    # One call may break a limit of the target's, or meet a known issue.
                    if verdict is None or verdict.unexcused or verdict.passed:
                        break

    def run(self, *, cases: float = math.inf, until: float = math.inf) -> None:
        summary = self.tally.summary
        with self._working():
            self.examiner.catch_up(self.op.name)
            while not self.exhausted:
                overdue = self._clock.now() >= until
                if self.supply.owes(summary, overdue=overdue):
                    self._queue.extendleft(reversed(self.supply.owed()))
                elif overdue or (summary.cases >= cases and not self._lacks_evidence(cases)):
                    return
                self._refill(cases, down_to=1)
                if self._queue:
                    self._take_turn(self._queue.popleft(), cases)

    def run_one(self, sample: Sample) -> None:
        """A case from elsewhere than its supply."""
        with self._working():
            if self._rota.has_gradients:
                self._run(sample)
            self.examiner.catch_up(self.op.name)

    def leave_out(self) -> None:
        self._fruitless = _FRUITLESS_CASES
        self.tally.outcomes["unfit-shape"] += 1

    def _lacks_evidence(self, quota: float) -> bool:
        """A few cases can all be uninformative by chance, or miss a dtype. Then more are run."""
        may_go_on = 0 < self.tally.summary.cases < quota + _FRUITLESS_CASES
        return may_go_on and is_unaccounted_for(self.tally.snapshot())

    @contextmanager
    def _working(self) -> Iterator[None]:
        self.tally.began = self._clock.now()
        try:
            yield
        finally:
            self.tally.summary.seconds, self.tally.began = self.tally.progress[1], None
            self.tally.summary.draws = self._sampler.draws
            self.tally.note_properties(self._rota.names, self._rota.declined)

    def _give_up(self, outcome: str, note: str) -> None:
        self._fruitless = _FRUITLESS_CASES
        self.tally.summary.notes.append(note)
        if outcome in ("absent", "not-applicable"):
            self.tally.outcomes[outcome] += 1  # type: ignore[index]

    def _refill(self, quota: float, *, down_to: float) -> None:
        if len(self._queue) < down_to and not self.exhausted:
            cases, seconds = self.tally.progress
            self._queue.extend(self.supply.next((cases + len(self._queue), seconds), quota))
            if not self._queue:
                self._give_up("", "its strategy drew no call within --max-elements")

    def _take_turn(self, drawn: Sample, quota: float) -> None:
        began, prescribed = self._clock.now(), self.supply.take(drawn)
        affordable = drawn if prescribed else self._affordable(drawn)
        as_it_is = self._rota.has_gradients and (prescribed or self._compiles_still(affordable))
        sample = affordable if as_it_is else self._rota.assign(affordable)
        self._shared.judge.references.when_idle(partial(self._look_ahead, quota))
        verdict = sample and self._run(sample)
        self._shared.judge.references.when_idle(None)
        if sample is None or (verdict and verdict.excuse == "not-applicable"):
            if self._rota.has_gradients:
                self._run(affordable)
            elif (sample is None and self._note_fruitless()) or self.exhausted:
                self._give_up("not-applicable", "none of the chosen properties applies to it")
        self.supply.note(drawn, self._clock.now() - began)
        self.examiner.catch_up(self.op.name)

    def _note_fruitless(self) -> bool:
        self._fruitless += 1
        return self.exhausted

    def _compiles_still(self, sample: Sample) -> bool:
        """Whether another property's kernels would have to be compiled, with no time for that."""
        return not self._workers.pace.allows(sample.case)

    def _affordable(self, sample: Sample) -> Sample:
        """While compiling has had its share: in base formats, or in a shape that is ready."""
        pace = self._workers.pace
        if pace.allows(sample.case) or (self._ready and _layout(sample) == _layout(self._ready)):
            return sample
        plain = sample.changing(format=formats.NO_CAST)
        if self._sampler.support.base and pace.allows(plain.case):
            return plain
        return self._sampler.with_new_values(self._ready) if self._ready else sample

    def _look_ahead(self, quota: float, has_answered: Callable[[], bool]) -> None:
        """Draws, and computes references, while the target is busy.

        Only the references depend on how long that is, so a seed still repeats the draws.
        """
        self._refill(quota, down_to=min(_DRAWN_AHEAD, quota - self.tally.summary.cases))
        for sample in islice(self._queue, MOST_AHEAD):
            if has_answered():
                return
            if sample.case.elements <= CHEAP_ELEMENTS // 2:
                self._shared.judge.references.anticipate(sample.case)

    def _run(self, sample: Sample) -> Verdict | None:
        """None for a case that is left out."""
        self._clock.pulse()
        case = sample.case
        self._fruitless += 1
        if refusal := self.bench.cells.known_refusal(case):
            self.tally.note(case, "unsupported", refusal)
            return None
        if refusal := why_no_room(case, self._workers.info, self._shared.host_workers):
            self.tally.note(case, "out-of-memory", refusal)
            return None
        expected = self._costly_repeats(case)
        if any(hits > allowed for _, hits, allowed in expected):
            self.tally.note(case, "avoided", "a crash, hang, leak or device fault already found")
            return None
        hangs = any(kind == "hang" for kind, _, _ in expected)
        checked = self.bench.check(sample, timeout=self.bench.short_timeout if hangs else None)
        verdict = checked.verdict
        self.tally.count(verdict, next(iter(checked.hits.values()), None))
        self._rota.note(case.property_name, verdict)
        if verdict.excuse is None:
            self._fruitless = 0
            self.tally.generated.update(describe(case))
        self.examiner.recent.appendleft(sample)
        for hit, bug in checked.hits.items():
            if bug is not None:
                bug.hits += 1
                self.examiner.reconsider(bug, hit)
        if verdict.passed and case.property_name == GRADIENTS and case.elements <= CHEAP_ELEMENTS:
            self._reuse(sample, verdict)
        return verdict

    def _reuse(self, sample: Sample, verdict: Verdict) -> None:
        """Timing must not steer a run of --cases, which a seed repeats."""
        slow = self._workers.pace.was_compiled(sample.case, verdict.seconds)
        is_new = slow and not (self._ready and _layout(self._ready) == _layout(sample))
        if is_new and self._clock.end < math.inf:
            sets = range(_VALUE_SETS_FOR_A_SLOW_SHAPE)
            self._queue.extendleft(self._sampler.with_new_values(sample) for _ in sets)
        if verdict.informative:
            self._ready = sample

    def _costly_repeats(self, case: Case) -> list[tuple[str, int, int]]:
        """What this case should run into again at the cost of a worker: kind, hits, and limit."""
        shared, met = self._shared, []
        for bug in shared.bugs.of_op(case.op):
            needs, claim = bug.symptom.needs, bug.hit.case.property_name
            if bug.is_costly and (
                claim in (GRADIENTS, case.property_name) or bug.hit.failure.kind == "leak"
            ):
                extremes = lambda: shared.judge.references.extremes(case)  # noqa: E731
                if needs is None or not any(needs.unmet(case, extremes)):
                    met.append((bug.hit.failure.kind, bug.hits))
        for issue, _, failure, _ in self.tally.known.values():
            if failure.kind in FATAL and shared.known.covers(issue, case):
                met.append((failure.kind, self.tally.known_hits[issue.id]))
        if met and not self._workers.restarts_are_cheap:
            return [(kind, hits + 1, _REPEATS_WITH_SLOW_RESTARTS) for kind, hits in met]
        return [(kind, hits, _HANG_REPEATS if kind == "hang" else _REPEATS) for kind, hits in met]


def _layout(sample: Sample) -> object:
    case = sample.case
    return case.options, [(o.shape, o.dtype, o.format, o.strides) for o in case.operands]
