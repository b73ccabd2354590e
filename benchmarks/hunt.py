"""One run of the fuzzer against one planted fault."""

import contextlib
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

from benchmarks.faults import FAULTS, Fault
from gradfuzz.catalog import select_properties
from gradfuzz.engine.check import Checker
from gradfuzz.engine.findings import Finding
from gradfuzz.engine.purposes import EVIDENCE
from gradfuzz.engine.schedule import Clock
from gradfuzz.engine.verdict import Verdict
from gradfuzz.engine.workers import Workers
from gradfuzz.model.case import REPEATABLE
from gradfuzz.model.failure import NUMERIC
from gradfuzz.model.pytorch import torch
from gradfuzz.run import loop as loop_module
from gradfuzz.run import plan as plan_module
from gradfuzz.run.loop import Loop
from gradfuzz.run.plan import Plan
from gradfuzz.run.seats import Seat
from gradfuzz.run.settings import Settings
from gradfuzz.store.known import KnownIssue, read_known
from gradfuzz.store.update import Update
from gradfuzz.targets.memory import keep_freed_memory
from gradfuzz.targets.nursery import Nursery
from gradfuzz.targets.spec import TargetSpec
from gradfuzz.targets.target import Target

CASES = 3000
PRELOAD = Path(__file__).resolve().parent / "faults" / "preload.py"


@dataclass(frozen=True)
class Hunt:
    fault: str
    seed: int
    # Up to where the run stopped: the cases of all properties, and the time with shrinking.
    cases: int
    seconds: float
    # The run's other findings: the same fault over again, or a bug that nobody planted.
    others: list[str]
    # None if the fault was missed.
    after_cases: int | None = None
    elements: int | None = None
    finding: str = ""

    @property
    def found(self) -> bool:
        return self.after_cases is not None


@cache
def nursery_of(target: str) -> Nursery:
    """Shared by all runs, so that each starts in milliseconds. It ends with this process."""
    return Nursery(TargetSpec(target, preload=(PRELOAD,)))


@cache
def _healthy(target: str, spec: TargetSpec) -> Target:
    """A worker with no fault in it, which all runs share."""
    return Target(spec, nursery_of(target), lambda: None)


@cache
def _known_issues(*files: Path) -> list[KnownIssue]:
    """Reading them takes longer than many a whole run."""
    return read_known(files)


@cache
def control_on(target: str) -> Checker:
    workers = Workers(TargetSpec(target), lambda spec: _healthy(target, spec), Clock())
    return Checker(workers, [])


def needs_the_fault(target: str, finding: Finding) -> bool:
    verdict = control_on(target).check(finding.case, EVIDENCE)
    found = finding.failure
    # The CPU may have a bug of its own on the same case, but then with other values.
    same = any(
        failure.signature == found.signature
        and (failure.kind not in NUMERIC or failure.message == found.message)
        for failure in verdict.failures
    )
    # A case that cannot run without the fault says nothing for the fault.
    return not same and verdict.gap is None


class _Hunter(Loop):
    """The usual loop. It writes no reports, and stops once it has examined the planted fault."""

    def __init__(
        self,
        fault: Fault,
        plan: Plan,
        clock: Clock,
        launch: Callable[[TargetSpec], Target],
        *,
        to_the_end: bool,
    ) -> None:
        super().__init__(plan, clock, self._note_error, launch, Seat())
        self._fault, self._to_the_end = fault, to_the_end
        self._verdicts: dict[Verdict, bool] = {}
        self.errors: list[str] = []

    def _note_error(self, update: Update) -> None:
        self.errors += [update.error] if update.error else []

    def _report(self, ops: set[str]) -> None:
        if not self._to_the_end and any(map(self.is_planted, self.findings)):
            self._clock.request_stop()

    @property
    def findings(self) -> list[Finding]:
        return self.checker.findings.new

    @property
    def cases(self) -> int:
        return self.checker.tallies[self._fault.op].summary.cases

    def is_planted(self, finding: Finding) -> bool:
        """It recurs in a fresh worker, as the fault should show, and only with the fault in."""
        fault = self._fault
        if finding.is_pending or not finding.is_confirmed:
            return False
        if finding.case.property_name != fault.property_name:
            return False
        if finding.failure.kind not in fault.kinds:
            return False
        if finding.verdict not in self._verdicts:
            self._verdicts[finding.verdict] = needs_the_fault(fault.target, finding)
        return self._verdicts[finding.verdict]


def hunt(name: str, seed: int, to_the_end: bool = False) -> Hunt:
    """What `gradfuzz run --ops OP --cases 3000 --seed SEED --preload ...` does, in this process."""
    fault, clock = FAULTS[name], Clock()
    keep_freed_memory()
    torch.set_num_threads(1)
    # Starting up is the same for every fault, and is not timed.
    control_on(fault.target)
    began = time.perf_counter()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for module in (plan_module, loop_module):
            stack.enter_context(patch.object(module, "read_known", lambda f: _known_issues(*f)))
        preload = folder / "preload.py"
        preload.write_text(f"from benchmarks.faults import FAULTS\n\nFAULTS[{name!r}].plant()\n")
        given = {"target": fault.target, "cases": CASES, "seed": seed, "preload": [preload]}
        plan = Plan.of(Settings.parse({**given, "out": folder}))
        plan.search({fault.op: [property.name for property in select_properties(None)]})

        def launch(spec: TargetSpec) -> Target:
            # Only `repeatable` uses the deterministic worker, so only its faults count there.
            if spec.reference or (spec.deterministic and fault.property_name != REPEATABLE):
                return _healthy(fault.target, replace(spec, preload=()))
            target = Target(spec, nursery_of(fault.target), clock.pulse)
            return stack.enter_context(contextlib.closing(target))

        hunter = _Hunter(fault, plan, clock, launch, to_the_end=to_the_end)
        hunter.run()
    if hunter.errors:
        raise RuntimeError(f"{name}, seed {seed}: {hunter.errors[0]}")
    planted = list(filter(hunter.is_planted, hunter.findings))
    best = min(planted, key=lambda finding: finding.case.elements, default=None)
    others = [
        described(finding)
        for finding in hunter.findings
        if finding is not best and not finding.is_pending
    ]
    done = Hunt(name, seed, hunter.cases, time.perf_counter() - began, others)
    if best is None:
        return done
    first, elements = (
        min(finding.after_cases for finding in planted),
        max(best.case.elements, 1),
    )
    return replace(done, after_cases=first, elements=elements, finding=described(best))


def described(finding: Finding) -> str:
    case, failure = finding.case, finding.failure
    tensors = ", ".join(f"{o.name} {o.dtype}{list(o.shape)}" for o in case.inputs)
    return (
        f"{case.property_name}, case {finding.after_cases}: {failure.kind} in {failure.result} "
        f"at {tensors} "
        f"{dict(case.options)}: {failure.message}. Needs: {'; '.join(finding.needs_in_words)}"
    )
