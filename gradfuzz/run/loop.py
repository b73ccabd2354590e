"""The one loop. The command line, pytest and every worker on another card or host all run this."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from gradfuzz.catalog import find_op, find_property, load_op_files, properties_for
from gradfuzz.engine.check import Checker
from gradfuzz.engine.dealing import values_covered
from gradfuzz.engine.examine import Examinations
from gradfuzz.engine.purposes import REPLAY, RETRY, Purpose
from gradfuzz.engine.replay import replay
from gradfuzz.engine.schedule import Clock, StoppedError, Task, Work, in_turn, until
from gradfuzz.engine.search import Search
from gradfuzz.engine.seeds import source_for
from gradfuzz.engine.sources import support_of
from gradfuzz.engine.workers import Workers
from gradfuzz.model.case import GRADIENTS, REPEATABLE, Case
from gradfuzz.model.errors import TargetError, UsageError, own_error
from gradfuzz.run.bystanders import SharedCard
from gradfuzz.run.card_locks import CardLocks
from gradfuzz.run.giants import SHARE_OF_TIME, Giants, formats_left_out, shapes_taken
from gradfuzz.run.model_calls import ModelCalls, in_order_of_worth
from gradfuzz.run.plan import Plan
from gradfuzz.run.reporter import Reporter
from gradfuzz.run.seats import Seat
from gradfuzz.store.corpus import is_shipped
from gradfuzz.store.known import read_known
from gradfuzz.store.update import Update
from gradfuzz.store.validation import load_case
from gradfuzz.targets.room import why_no_room
from gradfuzz.targets.spec import TargetSpec
from gradfuzz.targets.target import Target

# The shipped corpus gets at most this part of a timed run.
_CORPUS_PART = 1 / 3
# One op of each family, with a hand-written test in Ascend's own suites. Where compiling is slow,
# these get every dtype and format first.
FOREMOST = ("l1_loss", "log_softmax_backward", "glu", "add_relu", "max_unpool3d")
# The part of compiling's share that sweeps may use. The rest is for generated cases.
_PART_FOR_FOREMOST = 0.9
_PART_FOR_OTHERS = 0.6


class Loop:
    def __init__(
        self,
        plan: Plan,
        clock: Clock,
        emit: Callable[[Update], None],
        launch: Callable[[TargetSpec], Target],
        seat: Seat,
    ) -> None:
        self._plan = plan
        self._settings = plan.settings
        self._clock = clock
        self._emit = emit
        self._launch = launch
        self._seat = seat
        self._searches: dict[str, Search] = {}
        self._replayed: set[Path] = set()

    def run(self) -> None:
        """However it ends, what was found and why it ended have been emitted."""
        try:
            with self._recording_errors():
                self._start()
                try:
                    self._work()
                finally:
                    self._finish()
        except StoppedError:
            pass
        except TargetError as error:
            self._emit(Update.of_error(error))

    def _start(self) -> None:
        settings = self._settings
        seat = self._seat
        # The target as the user would name it, and with the paths that its files have on this host.
        named = settings.target.resolved()
        if seat.place is not None:
            named = named.on_card(seat.place)
        spec = replace(
            named,
            preload=tuple(map(seat.locate, named.preload)),
            op_files=tuple(map(seat.locate, named.op_files)),
            host_workers=seat.peers,
        )
        load_op_files(spec.op_files)
        issues = read_known(map(seat.locate, self._plan.known_files))
        workers = Workers(
            spec, self._launch, self._clock, timeout=settings.timeout, risky=settings.risky
        )
        # The bound is calibrated on CPU arithmetic only, so on a card a near miss is a warning.
        imprecise = settings.imprecise or ("warn" if spec.kind == "npu" else "fail")
        self.checker = Checker(
            workers,
            issues,
            imprecise_warns=imprecise == "warn",
            host_workers=settings.workers if settings.shapes or settings.like else 1,
            say=lambda note: self._emit(Update(notes=[note])),
            on_change=self._report,
        )
        self._schedule = self.checker.schedule
        self._examinations = Examinations(
            self.checker, shrinks=bool(self._plan.searches), guard=self._guarded
        )
        self._reporter = Reporter(self.checker, named.among(workers.info.devices), self._emit)
        self._reporter.ops_with_own_cases.update(self._plan.recorded_ops)
        sharers = seat.sharers(spec, workers.info)
        if sharers > 1:
            folder = seat.meeting_place(workers.info)
            locks = CardLocks(folder, seat.worker, sharers, self._clock.pulse)
            workers.card = SharedCard(locks, self.checker, self._emit)
        self._reporter.announce_target()
        self._clock.on_tick(self._report_changes)

    def _work(self) -> None:
        plan = self._plan
        workers = self.checker.workers
        if any(REPEATABLE in properties for properties in plan.searches.values()):
            # That worker starts while the first cases run.
            workers.target("deterministic")
        if plan.searches:
            self._start_queued_workers()
        if self._settings.seconds is not None and plan.searches:
            self._schedule.start(self._settings.seconds)
            workers.pace.start(self._settings.seconds)
        searches = self._prepare_searches() if self._settings.like is None else []
        for task in self._first_tasks(searches):
            self._schedule.run_whole(task)
        if self._settings.like is not None:
            searches = self._check_the_models_calls()
        self._schedule.run_whole(Task(self._replay_as_time_allows()))
        tasks = [self._search_task(search) for search in searches]
        # One worker has all the giant cases, since two at once might not fit in memory.
        if self._seat.worker == 0 and Giants.are_wanted(self._settings):
            giants = Giants(self._settings, searches, self.checker)
            tasks.append(Task(self._guarded(giants.cases()), weight=SHARE_OF_TIME * len(tasks)))
        self._schedule.share(tasks, self._examinations.unfinished)

    def _start_queued_workers(self) -> None:
        workers = self.checker.workers
        levels = values_covered(workers.info).get("task_queue", [])
        for level in levels:
            workers.target("main", level)
        if levels == [0]:
            note = "the task queue was not tested: the environment turns it off"
            self._emit(Update(notes=[f"{note} (ASCEND_LAUNCH_BLOCKING, TASK_QUEUE_ENABLE)"]))

    def _finish(self) -> None:
        try:
            self._examinations.cut_short()
            self._report(set(self.checker.tallies))
        finally:
            self.checker.workers.card.leave()

    def _first_tasks(self, searches: list[Search]) -> Iterator[Task]:
        """What comes before the ops take turns, the most pressing first."""
        plan = self._plan
        clock = self._clock
        yield Task(self._replay_all(plan.open_cases))
        if clock.is_timed:
            # Every op is compared before anything slow can use up the run.
            always_compiled = self.checker.workers.info.always_aclop
            for search in sorted(searches, key=lambda search: search.op in always_compiled):
                yield self._task(search, search.survey())
        yield Task(self._replay_all(self._seat.part_of(plan.owed_cases)))
        if clock.is_timed:
            for search in sorted(searches, key=lambda search: search.op not in FOREMOST):
                part = _PART_FOR_FOREMOST if search.op in FOREMOST else _PART_FOR_OTHERS
                yield self._task(search, search.sweep(part))

    def _check_the_models_calls(self) -> list[Search]:
        """Each as it was made. Returns the searches that go on with their neighbours."""
        calls = self._plan.calls
        model = ModelCalls(
            calls, self.checker, self._emit, max_elements=self._settings.max_elements
        )
        numbers = self._seat.part_of(in_order_of_worth(calls))
        task = Task(model.check(numbers, self._new_search))
        # The calls may take the whole run, so findings have their share of the time meanwhile.
        self._schedule.share(
            [task], lambda: [] if task.is_done else self._examinations.unfinished()
        )
        searches = []
        for op in self._plan.searches:
            with self._recording_errors(op):
                seeds = model.seeds_of(op)
                # Under pytest, a user's test may bring an op of which there is no call.
                if seeds or op not in self._plan.recorded_ops:
                    searches.append(self._new_search(op, seeds))
        return searches

    def _search_task(self, search: Search) -> Task:
        cases = self._settings.cases
        quota = math.inf if cases is None else len(self._seat.part_of(range(cases)))
        known_cases = self._try_known_issues(search.op)
        if self._clock.is_timed:
            # A timed search never ends, so these have to come first.
            work = in_turn(known_cases, search.cases(quota))
        elif self._plan.against is None:
            work = in_turn(search.cases(quota), known_cases)
        else:
            work = in_turn(search.cases(quota), known_cases, search.sweep(1))
        return replace(self._task(search, work), is_ready=lambda: search.is_ready)

    def _task(self, search: Search, work: Work[None]) -> Task:
        return Task(self._guarded(work, search.op), search.op)

    def _prepare_searches(self) -> list[Search]:
        """What cannot run is refused now, since an op's turn may be hours away."""
        for op in self._plan.searches:
            with self._recording_errors(op):
                self._search_of(op)
        searches = list(self._searches.values())
        unfit = [search for search in searches if search.tally.outcomes["unfit-shape"]]
        if unfit and len(unfit) == len(self._plan.searches):
            reason = unfit[0].tally.summary.notes[0]
            self._emit(Update.of_error(UsageError(f"no op can run: {reason}")))
        return searches

    def _search_of(self, name: str) -> Search:
        """An op that is only replayed gets one too, for its counts and for shrinking."""
        return self._searches.get(name) or self._new_search(name, [])

    def _new_search(self, name: str, recorded: list[Case]) -> Search:
        """It takes the place of any that the op has had, and goes on with its counts."""
        op = find_op(name)
        settings = self._settings
        info = self.checker.workers.info
        shapes = settings.shapes if name in self._plan.searches else None
        support = support_of(op, info, settings.dtypes, settings.formats, shapes)
        support, refusals = shapes_taken(op, support, settings, info)
        seed = f"{settings.seed}/{self._seat.worker}/{name}"
        properties = list(map(find_property, self._plan.searches.get(name, [GRADIENTS])))
        source = source_for(op, support, seed, settings.max_elements, recorded)
        suitable = properties_for(op, properties, settings.properties)
        search = Search(self.checker, source, suitable, recorded)
        search.tally.summary.only_replayed = name not in self._plan.searches
        search.tally.declined.update(each.name for each in properties if each not in suitable)
        for note in (*refusals, *formats_left_out(support)):
            search.tally.note(note)
        if shapes and not support.shapes:
            search.give_up("unfit-shape")
        self._searches[name] = search
        return search

    def _replay_all(self, paths: Sequence[Path], *, optional: bool = False) -> Work[None]:
        for path in paths:
            with self._recording_errors():
                self._replay(path, self._seat.locate(path), REPLAY, optional=optional)
            yield

    def _replay_as_time_allows(self) -> Work[None]:
        paths = self._seat.part_of(self._plan.optional_cases)
        end = self._clock.now() + self._clock.remaining * _CORPUS_PART
        yield from until(lambda: self._clock.now() > end, self._replay_all(paths, optional=True))

    def _try_known_issues(self, op: str) -> Work[None]:
        """Runs each known issue's own case, to learn whether it still fails."""
        for path in self.checker.known.cases_of(op, self._settings.allows):
            with self._recording_errors():
                self._replay(path, path, RETRY, optional=True)
            yield

    def _replay(self, path: Path, here: Path, purpose: Purpose, *, optional: bool) -> None:
        """`path` is what the plan calls the file, and `here` is where it lies on this host."""
        if here.resolve() in self._replayed:
            self._emit(Update(settled=[str(path)]))
            return
        workers = self.checker.workers
        file = load_case(here)
        if optional and not workers.pace.allows_stored(file.case):
            return
        no_room = why_no_room(file.case, workers.info)
        if no_room and not optional:
            raise UsageError(f"{path}: too large: {no_room}")
        self._search_of(file.op)
        if not is_shipped(here):
            self._reporter.ops_with_own_cases.add(file.op)
        with self._schedule.charging(file.op):
            entry, _ = replay(self.checker, str(path), file, purpose)
        self._replayed.add(here.resolve())
        self._reporter.replayed(entry, here, file.case, listed=purpose.counts)

    def _guarded(self, work: Work[None], op: str | None = None) -> Work[None]:
        with self._recording_errors(op):
            yield from work

    @contextmanager
    def _recording_errors(self, op: str | None = None) -> Iterator[None]:
        """An error in one op's declaration, or in our handling of it, leaves the others to run."""
        try:
            yield
        except TargetError:
            raise
        except UsageError as error:
            self._emit(Update.of_error(error))
        except Exception as error:
            self._emit(Update.of_error(own_error(error, op)))

    def _report_changes(self) -> None:
        self._report({op for op, tally in self.checker.tallies.items() if tally.has_changed})

    def _report(self, ops: set[str]) -> None:
        for op in sorted(ops):
            self._reporter.report(op)
