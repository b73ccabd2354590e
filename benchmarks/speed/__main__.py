"""python -m benchmarks.speed [all | PART ...]"""

import sys

from benchmarks.speed.commands import faults, replay, startup, workers
from benchmarks.speed.depth import default, same_sizes, small
from benchmarks.speed.in_process import large

# These take about a quarter of an hour together.
_USUAL = (default, same_sizes, small)
_OTHERS = (faults, replay, workers, large, startup)


def main() -> None:
    parts = {part.__name__: part for part in (*_USUAL, *_OTHERS)}
    names = sys.argv[1:] or [part.__name__ for part in _USUAL]
    if unknown := set(names) - {"all", *parts}:
        sys.exit(f"unknown part {unknown.pop()!r}: choose from all, {', '.join(parts)}")
    print("| Work | Baseline | gradfuzz | Ratio |\n|---|---|---|---|")
    for name in parts if "all" in names else names:
        for row in parts[name]():
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
