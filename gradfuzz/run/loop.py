"""The one loop. The command line, pytest and every worker on another card or host all run this."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from gradfuzz.catalog import find_op, find_property, load_op_files
from gradfuzz.engine.bench import Shared
from gradfuzz.engine.bugs import Bugs
from gradfuzz.engine.bystanders import Bystanders
from gradfuzz.engine.clock import Clock, StoppedError
from gradfuzz.engine.device import Judge
from gradfuzz.engine.known import KnownIssues
from gradfuzz.engine.replay import replay
from gradfuzz.engine.room import why_no_room
from gradfuzz.engine.sampler import Sampler, support_of
from gradfuzz.engine.search import Search
from gradfuzz.engine.shared_card import SharedCard
from gradfuzz.engine.supply import Supply
from gradfuzz.engine.workers import Workers
from gradfuzz.model.case import GRADIENTS, REPEATABLE, Case
from gradfuzz.model.errors import TargetError, UsageError, own_error
from gradfuzz.model.op import Op
from gradfuzz.run import schedule
from gradfuzz.run.giants import Giants, check_shape, formats_left_out
from gradfuzz.run.plan import Plan
from gradfuzz.run.reporter import Reporter
from gradfuzz.run.seats import Seat
from gradfuzz.store.known import read_known
from gradfuzz.store.summary import Replayed
from gradfuzz.store.update import Update
from gradfuzz.store.validation import load_case
from gradfuzz.strategies.shapes import Shape
from gradfuzz.strategies.styles import Support
from gradfuzz.targets.spec import TargetInfo, TargetSpec
from gradfuzz.targets.target import Target

# The shipped corpus gets at most this part of a timed run.
_CORPUS_PART = 1 / 3


class Loop:
    def __init__(
        self,
        plan: Plan,
        clock: Clock,
        emit: Callable[[Update], None],
        launch: Callable[[TargetSpec], Target],
        seat: Seat,
    ) -> None:
        self._plan, self._settings, self._clock = plan, plan.settings, clock
        self._emit, self._launch, self._seat = emit, launch, seat
        self._searches: dict[str, Search] = {}
        self._current: str | None = None
        # Ops that an error has ended, and stored cases that have been tried.
        self._dropped: set[str] = set()
        self._replayed: dict[Path, Replayed | None] = {}

    def run(self) -> None:
        """However it ends, what was found and why it ended have been emitted."""
        try:
            with self._recording_errors(), self._started():
                self._work()
        except StoppedError:
            pass
        except TargetError as error:
            self._emit(Update.of_error(error))

    @contextmanager
    def _started(self) -> Iterator[None]:
        settings, seat, clock = self._settings, self._seat, self._clock
        shown = settings.target.resolved()
        shown = shown if seat.place is None else shown.on_card(seat.place)
        spec = replace(
            shown,
            preload=tuple(map(seat.locate, shown.preload)),
            op_files=tuple(map(seat.locate, shown.op_files)),
        )
        load_op_files(spec.op_files)
        issues = read_known(map(seat.locate, self._plan.known_files))
        workers = Workers(
            spec,
            self._launch,
            clock,
            timeout=settings.timeout,
            risky=settings.risky,
            share=partial(self._share, spec),
        )
        shown = shown.among(workers.info.devices)
        judge = Judge(workers, clock)
        known = KnownIssues(issues, judge, lambda note: self._emit(Update(notes=[note])))
        # The bound is calibrated on CPU arithmetic only, so on a card a near miss is a warning.
        lenient = (settings.imprecise or ("warn" if spec.kind == "npu" else "fail")) == "warn"
        sharing = settings.workers if settings.shapes or settings.like else 1
        bystanders = Bystanders(workers.card, judge, clock, self._emit) if workers.card else None
        bugs = Bugs(self._report)
        self._shared = Shared(clock, judge, known, bugs, {}, lenient, sharing, bystanders)
        self._reporter = Reporter(self._shared, shown, self._emit)
        self._reporter.announce_target()
        if any(REPEATABLE in claims for claims in self._plan.searches.values()):
            # It starts while the first cases run.
            workers.target("deterministic")
        clock.on_tick(lambda: self._report({self._current} if self._current else set()))
        if settings.seconds is not None and self._plan.searches:
            clock.end = clock.now() + settings.seconds
            workers.pace.start(settings.seconds)
        try:
            yield
        finally:
            self._report(set(self._searches))
            workers.leave_card()

    def _share(self, spec: TargetSpec, info: TargetInfo) -> SharedCard | None:
        seat = self._seat
        if (sharers := seat.sharers(spec, info)) == 1:
            return None
        return SharedCard(seat.meeting_place(info), seat.worker, sharers, self._clock.pulse)

    def _work(self) -> None:
        plan, seat, clock = self._plan, self._seat, self._clock
        ops, timed = list(plan.searches), clock.end < math.inf
        self._refuse_what_cannot_run(ops)
        for path in plan.open_cases:
            self._replay(path)
        if timed:
            self._survey(ops)
        for path in plan.owed_cases[seat.worker :: seat.workers]:
            self._replay(path)
        if timed:
            for op, part in schedule.sweeps(ops):
                self._with(op, lambda search, part=part: search.sweep(part))
        with clock.share(clock.remaining * _CORPUS_PART):
            for path in plan.optional_cases[seat.worker :: seat.workers]:
                self._replay(path, optional=True)
        cases = self._settings.cases
        quota = math.inf if cases is None else schedule.share(cases, seat.worker, seat.workers)
        turns = schedule.turns(ops, self._settings.seconds)
        # One worker has them all, since two at once might not fit in memory.
        info = self._shared.judge.workers.info
        giants = Giants(self._settings, [] if seat.worker else ops, clock, info)
        for index, op in enumerate(turns):
            for name, shape in giants.due():
                self._with(name, partial(_run_giant, giants, shape))
            self._try_known_issues(op) if timed else None
            later = sum(other not in self._dropped for other in turns[index:])
            until = clock.now() + clock.remaining / max(later, 1)
            self._with(op, lambda search, until=until: search.run(cases=quota, until=until))
            self._try_known_issues(op)
        if plan.against is not None and not timed:
            for op in ops:
                self._with(op, lambda search: search.sweep(1))
        for op in list(self._searches):
            self._with(
                op, lambda search: search.examiner.catch_up(search.op.name, shrink=bool(ops))
            )

    def _refuse_what_cannot_run(self, ops: list[str]) -> None:
        """Before any op's turn, which may be hours away."""
        if self._settings.shapes or self._settings.like:
            for op in ops:
                self._with(op, lambda search: None)
        left_out = [
            s.tally.summary for s in self._searches.values() if s.tally.outcomes["unfit-shape"]
        ]
        if ops and len(left_out) == len(ops):
            self._emit(Update.of_error(UsageError(f"no op can run: {left_out[0].notes[0]}")))

    def _shapes_taken(self, op: Op, support: Support) -> tuple[Support, list[str]]:
        """And why not the others. Only for an op that was asked for by name is that an error."""
        settings, taken, refusals = self._settings, [], []
        for shape in support.shapes:
            try:
                check_shape(op, support, shape, settings, self._shared.judge.workers.info)
                taken.append(shape)
            except UsageError as error:
                if op.name in map(str.strip, (settings.ops or "").split(",")):
                    raise
                refusals.append(str(error))
        return replace(support, shapes=tuple(taken)), refusals

    def _calls_that_fit(self, op: str) -> list[tuple[str, Case]]:
        calls, shared = [], self._shared
        for name, case in self._plan.recorded.get(op, {}).items():
            if refusal := why_no_room(case, shared.judge.workers.info, shared.host_workers):
                self._emit(Update.of_error(UsageError(f"{name}: {refusal}")))
            else:
                calls.append((name, case))
        return calls

    def _survey(self, ops: list[str]) -> None:
        """Every op is compared before anything slow can use up a timed run."""
        clock, timeout = self._clock, self._shared.judge.workers.timeout
        latest = clock.end + timeout

        def survey(search: Search) -> None:
            with suppress(StoppedError):
                search.survey()
            if any(b.hit.failure.kind == "hang" for b in self._shared.bugs.of_op(search.op.name)):
                # Waiting for it was not the other ops' time.
                clock.end = min(clock.end + timeout, latest)
            clock.pulse()

        for op in schedule.quick_first(ops, self._shared.judge.workers.info):
            self._with(op, survey)

    def _with(self, op: str, work: Callable[..., object]) -> None:
        """An error in one op's declaration, or in our handling of it, leaves the others to run."""
        if op in self._dropped:
            return
        self._current = op
        self._dropped.add(op)
        with self._recording_errors(op):
            search = self._search(op)
            work(search)
            if not search.exhausted:
                self._dropped.remove(op)
        self._report({op})

    @contextmanager
    def _recording_errors(self, op: str | None = None) -> Iterator[None]:
        try:
            yield
        except TargetError:
            raise
        except UsageError as error:
            self._emit(Update.of_error(error))
        except Exception as error:
            self._emit(Update.of_error(own_error(error, op)))

    def _search(self, name: str) -> Search:
        if name not in self._searches:
            op, settings, workers = find_op(name), self._settings, self._shared.judge.workers
            shapes = settings.shapes if name in self._plan.searches else None
            support = support_of(op, workers.info, settings.dtypes, settings.formats, shapes)
            support, notes = self._shapes_taken(op, support)
            seed = f"{settings.seed}/{self._seat.worker}/{name}"
            sampler = Sampler(op, support, seed, settings.max_elements)
            calls = self._calls_that_fit(name)
            ours = dict(calls[self._seat.worker :: self._seat.workers])
            supply = Supply(sampler, workers.pace, self._clock, dict(calls), ours)
            claims = [find_property(c) for c in self._plan.searches.get(name, [GRADIENTS])]
            search = self._searches[name] = Search(op, self._shared, sampler, claims, supply)
            search.tally.summary.notes += [*notes, *formats_left_out(support)]
            if shapes and not support.shapes:
                search.leave_out()
        return self._searches[name]

    def _replay(self, path: Path, *, optional: bool = False, listed: bool = True) -> None:
        """A case that is not `listed` is a known issue's own, and is left out of the counts."""
        self._clock.pulse()
        place = self._seat.locate(path) if listed else path
        if place.resolve() in self._replayed:
            self._emit(Update(settled=[str(path)]))
            return
        with self._recording_errors():
            file = load_case(place)
            if optional and not self._shared.judge.workers.pace.allows_stored(file.case):
                return
            refusal = why_no_room(file.case, self._shared.judge.workers.info)
            if refusal and not optional:
                raise UsageError(f"{path}: too large: {refusal}")
            search = self._search(file.op)
            entry, checked = replay(str(path), file, search.bench)
            self._replayed[place.resolve()] = entry
            if checked is not None and listed:
                search.tally.count(checked.verdict, next(iter(checked.hits.values()), None))
            elif checked is not None:
                search.tally.note_known(checked.verdict)
            self._reporter.replayed(entry, place, file.case, listed=listed)
            self._report({file.op})
            if not self._plan.searches:
                search.examiner.catch_up(file.op, shrink=False)

    def _try_known_issues(self, op: str) -> None:
        """Runs each known issue's own case, to learn whether it still fails."""
        for path in self._shared.known.cases_of(op, self._settings.allows):
            self._replay(path, optional=True, listed=False)
        if op in self._searches and any(bug.pending for bug in self._shared.bugs.of_op(op)):
            self._with(op, lambda search: search.examiner.catch_up(op))

    def _report(self, ops: set[str]) -> None:
        for op in ops & self._searches.keys():
            self._reporter.report(self._searches[op])


def _run_giant(giants: Giants, shape: Shape, search: Search) -> None:
    sample, note = giants.sample(search.op, search.bench.sampler.support, shape)
    notes = search.tally.summary.notes
    notes += [note] if note and note not in notes else []
    if sample is not None:
        search.run_one(sample)
