"""The planted-fault benchmark's results, in Markdown."""

from collections.abc import Iterable, Mapping, Sequence

from benchmarks.baselines.plain_hypothesis import EXAMPLES, SECONDS_PER_OP
from benchmarks.baselines.trial import Score
from benchmarks.faults import Fault
from benchmarks.hunt import CASES, Hunt

# By baseline, then by op.
Scores = Mapping[str, Mapping[str, Score]]
_BASELINE_TERMS = (
    "The baselines compare with float64 by `assert_close`, on one seed, and are also shown every "
    f"gradient and any change to an input. Hypothesis gets {EXAMPLES:,} examples or "
    f"{SECONDS_PER_OP:g} seconds of processor time per op, and stops once it has the op's faults."
)


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def is_shrunk(fault: Fault, hunt: Hunt) -> bool:
    return hunt.elements is not None and hunt.elements <= 2 * fault.elements


def report(faults: list[Fault], hunts: list[Hunt], scores: Scores) -> str:
    by_fault = {fault.name: [h for h in hunts if h.fault == fault.name] for fault in faults}
    header = ["Fault", "Needs", "Modelled on", "Minimum"]
    header += ["Cases", "Seconds", "Shrunk to", "New findings"] if hunts else []
    rows = [
        [
            f"`{fault.name}`",
            "; ".join(fault.needs),
            fault.source,
            f"{fault.elements:,}" + " (size-gated)" * fault.size_gated,
            *(_fuzzer_cells(fault, by_fault[fault.name]) if hunts else []),
            *(_baseline_cell(fault, by_op) for by_op in scores.values()),
        ]
        for fault in faults
    ]
    totals = [_fuzzer_total(faults, by_fault)] if hunts else []
    totals += [_baseline_total(name, faults, by_op) for name, by_op in scores.items()]
    totals += [_BASELINE_TERMS] if scores else []
    return "\n\n".join([markdown_table([*header, *scores], rows), *totals])


def _fuzzer_cells(fault: Fault, hunts: list[Hunt]) -> list[str]:
    per_seed = []
    for hunt in hunts:
        size = f"{hunt.elements or 0:,}"
        size = size if is_shrunk(fault, hunt) else f"**{size}**"
        cells = ["**missed**", "-", "-"]
        if hunt.found:
            cells = [f"{hunt.after_cases:,}", f"{hunt.after_seconds:.1f}", size]
        per_seed.append([*cells, str(hunt.new_findings)])
    return [" / ".join(column) for column in zip(*per_seed, strict=True)]


def _baseline_cell(fault: Fault, scores: Mapping[str, Score]) -> str:
    if fault.target != "cpu":
        return "out of reach"
    score = scores[fault.op]
    if fault.name in score.found:
        return f"found at {score.found[fault.name]:,}"
    return f"missed in {score.inputs:,}" if score.inputs else "no inputs"


def _fuzzer_total(faults: list[Fault], hunts: Mapping[str, list[Hunt]]) -> str:
    seeds = ", ".join(str(hunt.seed) for hunt in hunts[faults[0].name])
    found = sum(all(hunt.found for hunt in hunts[fault.name]) for fault in faults)
    shrunk = sum(all(is_shrunk(fault, hunt) for hunt in hunts[fault.name]) for fault in faults)
    return (
        f"gradfuzz (seeds {seeds}; at most {CASES:,} cases) found {found} of {len(faults)} faults "
        f"on every seed, and shrank {shrunk} to within twice the minimum on every seed."
    )


def _baseline_total(name: str, faults: list[Fault], scores: Mapping[str, Score]) -> str:
    reachable = sum(fault.target == "cpu" for fault in faults)
    found = sum(len(score.found) for score in scores.values())
    inputs = sum(score.inputs for score in scores.values())
    false_alarms = sum(score.false_alarms for score in scores.values())
    return (
        f"{name} found {found} of the {reachable} faults in its reach; the other "
        f"{len(faults) - reachable} need a storage format or an Ascend op. With no fault planted, "
        f"{false_alarms:,} of its {inputs:,} inputs failed."
    )
