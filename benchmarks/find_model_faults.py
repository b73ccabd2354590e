"""Plants each fault of an undeclared op in turn, and runs the model that uses the op for a minute.

    python -m benchmarks.find_model_faults [FAULT ...]

A run ends as soon as its fault is found. Exits with 1 if a seed misses more than two.
"""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path

from benchmarks.faults import KERNEL_FAULTS
from benchmarks.model_hunt import ModelHunt, hunts_in_models, is_goal_met, report


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("faults", nargs="*", metavar="FAULT", help="default: all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--results", type=Path, metavar="FILE", help="JSON, with every finding")
    options = parser.parse_args()
    if unknown := [name for name in options.faults if name not in KERNEL_FAULTS]:
        parser.error(f"unknown fault {unknown[0]!r}: choose from {', '.join(KERNEL_FAULTS)}")
    faults = [KERNEL_FAULTS[name] for name in options.faults or KERNEL_FAULTS]

    hunts: list[ModelHunt] = []
    for done in hunts_in_models(faults, options.seeds):
        hunts.append(done)
        outcome = f"found in {done.op}" if done.found else "missed"
        print(f"{done.fault}, seed {done.seed}: {outcome}, {done.seconds:.1f} s", file=sys.stderr)
        if options.results:
            options.results.write_text(json.dumps(list(map(asdict, hunts)), indent=1) + "\n")
    print(report(hunts))
    return int(not is_goal_met(hunts))


if __name__ == "__main__":
    sys.exit(main())
