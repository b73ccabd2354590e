"""References, shared by the layouts and properties of one set of values, and computed ahead."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace

from gradfuzz.catalog import find_op
from gradfuzz.engine.workers import Meanwhile
from gradfuzz.model.case import Case
from gradfuzz.model.op import Function
from gradfuzz.model.steps import Steps, forward_and_backward
from gradfuzz.oracle.expectation import Expectation
from gradfuzz.oracle.giant import GiantExpectation
from gradfuzz.store.needs import Extremes

# How many cases may be drawn, and have their references ready, before their turn.
MOST_AHEAD = 12


class References:
    def __init__(self, pulse: Callable[[], None]) -> None:
        self._pulse = pulse
        self._current: Expectation | None = None
        self._ahead: deque[Expectation] = deque(maxlen=MOST_AHEAD)
        # The same cases are offered at every wait until their turn, and to find a key is slow.
        self._anticipated: deque[Case] = deque(maxlen=MOST_AHEAD)
        self._idle_work: Meanwhile | None = None

    def of(self, case: Case) -> Expectation:
        key = Expectation.key_of(case)
        if self._current is None or self._current.key != key:
            # Freed first, so that two large cases are never held at once.
            self._current = None
            if ready := self._found(key):
                self._ahead.remove(ready)
            self._current = ready or self._new(case)
        return self._current

    def prepared(self, case: Case, steps: Steps) -> Expectation:
        expected = self.of(case)
        if steps is not forward_and_backward:
            op = find_op(case.op)
            expected = Expectation(op, case, self._pulse, steps, arrays=expected.arrays)
        expected.prepare()
        return expected

    def by_formula(self, case: Case, steps: Steps, formula: Function) -> Expectation:
        """What one kernel should give that follows `formula` in place of the op's reference."""
        op = replace(find_op(case.op), reference=formula, fused=True)
        if case.repeats:
            expected: Expectation = GiantExpectation(op, case, self._pulse)
        else:
            expected = Expectation(op, case, self._pulse, steps, arrays=self.of(case).arrays)
        expected.prepare()
        return expected

    def extremes(self, case: Case) -> Extremes:
        return Extremes.of(self.of(case).arrays)

    def anticipate(self, case: Case) -> None:
        """Works out a coming case's reference, unless that has been done."""
        if any(case is earlier for earlier in self._anticipated):
            return
        self._anticipated.append(case)
        key = Expectation.key_of(case)
        is_current = self._current is not None and self._current.key == key
        if not is_current and not self._found(key):
            self._ahead.append(self._new(case))
            self._ahead[-1].prepare()

    def _found(self, key: object) -> Expectation | None:
        return next((ahead for ahead in self._ahead if ahead.key == key), None)

    def when_idle(self, work: Meanwhile | None) -> None:
        """Work to do, once, when the target is next busy."""
        self._idle_work = work

    def meanwhile(self, needed: Expectation | None) -> Meanwhile:
        """The best use of the wait for the target."""
        work = self._idle_work
        self._idle_work = None

        def meanwhile(has_answered: Callable[[], bool]) -> None:
            if needed is not None:
                needed.prepare()
            if work is not None:
                work(has_answered)

        return meanwhile

    def _new(self, case: Case) -> Expectation:
        kind = GiantExpectation if case.repeats else Expectation
        return kind(find_op(case.op), case, self._pulse)
