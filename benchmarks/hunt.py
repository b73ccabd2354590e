"""One run of the real command line against one planted fault."""

import contextlib
import os
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

from benchmarks.faults import Fault
from benchmarks.workers import judge_on
from gradfuzz.engine.judge import Judge
from gradfuzz.failure import NUMERIC
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.summary import SUMMARY_FILE, Finding, Summary

CASES = 3000
PRELOAD = Path(__file__).parent / "faults" / "preload.py"
_POLL_SECONDS = 0.3


@dataclass(frozen=True)
class Hunt:
    fault: str
    seed: int
    # The cases run, and the new findings of any cause, up to where the run stopped.
    cases: int
    new_findings: int
    # None if the fault was missed.
    after_cases: int | None = None
    after_seconds: float | None = None
    elements: int | None = None
    report: str = ""

    @property
    def found(self) -> bool:
        return self.after_cases is not None


class Control(contextlib.ExitStack):
    """Replays findings with no fault planted, in one long-lived worker per target."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()
        self._judges: dict[str, Judge] = {}
        self._answers: dict[Path, bool] = {}

    def fails_too(self, target: str, folder: Path, finding: Finding) -> bool:
        path = folder / finding.case
        with self._lock:
            if target not in self._judges:
                self._judges[target] = self.enter_context(judge_on(target))
            if path not in self._answers:
                verdict = self._judges[target].check(CaseFile.read(path).case)
                kinds = NUMERIC if finding.kind in NUMERIC else (finding.kind,)
                # A case that cannot run without the fault says nothing for the fault.
                self._answers[path] = verdict.reply.excuse is not None or any(
                    failure.kind in kinds and failure.result == finding.result
                    for failure in verdict.failures
                )
            return self._answers[path]


def hunt(fault: Fault, seed: int, folder: Path, control: Control, *, to_the_end: bool) -> Hunt:
    def planted_findings() -> list[Finding]:
        written = (folder / SUMMARY_FILE).exists()
        findings = Summary.read(folder / SUMMARY_FILE).new_findings if written else []
        expected = (finding for finding in findings if finding.kind in fault.kinds)
        return [f for f in expected if not control.fails_too(fault.target, folder, f)]

    command = [sys.executable, "-m", "gradfuzz", "run", "--target", fault.target, "--ops", fault.op]
    command += [f"--cases={CASES}", f"--seed={seed}", f"--preload={PRELOAD}", f"--out={folder}"]
    environment = {**os.environ, "PLANTED_FAULTS": fault.name}
    folder.mkdir(parents=True)
    log = folder / "log.txt"
    with log.open("w") as printed:
        process = subprocess.Popen(command, env=environment, stdout=printed, stderr=printed)
    try:
        while process.poll() is None and (to_the_end or not planted_findings()):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_SECONDS)
    finally:
        process.terminate()
        process.wait()
    # A run that broke down is no miss.
    summary = Summary.read(folder / SUMMARY_FILE) if process.returncode in (0, 1) else None
    if summary is None or summary.ending == "running":
        raise RuntimeError(f"{fault.name}, seed {seed}: the run failed:\n{log.read_text()}")
    counts = fault.name, seed, summary.cases, len(summary.new_findings)
    if not (findings := planted_findings()):
        return Hunt(*counts)
    first = min(findings, key=lambda finding: finding.after_cases)
    smallest = min(findings, key=lambda finding: finding.elements)
    elements = max(smallest.elements, 1)
    return Hunt(*counts, first.after_cases, first.after_seconds, elements, smallest.report)
