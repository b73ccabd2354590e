"""What came of running a case, and the assertion that properties make of it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from gradfuzz.engine.locating import located
from gradfuzz.model.case import Case
from gradfuzz.model.dtypes import FLOATS
from gradfuzz.model.failure import Failure
from gradfuzz.model.property import Falsified, NotApplicable
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.oracle.compare import Comparison
from gradfuzz.oracle.expectation import Expectation
from gradfuzz.store.known import KnownIssue
from gradfuzz.targets.messages import Excuse, Reply, Request


class Excused(Exception):
    """The case can say nothing of the kernel, for a reason that goes into the reports."""

    def __init__(self, excuse: Excuse, detail: str = "") -> None:
        self.excuse, self.detail = excuse, detail


@dataclass
class Verdict:
    """One property's outcome on one case."""

    case: Case
    failures: list[Failure] = field(default_factory=list)
    # The known issue that excuses a failure, for those that have one.
    known: dict[Failure, KnownIssue] = field(default_factory=dict)
    excuse: Excuse | None = None
    detail: str = ""
    # The target's latest run, which is the one that failed if any did.
    request: Request | None = None
    reply: Reply = field(default_factory=Reply)
    # None where the property held nothing against a bound.
    comparison: Comparison | None = None
    seconds: float = 0.0
    # Plain calls that the property's call may come down to, and whose known issues it then has.
    equivalents: list[Case] = field(default_factory=list)

    @property
    def unexcused(self) -> list[Failure]:
        return [failure for failure in self.failures if failure not in self.known]

    @property
    def passed(self) -> bool:
        return not self.failures and self.excuse is None

    @property
    def informative(self) -> bool:
        return self.comparison is None or self.comparison.informative

    @property
    def out_of_memory(self) -> bool:
        return self.reply.excuse == "out-of-memory"

    def excuse_as(self, excuse: Excuse, detail: str) -> None:
        """Only an error is excused: what was wrong before it came stays wrong."""
        self.failures = [failure for failure in self.failures if failure.kind != "error"]
        if not self.failures:
            self.excuse, self.detail = excuse, detail


@dataclass
class Run(Mapping[str, Tensor | None]):
    """What the target gave, as CPU tensors by name: "output", "input.grad" and so on."""

    case: Case
    reply: Reply
    # The reference for one forward and backward pass.
    expected: Expectation
    verdict: Verdict
    saturates: bool

    def __getitem__(self, name: str) -> Tensor | None:
        result = self.reply.results[name]
        return result and torch.from_numpy(result[1]).to(getattr(torch, result[0]))

    def __iter__(self) -> Iterator[str]:
        return iter(self.reply.results)

    def __len__(self) -> int:
        return len(self.reply.results)

    @property
    def error(self) -> Failure | None:
        """The exception that ended the steps. Its `result` is the stage."""
        return next((f for f in self.reply.failures if f.kind == "error"), None)

    @property
    def refused(self) -> bool:
        """Whether the target said in words that it does not support this."""
        return self.reply.refusal == "stated"

    def succeeded(self) -> "Run":
        """Itself, unless the target raised or the steps complained."""
        if broken := [f for f in self.reply.failures if f.kind in ("error", "violation")]:
            raise Falsified(*broken)
        return self

    def lacks(self, expected: Expectation) -> bool:
        """Whether a derivative is None though the reference's is not zero."""
        absent = {name: None for name, result in self.reply.results.items() if result is None}
        return bool(absent and expected.compare(absent).failures)

    def gap(self, reason: str) -> Excused:
        """To raise where the target lacks what the property is about. It shows under Gaps."""
        return Excused("unsupported", reason)


def assert_within_bound(
    run: Run, expected: Expectation | None = None, *, or_fp32: bool = False
) -> None:
    """Every element of every result is within its bound, and of the right shape and dtype.

    Args:
        expected: from `device.reference`. By default that of the run's case, forward and backward.
        or_fp32: a result may come in fp32, and is judged as if it had the expected dtype.
    """
    results, expected = dict(run.reply.results), expected or run.expected
    expected.prepare()
    for name, result in results.items() if or_fp32 else ():
        if result and result[0] == "float32" and expected.dtypes.get(name) in FLOATS:
            results[name] = expected.dtypes[name], result[1]
    comparison = run.verdict.comparison = expected.compare(results, saturates=run.saturates)
    if comparison.failures:
        raise Falsified(*(located(f, run.case, run.reply) for f in comparison.failures))


def assert_unbiased(run: Run) -> None:
    """The errors of many elements do not lean one way."""
    failures = run.expected.leans(run.reply.results)
    if failures is None:
        raise NotApplicable
    if failures:
        raise Falsified(*failures)
