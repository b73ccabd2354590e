"""Checks that a kernel which is only slightly wrong is caught, for every op.

    python -m benchmarks.sensitivity [OP ...]

The fuzzer's own cases run in a real worker, and the error is added to the worker's answer. An
error counts as caught only if it alone turns a passing result into a failing one.
"""

import argparse
import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from random import Random

import numpy as np

from benchmarks.table import markdown_table
from benchmarks.workers import checker_on
from gradfuzz.catalog import select_ops
from gradfuzz.engine.check import Checker
from gradfuzz.engine.purposes import EVIDENCE
from gradfuzz.engine.sources import Source, support_of
from gradfuzz.model.case import OUTPUT, Case, gradient_of
from gradfuzz.model.dtypes import Array, rounded
from gradfuzz.model.failure import NUMERIC, Failure
from gradfuzz.model.op import Op
from gradfuzz.model.pytorch import torch
from gradfuzz.targets.messages import Reply
from gradfuzz.targets.target import Target

ULPS = {"float32": 32, "float16": 8, "bfloat16": 8}
LARGE_RESULT = 2_000_000
# What a run of 3,000 cases holds.
_MOST_CASES, _MOST_LARGE_CASES = 3000, 10
# Enough to meet the gradients of optional operands too.
_LEAST_CASES = 120
_SMALL_ELEMENTS = 4096
_MOST_LARGE_DRAWS = 60
# Neither the CPU nor torch_npu can run these backward in 16 bits, so there is no kernel to spoil.
_FLOAT32_ONLY = ("multi_margin_loss", "multilabel_margin_loss")
Skew = Callable[[Array, str], Array]


class SkewedTarget(Target):
    """Alters one result of each reply while `skew` is set."""

    skew: tuple[str, Skew] | None = None

    def collect(self, timeout: float) -> Reply:
        reply = super().collect(timeout)
        if self.skew and (result := reply.results.get(self.skew[0])):
            dtype, values = result
            reply.results[self.skew[0]] = dtype, self.skew[1](values, dtype)
        return reply


@dataclass
class Probe:
    op: str
    result: str
    error: str
    tries: int = 0
    caught: bool = False


def _failure_with(checker: Checker, case: Case, result: str, skew: Skew) -> Failure | None:
    target = checker.workers.target("main")
    assert isinstance(target, SkewedTarget)
    target.skew = result, skew
    failures = checker.check(case, EVIDENCE).failures
    target.skew = None
    return next((f for f in failures if f.result == result and f.kind in NUMERIC), None)


def _is_ordinary(values: Array, dtype: str) -> Array:
    """Errors at 0 or at the edge of overflow would be caught without the bound being tight."""
    info = torch.finfo(getattr(torch, dtype))
    return np.asarray((np.abs(values) >= info.tiny) & (np.abs(values) < info.max / 2))


def _off_by_ulps(values: Array, dtype: str) -> Array:
    exact = torch.tensor(values).to(getattr(torch, dtype))
    bits = exact.view(torch.int32 if dtype == "float32" else torch.int16)
    moved = (bits + ULPS[dtype]).view(exact.dtype).float().numpy()
    return np.where(_is_ordinary(values, dtype), moved, values)


def _one_wrong_element(rng: Random, values: Array, dtype: str) -> Array:
    """Off by half its size, or by 1 if it is about 0."""
    flat = values.flatten()
    place = rng.randrange(flat.size)
    old = flat[place : place + 1]
    flat[place] = rounded(np.where(_is_ordinary(old, dtype), old * 1.5, old + 1), dtype)[0]
    return flat.reshape(values.shape)


