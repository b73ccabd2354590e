"""What the target gave a property, and the assertions that properties make of it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod

from gradfuzz.engine.verdict import Excuse
from gradfuzz.model.case import Case
from gradfuzz.model.chips import family_of
from gradfuzz.model.dtypes import FLOATS
from gradfuzz.model.failure import NUMERIC, Failure, WrongElement
from gradfuzz.model.property import Falsified, NotApplicable
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.oracle.compare import Comparison
from gradfuzz.oracle.expectation import Expectation
from gradfuzz.targets.messages import Origins, Reply
from gradfuzz.targets.spec import TargetInfo


class Skipped(Exception):
    """The property cannot go on with this case, for a reason that goes into the reports."""

    def __init__(self, excuse: Excuse) -> None:
        self.excuse = excuse


@dataclass
class Run(Mapping[str, Tensor | None]):
    """What the target gave, as CPU tensors by name: "output", "input.grad" and so on."""

    case: Case
    reply: Reply
    # The reference for one forward and backward pass.
    expected: Expectation
    target: TargetInfo
    # Tells the device how the results compared, which goes into the verdict.
    note_comparison: Callable[[Comparison], None]

    def __getitem__(self, name: str) -> Tensor | None:
        result = self.reply.results[name]
        if result is None:
            return None
        dtype, values = result
        return torch.from_numpy(values).to(getattr(torch, dtype))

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

    def gap(self, reason: str) -> Skipped:
        """To raise where the target lacks what the property is about. It shows under Gaps."""
        return Skipped(Excuse("unsupported", reason))


def assert_within_bound(
    run: Run, expected: Expectation | None = None, *, or_fp32: bool = False
) -> None:
    """Every element of every result is within its bound, and of the right shape and dtype.

    Args:
        expected: from `device.reference`. By default that of the run's case, forward and backward.
        or_fp32: a result may come in fp32, and is judged as if it had the expected dtype.
    """
    if failures := bound_failures(run, expected, or_fp32=or_fp32):
        raise Falsified(*failures)


def bound_failures(
    run: Run, expected: Expectation | None = None, *, or_fp32: bool = False
) -> list[Failure]:
    expected = expected or run.expected
    expected.prepare()
    results = dict(run.reply.results)
    for name, result in results.items():
        came_in_fp32 = result is not None and result[0] == "float32"
        if or_fp32 and result and came_in_fp32 and expected.dtypes.get(name) in FLOATS:
            results[name] = expected.dtypes[name], result[1]
    family = family_of(run.target.chip)
    comparison = expected.compare(results, saturates=run.target.saturates, family=family)
    run.note_comparison(comparison)
    failures = (located(failure, run.case, run.reply) for failure in comparison.failures)
    return [_with_suspicions(failure, run.reply) for failure in failures]


def _with_suspicions(failure: Failure, reply: Reply) -> Failure:
    """A wrong value names the lines of any Ascend C kernel that left poison in an output."""
    if failure.kind not in NUMERIC or not reply.suspicions:
        return failure
    return replace(failure, message="; ".join([failure.message, *reply.suspicions]))


def assert_unbiased(run: Run) -> None:
    """The errors of many elements do not lean one way."""
    failures = run.expected.leans(run.reply.results)
    if failures is None:
        raise NotApplicable
    if failures:
        raise Falsified(*failures)


def located(failure: Failure, case: Case, reply: Reply) -> Failure:
    """A failure of a giant result, in terms of the tensor that the target gave.

    Of such a result only the lowest and the highest repeat come back, stacked on a first axis.
    """
    origins = reply.origins.get(failure.result)
    if failure.kind == "wrong-shape" and origins:
        like = case.operand_like(failure.result)
        right = f"expected {like.shape}" if like else "unlike the reference's"
        return replace(failure, message=f"shape is {origins.shape}, {right}")
    if origins is None or failure.kind not in NUMERIC or failure.wrong is None:
        return failure
    elements = tuple(dict.fromkeys(_in_place(element, origins) for element in failure.elements))
    what = failure.message.partition("] is ")[2]
    count = int(failure.wrong.any(0).sum())
    message = (
        f"at least {count:,} of {prod(origins.shape):,} elements "
        f"{'differs' if count == 1 else 'differ'}: {list(elements[0].index)} is {what}"
    )
    return replace(failure, message=message, elements=elements, is_sampled=True)


def _in_place(element: WrongElement, origins: Origins) -> WrongElement:
    assert origins.repeat is not None
    assert origins.turns is not None
    index = list(element.index[1:])
    index[origins.repeat.axis] += int(origins.turns[element.index]) * origins.repeat.period
    return replace(element, index=tuple(index))
