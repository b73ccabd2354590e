"""Judging one case: the target computes it while the reference is computed here."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from gradfuzz.case import OUTPUT, Case
from gradfuzz.catalog import find_op
from gradfuzz.failure import Failure
from gradfuzz.oracle.compare import Comparison, Observed, compare
from gradfuzz.oracle.reference import Reference, Window, windows
from gradfuzz.targets.messages import Reply
from gradfuzz.targets.target import Target
from gradfuzz.values import Arrays, arrays_of

# Moving and padding a large case takes time that is not the kernel's.
_SECONDS_PER_STORED_ELEMENT = 1e-6


@dataclass
class Verdict:
    case: Case
    reply: Reply
    failures: list[Failure] = field(default_factory=list)
    informative: bool = False
    worst: float = 0.0

    @property
    def passed(self) -> bool:
        return not self.failures and self.reply.excuse is None


class _Expectation:
    """What follows from a case's values alone, and so serves every layout of it."""

    def __init__(self, case: Case, pulse: Callable[[], None]) -> None:
        self.key = self.key_of(case)
        self._op, self._case, self._pulse = find_op(case.op), case, pulse
        self.arrays: Arrays = arrays_of(self._op, case)
        self._windows = list(windows(self._op, case))
        self._whole: Reference | None = None
        self._agreed: tuple[Reply, Comparison] | None = None

    @staticmethod
    def key_of(case: Case) -> object:
        operands = [
            (o.name, o.shape, o.dtype, o.values, o.expanded_axes, o.requires_grad)
            for o in case.operands
        ]
        return case.op, case.options, operands

    @property
    def is_prepared(self) -> bool:
        return self._whole is not None

    def prepare(self) -> None:
        """Pieces are not worked out ahead: that would hold all of them in memory."""
        if self._windows == [()] and self._whole is None:
            self._whole = Reference(self._op, self._case, self.arrays)

    def compare(self, reply: Reply, *, saturates: bool) -> Comparison:
        if self._agreed and _same_results(self._agreed[0], reply):
            return self._agreed[1]
        observed = {name: result and Observed(*result) for name, result in reply.results.items()}
        comparison = compare(self._case, observed, self._pieces(), saturates=saturates)
        if not comparison.failures:
            self._agreed = reply, comparison
        return comparison

    def _pieces(self) -> Iterator[tuple[Window, Reference]]:
        for window in self._windows:
            self._pulse()
            piece = {name: array[window] for name, array in self.arrays.items() if window}
            yield window, self._whole or Reference(self._op, self._case, piece)


def _same_results(a: Reply, b: Reply) -> bool:
    return a.results.keys() == b.results.keys() and all(
        x is y or (x and y and x[0] == y[0] and np.array_equal(x[1], y[1], equal_nan=True))
        for x, y in zip(a.results.values(), b.results.values(), strict=True)
    )


class Judge:
    def __init__(
        self,
        target: Target,
        untouched: Callable[[str], Target],
        timeout: float,
        pulse: Callable[[], None],
    ) -> None:
        self.target, self.timeout = target, timeout
        self._untouched, self._pulse = untouched, pulse
        self._expectation: _Expectation | None = None
        self._anticipated: _Expectation | None = None
        # Work to do, once, while the target runs the next case.
        self.meanwhile: Callable[[], None] | None = None
        self._second: tuple[str, Verdict] | None = None

    def check(self, case: Case, *, timeout: float | None = None) -> Verdict:
        return self._verdict(self.target, case, timeout or self.timeout)

    def anticipate(self, case: Case) -> None:
        """Works out the next case's reference, unless it is the one at hand."""
        if self._expectation is None or self._expectation.key != _Expectation.key_of(case):
            self._anticipated = _Expectation(case, self._pulse)
            self._anticipated.prepare()

    def check_untouched(self, target: str, case: Case) -> Verdict:
        """The op's reference on `cpu` or `decomp`, in a worker that no --preload has touched."""
        if self._second is None or self._second[0] != target or self._second[1].case is not case:
            self._second = target, self._verdict(self._untouched(target), case, self.timeout)
        return self._second[1]

    def arrays(self, case: Case) -> Arrays:
        return self._expecting(case).arrays

    def _expecting(self, case: Case) -> _Expectation:
        key = _Expectation.key_of(case)
        if self._expectation is None or self._expectation.key != key:
            # Freed first, so that two large cases are never held at once.
            self._expectation = self._second = None
            ahead, self._anticipated = self._anticipated, None
            self._expectation = (
                ahead if ahead and ahead.key == key else _Expectation(case, self._pulse)
            )
        return self._expectation

    def _verdict(self, target: Target, case: Case, timeout: float) -> Verdict:
        self._pulse()
        expectation = self._expecting(case)
        target.submit(case, expectation.arrays)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if expectation.is_prepared and self.meanwhile is not None:
                self.meanwhile()
            self.meanwhile = None
            expectation.prepare()
            stored = sum(operand.stored_elements for operand in case.operands)
            reply = target.collect(timeout + stored * _SECONDS_PER_STORED_ELEMENT)
            # A signal to the whole process tree kills the worker too, which is no finding.
            self._pulse()
            if reply.excuse is not None:
                return Verdict(case, reply)
            if OUTPUT not in reply.results:
                return Verdict(case, reply, reply.failures)
            comparison = expectation.compare(reply, saturates=target.info.saturates)
        failures = comparison.failures + reply.failures
        return Verdict(case, reply, failures, comparison.informative, comparison.worst)
