"""Plants each fault in turn, and reports how gradfuzz and two baselines do against it.

    python -m benchmarks.find_faults [FAULT ...]

Exits with 1 if gradfuzz misses a fault, or leaves it larger than twice its minimal size.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path

from benchmarks.baselines import opinfo, plain_hypothesis
from benchmarks.baselines.trial import Score
from benchmarks.faults import FAULTS, Fault, select
from benchmarks.hunt import Hunt, hunt
from benchmarks.table import is_shrunk, report
from gradfuzz.model.pytorch import torch

SEEDS = [1, 2, 3]
BASELINES = {"OpInfo": opinfo.run, "Hypothesis": plain_hypothesis.run}


def _parse() -> tuple[list[Fault], argparse.Namespace]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("faults", nargs="*", metavar="FAULT", help="default: all")
    add("--seeds", type=int, nargs="+", default=SEEDS, help="the baselines take the first")
    add("--jobs", type=int, default=1, help="gradfuzz runs at a time; each keeps two cores busy")
    add("--only", choices=["gradfuzz", "baselines"])
    add("--to-the-end", action="store_true", help="go on after the find, to count duplicates")
    add("--results", type=Path, metavar="FILE", help="JSON, rewritten after every run")
    add("--out", type=Path, metavar="DIR", help="keep each run's findings in a new folder here")
    options = parser.parse_args()
    try:
        return select(options.faults or FAULTS), options
    except ValueError as error:
        parser.error(str(error))


def _hunts(faults: list[Fault], options: argparse.Namespace) -> Iterator[Hunt]:
    spawning = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(options.jobs, spawning) as pool,
    ):
        run = partial(hunt, out=Path(options.out or scratch), to_the_end=options.to_the_end)
        runs = [(fault.name, seed) for seed in options.seeds for fault in faults]
        yield from pool.map(run, *zip(*runs, strict=True))


def _scores(
    baseline: Callable[[Score, int], None], faults: list[Fault], seed: int
) -> Iterator[Score]:
    reachable = [fault for fault in faults if fault.target == "cpu"]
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
            found = f"found at case {done.after_cases}, shrunk to {done.elements}"
            record(f"{done.fault}, seed {done.seed}: {found if done.found else 'missed'}")
    if options.only != "gradfuzz":
        for name, baseline in BASELINES.items():
            scores[name] = {}
            for score in _scores(baseline, faults, options.seeds[0]):
                scores[name][score.op] = score
                record(f"{name}, {score.op}: found {len(score.found)} of {len(score.faults)}")
    print(report(faults, hunts, scores))
    return int(not all(is_shrunk(FAULTS[done.fault], done) for done in hunts))


if __name__ == "__main__":
    sys.exit(main())
