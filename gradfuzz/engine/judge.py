"""Judging one case: the target computes it while the reference is computed here."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

from gradfuzz.catalog import find_op
from gradfuzz.model.case import OUTPUT, Case
from gradfuzz.model.failure import Failure
from gradfuzz.model.values import Arrays
from gradfuzz.oracle.expectation import Expectation
from gradfuzz.targets.messages import Reply
from gradfuzz.targets.target import Target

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
        self._expectation: Expectation | None = None
        self._anticipated: Expectation | None = None
        # Work to do, once, while the target runs the next case.
        self.meanwhile: Callable[[], None] | None = None
        self._second: tuple[str, Verdict] | None = None

    def check(self, case: Case, *, timeout: float | None = None) -> Verdict:
        return self._verdict(self.target, case, timeout or self.timeout)

    def anticipate(self, case: Case) -> None:
        """Works out the next case's reference, unless it is the one at hand."""
        if self._expectation is None or self._expectation.key != Expectation.key_of(case):
            self._anticipated = Expectation(find_op(case.op), case, self._pulse)
            self._anticipated.prepare()

    def check_untouched(self, target: str, case: Case) -> Verdict:
        """The op's reference on `cpu` or `decomp`, in a worker that no --preload has touched."""
        if self._second is None or self._second[0] != target or self._second[1].case is not case:
            self._second = target, self._verdict(self._untouched(target), case, self.timeout)
        return self._second[1]

    def arrays(self, case: Case) -> Arrays:
        return self._expecting(case).arrays

    def _expecting(self, case: Case) -> Expectation:
        key = Expectation.key_of(case)
        if self._expectation is None or self._expectation.key != key:
            # Freed first, so that two large cases are never held at once.
            self._expectation = self._second = None
            ahead, self._anticipated = self._anticipated, None
            self._expectation = (
                ahead
                if ahead and ahead.key == key
                else Expectation(find_op(case.op), case, self._pulse)
            )
        return self._expectation

    def _verdict(self, target: Target, case: Case, timeout: float) -> Verdict:
        self._pulse()
        expectation = self._expecting(case)
        target.submit((case, expectation.arrays))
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
            comparison = expectation.compare(reply.results, saturates=target.info.saturates)
        failures = comparison.failures + reply.failures
        return Verdict(case, reply, failures, comparison.informative, comparison.worst)
