"""Checking a model's own calls as they were made, and telling what became of each."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from gradfuzz.catalog import find_op
from gradfuzz.engine.check import Checker
from gradfuzz.engine.dealing import with_the_chips_formats
from gradfuzz.engine.schedule import Work
from gradfuzz.engine.search import Search
from gradfuzz.engine.verdict import Verdict
from gradfuzz.model.case import CHEAP_ELEMENTS, Case, is_output
from gradfuzz.model.errors import TargetError, UsageError, own_error
from gradfuzz.model.giant import is_giant, period_of, repeating
from gradfuzz.model.recipes import Recipe
from gradfuzz.recording.recorded import RecordedCall
from gradfuzz.recording.seen import Pass, UnusableCallError
from gradfuzz.reports.wording import EXPLANATIONS, MARKS, clipped, one_line
from gradfuzz.store.summary import COMPARED, Outcome
from gradfuzz.store.update import Update
from gradfuzz.strategies.draft import Draft
from gradfuzz.strategies.edits import without_dropout
from gradfuzz.strategies.filling import finite_range

NO_TIME = "there was no time for it"
UNINFORMATIVE = MARKS["uninformative"].meaning
# A call that ends so has no neighbours that could fare better.
_DEAD_ENDS: tuple[Outcome, ...] = (
    "no-bound",
    "not-applicable",
    "out-of-memory",
    "uninformative",
    "not-emulated",
    "absent",
)
# Until a large call has been timed. This is an elementwise op's reference, on one slow core.
_SECONDS_PER_ELEMENT = 3e-7
_LONGEST_REASON = 200


def in_order_of_worth(calls: Mapping[int, RecordedCall]) -> list[int]:
    """Each op's smallest call, and then those that stand for the most calls for their size."""

    def cost(number: int) -> float:
        return (calls[number].elements + CHEAP_ELEMENTS) / calls[number].calls

    by_worth = sorted(calls, key=cost)
    smallest: dict[str, int] = {}
    for number in sorted(by_worth, key=lambda number: calls[number].elements):
        smallest.setdefault(calls[number].op, number)
    firsts = set(smallest.values())
    return sorted(by_worth, key=lambda number: number not in firsts)


