"""Searching one op: which draft comes next, and under which property it is checked."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

from gradfuzz.catalog import find_property
from gradfuzz.engine.check import Checker
from gradfuzz.engine.purposes import SEARCH
from gradfuzz.engine.references import MOST_AHEAD
from gradfuzz.engine.schedule import Work
from gradfuzz.engine.sources import Source
from gradfuzz.engine.spot_checks import look_for_a_second_finding
from gradfuzz.engine.verdict import Verdict
from gradfuzz.model import formats
from gradfuzz.model.case import CHEAP_ELEMENTS, GRADIENTS, Case
from gradfuzz.model.errors import UsageError
from gradfuzz.model.giant import GIANT_CASES, is_giant
from gradfuzz.model.property import Property
from gradfuzz.store.exit_status import is_unaccounted_for
from gradfuzz.store.summary import Outcome
from gradfuzz.strategies.draft import Draft
from gradfuzz.strategies.shapes import LARGE

# An op is given up once this many cases in a row could not be compared.
_FRUITLESS_CASES = 400
# How many passes the survey wants in each dtype, and how many sets of values it tries for them.
_SURVEY_PASSES = 4
_SURVEY_TRIES = 10
# The first large case waits for a few small ones, which make cheaper findings.
_CASES_BEFORE_LARGE = 24
_CASES_PER_LARGE = 280
_LARGE_SHARE_OF_TIME = 0.2
# A large case may be refused or avoided, so a timed run tries a few for each op's first.
_TRIES_AT_A_LARGE_CASE = 3
# Sets of values for a shape that had to be compiled, which then cost next to nothing.
_VALUE_SETS_FOR_A_SLOW_SHAPE = 8
# Enough for a slow case's wait to be spent on the references of the quick ones after it.
_DRAWN_AHEAD = 8
# A property that had nothing to say of this many cases in a row is asked this much more rarely.
_PATIENCE = 8
_RARER = 10


class Search:
    def __init__(
        self, checker: Checker, source: Source, properties: list[Property], recorded: list[Case]
    ) -> None:
        """Where there are `recorded` calls, their neighbours take the place of drawn cases."""
        self.op = source.op.name
        self.source = source
        self.tally = checker.tallies[self.op]
        self._checker = checker
        self._clock = checker.workers.clock
        self._pace = checker.workers.pace
        self._shares = _PropertyShares(properties)
        self._has_gradients = any(property.name == GRADIENTS for property in properties)
        self._neighbours = source.neighbours(recorded) if recorded else None
        self._queue: deque[Draft] = deque()
        # In a timed run, the layouts of a large case wait here until there is time for each.
        self._waiting_large: deque[Draft] = deque()
        # The latest draft that passed, whose kernels the target therefore has ready.
        self._compiled: Draft | None = None
        self._fruitless = 0
        self._is_given_up = False
        self._giant_neighbours = 0
        checker.sources[self.op] = source
        self._begin_tally(properties)
        if self.op in checker.workers.info.absent or source.support.is_empty:
            self.give_up("absent", "this target lacks the op, or the dtypes and formats asked for")

    @property
    def is_ready(self) -> bool:
        """An op whose cases are all left out waits until its findings say what they need."""
        is_stalled = self._fruitless >= _FRUITLESS_CASES
        return not (is_stalled and self._checker.findings.are_pending(self.op))

    def give_up(self, outcome: Outcome | None, note: str | None = None) -> None:
        self._is_given_up = True
        if outcome is not None:
            self.tally.outcomes[outcome] += 1
        if note is not None:
            self.tally.note(note)

    def survey(self) -> Work[None]:
        """A few plain cases in each dtype, which need no compiling wherever that can be helped."""
        if not self._takes_plain_cases:
            return
        for dtype in self.source.support.dtypes:
            # One call may break a limit of the target's, and then the next is tried.
            for plain in self.source.plain(dtype, self.tally.summary.formats[0]):
                verdict = yield from self._survey_with(plain)
                if verdict.outcome != "unsupported":
                    break

    def sweep(self, part: float) -> Work[None]:
        """One plain case in each dtype and format that has had none.

        It ends early if compiling has had `part` of its share of the time.
        """
        if not self._takes_plain_cases:
            return
        for dtype, format in self._pairs_not_compared():
            if not self._pace.allows_plain(part):
                return
            # One call may break a limit of the target's, or meet a known issue.
            for plain in self.source.plain(dtype, format):
                verdict = self.check(plain)
                yield
                if verdict.unexcused or verdict.passed:
                    break

    def as_it_is(self, draft: Draft) -> None:
        """Checks a recorded or a giant case, under `gradients` if that is searched."""
        if self._is_given_up:
            return
        if self._has_gradients:
            self.check(draft)
        else:
            self._check_under_a_property(draft)

    def cases(self, quota: float = math.inf) -> Work[None]:
        while not self._is_given_up and self._wants_more(quota):
            self._refill(quota, at_least=1)
            if self._queue:
                self._check_next(quota)
            is_stalled = self._fruitless >= _FRUITLESS_CASES
            if is_stalled and not self._checker.findings.are_pending(self.op):
                return
            yield
            if is_stalled:
                # It has waited for its findings to be examined, so fewer cases may be left out now.
                self._fruitless = 0

    def check(self, draft: Draft) -> Verdict:
        case = draft.case
        verdict = self._checker.check(case, SEARCH, draft=draft)
        self.tally.summary.draws = self.source.draws
        was_counted = verdict.gap is None and not verdict.out_of_memory
        self._fruitless = 0 if was_counted else self._fruitless + 1
        self._shares.note(case.property_name, verdict)
        if verdict.unexcused:
            look_for_a_second_finding(self._checker, verdict)
        elif verdict.passed and case.property_name == GRADIENTS and case.elements <= CHEAP_ELEMENTS:
            self._note_compiled(draft, verdict)
        return verdict

    def _begin_tally(self, properties: list[Property]) -> None:
        support = self.source.support
        summary = self.tally.summary
        summary.family = self.source.op.family
        summary.built_in = self.source.op.built_in
        summary.dtypes = list(support.dtypes)
        summary.formats = [formats.BASE, *support.formats] if support.base else [*support.formats]
        self.tally.has_gradients = self._has_gradients
        for property in properties:
            # One that stays without an outcome is reported as not reached.
            self.tally.by_property.setdefault(property.name, Counter())

    @property
    def _takes_plain_cases(self) -> bool:
        # With a giant shape, plain cases would take all the time.
        has_giant = any(is_giant(math.prod(shape)) for shape in self.source.support.shapes)
        return self._has_gradients and not (self._is_given_up or self._neighbours or has_giant)

    def _survey_with(self, plain: Draft) -> Work[Verdict]:
        enough = self.tally.outcomes["passed"] + _SURVEY_PASSES
        verdict = self.check(plain)
        yield
        for _ in range(_SURVEY_TRIES):
            if verdict.unexcused or verdict.gap or self.tally.outcomes["passed"] >= enough:
                break
            verdict = self.check(self.source.with_new_values(plain))
            yield
        return verdict

    def _pairs_not_compared(self) -> Iterator[tuple[str, int]]:
        """In an order that brings every format up among the first few."""
        summary = self.tally.snapshot()
        for turn in range(len(summary.dtypes)):
            for place, format in enumerate(summary.formats):
                dtype = summary.dtypes[(turn + place) % len(summary.dtypes)]
                cell = summary.cell(dtype, format)
                if cell is None or not cell.compared:
                    yield dtype, format

    def _wants_more(self, quota: float) -> bool:
        cases = self.tally.summary.cases
        if cases < quota:
            return True
        # A few cases can all be uninformative by chance, or miss a dtype. Then more are run.
        may_go_on = 0 < cases < quota + _FRUITLESS_CASES
        return may_go_on and is_unaccounted_for(self.tally.snapshot())

    def _refill(self, quota: float, *, at_least: float) -> None:
        if len(self._queue) >= at_least or self._is_given_up:
            return
        if self._neighbours:
            self._queue += self._next_neighbour(self._neighbours)
        elif not self._clock.is_timed and self._is_large_due(quota):
            self._queue += self.source.large.next() or self.source.ordinary()
        else:
            self._queue += self.source.ordinary()
        if not self._queue:
            self.give_up(None, "its strategy drew no call within --max-elements")

    def _next_neighbour(self, neighbours: Iterator[list[Draft]]) -> list[Draft]:
        """Only a timed run has room for more than a few giant ones. Drawn cases take the rest."""
        drafts = next(neighbours)
        if self._clock.is_timed or not any(is_giant(draft.case.elements) for draft in drafts):
            return drafts
        self._giant_neighbours += 1
        return drafts if self._giant_neighbours < GIANT_CASES else self.source.ordinary()

    def _is_large_due(self, quota: float) -> bool:
        large = self.source.large
        summary = self.tally.summary
        # The number of the case that it would be.
        number = summary.cases + len(self._queue) + 1
        first = min(_CASES_BEFORE_LARGE, quota / 2)
        if not large.exist or number <= first:
            return False
        is_its_turn = number > first + large.turns * _CASES_PER_LARGE
        if not self._clock.is_timed:
            return is_its_turn
        if summary.largest <= LARGE and not self._pace.compiles_slowly:
            return is_its_turn or large.turns < _TRIES_AT_A_LARGE_CASE
        schedule = self._checker.schedule
        allowed = _LARGE_SHARE_OF_TIME * schedule.seconds_on(self.op)
        return is_its_turn and schedule.seconds_on_large_cases_of(self.op) <= allowed

    def _next_draft(self, quota: float) -> Draft:
        draws_large = self._clock.is_timed and not self._neighbours
        if draws_large and self._checker.schedule.large_cases_have_time:
            if not self._waiting_large and self._is_large_due(quota):
                self._waiting_large += self.source.large.next()
            if self._waiting_large:
                return self._waiting_large.popleft()
        return self._queue.popleft()

    def _check_next(self, quota: float) -> None:
        began = self._clock.now()
        draft = self._affordable(self._next_draft(quota))
        references = self._checker.references
        references.when_idle(partial(self._look_ahead, quota))
        try:
            # Another property would need other kernels, which there may be no time to compile.
            if self._has_gradients and not self._pace.allows(draft.case):
                self.check(draft)
            else:
                self._check_under_a_property(draft)
        finally:
            references.when_idle(None)
        if draft.case.elements > LARGE:
            self._checker.schedule.charge_to_large_cases(self.op, self._clock.now() - began)

    def _check_under_a_property(self, draft: Draft) -> None:
        property = self._property_for(draft.case)
        if property is None:
            self._fruitless += 1
        else:
            verdict = self.check(self.source.under(property, draft))
            if verdict.outcome != "not-applicable":
                return
        # The draft is not wasted on a property that says nothing of it.
        if self._has_gradients:
            self.check(draft)
        elif self._fruitless >= _FRUITLESS_CASES:
            self.give_up("not-applicable", "none of the chosen properties applies to it")

    def _property_for(self, case: Case) -> Property | None:
        """The one that is furthest behind its share, of those that take the case."""
        if is_giant(case.elements):
            self.tally.declined.update(self.tally.by_property.keys() - {GRADIENTS})
        # Large cases are few, and they are there for the code paths of the plain call.
        if self._has_gradients and case.elements > CHEAP_ELEMENTS:
            return find_property(GRADIENTS)
        if is_giant(case.elements):
            return None
        for property in self._shares.most_owed_first():
            if _takes(property, case):
                self._shares.charge(property)
                return property
            self.tally.declined.add(property.name)
        return None

    def _look_ahead(self, quota: float, has_answered: Callable[[], bool]) -> None:
        """Draws, and computes references, while the target is busy.

        Only the references depend on how long that is, so a seed still repeats the draws.
        """
        self._refill(quota, at_least=min(_DRAWN_AHEAD, quota - self.tally.summary.cases))
        for draft in islice(self._queue, MOST_AHEAD):
            if has_answered():
                return
            if draft.case.elements <= CHEAP_ELEMENTS // 2:
                self._checker.references.anticipate(draft.case)

    def _affordable(self, draft: Draft) -> Draft:
        """While compiling has had its share: in base formats, or in a shape that is ready."""
        if self._pace.allows(draft.case) or self._is_compiled(draft):
            return draft
        untiled = draft.changing(format=formats.NO_CAST)
        if self.source.support.base and self._pace.allows(untiled.case):
            return untiled
        return self.source.with_new_values(self._compiled) if self._compiled else draft

    def _is_compiled(self, draft: Draft) -> bool:
        return self._compiled is not None and _kernel_key(self._compiled) == _kernel_key(draft)

    def _note_compiled(self, draft: Draft, verdict: Verdict) -> None:
        was_slow = self._clock.is_timed and self._pace.was_compiled(draft.case, verdict.seconds)
        if was_slow and not self._is_compiled(draft):
            for _ in range(_VALUE_SETS_FOR_A_SLOW_SHAPE):
                self._queue.appendleft(self.source.with_new_values(draft))
        if verdict.informative:
            self._compiled = draft


class _PropertyShares:
    """How much of its share of an op's cases each property has had."""

    def __init__(self, properties: list[Property]) -> None:
        self._properties = {property.name: property for property in properties}
        # Each case counts as the inverse of its property's share.
        self._had = {property.name: 1 / property.share for property in properties}
        # How many of its cases in a row have said nothing.
        self._in_vain: Counter[str] = Counter()

    def most_owed_first(self) -> list[Property]:
        return sorted(self._properties.values(), key=lambda property: self._had[property.name])

    def charge(self, property: Property) -> None:
        cases = _RARER if self._in_vain[property.name] >= _PATIENCE else 1
        self._had[property.name] += cases / property.share

    def note(self, name: str, verdict: Verdict) -> None:
        self._in_vain[name] = self._in_vain[name] + 1 if verdict.gap else 0
        if verdict.outcome == "not-applicable" and self._in_vain[name] < _PATIENCE:
            # It keeps its turn.
            self._had[name] -= 1 / self._properties[name].share


def _takes(property: Property, case: Case) -> bool:
    try:
        return property.where(case)
    except Exception as error:
        if property.built_in:
            raise
        raise UsageError(f"property {property.name!r}: its `where` raised {error!r}") from error


def _kernel_key(draft: Draft) -> object:
    """All that a compiled kernel depends on."""
    case = draft.case
    return case.options, [(o.shape, o.dtype, o.format, o.strides) for o in case.operands]
