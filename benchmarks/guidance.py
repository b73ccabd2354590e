"""What the tiling's guidance is worth: searches of mx_driving's ops with it, and without.

    .venv-ascend-c/bin/python -m benchmarks.guidance [--ops OPS] [--cases N] [--seeds N]

Both get the same number of cases. The guide aims at kinds of tiling, so that count favours it. The
tiling keys and the lines that get a warning do not depend on what it takes for a kind.
"""

import argparse
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

from benchmarks.table import markdown_table
from gradfuzz.engine.guidance import Guide, TilingKind, kind_of
from gradfuzz.engine.schedule import Clock
from gradfuzz.engine.verdict import Verdict
from gradfuzz.model.case import GRADIENTS
from gradfuzz.run.local import run_here
from gradfuzz.run.plan import Plan
from gradfuzz.run.recorder import Recorder
from gradfuzz.run.seats import Seat
from gradfuzz.run.settings import Settings

# It keeps the few large cases, which both searches draw alike, from taking all the time.
MAX_ELEMENTS = 2**19


@dataclass
class Reach:
    keys: set[tuple[str, int]] = field(default_factory=set)
    built_keys: set[tuple[str, int]] = field(default_factory=set)
    kinds: set[TilingKind] = field(default_factory=set)
    warned_lines: set[tuple[str, str]] = field(default_factory=set)
    cases: int = 0
    elements: int = 0
    target_seconds: float = 0.0

    def note(self, verdict: Verdict) -> None:
        self.cases += 1
        self.elements += verdict.case.elements
        self.target_seconds += verdict.seconds
        for launch in verdict.reply.launches:
            self.keys.add((launch.kernel, launch.key))
            self.built_keys.update((launch.kernel, key) for key in launch.keys)
            self.kinds.add(kind_of(launch))
            self.warned_lines.update((warning.kind, warning.place) for warning in launch.warnings)


def search(ops: str, cases: int, seed: int, *, guided: bool) -> Reach:
    reach = Reach()

    class Watched(Guide):
        def note(self, verdict: Verdict) -> None:
            reach.note(verdict)
            # A guide that is told nothing keeps nothing, and leaves every turn to drawn cases.
            if guided:
                super().note(verdict)

    with tempfile.TemporaryDirectory() as out, mock.patch("gradfuzz.engine.search.Guide", Watched):
        given = {"target": "emulator", "ops": ops, "cases": cases, "seed": seed, "out": Path(out)}
        plan = Plan.of(Settings.parse({**given, "max_elements": MAX_ELEMENTS}))
        plan.search({op: [GRADIENTS] for op in plan.chosen_ops()})
        recorder = Recorder(plan)
        run_here(plan, Clock(), recorder.absorb, Seat())
        if errors := recorder.finish(interrupted=False).errors:
            raise SystemExit(errors[0])
    return reach


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", default="family:driving")
    parser.add_argument("--cases", type=int, default=150)
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()
    rows = []
    for seed in range(1, arguments.seeds + 1):
        for name, guided in {"blind": False, "guided": True}.items():
            reach = search(arguments.ops, arguments.cases, seed, guided=guided)
            keys = f"{len(reach.keys)} of {len(reach.built_keys)}"
            cost = f"{reach.elements // reach.cases:,}", f"{reach.target_seconds:.0f}"
            counts = reach.cases, keys, len(reach.kinds), len(reach.warned_lines)
            rows.append([seed, name, *counts, *cost])
            print(*rows[-1], file=sys.stderr, flush=True)
    header = ["Seed", "Search", "Cases", "Tiling keys", "Kinds of tiling", "Lines with a warning"]
    print(markdown_table([*header, "Mean elements", "Target's seconds"], rows))


if __name__ == "__main__":
    main()