def _ulp_probes(op: Op, checker: Checker, seed: int) -> list[Probe]:
    """One for each dtype and each result that is ever other than 0."""
    source = Source(op, support_of(op, checker.workers.info), str(seed), _SMALL_ELEMENTS)
    probes: dict[tuple[str, str], Probe] = {}

    def probe_of(result: str, dtype: str) -> Probe:
        probe = Probe(op.name, result, f"{ULPS[dtype]} ULP in {dtype}")
        return probes.setdefault((result, dtype), probe)

    for count, draft in enumerate(
        islice(chain.from_iterable(iter(source.ordinary, [])), _MOST_CASES)
    ):
        # Owed even if no case ever gets as far as comparing them.
        for dtype in source.support.dtypes:
            probe_of(OUTPUT, dtype)
            if draft.case.inputs[0].requires_grad:
                probe_of(gradient_of(draft.case.inputs[0].name), dtype)
        if count >= _LEAST_CASES and all(probe.caught for probe in probes.values()):
            break
        verdict = checker.check(draft.case, EVIDENCE)
        for name, result in verdict.reply.results.items() if verdict.passed else ():
            if result and _is_ordinary(result[1], result[0]).any():
                probe = probe_of(name, result[0])
                if not probe.caught:
                    probe.tries += 1
                    probe.caught = bool(_failure_with(checker, draft.case, name, _off_by_ulps))
    return list(probes.values())


def _large_results(source: Source) -> Iterator[tuple[Case, str]]:
    for drafts in islice(iter(source.large.next, []), _MOST_LARGE_DRAWS):
        case = drafts[0].case
        large = [o for o in case.inputs if o.requires_grad and o.elements >= LARGE_RESULT]
        # An unpool's gradient is a fraction of the size of its output.
        if large or case.upstream.elements >= LARGE_RESULT:
            yield case, gradient_of(large[0].name) if large else OUTPUT


def _needle_probe(op: Op, checker: Checker, seed: int) -> Probe:
    source = Source(op, support_of(op, checker.workers.info), str(seed), None)
    probe = Probe(op.name, "the largest", f"1 element in {LARGE_RESULT:,}")
    skew = partial(_one_wrong_element, Random(f"{seed}/{op.name}"))
    for case, result in islice(_large_results(source), _MOST_LARGE_CASES):
        probe.tries += 1
        failure = _failure_with(checker, case, result, skew)
        if failure and failure.wrong is not None and failure.wrong.sum() == 1:
            probe.caught = True
            break
    return probe


def _report(probes: list[Probe]) -> str:
    if misses := [probe for probe in probes if not probe.caught]:
        rows = ([probe.op, probe.result, probe.error, probe.tries] for probe in misses)
        table = markdown_table(["Op", "Result", "Error missed", "Cases tried"], rows)
        return f"{table}\n\n{len(misses)} of {len(probes)} errors missed."
    slowest = max(probes, key=lambda probe: probe.tries)
    return (
        f"all caught: {len(probes)} errors in {len({probe.op for probe in probes})} ops. The "
        f"slowest took {slowest.tries} cases: {slowest.op}, {slowest.result}, {slowest.error}."
    )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("ops", nargs="*", metavar="OP", help="default: all")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", choices=["ulps", "large"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    probes: list[Probe] = []
    with contextlib.ExitStack() as stack:
        checkers: dict[str, Checker] = {}
        for op in select_ops(",".join(options.ops) or None):
            op = replace(op, dtypes=("float32",)) if op.name in _FLOAT32_ONLY else op
            target = "emulator" if op.name.startswith("npu_") else "cpu"
            if target not in checkers:
                checkers[target] = stack.enter_context(checker_on(target, SkewedTarget))
            ours = (
                _ulp_probes(op, checkers[target], options.seed) if options.only != "large" else []
            )
            if options.only != "ulps":
                ours.append(_needle_probe(op, checkers[target], options.seed))
            caught, tries = sum(p.caught for p in ours), max(p.tries for p in ours)
            print(f"{op.name}: {caught} of {len(ours)} within {tries} cases", file=sys.stderr)
            probes += ours
    print(_report(probes))
    if narrowed := [name for name in _FLOAT32_ONLY if any(p.op == name for p in probes)]:
        print(f"In float32 only, for want of a 16-bit kernel: {', '.join(narrowed)}.")
    return int(not all(probe.caught for probe in probes))


if __name__ == "__main__":
    sys.exit(main())
