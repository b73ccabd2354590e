"""Speed measured inside one process: small cases against plain Hypothesis, and large ones."""

import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from benchmarks.workers import checker_on
from gradfuzz.catalog import find_op
from gradfuzz.engine.check import Checker
from gradfuzz.engine.purposes import EVIDENCE, Purpose
from gradfuzz.engine.schedule import Clock
from gradfuzz.model.case import GRADIENTS, Case, Operand
from gradfuzz.model.pytorch import F, Tensor, torch
from gradfuzz.model.recipes import Recipe
from gradfuzz.model.values import arrays_of, checksum
from gradfuzz.run.local import run_here
from gradfuzz.run.plan import Plan
from gradfuzz.run.seats import Seat
from gradfuzz.run.settings import Settings
from gradfuzz.store.update import Update
from gradfuzz.targets.memory import keep_freed_memory

Row = tuple[str, str, str, str]
# Cases, and distinct shapes of the first tensor, per second.
Rates = tuple[float, float]
SMALL, ROUNDS = 1024, 3
# Both take about as long, since shapes repeat more in a longer run.
EXAMPLES, CASES = 800, 2000


def agree(function: Callable[[Tensor], Tensor], x: Tensor, grad: Tensor) -> None:
    """What a hand-written test does: fp32 against float64, forward and backward."""
    results = []
    for dtype in (torch.float32, torch.float64):
        leaf = x.to(dtype).detach().requires_grad_()
        output = function(leaf)
        results.append((output.detach(), *torch.autograd.grad(output, leaf, grad.to(dtype))))
    for got, expected in zip(*results, strict=True):
        # Loose enough never to fail, so that no time goes into shrinking or messages.
        torch.testing.assert_close(got, expected.float(), rtol=1e-3, atol=1e-2)


def plain_hypothesis(op: str, number: int) -> Rates:
    shapes = hnp.array_shapes(max_dims=4, max_side=16).filter(lambda s: np.prod(s) <= SMALL // 2)
    elements, done = st.floats(-10, 10, width=32), []

    @seed(number)
    @settings(
        max_examples=EXAMPLES, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    @given(st.data())
    def test(data: st.DataObject) -> None:
        shape = output = data.draw(shapes)
        if op == "cross_entropy":
            shape = (*shape, 2) if len(shape) == 1 else shape
            output = (shape[0], *shape[2:])
            classes = data.draw(hnp.arrays(np.int64, output, elements=st.integers(0, shape[1] - 1)))
            extra: dict[str, Any] = {"target": torch.from_numpy(classes), "reduction": "none"}
        else:
            extra = {"dim": data.draw(st.integers(0, len(shape) - 1))}
        if op == "glu":
            shape = tuple(size * (1 + (axis == extra["dim"])) for axis, size in enumerate(shape))
        x, grad = (data.draw(hnp.arrays(np.float32, s, elements=elements)) for s in (shape, output))
        agree(lambda leaf: getattr(F, op)(leaf, **extra), torch.tensor(x), torch.tensor(grad))
        done.append(shape)

    began = time.perf_counter()
    test()
    elapsed = time.perf_counter() - began
    return len(done) / elapsed, len(set(done)) / elapsed


def fuzzer(op: str, number: int) -> Rates:
    """Only distinct cases count. Like the baseline, it checks only gradients."""
    given = {"target": "cpu", "seed": number, "max_elements": SMALL, "cases": CASES}
    check, cases, updates = Checker.check, list[Case](), list[Update]()

    def noting(checker: Checker, case: Case, purpose: Purpose, **options: Any) -> Any:
        cases.append(case)
        return check(checker, case, purpose, **options)

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Checker, "check", noting):
        plan = Plan.of(Settings.parse({**given, "out": Path(folder)}))
        plan.search({op: [GRADIENTS]})
        run_here(plan, Clock(), updates.append, Seat())
    if errors := [update.error for update in updates if update.error]:
        sys.exit(errors[0])
    summary = [update.op for update in updates if update.op][-1]
    distinct = {
        (
            repr([(o.shape, o.dtype, o.strides, o.requires_grad) for o in case.operands]),
            repr(case.options),
            checksum(arrays_of(find_op(op), case)),
        )
        for case in cases
    }
    shapes = {case.inputs[0].shape for case in cases}
    return min(len(distinct), summary.cases) / summary.seconds, len(shapes) / summary.seconds


def small() -> Iterator[Row]:
    # Threads only slow the baseline down on tensors this small.
    torch.set_num_threads(1)
    for op in ("log_softmax", "glu", "cross_entropy"):
        baseline = _medians(plain_hypothesis(op, number) for number in range(ROUNDS))
        ours = _medians(fuzzer(op, number) for number in range(ROUNDS))
        texts = ["{:,.0f} cases/s, {:,.0f} shapes/s".format(*rates) for rates in (baseline, ours)]
        yield f"Small {op} on `cpu`", texts[0], texts[1], f"{ours[0] / baseline[0]:.2f}"


def _medians(rounds: Iterable[Rates]) -> Rates:
    cases, shapes = map(statistics.median, zip(*rounds, strict=True))
    return cases, shapes


def seconds(work: Callable[..., None], *args: int) -> float:
    began = time.perf_counter()
    work(*args)
    return time.perf_counter() - began


def by_hand() -> None:
    agree(lambda x: F.log_softmax(x, -1), torch.randn(2000, 2000), torch.randn(2000, 2000))


def large() -> Iterator[Row]:
    def whole_case(rows: int, number: int) -> None:
        operands = (
            Operand("input", (rows, 2000), "float32", Recipe("normal", number), requires_grad=True),
            Operand("grad", (rows, 2000), "float32", Recipe("normal", number + 1)),
        )
        verdict = checker.check(Case("log_softmax", operands, {"dim": -1}), EVIDENCE)
        assert verdict.passed
        assert verdict.informative

    # As a run sets itself up. The baseline gets a process with torch's and glibc's defaults.
    keep_freed_memory()
    torch.set_num_threads(1)
    with checker_on("cpu") as checker, get_context("spawn").Pool(1) as plain:
        rounds = [
            (plain.apply(seconds, (by_hand,)), seconds(whole_case, 2000, 2 * n)) for n in range(9)
        ]
        largest = statistics.median(seconds(whole_case, 20000, 2 * n) for n in range(3))
    baseline, ours = map(statistics.median, zip(*rounds, strict=True))
    yield (
        "4 million elements",
        f"{baseline:.3f} s",
        f"{ours:.3f} s",
        f"{ours / baseline:.2f}",
    )
    own, worker = (
        resource.getrusage(who).ru_maxrss / 2**20
        for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    cost = f"{largest:.2f} s; peak {own:.1f} GB, and {worker:.1f} GB in the worker"
    yield "40 million elements", f"{ours:.3f} s", cost, f"{largest / ours:.1f}"
