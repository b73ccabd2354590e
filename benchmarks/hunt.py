"""One run of the fuzzer against one planted fault."""

import contextlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from benchmarks.faults import FAULTS
from benchmarks.workers import judge_on
from gradfuzz.catalog import select_properties
from gradfuzz.engine.clock import Clock
from gradfuzz.engine.device import Judge
from gradfuzz.model.failure import NUMERIC
from gradfuzz.run.local import run_here
from gradfuzz.run.loop import Seat
from gradfuzz.run.plan import Plan
from gradfuzz.run.recorder import Recorder
from gradfuzz.run.settings import Settings
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.summary import Finding
from gradfuzz.store.update import Update
from gradfuzz.targets.nursery import Nursery
from gradfuzz.targets.spec import TargetSpec

CASES = 3000
PRELOAD = Path(__file__).parent / "faults" / "preload.py"
_UNTIL_EXIT = contextlib.ExitStack()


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
    return Nursery(TargetSpec(target, preload=(PRELOAD,)))


@cache
def _control(target: str) -> Judge:
    return _UNTIL_EXIT.enter_context(judge_on(target))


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
    return same or verdict.excuse is not None


def hunt(name: str, seed: int, out: Path, to_the_end: bool) -> Hunt:
    """What `gradfuzz run --ops OP --cases 3000 --seed SEED --preload ...` does, in this process."""
    fault, folder, clock = FAULTS[name], out / f"{name}-{seed}", Clock()
    folder.mkdir(parents=True)
    preload = folder / "preload.py"
    preload.write_text(
        f"import os, runpy\n\nos.environ['PLANTED_FAULTS'] = {name!r}\n"
        f"kept = runpy.run_path({str(PRELOAD.resolve())!r})\n"
    )
    given = {"target": fault.target, "cases": CASES, "seed": seed, "preload": [preload]}
    plan = Plan.of(Settings.parse({**given, "out": folder}))
    plan.search({fault.op: [claim.name for claim in select_properties(None)]})
    recorder = Recorder(plan)

    def planted_findings() -> list[Finding]:
        expected = (f for f in recorder.summary().new_findings if f.kind in fault.kinds)
        return [f for f in expected if not _fails_without_the_fault(fault.target, folder / f.case)]

    def absorb(update: Update) -> None:
        recorder.absorb(update)
        if update.files and not to_the_end:
            # A finding is saved before it is examined, and the run goes on until it has been.
            examined = (finding.symptom and finding.symptom.needs for finding in planted_findings())
            clock.stop_requested |= any(needs is not None for needs in examined)

    run_here(plan, clock, absorb, Seat(), _nursery(fault.target))
    summary = recorder.finish(interrupted=clock.stop_requested)
    if summary.errors:
        raise RuntimeError(f"{name}, seed {seed}: {summary.errors[0]}")
    counts = fault.name, seed, summary.cases, len(summary.new_findings)
    if not (findings := planted_findings()):
        return Hunt(*counts)
    first = min(findings, key=lambda finding: finding.after_cases)
    smallest = min(findings, key=lambda finding: finding.elements)
    elements = max(smallest.elements, 1)
    return Hunt(*counts, first.after_cases, first.after_seconds, elements, smallest.report)
