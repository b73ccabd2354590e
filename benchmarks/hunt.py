"""One run of the fuzzer against one planted fault."""

import contextlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from benchmarks.faults import FAULTS
from gradfuzz.catalog import find_op
from gradfuzz.engine.clock import Clock, StoppedError
from gradfuzz.engine.judge import Judge
from gradfuzz.engine.session import Session
from gradfuzz.model.failure import NUMERIC
from gradfuzz.run.recorder import Recorder
from gradfuzz.run.settings import Settings
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.summary import Finding
from gradfuzz.store.update import Update
from gradfuzz.targets.nursery import Nursery
from gradfuzz.targets.spec import TargetSpec
from gradfuzz.targets.target import Target

CASES = 3000
PRELOAD = Path(__file__).parent / "faults" / "preload.py"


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


@cache
def _nursery(target: str) -> Nursery:
    """Shared by all runs, so that each starts in milliseconds. It ends with this process."""
    return Nursery(TargetSpec(target))


@cache
def _control(target: str) -> Judge:
    clean = Target(TargetSpec(target), _nursery(target), lambda: None)
    return Judge(clean, lambda name: clean, 120, lambda: None)


@cache
def _fails_without_the_fault(target: str, path: Path) -> bool:
    file = CaseFile.read(path)
    verdict, found = _control(target).check(file.case), file.finding
    assert found is not None
    # The CPU may have a bug of its own on the same case, but then with other values.
    same = any(
        failure.signature == found.failure.signature
        and (failure.kind not in NUMERIC or failure.message == found.message)
        for failure in verdict.failures
    )
    # A case that cannot run without the fault says nothing for the fault.
    return same or verdict.reply.excuse is not None


def hunt(name: str, seed: int, out: Path, to_the_end: bool) -> Hunt:
    """What `gradfuzz run --ops OP --cases 3000 --seed SEED --preload ...` does, in this process."""
    fault, folder, clock = FAULTS[name], out / f"{name}-{seed}", Clock()
    recorder, preload = Recorder(folder, fault.target, [seed]), folder / "preload.py"
    preload.write_text(
        f"import os, runpy\n\nos.environ['PLANTED_FAULTS'] = {name!r}\n"
        f"runpy.run_path({str(PRELOAD.resolve())!r})\n"
    )

    def planted_findings() -> list[Finding]:
        expected = (f for f in recorder.summary().new_findings if f.kind in fault.kinds)
        return [f for f in expected if not _fails_without_the_fault(fault.target, folder / f.case)]

    def absorb(update: Update) -> None:
        recorder.absorb(update)
        clock.stop_requested |= bool(update.files and not to_the_end and planted_findings())

    given = {"target": fault.target, "cases": CASES, "seed": seed, "preload": [preload]}
    settings = Settings.parse(given)
    session = Session(settings, clock, absorb)
    with contextlib.closing(session), contextlib.suppress(StoppedError):
        session.start(settings.target, _nursery(fault.target))
        session.search(find_op(fault.op), cases=CASES, later=[])
    summary = recorder.finish(interrupted=clock.stop_requested)
    counts = fault.name, seed, summary.cases, len(summary.new_findings)
    if not (findings := planted_findings()):
        return Hunt(*counts)
    first = min(findings, key=lambda finding: finding.after_cases)
    smallest = min(findings, key=lambda finding: finding.elements)
    elements = max(smallest.elements, 1)
    return Hunt(*counts, first.after_cases, first.after_seconds, elements, smallest.report)
