"""The speed of large cases, measured inside one process."""

import resource
import statistics
import time
from collections.abc import Callable, Iterator
from multiprocessing import get_context

from benchmarks.speed.plain import agree
from benchmarks.speed.running import Row
from benchmarks.workers import checker_on
from gradfuzz.engine.purposes import EVIDENCE
from gradfuzz.model.case import Case, Operand
from gradfuzz.model.pytorch import F, torch
from gradfuzz.model.recipes import Recipe
from gradfuzz.targets.memory import keep_freed_memory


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
