"""gradfuzz's speed, each figure as a ratio to a baseline measured beside it.

python -m benchmarks.speed [small] [large] [workers] [startup]
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from benchmarks.workers import judge_on
from gradfuzz.catalog import find_op
from gradfuzz.engine.clock import Clock
from gradfuzz.engine.device import Judge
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
SMALL, CASES, EXAMPLES, ROUNDS = 1024, 3000, 600, 3

WAITING = """
import time, torch
backward = torch.autograd.grad
torch.autograd.grad = lambda *args, **kwargs: time.sleep(0.02) or backward(*args, **kwargs)
"""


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


def plain_hypothesis(op: str) -> float:
    """Examples per second."""
    shapes = hnp.array_shapes(max_dims=4, max_side=16).filter(lambda s: np.prod(s) <= SMALL // 2)
    elements, done = st.floats(-10, 10, width=32), []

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
        done.append(1)

    began = time.perf_counter()
    test()
    return len(done) / (time.perf_counter() - began)


def fuzzer(op: str, seed: int) -> tuple[float, float]:
    """Distinct cases, and draws, per second. Like the baseline, it checks only gradients."""
    given = {"target": "cpu", "cases": CASES, "seed": seed, "max_elements": SMALL}
    check, cases, updates = Judge.check, list[Case](), list[Update]()

    def noting(judge: Judge, case: Case, **options: Any) -> Any:
        cases.append(case)
        return check(judge, case, **options)

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Judge, "check", noting):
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
    return min(len(distinct), summary.cases) / summary.seconds, summary.draws / summary.seconds


def small() -> Iterator[Row]:
    # Threads only slow the baseline down on tensors this small.
    torch.set_num_threads(1)
    for op in ("log_softmax", "glu", "cross_entropy"):
        rounds = [(plain_hypothesis(op), *fuzzer(op, seed)) for seed in range(ROUNDS)]
        baseline, cases, draws = map(statistics.median, zip(*rounds, strict=True))
        ours = f"{cases:,.0f} cases/s ({draws:,.0f} draws/s)"
        yield f"small {op}", f"{baseline:,.0f} cases/s", ours, f"{cases / baseline:.2f}x as many"


def seconds(work: Callable[..., None], *args: int) -> float:
    began = time.perf_counter()
    work(*args)
    return time.perf_counter() - began


def by_hand() -> None:
    agree(lambda x: F.log_softmax(x, -1), torch.randn(2000, 2000), torch.randn(2000, 2000))


def large() -> Iterator[Row]:
    def whole_case(rows: int, seed: int) -> None:
        operands = (
            Operand("input", (rows, 2000), "float32", Recipe("normal", seed), requires_grad=True),
            Operand("grad", (rows, 2000), "float32", Recipe("normal", seed + 1)),
        )
        verdict = judge.check(Case("log_softmax", operands, {"dim": -1}))
        assert verdict.passed
        assert verdict.informative

    # As a run sets itself up. The baseline gets a process with torch's and glibc's defaults.
    keep_freed_memory()
    torch.set_num_threads(1)
    with judge_on("cpu") as judge, get_context("spawn").Pool(1) as plain:
        rounds = [
            (plain.apply(seconds, (by_hand,)), seconds(whole_case, 2000, 2 * seed))
            for seed in range(9)
        ]
        largest = statistics.median(seconds(whole_case, 20000, 2 * n) for n in range(3))
    baseline, ours = map(statistics.median, zip(*rounds, strict=True))
    yield (
        "4 million elements",
        f"{baseline:.3f} s",
        f"{ours:.3f} s",
        f"{ours / baseline:.2f}x as long",
    )
    own, worker = (
        resource.getrusage(who).ru_maxrss / 2**20
        for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    cost = f"{largest:.2f} s; peak {own:.1f} GB, and {worker:.1f} GB in the worker"
    yield "40 million elements", f"{ours:.3f} s", cost, f"{largest / ours:.1f}x as long"


def workers() -> Iterator[Row]:
    def rate(count: int) -> float:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "waiting.py").write_text(WAITING)
            options = f"--ops relu --properties {GRADIENTS} --time 15"
            options += f" --max-elements {SMALL} --workers {count}"
            command = f"-m gradfuzz run --target cpu --preload waiting.py {options}".split()
            subprocess.run([sys.executable, *command], cwd=folder, check=True, capture_output=True)
            summary = json.loads(Path(folder, "findings/summary.json").read_text())
        return float(summary["cases"] / summary["seconds"])

    one, two = rate(1), rate(2)
    yield (
        "2 workers, 20 ms waits",
        f"{one:.1f} cases/s",
        f"{two:.1f} cases/s",
        f"{two / one:.2f}x as many",
    )


def startup() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_other.py").write_text("def test_other():\n    assert True\n")

        def python(*args: str) -> tuple[float, str]:
            began = time.perf_counter()
            done = subprocess.run(
                [sys.executable, *args], cwd=folder, check=True, capture_output=True
            )
            return (time.perf_counter() - began) * 1000, done.stderr.decode()

        commands = {
            "bare": ("-m", "pytest", "-q", "-p", "no:gradfuzz"),
            "an unrelated pytest run": ("-m", "pytest", "-q"),
            "gradfuzz --help": ("-m", "gradfuzz", "--help"),
        }
        rounds = [[python(*command)[0] for command in commands.values()] for _ in range(15)]
        bare, *others = map(statistics.median, zip(*rounds, strict=True))
        for (name, command), ours in zip(list(commands.items())[1:], others, strict=True):
            imported = (
                "imports torch"
                if " torch\n" in python("-X", "importtime", *command)[1]
                else "no torch"
            )
            yield name, f"{bare:.0f} ms", f"{ours:.0f} ms, {imported}", f"{ours - bare:+.0f} ms"


def main() -> None:
    parts = {part.__name__: part for part in (small, large, workers, startup)}
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"unknown part {unknown.pop()!r}: choose from {', '.join(parts)}")
    print("| Work | Baseline | gradfuzz | Ratio |\n|---|---|---|---|")
    for name in sys.argv[1:] or parts:
        for row in parts[name]():
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
