"""What giant cases cost on the CPU, and whether they find indices that overflow.

    python -m benchmarks.giant [PART ...]

It takes many minutes and up to 16 GB, so it is no part of CI. Linux only.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.summary import SUMMARY_FILE, Summary

_FAULTS = Path(__file__).with_name("giant_faults.py")
_LOGITS = "4096x151936"
_SAMPLING_SECONDS = 0.1
# Places in /proc/PID/stat, counted from after the command's name.
_PARENT, _TICKS, _PAGES = 1, slice(11, 13), 21


class Part(NamedTuple):
    op: str
    shape: str
    # The power of two past which the planted fault shows. None runs the op as it is.
    exponent: int | None = None


PARTS = {
    "cross_entropy": Part("cross_entropy", _LOGITS),
    "log_softmax": Part("log_softmax", _LOGITS),
    "past-24": Part("log_softmax", _LOGITS, 24),
    "past-29": Part("cross_entropy", _LOGITS, 29),
    # Its output is small, so it needs two giant tensors where a softmax needs four.
    "past-31": Part("nll_loss", "17408x131072", 31),
}


class Finished(NamedTuple):
    status: int
    output: str
    seconds: float
    cpu_seconds: float
    gigabytes: float


def _family(root: int) -> dict[int, list[str]]:
    """What the kernel says of a process and of each of its descendants."""
    children: defaultdict[int, dict[int, list[str]]] = defaultdict(dict)
    family = {}
    for process in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            fields = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
            children[int(fields[_PARENT])][process] = fields
            family |= {process: fields} if process == root else {}
    parents = [root]
    for parent in parents:
        family |= children[parent]
        parents += children[parent]
    return family


def _python(*words: object) -> Finished:
    """Pages that its processes share count once for each."""
    began, pages, ticks = time.monotonic(), 0, {}
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, *map(str, words)]
        with subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT) as process:
            while process.poll() is None:
                family = _family(process.pid)
                pages = max(pages, sum(int(fields[_PAGES]) for fields in family.values()))
                ticks |= {p: sum(map(int, fields[_TICKS])) for p, fields in family.items()}
                time.sleep(_SAMPLING_SECONDS)
        log.seek(0)
        output = log.read()
    cpu_seconds = sum(ticks.values()) / os.sysconf("SC_CLK_TCK")
    gigabytes = pages * os.sysconf("SC_PAGE_SIZE") / 1e9
    return Finished(process.returncode, output, time.monotonic() - began, cpu_seconds, gigabytes)


def measure(part: Part, out: Path, cases: int, seed: int) -> bool:
    """Prints the figures. Returns whether the run ended as it should."""
    target = ["--target", "cpu", *(["--preload", str(_FAULTS)] if part.exponent else [])]
    search = ["--ops", part.op, "--dtypes", "bf16", "--shape", part.shape, "--seed", seed]
    run = _python("-m", "gradfuzz", "run", *target, *search, "--cases", cases, "--out", out)
    print(
        f"  status {run.status} after {run.seconds:.0f} s ({run.cpu_seconds:.0f} s of CPU time), "
        f"at most {run.gigabytes:.1f} GB"
    )
    if run.status != (1 if part.exponent else 0):
        print(run.output)
        return False
    summary = Summary.read(out / SUMMARY_FILE)
    if part.exponent is None:
        (op,) = summary.ops
        print(f"  {op.seconds / op.cases:.0f} s a case, of {op.cases}: {op.outcomes}")
        return True
    shown = []
    for finding in summary.new_findings:
        file, script = out / finding.case, out / finding.script
        shape = "x".join(map(str, CaseFile.read(file).case.inputs[0].shape))
        replay = _python("-m", "gradfuzz", "replay", file, *target, "--out", out / "replayed")
        alone = _python(script)
        replays = replay.status == 1 and "still fails" in replay.output
        fails_alone = f"AssertionError: {finding.result}" in alone.output
        print(
            f"  {finding.kind} in {finding.result}, shrunk to {shape}: "
            f"{finding.elements / 2**part.exponent:.3f} times 2^{part.exponent}\n"
            f"  case {file.stat().st_size:,} bytes, replays: {replays} ({replay.seconds:.0f} s)\n"
            f"  script {script.stat().st_size:,} bytes, fails alike: {fails_alone} "
            f"({alone.seconds:.0f} s)"
        )
        shown.append(replays and fails_alone)
    return all(shown)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"among {', '.join(PARTS)}")
    parser.add_argument("--cases", type=int, default=4, help="for each part")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="a new folder in which to keep the findings")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"unknown part {unknown.pop()!r}: choose from {', '.join(PARTS)}")
    outcomes = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.parts or PARTS:
            print(f"{name}: {PARTS[name].op} at {PARTS[name].shape} in bf16", flush=True)
            out = (arguments.out or Path(scratch)) / name
            outcomes.append(measure(PARTS[name], out, arguments.cases, arguments.seed))
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
