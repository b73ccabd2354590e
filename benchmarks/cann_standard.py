"""How many of the planted faults CANN's precision standard misses, on the very cases that we fail.

    python -m benchmarks.cann_standard

It takes the faults that change a value in one forward and backward pass on the CPU. Each op gets
the same drawn cases under each of its faults, in this process. The standard misses a fault if it
passes every result that our bound fails.
"""

import argparse
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from benchmarks.faults import FAULTS, Fault
from benchmarks.table import markdown_table
from gradfuzz.catalog import find_op
from gradfuzz.engine.sources import Source, support_of
from gradfuzz.model.calling import call
from gradfuzz.model.case import GRADIENTS, Case
from gradfuzz.model.dtypes import FLOATS, dtype_name
from gradfuzz.model.failure import Failure
from gradfuzz.model.op import Function, Op
from gradfuzz.model.pytorch import torch
from gradfuzz.model.steps import BoundCall, Place, forward_and_backward
from gradfuzz.model.values import host_array
from gradfuzz.oracle.expectation import Expectation
from gradfuzz.targets.execution import place
from gradfuzz.targets.spec import TargetInfo

_MOST_ELEMENTS = 8192


@dataclass
class Count:
    # The cases in which our bound fails a value, and those of them that the standard passes.
    failed: int = 0
    passed_by_standard: int = 0


def _cases(op: Op, seed: int) -> Iterator[Case]:
    support = support_of(op, TargetInfo("cpu", False, dtypes=FLOATS))
    source = Source(op, support, f"{seed}/{op.name}", _MOST_ELEMENTS)
    while True:
        cases = (draft.case for draft in source.ordinary())
        yield from (case for case in cases if not _may_crash(case))


def _may_crash(case: Case) -> bool:
    """By the known issue torch-ctc-strided-concatenated-targets. No worker shields this process."""
    return any(operand.name == "targets" and operand.strides for operand in case.operands)


def _failures(kernel: Function, op: Op, case: Case, expected: Expectation) -> list[Failure] | None:
    """None if the kernel raises."""
    cpu = Place("cpu")
    # A kernel may write to its input, which shares its memory with the array.
    placed = place(cpu, case, {name: array.copy() for name, array in expected.arrays.items()})
    bound = BoundCall(
        lambda tensors: call(kernel, tensors, case.options),
        {operand.name: placed[operand.name].leaf for operand in case.inputs},
        {output: placed[operand.name].leaf for output, operand in case.upstreams.items()},
        cpu,
        op.overwritten_among(case.input_names, case.options),
    )
    try:
        results = {
            name: None if tensor is None else (dtype_name(tensor.dtype), host_array(tensor).copy())
            for step in forward_and_backward(bound)
            for name, tensor in step.items()
        }
    except (RuntimeError, ValueError, IndexError):
        return None
    return expected.compare(results).failures


def _counts(op: Op, faults: list[Fault], cases: int, seed: int) -> dict[str, Count]:
    counts = {fault.name: Count() for fault in faults}
    for case in islice(_cases(op, seed), cases):
        expected = Expectation(op, case, lambda: None)
        # A bug of the CPU's own says nothing of the fault.
        if _failures(op.reference, op, case, expected) != []:
            continue
        for fault in faults:
            failures = _failures(fault.planted_in(op.reference), op, case, expected) or []
            standards = [failure.cann_standard for failure in failures if failure.cann_standard]
            if standards:
                counts[fault.name].failed += 1
                counts[fault.name].passed_by_standard += all(each.passes for each in standards)
    return counts


def _report(counts: dict[str, Count], cases: int) -> str:
    shown = {name: count for name, count in counts.items() if count.failed}
    escaping = {name: count for name, count in shown.items() if count.passed_by_standard}
    missed = [name for name, count in escaping.items() if count.passed_by_standard == count.failed]
    rows = [[f"`{name}`", c.failed, c.passed_by_standard] for name, c in escaping.items()]
    table = markdown_table(["Fault", "Cases that we fail", "Passed by the standard"], rows)
    failed = sum(count.failed for count in shown.values())
    passed = sum(count.passed_by_standard for count in shown.values())
    return (
        f"{table}\n\nOf {len(counts)} faults, {len(shown)} show in {cases:,} cases an op. "
        f"The standard misses {len(missed)} of those altogether, and {len(escaping) - len(missed)} "
        f"more in some cases. It passes {passed:,} of the {failed:,} cases that we fail."
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cases", type=int, default=300, help="for each op")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    by_op: dict[str, list[Fault]] = {}
    for fault in FAULTS.values():
        is_plain = fault.target == "cpu" and fault.property_name == GRADIENTS
        if is_plain and {"wrong-value", "imprecise"} & set(fault.kinds):
            by_op.setdefault(fault.op, []).append(fault)
    counts: dict[str, Count] = {}
    for op, faults in by_op.items():
        counts |= _counts(find_op(op), faults, options.cases, options.seed)
    print(_report(counts, options.cases))


if __name__ == "__main__":
    main()
