"""Running whole commands, in this checkout or in an earlier commit."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[2]
SMALL = 1024
# The work, the baseline's figure, gradfuzz's, and their ratio.
Row = tuple[str, str, str, str]


class Finished(NamedTuple):
    seconds: float
    printed: str


class Run(NamedTuple):
    # Of the whole command. The summary's own leave out the start.
    seconds: float
    summary: Any


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@contextmanager
def checkout_of(commit: str) -> Iterator[Path]:
    with scratch() as folder:
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield folder


def python(folder: Path, *words: str | Path, check: bool = True, **variables: str) -> Finished:
    """A checkout as `folder` is the gradfuzz that runs."""
    environment = {**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0", **variables}
    command, began = [sys.executable, *words], time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=environment, check=check, stdout=subprocess.PIPE)
    return Finished(time.perf_counter() - began, done.stdout.decode())


def fuzz(checkout: Path, target: str, *words: str | Path, **variables: str) -> Run:
    """The run must find nothing new, since shrinking would take the time of cases."""
    with scratch() as out:
        command = ("-m", "gradfuzz", "run", "--target", target, "--seed", "1", "--out", out)
        # A short run may leave an op uncompared, which fails it and is no matter here.
        seconds, printed = python(checkout, *command, *words, check=False, **variables)
        path = out / "summary.json"
        summary = json.loads(path.read_text()) if path.exists() else None
    if not summary or summary["errors"] or any(f["status"] == "new" for f in summary["findings"]):
        sys.exit(f"a run in {checkout} says nothing of speed:\n{printed}")
    return Run(seconds, summary)
