"""Plants each fault in turn, and reports how gradfuzz and two baselines do against it.

    python -m benchmarks.find_faults [FAULT_OR_GROUP ...]

Exits with 1 if gradfuzz falls short of one of the goals that it prints.
"""

import argparse
import json
import multiprocessing
import sys
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path

from benchmarks.baselines import opinfo, plain_hypothesis
from benchmarks.baselines.trial import Score
from benchmarks.faults import FAULTS, Fault, groups, select
from benchmarks.hunt import Hunt, hunt
from benchmarks.table import goals, in_reach_of_baselines, report
from gradfuzz.model.pytorch import torch

SEEDS = [1, 2, 3]
BASELINES = {"OpInfo": opinfo.run, "Hypothesis": plain_hypothesis.run}


def _parse() -> tuple[list[Fault], argparse.Namespace]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("faults", nargs="*", metavar="FAULT", help=f"or of {', '.join(groups())}; default: all")
    add("--seeds", type=int, nargs="+", default=SEEDS, help="the baselines take the first")
    add("--jobs", type=int, default=1, help="gradfuzz runs at a time; one per core is fastest")
    add("--only", choices=["gradfuzz", "baselines"])
    add("--to-the-end", action="store_true", help="go on after the find, to count duplicates")
    add("--results", type=Path, metavar="FILE", help="JSON, rewritten after every run")
    options = parser.parse_args()
    try:
        return select(options.faults or FAULTS), options
    except ValueError as error:
        parser.error(str(error))


def _hunts(faults: list[Fault], options: argparse.Namespace) -> Iterator[Hunt]:
    run = partial(hunt, to_the_end=options.to_the_end)
    names, seeds = zip(*((f.name, seed) for seed in options.seeds for f in faults), strict=True)
    if options.jobs == 1:
        yield from map(run, names, seeds)
        return
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(run, names, seeds)


def _scores(
    baseline: Callable[[Score, int], None], faults: list[Fault], seed: int
) -> Iterator[Score]:
    reachable = list(filter(in_reach_of_baselines, faults))
    for op in dict.fromkeys(fault.op for fault in reachable):
        score = Score(op, [fault for fault in reachable if fault.op == op])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            baseline(score, seed)
        yield score


def main() -> int:
    faults, options = _parse()
    torch.set_num_threads(1)
    hunts: list[Hunt] = []
    scores: dict[str, dict[str, Score]] = {}

    def record(progress: str) -> None:
        print(progress, file=sys.stderr, flush=True)
        if options.results:
            baselines = {
                name: [{**vars(s), "faults": [f.name for f in s.faults]} for s in by_op.values()]
                for name, by_op in scores.items()
            }
            results = {"gradfuzz": [asdict(done) for done in hunts], **baselines}
            options.results.write_text(json.dumps(results, indent=1) + "\n")

    if options.only != "baselines":
        for done in _hunts(faults, options):
            hunts.append(done)
            sizes = f"{done.elements} (minimum {FAULTS[done.fault].elements})"
            found = f"found at case {done.after_cases}, shrunk to {sizes}"
            outcome = found if done.found else "missed"
            record(f"{done.fault}, seed {done.seed}: {outcome}, {done.seconds:.1f} s")
    if options.only != "gradfuzz":
        for name, baseline in BASELINES.items():
            scores[name] = {}
            for score in _scores(baseline, faults, options.seeds[0]):
                scores[name][score.op] = score
                record(f"{name}, {score.op}: found {len(score.found)} of {len(score.faults)}")
    print(report(faults, hunts, scores))
    return int(not all(goal.is_met for goal in goals(hunts)))


if __name__ == "__main__":
    sys.exit(main())