class ModelCalls:
    def __init__(
        self,
        calls: Mapping[int, RecordedCall],
        checker: Checker,
        emit: Callable[[Update], None],
        *,
        max_elements: int | None,
    ) -> None:
        self._calls = calls
        self._checker = checker
        self._clock = checker.workers.clock
        self._emit = emit
        self._max_elements = max_elements or math.inf
        self._tried: set[int] = set()
        # By op: the cases that are worth fuzzing round, and how slow its large ones have been.
        self._seeds: defaultdict[str, list[Case]] = defaultdict(list)
        self._seconds_per_element: dict[str, float] = {}

    def check(
        self, numbers: Sequence[int], search_around: Callable[[str, list[Case]], Search]
    ) -> Work[None]:
        """An op's first case gives it a search, which examining a finding needs."""
        searches: dict[str, Search] = {}

        def search_for(case: Case) -> Search:
            if case.op not in searches:
                searches[case.op] = search_around(case.op, [case])
            return searches[case.op]

        for number in numbers:
            call = self._calls[number]
            self._tried.add(number)
            with self._checker.schedule.charging(call.op):
                reason = self._why_no_reading_is_compared(call, search_for)
            self._emit(
                Update(calls={number: reason and clipped(one_line(reason), _LONGEST_REASON)})
            )
            yield

    def seeds_of(self, op: str) -> list[Case]:
        """A worker to which no call of the op fell takes the smallest of another's."""
        if self._seeds[op]:
            return self._seeds[op]
        others = [c for n, c in self._calls.items() if c.op == op and n not in self._tried]
        smallest = min(others, key=lambda call: call.elements, default=None)
        if smallest is None or is_giant(smallest.elements):
            return []
        try:
            return [self._case_of(smallest)]
        except UnusableCallError:
            return []

    def _why_no_reading_is_compared(
        self, call: RecordedCall, search_for: Callable[[Case], Search]
    ) -> str | None:
        reason = self._why_not_compared(call, search_for)
        if reason is None:
            return None
        # Calls are told apart by their text, in which NaN equals NaN.
        tried = {repr(call.source)}
        for other in call.other_readings():
            if repr(other.source) in tried:
                continue
            tried.add(repr(other.source))
            its_reason = self._why_not_compared(other, search_for)
            if its_reason is None:
                return None
            if its_reason != UNINFORMATIVE:
                # The later readings differ only in their values.
                break
        return reason

    def _why_not_compared(
        self, call: RecordedCall, search_for: Callable[[Case], Search]
    ) -> str | None:
        """No trouble with one call may end the run, or keep the others from their turn."""
        try:
            case = self._case_of(call)
            if self._seconds_for(case) > self._clock.remaining:
                return NO_TIME
            verdict = self._check(case, search_for(case))
            # A written case's zeros are its point, so other values would make it another case.
            may_liven = verdict.outcome == "uninformative" and call.written_for is None
            if may_liven and (livelier := _without_zeros(case)) != case:
                verdict = self._check(livelier, search_for(case))
            reason = _reason_for(verdict, call.written_for)
            if verdict.outcome == "no-bound" and (steady := without_dropout(verdict.editable)):
                # That is another call, so it does not count. It still tests the kernel.
                case = replace(steady.case, made_in=case.made_in)
                verdict = self._check(case, search_for(case))
        except UnusableCallError as error:
            return str(error)
        except UsageError as error:
            if not find_op(call.op).built_in:
                # The op's declaration is at fault, which its author has to hear of.
                self._emit(Update.of_error(error))
            return str(error)
        except TargetError:
            raise
        except Exception as error:
            self._emit(Update.of_error(own_error(error, call.op)))
            return "a bug in gradfuzz itself"
        if verdict.outcome not in _DEAD_ENDS and self._may_have_neighbours(case):
            self._seeds[case.op].append(case)
        return reason

    def _case_of(self, call: RecordedCall) -> Case:
        if call.elements > self._max_elements:
            raise UnusableCallError("it is larger than --max-elements")
        case = repeating(find_op(call.op), call.case())
        return replace(case, made_in=tuple(filter(None, call.modules)))

    def _check(self, case: Case, search: Search) -> Verdict:
        began = self._clock.now()
        draft = Draft.of(search.source.op, case)
        settings = with_the_chips_formats(self._checker.workers.info)
        verdict = search.check(draft.with_settings(settings))
        if (elements := period_of(case).elements) > CHEAP_ELEMENTS and verdict.passed:
            self._seconds_per_element[case.op] = (self._clock.now() - began) / elements
        return verdict

    def _seconds_for(self, case: Case) -> float:
        """A check that has begun is finished, so one that would overrun the run is not begun."""
        elements = period_of(case).elements
        if elements <= CHEAP_ELEMENTS:
            return 0.0
        return elements * self._seconds_per_element.get(case.op, _SECONDS_PER_ELEMENT)

    def _may_have_neighbours(self, case: Case) -> bool:
        """An undeclared op has no small calls to turn to, once it has had a few giant ones."""
        is_endless = is_giant(case.elements) and not find_op(case.op).is_declared
        return self._clock.is_timed or not is_endless


def _reason_for(verdict: Verdict, written_for: Pass | None) -> str | None:
    """None if the call was compared."""
    outcome = verdict.outcome
    if outcome == "passed" and written_for and not _is_informative_of(verdict, written_for):
        return UNINFORMATIVE
    if outcome in COMPARED:
        has_all_results = verdict.comparison is not None and not (verdict.error or verdict.is_fatal)
        return None if has_all_results else "the target gave no result to compare"
    if outcome in EXPLANATIONS and verdict.detail:
        return EXPLANATIONS[outcome].format(verdict.detail)
    if outcome == "not-applicable" and verdict.detail:
        return verdict.detail
    return MARKS[outcome].meaning


def _is_informative_of(verdict: Verdict, kernels_pass: Pass) -> bool:
    """A backward kernel that gives zeros is not tested by the output before it, nor the reverse."""
    results = verdict.comparison.informative if verdict.comparison else ()
    return any(is_output(result) == (kernels_pass == "forward") for result in results)


def _without_zeros(case: Case) -> Case:
    """The same call with other values in its tensors of zeros, such as a new bias."""
    names = [operand.name for operand in case.operands]
    for operand in case.operands:
        if operand.is_float and operand.elements and finite_range(operand.values) == (0, 0):
            # A tensor that is passed twice gets the same values twice.
            seed = names.index(operand.same_as or operand.name)
            values = Recipe("uniform", seed, scale=0.25, offset=0.75)
            case = case.with_operand(operand.name, values=values)
    return case
