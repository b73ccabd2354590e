"""References, shared by the layouts and properties of one set of values, and computed ahead."""

from collections.abc import Callable

from gradfuzz.catalog import find_op
from gradfuzz.model.case import Case
from gradfuzz.model.steps import Steps, forward_and_backward
from gradfuzz.oracle.expectation import Expectation
from gradfuzz.oracle.giant import GiantExpectation
from gradfuzz.store.condition import Extremes


class References:
    def __init__(self, pulse: Callable[[], None]) -> None:
        self._pulse = pulse
        self._current: Expectation | None = None
        self._next: Expectation | None = None
        self._idle_work: Callable[[], None] | None = None

    def of(self, case: Case) -> Expectation:
        key = Expectation.key_of(case)
        if self._current is None or self._current.key != key:
            # Freed first, so that two large cases are never held at once.
            self._current = None
            ahead, self._next = self._next, None
            self._current = ahead if ahead and ahead.key == key else self._new(case)
        return self._current

    def prepared(self, case: Case, steps: Steps) -> Expectation:
        expected = self.of(case)
        if steps is not forward_and_backward:
            op, arrays = find_op(case.op), expected.arrays
            expected = Expectation(op, case, self._pulse, steps, arrays=arrays)
        expected.prepare()
        return expected

    def extremes(self, case: Case) -> Extremes:
        return Extremes.of(self.of(case).arrays)

    def anticipate(self, case: Case) -> None:
        """Works out the next case's reference, unless it is the one at hand."""
        if self._current is None or self._current.key != Expectation.key_of(case):
            self._next = self._new(case)
            self._next.prepare()

    def when_idle(self, work: Callable[[], None] | None) -> None:
        """Work to do, once, if the target is next busy with a case whose reference is ready."""
        self._idle_work = work

    def meanwhile(self, needed: Expectation | None) -> Callable[[], None]:
        """The best use of the wait for the target."""
        work, self._idle_work = self._idle_work, None
        if needed is not None and not needed.is_prepared:
            return needed.prepare
        return work or (lambda: None)

    def _new(self, case: Case) -> Expectation:
        kind = GiantExpectation if case.repeats else Expectation
        return kind(find_op(case.op), case, self._pulse)
