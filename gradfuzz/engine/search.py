"""Searching one op until a count or a deadline. It can be resumed any number of times."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace
from itertools import islice

from gradfuzz.engine.bench import Bench
from gradfuzz.engine.bugs import Bugs
from gradfuzz.engine.cells import Cells
from gradfuzz.engine.clock import Clock
from gradfuzz.engine.excuses import Excuses
from gradfuzz.engine.judge import Judge, Verdict
from gradfuzz.engine.reproducer import Hit
from gradfuzz.engine.sample import Sample
from gradfuzz.engine.sampler import Sampler, support_of
from gradfuzz.engine.tally import Tally
from gradfuzz.model import formats
from gradfuzz.model.case import Case
from gradfuzz.model.failure import FATAL, Failure
from gradfuzz.model.op import Op
from gradfuzz.store.known import KnownIssue
from gradfuzz.strategies.shapes import LARGE

# The first large case waits for a few small ones, which make cheaper findings.
_CASES_BEFORE_LARGE, _CASES_PER_LARGE = 24, 280
_LARGE_SHARE_OF_TIME = 0.4
# An op is given up once this many cases in a row could not be compared.
_FRUITLESS_CASES = 400
# How often a costly bug is run into again before the cases that it covers are left out.
_REPEATS = {"hang": 6, "crash": 30, "error": 30}
_SLOW_SECONDS, _VALUE_SETS_FOR_A_SLOW_SHAPE = 0.5, 8
_SMALL_ELEMENTS = 2**15
_SHRINK_SECONDS, _MOST_SHRINK_SECONDS = 180.0, 900.0


class Search:
    def __init__(
        self, op: Op, judge: Judge, excuses: Excuses, clock: Clock, seed: str, cap: int | None
    ) -> None:
        self.op, self._clock = op, clock
        self.sampler = Sampler(op, support_of(op, judge.target.info), seed, cap)
        self.bench = Bench(judge, Cells(self.sampler.drawer, judge), excuses)
        self.bugs, self.tally = Bugs(self.bench, self.sampler), Tally(op.name)
        self.tally.summary.formats = [formats.BASE, *self.sampler.support.formats]
        # By issue id: how often it was met, and the first case that it was met in.
        self.known_hits: Counter[str] = Counter()
        self.known: dict[str, tuple[KnownIssue, Case, Failure]] = {}
        self.on_finding: Callable[[], object] = lambda: None
        self.resumed = False
        self._queue: deque[Sample] = deque()
        self._recent: deque[Sample] = deque(maxlen=8)
        self._fruitless = 0 if self.sampler.support.dtypes else _FRUITLESS_CASES
        self._large_seconds = self._began = self._quota = 0.0

    @property
    def exhausted(self) -> bool:
        return self._fruitless >= _FRUITLESS_CASES

    def run(self, *, cases: float = math.inf, until: float = math.inf) -> None:
        summary = self.tally.summary
        self._began, self._quota = time.monotonic() - summary.seconds, cases
        try:
            while summary.cases < cases and not self.exhausted and self._clock.remaining > 0:
                # However short the turn, an op gets a large case; it may take a few tries.
                owed = (
                    self.sampler.has_large
                    and summary.largest <= LARGE
                    and self.sampler.large_turns < 3
                )
                overdue = time.monotonic() >= until
                if overdue and not owed:
                    return
                if not self._queue or (overdue and self._queue[0].case.elements <= LARGE):
                    self._refill(overdue=overdue)
                if self._queue:
                    self._run(self._queue.popleft(), until)
        finally:
            summary.seconds = time.monotonic() - self._began
            summary.draws = self.sampler.draws

    def survey(self, patience: float) -> None:
        """A first few cases that cannot stall the run. Any that does not pass is left for later."""
        drawn = (sample for _ in range(8) for sample in self.sampler.ordinary())
        # A private format may cost a compilation, which is not the op's fault.
        plain = (sample.changing(format=formats.NO_CAST) for sample in drawn)
        small = (sample for sample in plain if sample.case.elements <= _SMALL_ELEMENTS)
        for sample in islice((s for s in small if not self.bench.excuses.to_avoid(s.case)), 4):
            verdict = self.bench.judge.check(sample.case, timeout=patience)
            if not verdict.passed:
                self._queue.append(sample)
                self.bench.recover(verdict)
                return
            self.tally.count(verdict, new_failure=False)

    def note_known(self, issue: KnownIssue, case: Case, failure: Failure) -> None:
        self.known_hits[issue.id] += 1
        if issue.id not in self.known:
            self.known[issue.id] = issue, case, replace(failure, wrong=None)

    def _refill(self, *, overdue: bool = False) -> None:
        summary, turns = self.tally.summary, self.sampler.large_turns
        due = summary.cases >= min(_CASES_BEFORE_LARGE, self._quota // 2) + turns * _CASES_PER_LARGE
        timed = self._clock.end < math.inf
        affordable = not timed or self._large_seconds <= _LARGE_SHARE_OF_TIME * self._elapsed
        if self.sampler.has_large and (overdue or (due and affordable)):
            self._queue.extendleft(reversed(self.sampler.large()))
        elif samples := self.sampler.ordinary():
            self._queue.extend(samples)
        else:
            summary.notes.append("its strategy drew no call within the size limit")
            self._fruitless = _FRUITLESS_CASES

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self._began

    def _run(self, sample: Sample, until: float) -> None:
        case, bench, began = sample.case, self.bench, time.monotonic()
        self._fruitless += 1
        if refusal := bench.cells.known_refusal(case):
            self.tally.note(case, "unsupported", refusal)
            return
        expected = self._expected_kinds(sample)
        if any(hits > _REPEATS[kind] for kind, hits in expected):
            self.tally.note(case, "avoided", "a crash, hang or device fault already found")
            return
        hangs = any(kind == "hang" for kind, _ in expected)
        bench.judge.meanwhile = self._look_ahead
        verdict = bench.check(case, timeout=bench.short_timeout if hangs else None)
        bench.judge.meanwhile = None
        if case.elements > LARGE:
            self._large_seconds += time.monotonic() - began
        if verdict.reply.excuse is None:
            self._fruitless = 0
        elif verdict.reply.excuse == "absent":
            self._fruitless = _FRUITLESS_CASES
        fresh = []
        for failure in verdict.failures:
            if issue := bench.excuses.issue_for(verdict, failure):
                self.note_known(issue, case, failure)
            else:
                fresh.append(failure)
        self.tally.count(verdict, new_failure=bool(fresh))
        if fresh or any(failure.kind == "error" for failure in verdict.failures):
            self._follow_up(sample, verdict, fresh, until)
        elif self._was_compiled(sample, verdict):
            fresh_values = (
                self.sampler.with_new_values(sample) for _ in range(_VALUE_SETS_FOR_A_SLOW_SHAPE)
            )
            self._queue.extendleft(fresh_values)
        self._recent.appendleft(sample)

    def _look_ahead(self) -> None:
        """Draws, or computes the next reference, while the target is busy."""
        if len(self._queue) < 2:
            self._refill()
        for sample in islice(self._queue, 1):
            if sample.case.elements <= _SMALL_ELEMENTS:
                self.bench.judge.anticipate(sample.case)

    def _expected_kinds(self, sample: Sample) -> list[tuple[str, int]]:
        """The crashes, hangs and device faults that this case should repeat, with their counts."""
        expected = [(b.hit.failure.kind, b.hits) for b in self.bugs.expected(sample.case)]
        for issue, _, failure in self.known.values():
            if failure.kind in FATAL and self.bench.excuses.covers(issue, sample.case):
                expected.append((failure.kind, self.known_hits[issue.id]))
        return [(kind, hits) for kind, hits in expected if kind in _REPEATS]

    def _was_compiled(self, sample: Sample, verdict: Verdict) -> bool:
        """Whether a small shape was slow, and new. Timing must not steer a run of --cases."""
        repeat = bool(self._recent) and _layout(self._recent[0]) == _layout(sample)
        slow = verdict.reply.seconds > _SLOW_SECONDS and sample.case.elements <= 2**16
        return slow and not repeat and self._clock.end < math.inf

    def _follow_up(
        self, sample: Sample, verdict: Verdict, fresh: list[Failure], until: float
    ) -> None:
        poisoned = self.bench.recover(verdict)
        for failure in fresh:
            now, remaining = time.monotonic(), self._clock.remaining
            share = min(max(until - now, remaining / 3), remaining, _MOST_SHRINK_SECONDS)
            deadline = now + (share if remaining < math.inf else _SHRINK_SECONDS)
            before = len(self.bugs.found)
            progress = self.tally.summary.cases, self._elapsed
            try:
                self.bugs.consider(
                    Hit(sample, verdict, failure), self._recent, deadline, poisoned=poisoned
                )
            finally:
                for bug in self.bugs.found[before:]:
                    bug.after_cases, bug.after_seconds = progress
                    self.on_finding()


def _layout(sample: Sample) -> object:
    return [(o.shape, o.dtype, o.format, o.strides) for o in sample.case.operands]
