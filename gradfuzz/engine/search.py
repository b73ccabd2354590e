"""Searching one op: which draft comes next, and under which property it is checked."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from random import Random

from gradfuzz.catalog import find_property
from gradfuzz.engine.check import Checker
from gradfuzz.engine.dealing import dealt, settings_wanted, with_the_chips_formats
from gradfuzz.engine.guidance import Guide
from gradfuzz.engine.purposes import SEARCH
from gradfuzz.engine.references import MOST_AHEAD
from gradfuzz.engine.schedule import Work
from gradfuzz.engine.sources import Source
from gradfuzz.engine.spot_checks import look_for_a_second_finding
from gradfuzz.engine.verdict import Verdict
from gradfuzz.model import formats
from gradfuzz.model.case import CHEAP_ELEMENTS, GRADIENTS, LARGE, Case
from gradfuzz.model.errors import UsageError
from gradfuzz.model.giant import GIANT_CASES, is_giant
from gradfuzz.model.property import Property
from gradfuzz.store.exit_status import is_unaccounted_for
from gradfuzz.store.summary import Outcome
from gradfuzz.strategies.draft import Draft
from gradfuzz.strategies.large import Band, BandCases

# An op is given up once this many cases in a row could not be compared.
_FRUITLESS_CASES = 400
# How many passes the survey wants in each dtype, and how many sets of values it tries for them.
_SURVEY_PASSES = 4
_SURVEY_TRIES = 10
# The first case of a band waits for a few small ones, which make cheaper findings.
_CASES_BEFORE_A_BAND = 24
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
        self._settings = dealt(checker.workers.info, Random(source.seed))
        self._has_gradients = any(property.name == GRADIENTS for property in properties)
        self._neighbours = source.neighbours(recorded) if recorded else None
        self._guide = Guide(source, checker.workers.info.fused_kernels.get(self.op))
        self._queue: deque[Draft] = deque()
        # In a timed run, the layouts of a band's call wait here until there is time for each.
        self._waiting: defaultdict[Band, deque[Draft]] = defaultdict(deque)
        self._seconds_on: defaultdict[Band, float] = defaultdict(float)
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
                # A pass that a known issue would have excused anyway does not count as compared.
                if verdict.unexcused or (verdict.passed and self._is_compared(dtype, format)):
                    break

    def as_it_is(self, draft: Draft) -> None:
        """Checks a giant case, under `gradients` if that is searched."""
        if self._is_given_up:
            return
        draft = draft.with_settings(with_the_chips_formats(self._checker.workers.info))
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
        self.tally.summary.wants_large = self._wants_large
        was_counted = verdict.gap is None and not verdict.out_of_memory
        self._fruitless = 0 if was_counted else self._fruitless + 1
        self._shares.note(case.property_name, verdict)
        self._guide.note(verdict)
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
        info = self._checker.workers.info
        summary.wanted_settings = settings_wanted(info, has_base_formats=support.base)
        # Only the emulator sees which kernels are launched.
        if info.kind == "emulator" and self.op in info.fused_kernels:
            self.tally.kernel(info.fused_kernels[self.op].name)
        self.tally.has_gradients = self._has_gradients
        for property in properties:
            # One that stays without an outcome is reported as not reached.
            self.tally.by_property.setdefault(property.name, Counter())

    @property
    def _takes_plain_cases(self) -> bool:
        # With a giant shape, plain cases would take all the time.
        has_giant = any(is_giant(math.prod(shape)) for shape in self.source.support.shapes)
        return self._has_gradients and not (self._is_given_up or self._neighbours or has_giant)

    @property
    def _wants_large(self) -> bool:
        """A timed run may end before it has come to a large case, and that is a gap."""
        return self._clock.is_timed and self.source.large.exist and not self._neighbours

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
        summary = self.tally.summary
        for turn in range(len(summary.dtypes)):
            for place, format in enumerate(summary.formats):
                dtype = summary.dtypes[(turn + place) % len(summary.dtypes)]
                if not self._is_compared(dtype, format):
                    yield dtype, format

    def _is_compared(self, dtype: str, format: int) -> bool:
        cell = self.tally.snapshot().cell(dtype, format)
        return cell is not None and cell.compared > 0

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
        elif not self._clock.is_timed and (due := self._band_due(quota)):
            self._queue += due.next() or self.source.ordinary()
        else:
            self._queue += self.source.ordinary()
        if not self._queue:
            self.give_up(None if self.source.has_calls else "no-bound", self.source.why_empty)

    def _next_neighbour(self, neighbours: Iterator[list[Draft]]) -> list[Draft]:
        """Only a timed run has room for more than a few giant ones. Drawn cases take the rest."""
        drafts = next(neighbours)
        if self._clock.is_timed or not any(is_giant(draft.case.elements) for draft in drafts):
            return drafts
        self._giant_neighbours += 1
        return drafts if self._giant_neighbours < GIANT_CASES else self.source.ordinary()

    def _band_due(self, quota: float) -> BandCases | None:
        bands = (self.source.large, self.source.medium)
        return next((cases for cases in bands if self._is_due(cases, quota)), None)

    def _is_due(self, cases: BandCases, quota: float) -> bool:
        band, summary = cases.band, self.tally.summary
        # The number of the case that it would be.
        number = summary.cases + len(self._queue) + 1
        first = min(_CASES_BEFORE_A_BAND, quota / 2)
        if not cases.exist or number <= first:
            return False
        is_its_turn = number > first + cases.turns * band.cases_apart
        if not self._clock.is_timed:
            return is_its_turn
        is_first_large = cases is self.source.large and summary.largest <= LARGE
        if is_first_large and not self._pace.compiles_slowly:
            return is_its_turn or cases.turns < _TRIES_AT_A_LARGE_CASE
        allowed = band.share_of_time * self._checker.schedule.seconds_on(self.op)
        return is_its_turn and self._seconds_on[band] <= allowed

    def _next_draft(self, quota: float) -> tuple[Draft, Band | None]:
        """With the band whose time it takes, in a timed run."""
        if not self._neighbours and (guided := self._guide.next()):
            return guided, None
        if self._clock.is_timed and not self._neighbours:
            bands = [self.source.large] if self._checker.schedule.large_cases_have_time else []
            for cases in (*bands, self.source.medium):
                waiting = self._waiting[cases.band]
                if not waiting and self._is_due(cases, quota):
                    waiting += cases.next()
                if waiting:
                    return waiting.popleft(), cases.band
        return self._queue.popleft(), None

    def _check_next(self, quota: float) -> None:
        began = self._clock.now()
        drawn, band = self._next_draft(quota)
        draft = self._affordable(drawn)
        references = self._checker.references
        references.when_idle(partial(self._look_ahead, quota))
        try:
            self._check_in_its_settings(draft, quota)
        finally:
            references.when_idle(None)
        seconds = self._clock.now() - began
        if band is not None:
            self._seconds_on[band] += seconds
        if draft.case.elements > LARGE:
            self._checker.schedule.charge_to_large_cases(seconds)

    def _check_in_its_settings(self, draft: Draft, quota: float) -> None:
        workers = self._checker.workers
        settings = next(self._settings)
        if is_giant(draft.case.elements):
            # Another stream or another worker would keep as much memory again.
            settings = with_the_chips_formats(workers.info)
        # A launch that fails in the task queue costs a worker, so the case runs without it first.
        blocking = draft.with_settings(settings.with_value("task_queue", 0))
        # Another property would need other kernels, which there may be no time to compile.
        if self._has_gradients and not self._pace.allows(draft.case):
            verdict: Verdict | None = self.check(blocking)
        else:
            verdict = self._check_under_a_property(blocking)
        if verdict is None or verdict.gap or verdict.unexcused or verdict.reply.failures:
            return
        if settings.task_queue and self.tally.summary.cases < quota:
            queued = verdict.editable.with_settings(settings)
            if workers.is_at_hand(queued.case):
                self.check(queued)

    def _check_under_a_property(self, draft: Draft) -> Verdict | None:
        property = self._property_for(draft.case)
        if property is None:
            self._fruitless += 1
        else:
            verdict = self.check(self.source.under(property, draft))
            if verdict.outcome != "not-applicable":
                return verdict
        # The draft is not wasted on a property that says nothing of it.
        if self._has_gradients:
            return self.check(draft)
        if self._fruitless >= _FRUITLESS_CASES and not self.tally.outcomes.total():
            self.give_up("not-applicable", "none of the chosen properties applies to it")
        return None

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
            # An undeclared op's case may have no reference, which only its check finds out.
            if draft.case.elements <= CHEAP_ELEMENTS // 2 and self.source.op.is_declared:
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
