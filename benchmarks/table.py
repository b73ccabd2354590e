"""The planted-fault benchmark's goals and results, in Markdown."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from benchmarks.baselines.plain_hypothesis import EXAMPLES, SECONDS_PER_OP
from benchmarks.baselines.trial import Score
from benchmarks.faults import FAULTS, ORIGINAL, TILES, Fault
from benchmarks.hunt import CASES, Hunt

# About what the `npu` profile gives an op, and how many of the original faults may take longer.
EARLY, MOST_LATE = 300, 7
# By baseline, then by op.
Scores = Mapping[str, Mapping[str, Score]]
_BASELINE_TERMS = (
    "The baselines compare with float64 by `assert_close`, on one seed, and are also shown every "
    f"gradient and any change to an input. Hypothesis gets {EXAMPLES:,} examples or "
    f"{SECONDS_PER_OP:g} seconds of processor time per op, and stops once it has the op's faults."
)


class Goal(NamedTuple):
    name: str
    # The runs that it is about, what it asks of each, and how many a seed may fall short in.
    hunts: list[Hunt]
    holds: Callable[[Hunt], bool]
    allowed: int = 0

    @property
    def is_met(self) -> bool:
        seeds = _by_seed(self.hunts)
        return all(len(hunts) - sum(map(self.holds, hunts)) <= self.allowed for hunts in seeds)


def is_found(hunt: Hunt) -> bool:
    return hunt.after_cases is not None and hunt.after_cases <= CASES


def is_early(hunt: Hunt) -> bool:
    return hunt.after_cases is not None and hunt.after_cases <= EARLY


def is_shrunk(hunt: Hunt) -> bool:
    return hunt.elements is not None and hunt.elements <= 2 * FAULTS[hunt.fault].elements


def in_reach_of_baselines(fault: Fault) -> bool:
    return fault.group == ORIGINAL and fault.target == "cpu"


def goals(hunts: list[Hunt]) -> list[Goal]:
    original, tiles = _of_group(hunts, ORIGINAL), _of_group(hunts, TILES)
    every = [
        Goal(f"All found within {CASES:,} cases", hunts, is_found),
        Goal(f"All but {MOST_LATE} `{ORIGINAL}` within {EARLY}", original, is_early, MOST_LATE),
        Goal(f"All `{TILES}` within {EARLY}", tiles, is_early),
        Goal("All shrunk to within twice the minimum", hunts, is_shrunk),
    ]
    return [goal for goal in every if goal.hunts]


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def report(faults: list[Fault], hunts: list[Hunt], scores: Scores) -> str:
    parts = [_fault_table(faults, hunts, scores)]
    if hunts:
        seeds = " / ".join(str(own[0].seed) for own in _by_seed(hunts))
        terms = (
            f"Figures are for seeds {seeds}. Cases are the op's, of all properties, up to the "
            "first failure. Seconds are to find, shrink and examine it."
        )
        parts += [terms, _group_table(hunts), _goal_table(hunts)]
    parts += [_baseline_total(name, faults, by_op) for name, by_op in scores.items()]
    return "\n\n".join([*parts, *([_BASELINE_TERMS] if scores else [])])


def _of_group(hunts: list[Hunt], group: str) -> list[Hunt]:
    return [hunt for hunt in hunts if FAULTS[hunt.fault].group == group]


def _by_seed(hunts: list[Hunt]) -> list[list[Hunt]]:
    seeds = dict.fromkeys(hunt.seed for hunt in hunts)
    return [[hunt for hunt in hunts if hunt.seed == seed] for seed in seeds]


def _totals(hunts: list[Hunt], measure: Callable[[Hunt], float]) -> str:
    return " / ".join(f"{sum(map(measure, own)):,.0f}" for own in _by_seed(hunts))


def _fault_table(faults: list[Fault], hunts: list[Hunt], scores: Scores) -> str:
    header = ["Fault", "Group", "Needs", "Modelled on", "Minimum"]
    header += ["Cases", "Seconds", "Shrunk to", "Other findings"] if hunts else []
    rows = [
        [
            f"`{fault.name}`",
            fault.group,
            "; ".join(fault.needs),
            fault.source,
            f"{fault.elements:,}" + (" (size-gated)" if fault.size_gated else ""),
            *_fuzzer_cells([hunt for hunt in hunts if hunt.fault == fault.name]),
            *(_baseline_cell(fault, by_op) for by_op in scores.values()),
        ]
        for fault in faults
    ]
    return markdown_table([*header, *scores], rows)


def _fuzzer_cells(hunts: list[Hunt]) -> list[str]:
    per_seed = []
    for hunt in hunts:
        cases, size = "**missed**", "-"
        if hunt.found:
            cases = f"{hunt.after_cases:,}"
            size = f"{hunt.elements:,}" if is_shrunk(hunt) else f"**{hunt.elements:,}**"
        per_seed.append([cases, f"{hunt.seconds:.1f}", size, str(len(hunt.others))])
    return [" / ".join(column) for column in zip(*per_seed, strict=True)]


def _group_table(hunts: list[Hunt]) -> str:
    header = ["Group", "Faults", f"Within {CASES:,}", f"Within {EARLY}", "Shrunk", "Seconds"]
    measures = is_found, is_early, is_shrunk, lambda hunt: hunt.seconds
    rows = []
    for group in dict.fromkeys(FAULTS[hunt.fault].group for hunt in hunts):
        own = _of_group(hunts, group)
        rows.append([group, len(_by_seed(own)[0]), *(_totals(own, each) for each in measures)])
    return markdown_table(header, rows)


def _goal_table(hunts: list[Hunt]) -> str:
    rows = [
        [
            goal.name,
            f"{_totals(goal.hunts, goal.holds)} of {len(_by_seed(goal.hunts)[0])}",
            "yes" if goal.is_met else "**no**",
        ]
        for goal in goals(hunts)
    ]
    return markdown_table(["Goal", "Faults", "Met"], rows)


def _baseline_cell(fault: Fault, scores: Mapping[str, Score]) -> str:
    if not in_reach_of_baselines(fault):
        return "out of reach" if fault.group == ORIGINAL else "-"
    score = scores[fault.op]
    if fault.name in score.found:
        return f"found at {score.found[fault.name]:,}"
    return f"missed in {score.inputs:,}" if score.inputs else "no inputs"


def _baseline_total(name: str, faults: list[Fault], scores: Mapping[str, Score]) -> str:
    reachable = sum(map(in_reach_of_baselines, faults))
    others = sum(fault.group == ORIGINAL for fault in faults) - reachable
    found = sum(len(score.found) for score in scores.values())
    inputs = sum(score.inputs for score in scores.values())
    false_alarms = sum(score.false_alarms for score in scores.values())
    return (
        f"{name} found {found} of the {reachable} `{ORIGINAL}` faults in its reach; the other "
        f"{others} need a storage format or an Ascend op. With no fault planted, "
        f"{false_alarms:,} of its {inputs:,} inputs failed."
    )
