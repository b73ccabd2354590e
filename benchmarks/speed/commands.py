"""Speed measured on whole commands, some of them against the first release."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.speed.in_process import SMALL, Row
from gradfuzz.model.case import LARGE

ROOT = Path(__file__).resolve().parents[2]
FIRST_RELEASE = "c572269"
MIX = "l1_loss,log_softmax,glu,add_relu,max_unpool3d,cross_entropy"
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


@contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@contextmanager
def _first_release() -> Iterator[Path]:
    with _scratch() as folder:
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", FIRST_RELEASE])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield folder


def _python(folder: Path, *words: str | Path, check: bool = True, **variables: str) -> float:
    """The seconds that it took. A checkout as `folder` is the gradfuzz that runs."""
    environment = {**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0", **variables}
    command, began = [sys.executable, *words], time.perf_counter()
    subprocess.run(command, cwd=folder, env=environment, check=check, capture_output=True)
    return time.perf_counter() - began


def _summary(checkout: Path, *words: str | Path, **variables: str) -> Any:
    """Of a run, which must be green: shrinking would take the time of cases."""
    with _scratch() as out:
        run = ("-m", "gradfuzz", "run", "--target", "emulator", "--seed", "1", "--out", out)
        _python(checkout, *run, *words, **variables)
        return json.loads((out / "summary.json").read_text())


def mix() -> Iterator[Row]:
    options = ("--ops", MIX, "--time", "45s")
    with _first_release() as old:
        runs = [_summary(old, *options), _summary(ROOT, *options, "--properties", "gradients")]
    if without := [op["op"] for op in runs[1]["ops"] if op["largest"] <= LARGE]:
        sys.exit(f"no large case of {', '.join(without)}")
    large = sum(op["generated"]["size: above 2^21 elements"] for op in runs[1]["ops"])
    before, now = (run["cases"] for run in runs)
    ours = f"{now:,} cases, {large} of them large; target busy {runs[1]['busy']:.0%}"
    yield "Six ops on the emulator for 45 s", f"{before:,} cases", ours, f"{now / before:.2f}"


def faults() -> Iterator[Row]:
    def hunt(checkout: Path, *group: str) -> tuple[float, str]:
        with _scratch() as folder:
            options = ("--only", "gradfuzz", "--seeds", "1", "--results", folder / "results")
            # Its status is about goals other than speed.
            took = _python(checkout, "-m", "benchmarks.find_faults", *group, *options, check=False)
            hunts = json.loads((folder / "results").read_text())["gradfuzz"]
        found = sum(each["after_cases"] is not None for each in hunts)
        return took, f"{took:.0f} s, {found} found"

    with _first_release() as old:
        (before, theirs), (now, ours) = hunt(old), hunt(ROOT, "original")
    yield "Finding and shrinking the first 67 faults", theirs, ours, f"{now / before:.2f}"


def replay() -> Iterator[Row]:
    ours = ("-m", "gradfuzz", "replay", SMALL_CASE, "--target", "cpu")
    yield _timed("Replaying one small case", ("-c", "import torch"), ours)


def startup() -> Iterator[Row]:
    pytest = ("-m", "pytest", "-q", "test_other.py")
    yield _timed("An unrelated pytest run", (*pytest, "-p", "no:gradfuzz"), pytest)


def _timed(work: str, *commands: tuple[str | Path, ...]) -> Row:
    with _scratch() as folder:
        (folder / "test_other.py").write_text("def test_other():\n    assert True\n")
        rounds = [[_python(folder, *command) for command in commands] for _ in range(ROUNDS)]
    baseline, ours = map(statistics.median, zip(*rounds, strict=True))
    return work, f"{baseline:.2f} s", f"{ours:.2f} s", f"{ours / baseline:.2f}"


def workers() -> Iterator[Row]:
    options = ("--ops", "glu", "--time", "20", "--max-elements", str(SMALL))
    with _scratch() as folder:
        (folder / "waiting.py").write_text(WAITING)
        options += ("--preload", str(folder / "waiting.py"))
        runs = [
            _summary(ROOT, *options, "--workers", count, ASCEND_RT_VISIBLE_DEVICES="0")
            for count in "12"
        ]
    one, two = (run["cases"] for run in runs)
    work = "Two workers on one card whose kernels wait 20 ms"
    yield work, f"{one:,} cases", f"{two:,} cases", f"{two / one:.2f}"
