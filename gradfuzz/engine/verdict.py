"""A verdict: what came of checking one property on one case."""

import math
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from gradfuzz.catalog import find_op
from gradfuzz.model.case import Case
from gradfuzz.model.failure import FATAL, Failure
from gradfuzz.oracle.compare import Comparison
from gradfuzz.store.known import KnownIssue
from gradfuzz.store.summary import Outcome
from gradfuzz.strategies.draft import Draft
from gradfuzz.strategies.filling import finite_range
from gradfuzz.targets.messages import Reply, Request

# Enough to use up the memory again when a leak is traced. A case is about a kilobyte.
_CASES_REMEMBERED = 20_000
# To give one number, which is often zero, is all that these ops do. So a pass on zeros is evidence.
_FILLS = ("zeros_like", "new_zeros", "full_like", "new_full")
# The same holds of these, provided that there was something else to overwrite.
_FILLS_IN_PLACE = ("zero_", "fill_")


@dataclass(frozen=True)
class Excuse:
    """Why a failure is no new finding, or why a case was not run."""

    outcome: Outcome
    detail: str = ""
    issue: KnownIssue | None = None

    @classmethod
    def of(cls, issue: KnownIssue) -> "Excuse":
        return cls("known", issue.id, issue)


@dataclass
class History:
    """What one worker has run, for a failure that an earlier case may have caused."""

    cases: deque[Case] = field(default_factory=lambda: deque(maxlen=_CASES_REMEMBERED))
    # By op: how many bytes of the device's memory its cases have left in use.
    bytes_kept: Counter[str] = field(default_factory=Counter)

    def note(self, case: Case, bytes_in_use: int) -> None:
        self.cases.append(case)
        self.bytes_kept[case.op] += bytes_in_use - self.bytes_kept.total()


@dataclass(frozen=True, eq=False)
class Verdict:
    """Its failures are fixed once the case has run. They can be excused, but never taken away."""

    case: Case
    # What the case was made from, if it was made from a draft.
    draft: Draft | None = None
    failures: tuple[Failure, ...] = ()
    excuses: Mapping[Failure, Excuse] = field(default_factory=dict)
    # The failures that the plain call shows too, and that are reported with its finding.
    shown_by_plain: frozenset[Failure] = frozenset()
    # Why the property was not run to its end, if it was not.
    skipped: Excuse | None = None
    # The target's latest run, which is the one that failed if any did.
    request: Request | None = None
    reply: Reply = field(default_factory=Reply)
    history: History = field(default_factory=History)
    # None where the property held nothing against a bound.
    comparison: Comparison | None = None
    # The target's time.
    seconds: float = 0.0
    # Plain calls that the property's call may come down to, and whose known issues it then has.
    equivalents: tuple[Case, ...] = ()
    # The largest relative error that a known issue would have excused. It is set for counting.
    leeway: float = 0.0

    def excusing(self, excuses: Mapping[Failure, Excuse]) -> "Verdict":
        """A failure keeps the first excuse that it gets."""
        return replace(self, excuses={**excuses, **self.excuses})

    def without_arrays(self) -> "Verdict":
        """For keeping. The arrays of one large case take hundreds of megabytes."""
        request = self.request and replace(self.request, arrays={})
        reply = replace(self.reply, results={}, origins={})
        return replace(self, request=request, reply=reply, comparison=None, history=History())

    @property
    def editable(self) -> Draft:
        """The case as a draft, whether or not it was made from one."""
        return self.draft or Draft.of(find_op(self.case.op), self.case)

    @property
    def unexcused(self) -> list[Failure]:
        return [failure for failure in self.failures if failure not in self.excuses]

    @property
    def issues(self) -> dict[Failure, KnownIssue]:
        return {failure: excuse.issue for failure, excuse in self.excuses.items() if excuse.issue}

    @property
    def gap(self) -> Excuse | None:
        """Why the case says nothing of the kernel, for better or worse. None if it does."""
        if not self.failures:
            return self.skipped
        if self.unexcused or self.issues:
            return None
        return self.excuses[self.failures[0]]

    @property
    def passed(self) -> bool:
        return not self.failures and self.skipped is None

    @property
    def informative(self) -> bool:
        if self.comparison is None or self.case.op in _FILLS:
            return True
        if self.case.op in _FILLS_IN_PLACE and finite_range(self.case.inputs[0].values) != (0, 0):
            return True
        return bool(self.comparison.informative)

    @property
    def out_of_memory(self) -> bool:
        return self.reply.excuse == "out-of-memory"

    @property
    def is_fatal(self) -> bool:
        return any(failure.kind in FATAL for failure in self.failures)

    @property
    def error(self) -> Failure | None:
        return next((failure for failure in self.failures if failure.kind == "error"), None)

    @property
    def outcome(self) -> Outcome:
        if gap := self.gap:
            return gap.outcome
        if self.out_of_memory:
            return "out-of-memory"
        if any(failure.kind != "imprecise" for failure in self.unexcused):
            return "failed"
        # Imprecision may be only a warning, and must not make these two count as compared.
        if self.reply.fallback:
            return "fallback"
        if self.reply.downgraded:
            return "downgraded"
        if self.unexcused:
            return "failed"
        if self.leeway == math.inf:
            return "garbage"
        if self.failures:
            return "known"
        return "passed" if self.informative else "uninformative"

    @property
    def detail(self) -> str:
        """The target's own words for an outcome that is not a pass or a failure."""
        gap = self.gap
        return (gap and gap.detail) or self.reply.fallback or self.reply.detail
