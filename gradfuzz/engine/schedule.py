"""The run's time: when it ends, what it was spent on, and whose turn it is."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")

# Work is a generator that yields after each case, so that other work can have a turn.
Work = Generator[None, None, T]

# While there are searches to run, all findings together get this part of a timed run. A slow
# case can overrun it, so a third would leave the searches under 60%.
FINDINGS_SHARE = 1 / 4
# Findings may run this far ahead of their share, so that a quick one is dealt with at once.
_HEAD_START_SECONDS = 5.0
# Every op wants a large case early. On a slow machine, or beside a slow finding, those would leave
# little time for all other cases, so together they get this part of the searches' time.
_LARGE_CASES_SHARE = 1 / 3
# Every op gets about this many turns, so that all have had much the same time when the run ends.
_TURNS_PER_OP = 8
_SHORTEST_TURN = 0.25
_LONGEST_TURN = 5.0
_TICK_SECONDS = 0.5
# How long the case under way may go on after a signal.
_GRACE_SECONDS = 2.0
# The account of all the time that findings have cost.
_FINDINGS = object()
# The account of the large cases that the searches have run.
_LARGE_CASES = object()


class StoppedError(BaseException):
    """The run is over, by request or because its time is spent. Unwinds whatever is under way."""


class Clock:
    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self.now = now
        self.end = math.inf
        # Signal handlers and other threads set this, through `request_stop`.
        self._stop_requested_at = math.inf
        self._is_finishing = False
        self._listeners: list[Callable[[], object]] = []
        self._next_tick = 0.0

    @property
    def is_timed(self) -> bool:
        """Timing may steer a run of --time. It must not steer one of --cases: a seed repeats it."""
        return self.end < math.inf

    @property
    def remaining(self) -> float:
        return self.end - self.now()

    @property
    def stop_requested(self) -> bool:
        return self._stop_requested_at < math.inf

    def request_stop(self) -> None:
        self._stop_requested_at = min(self._stop_requested_at, self.now())

    def on_tick(self, listener: Callable[[], object]) -> None:
        self._listeners.append(listener)

    def pulse(self) -> None:
        """Whatever waits or loops calls this. It raises `StoppedError` when the run must end."""
        now = self.now()
        if now >= self._next_tick:
            self._next_tick = now + _TICK_SECONDS
            for listener in self._listeners:
                listener()
        if self._is_finishing:
            must_end = now > self._stop_requested_at + _GRACE_SECONDS
        else:
            must_end = self.stop_requested or now > self.end
        if must_end:
            raise StoppedError

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """For a case under way, which outlasts the deadline, and a signal by a few seconds.

        To drop it would hide a hang, or leave a known issue looking new.
        """
        was_finishing = self._is_finishing
        self._is_finishing = True
        try:
            yield
        finally:
            self._is_finishing = was_finishing


@dataclass(eq=False)
class Task:
    work: Work[None]
    # Its time is charged to this op. Work that visits several ops charges each by itself.
    op: str | None = None
    is_ready: Callable[[], bool] = lambda: True
    # Each of its turns is taken within this context.
    during_a_turn: Callable[[], AbstractContextManager[object]] = nullcontext
    # A task of weight 2 gets twice the time of one of weight 1.
    weight: float = 1.0
    seconds: float = 0.0
    is_done: bool = False


class Schedule:
    """Gives tasks their turns, and keeps the accounts of time."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self._began = clock.now()
        self._has_waited_for_a_hang = False
        self._searches: list[Task] = []
        self._turn_end = math.inf
        self._spent: defaultdict[Hashable, float] = defaultdict(float)
        # For each account that is being charged now, since when.
        self._charged_since: dict[Hashable, float] = {}

    def start(self, seconds: float) -> None:
        self._began = self.clock.now()
        self.clock.end = self._began + seconds

    def run_whole(self, task: Task) -> None:
        """With no turns for anything else."""
        self._take_turn(task, math.inf)

    def share(self, searches: list[Task], examinations: Callable[[], list[Task]]) -> None:
        """Runs the searches and the examinations of findings until nothing is left to do.

        `examinations` gives those that are unfinished at the moment.
        """
        self._searches = searches
        turn = self._turn_seconds(len(searches))
        while True:
            ready = self._ready_searches()
            waiting = examinations()
            if waiting and (self.findings_have_time or not ready):
                self._examine_for(turn, self._next_of(waiting))
            elif ready:
                self._search_for(turn, self._next_of(ready), examinations)
            else:
                return

    def turn_is_over(self) -> bool:
        return self.clock.now() >= self._turn_end

    @property
    def findings_have_time(self) -> bool:
        if not self.clock.is_timed:
            return True
        elapsed = self.clock.now() - self._began
        earned = FINDINGS_SHARE * elapsed + _HEAD_START_SECONDS
        return self._seconds_of(_FINDINGS) < min(earned, self._whole_share)

    @property
    def large_cases_have_time(self) -> bool:
        searched = self.clock.now() - self._began - self._seconds_of(_FINDINGS)
        return self._seconds_of(_LARGE_CASES) <= _LARGE_CASES_SHARE * searched

    @property
    def seconds_left_for_findings(self) -> float:
        if not self._ready_searches():
            return self.clock.remaining
        return min(self.clock.remaining, self._whole_share - self._seconds_of(_FINDINGS))

    def seconds_on(self, op: str) -> float:
        return self._seconds_of(op)

    def seconds_on_findings_of(self, op: str) -> float:
        return self._seconds_of((_FINDINGS, op))

    @contextmanager
    def charging(self, *accounts: Hashable) -> Iterator[None]:
        """The time of its block goes to those accounts, once. An op's name is its account."""
        opened = [account for account in accounts if account not in self._charged_since]
        self._charged_since |= dict.fromkeys(opened, self.clock.now())
        try:
            yield
        finally:
            for account in opened:
                self._spent[account] += self.clock.now() - self._charged_since.pop(account)

    def charge_to_findings(self, op: str, seconds: float) -> None:
        """For the time that a search lost by running into a finding."""
        self._spent[_FINDINGS] += seconds
        self._spent[_FINDINGS, op] += seconds

    def charge_to_large_cases(self, seconds: float) -> None:
        self._spent[_LARGE_CASES] += seconds

    def make_up_for_a_hang(self, timeout: float) -> None:
        """The first wait for a hang prolongs the run, since it may be longer than the whole run."""
        if not self._has_waited_for_a_hang:
            self._has_waited_for_a_hang = True
            self.clock.end += timeout

    @property
    def _whole_share(self) -> float:
        return FINDINGS_SHARE * (self.clock.end - self._began)

    def _seconds_of(self, account: Hashable) -> float:
        now = self.clock.now()
        return self._spent[account] + now - self._charged_since.get(account, now)

    def _turn_seconds(self, searches: int) -> float:
        seconds = self.clock.remaining / (_TURNS_PER_OP * max(searches, 1))
        return min(max(seconds, _SHORTEST_TURN), _LONGEST_TURN)

    def _ready_searches(self) -> list[Task]:
        return [task for task in self._searches if not task.is_done and task.is_ready()]

    def _next_of(self, tasks: list[Task]) -> Task:
        """The one that has used least. Without a deadline they simply go in order."""
        if not self.clock.is_timed:
            return tasks[0]
        return min(tasks, key=lambda task: task.seconds / task.weight)

    def _examine_for(self, seconds: float, task: Task) -> None:
        with self.charging(_FINDINGS, (_FINDINGS, task.op)):
            self._take_turn(task, seconds)

    def _search_for(
        self, seconds: float, task: Task, examinations: Callable[[], list[Task]]
    ) -> None:
        def must_give_way() -> bool:
            return not task.is_ready() or (self.findings_have_time and bool(examinations()))

        self._take_turn(task, seconds, must_give_way)

    def _take_turn(
        self, task: Task, seconds: float, must_give_way: Callable[[], bool] = lambda: False
    ) -> None:
        with self.charging(task.op), task.during_a_turn():
            self._turn_end = self.clock.now() + seconds
            self._step(task)
            while not (task.is_done or self.turn_is_over() or must_give_way()):
                self._step(task)

    def _step(self, task: Task) -> None:
        self.clock.pulse()
        began = self.clock.now()
        try:
            next(task.work)
        except StopIteration:
            task.is_done = True
        task.seconds += self.clock.now() - began


def in_turn(*works: Iterable[None]) -> Work[None]:
    """One piece of work after the other."""
    for work in works:
        yield from work


def until(is_over: Callable[[], bool], work: Work[None]) -> Work[bool]:
    """Does the work, or as much as there is time for. Returns whether it was finished."""
    try:
        for _ in work:
            yield
            if is_over():
                return False
    finally:
        work.close()
    return True


def at_once(work: Work[T]) -> T:
    """Does the work with no turns for anything else, and returns its result."""
    while True:
        try:
            next(work)
        except StopIteration as finished:
            result: T = finished.value
            return result
