"""python -m benchmarks.speed [PART ...]"""

import sys

from benchmarks.speed.commands import faults, mix, replay, startup, workers
from benchmarks.speed.in_process import large, small


def main() -> None:
    parts = {part.__name__: part for part in (mix, small, faults, replay, workers, large, startup)}
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"unknown part {unknown.pop()!r}: choose from {', '.join(parts)}")
    print("| Work | Baseline | gradfuzz | Ratio |\n|---|---|---|---|")
    for name in sys.argv[1:] or parts:
        for row in parts[name]():
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
