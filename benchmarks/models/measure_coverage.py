"""Record each small model, run its calls, and print the share that was compared.

    python benchmarks/models/measure_coverage.py
    python benchmarks/models/measure_coverage.py llama bert --targets cpu --cases 1

Each model takes one training step on the CPU, in fp32 and under bf16 autocast. The status is 1 if
a run is not green, or compares less than the goal.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

GOAL = 95
MODELS = ("llama", "bert", "vit", "moe")
PRECISIONS = {"fp32": [], "bf16": ["--autocast"]}
TRAINING_SCRIPT = Path(__file__).with_name("train.py")
GRADFUZZ = [sys.executable, "-m", "gradfuzz"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Measure the share of a model's calls compared.")
    parser.add_argument("models", nargs="*", default=MODELS, help="those of train.py")
    parser.add_argument("--targets", nargs="+", default=["cpu", "emulator"])
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--cases", default="20", help="cases per op, its recorded calls included")
    parser.add_argument("--seed", default="1")
    parser.add_argument("--keep", type=Path, help="a folder for the recordings and the reports")
    return parser.parse_args()


def record(model: str, precision: str, recording: Path) -> None:
    script = [str(TRAINING_SCRIPT), model, *PRECISIONS[precision]]
    command = [*GRADFUZZ, "record", "--target", "cpu", "--out", str(recording), *script]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)


def run(recording: Path, target: str, arguments: argparse.Namespace) -> tuple[int, dict]:
    """Returns the exit status, and `model` of summary.json."""
    out = recording.with_name(f"{recording.name}-{target}")
    options = ["--cases", arguments.cases, "--seed", arguments.seed, "--min-coverage", str(GOAL)]
    command = [*GRADFUZZ, "run", "--like", str(recording), "--target", target, "--out", str(out)]
    done = subprocess.run([*command, *options], stdout=subprocess.DEVNULL, check=False)
    return done.returncode, json.loads((out / "summary.json").read_text())["model"]


def main() -> None:
    arguments = parse_arguments()
    print("| Model | Precision | Target | Calls | Compared | Status | Left out |")
    print("|---|---|---|--:|--:|--:|---|")
    statuses = []
    with tempfile.TemporaryDirectory() as scratch:
        for model in arguments.models:
            for precision in arguments.precisions:
                recording = (arguments.keep or Path(scratch)) / f"{model}-{precision}"
                record(model, precision, recording)
                for target in arguments.targets:
                    status, counts = run(recording, target, arguments)
                    statuses.append(status)
                    percent = 1000 * counts["compared"] // counts["calls"] / 10
                    left_out = ", ".join(f"{e['op']} {e['calls']}" for e in counts["left_out"])
                    cells = model, precision, target, counts["calls"], f"{percent:g}%", status
                    print(f"| {' | '.join(map(str, cells))} | {left_out} |", flush=True)
    sys.exit(1 if any(statuses) else 0)


if __name__ == "__main__":
    main()
