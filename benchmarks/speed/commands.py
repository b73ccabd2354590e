"""The speed of finding faults, of replaying, of starting, and of a second worker."""

import json
import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.running import ROOT, SMALL, Row, checkout_of, fuzz, python, scratch

FIRST_RELEASE = "c572269"
SMALL_CASE = ROOT / "corpus/upstream/glu-fp16-2x2x4-dim0.json"
ROUNDS = 7
# Each kernel waits as a card's would, without using a core. Casts and copies do not.
WAITING = """
import time
from gradfuzz.emulator.launcher import Launcher
from gradfuzz.emulator.registry import Kind

run = Launcher.run
def run_slowly(self, kernel, *arguments):
    time.sleep(0.02 if kernel.kind is Kind.COMPUTE else 0)
    run(self, kernel, *arguments)
Launcher.run = run_slowly
"""


def faults() -> Iterator[Row]:
    def hunt(checkout: Path, *group: str) -> tuple[float, str]:
        with scratch() as folder:
            options = ("--only", "gradfuzz", "--seeds", "1", "--results", folder / "results")
            # Its status is about goals other than speed.
            took, _ = python(
                checkout, "-m", "benchmarks.find_faults", *group, *options, check=False
            )
            hunts = json.loads((folder / "results").read_text())["gradfuzz"]
        found = sum(each["after_cases"] is not None for each in hunts)
        return took, f"{took:.0f} s, {found} found"

    with checkout_of(FIRST_RELEASE) as old:
        (before, theirs), (now, ours) = hunt(old), hunt(ROOT, "original")
    yield "Finding and shrinking the first 67 faults", theirs, ours, f"{now / before:.2f}"


def replay() -> Iterator[Row]:
    ours = ("-m", "gradfuzz", "replay", SMALL_CASE, "--target", "cpu")
    yield _timed("Replaying one small case", ("-c", "import torch"), ours)


def startup() -> Iterator[Row]:
    pytest = ("-m", "pytest", "-q", "test_other.py")
    yield _timed("An unrelated pytest run", (*pytest, "-p", "no:gradfuzz"), pytest)


def _timed(work: str, *commands: tuple[str | Path, ...]) -> Row:
    with scratch() as folder:
        (folder / "test_other.py").write_text("def test_other():\n    assert True\n")
        rounds = [[python(folder, *command).seconds for command in commands] for _ in range(ROUNDS)]
    baseline, ours = map(statistics.median, zip(*rounds, strict=True))
    return work, f"{baseline:.2f} s", f"{ours:.2f} s", f"{ours / baseline:.2f}"


def workers() -> Iterator[Row]:
    options = ("--ops", "glu", "--time", "20", "--max-elements", str(SMALL))
    with scratch() as folder:
        (folder / "waiting.py").write_text(WAITING)
        options += ("--preload", str(folder / "waiting.py"))
        runs = [
            fuzz(ROOT, "emulator", *options, "--workers", count, ASCEND_RT_VISIBLE_DEVICES="0")
            for count in "12"
        ]
    one, two = (run.summary["cases"] for run in runs)
    work = "Two workers on one card whose kernels wait 20 ms"
    yield work, f"{one:,} cases", f"{two:,} cases", f"{two / one:.2f}"
