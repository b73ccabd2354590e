"""A minute of `run --like` on a model's recording, against a fault in a kernel that it calls."""

import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.faults import KERNEL_FAULTS, KernelFault
from benchmarks.hunt import control_on, described, needs_the_fault, nursery_of
from benchmarks.table import markdown_table
from gradfuzz.catalog import select_properties
from gradfuzz.engine.check import Checker
from gradfuzz.engine.findings import Finding
from gradfuzz.engine.purposes import EVIDENCE
from gradfuzz.engine.schedule import Clock
from gradfuzz.engine.workers import Workers
from gradfuzz.model.pytorch import torch
from gradfuzz.run.loop import Loop
from gradfuzz.run.plan import Plan
from gradfuzz.run.seats import Seat
from gradfuzz.run.settings import Settings
from gradfuzz.store.update import Update
from gradfuzz.targets.memory import keep_freed_memory
from gradfuzz.targets.spec import TargetSpec
from gradfuzz.targets.target import Target

SECONDS = 60
# How many of the faults a seed may miss.
MOST_MISSED = 2
_TARGET = "cpu"
_TRAINING_SCRIPT = Path(__file__).resolve().parent / "models" / "train.py"


@dataclass(frozen=True)
class ModelHunt:
    fault: str
    seed: int
    # Up to where the run stopped, from before it read the recording.
    seconds: float
    # The findings that the fault did not cause, and the run's own errors.
    others: list[str]
    # Both are None if the fault was missed.
    op: str | None = None
    finding: str | None = None

    @property
    def found(self) -> bool:
        return self.finding is not None


class _Hunter(Loop):
    """The usual loop. It writes no reports, and stops at the first finding of the fault's."""

    def __init__(self, plan: Plan, clock: Clock, launch: Callable[[TargetSpec], Target]) -> None:
        super().__init__(plan, clock, self._note_error, launch, Seat())
        self._judged: set[Finding] = set()
        self.planted: Finding | None = None
        self.others: list[str] = []

    def _note_error(self, update: Update) -> None:
        self.others += [f"error: {update.error}"] if update.error else []

    def _report(self, ops: set[str]) -> None:
        for finding in self.checker.findings.new:
            if self.planted or finding in self._judged:
                continue
            self._judged.add(finding)
            if needs_the_fault(_TARGET, finding) and self._recurs(finding):
                self.planted = finding
                self._clock.request_stop()
            else:
                self.others.append(f"{finding.case.op}: {described(finding)}")

    def _recurs(self, finding: Finding) -> bool:
        """In a fresh worker with the fault. Else it may only have passed without it by chance."""
        workers = Workers(self._settings.target.resolved(), self._launch, Clock())
        failures = Checker(workers, []).check(finding.case, EVIDENCE).failures
        return finding.failure.signature in [failure.signature for failure in failures]


def hunts_in_models(faults: list[KernelFault], seeds: list[int]) -> Iterator[ModelHunt]:
    """Each model is recorded once, with no fault in it."""
    with tempfile.TemporaryDirectory() as folder:
        for seed in seeds:
            for fault in faults:
                recording = Path(folder) / fault.model
                if not recording.exists():
                    _record(fault.model, recording)
                yield _hunt(fault, recording, seed)


def _record(model: str, out: Path) -> None:
    options = ["--target", _TARGET, "--out", str(out)]
    command = [sys.executable, "-m", "gradfuzz", "record", *options, str(_TRAINING_SCRIPT), model]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def _hunt(fault: KernelFault, recording: Path, seed: int) -> ModelHunt:
    """What `gradfuzz run --like RECORDING --time 60s --preload ...` does, in this process."""
    clock = Clock()
    keep_freed_memory()
    torch.set_num_threads(1)
    # Starting up is the same for every fault, and is not timed.
    control_on(_TARGET)
    began = time.perf_counter()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        preload = folder / "preload.py"
        planting = f"KERNEL_FAULTS[{fault.name!r}].plant()"
        preload.write_text(f"from benchmarks.faults import KERNEL_FAULTS\n\n{planting}\n")
        given = {"target": _TARGET, "like": recording, "time": f"{SECONDS}s", "seed": seed}
        plan = Plan.of(Settings.parse({**given, "preload": [preload], "out": folder}))
        properties = [property.name for property in select_properties(None)]
        plan.search(dict.fromkeys(plan.chosen_ops(), properties))

        def launch(spec: TargetSpec) -> Target:
            target = Target(spec, nursery_of(_TARGET), clock.pulse)
            return stack.enter_context(contextlib.closing(target))

        hunter = _Hunter(plan, clock, launch)
        hunter.run()
        seconds = time.perf_counter() - began
    if hunter.planted is None:
        return ModelHunt(fault.name, seed, seconds, hunter.others)
    op = hunter.planted.case.op
    return ModelHunt(fault.name, seed, seconds, hunter.others, op, described(hunter.planted))


def is_goal_met(hunts: list[ModelHunt]) -> bool:
    missed = [hunt.seed for hunt in hunts if not hunt.found]
    return all(missed.count(seed) <= MOST_MISSED for seed in missed)


def report(hunts: list[ModelHunt]) -> str:
    names = list(dict.fromkeys(hunt.fault for hunt in hunts))
    header = ["Fault", "Model", "Needs", "Modelled on", "Found in", "Seconds", "Other findings"]
    rows = []
    for name in names:
        fault = KERNEL_FAULTS[name]
        own = [hunt for hunt in hunts if hunt.fault == name]
        per_seed = [(h.op or "**missed**", f"{h.seconds:.1f}", str(len(h.others))) for h in own]
        cells = [" / ".join(column) for column in zip(*per_seed, strict=True)]
        rows.append([f"`{name}`", fault.model, "; ".join(fault.needs), fault.source, *cells])
    totals = [
        f"Seed {seed}: {sum(hunt.found for hunt in hunts if hunt.seed == seed)} of {len(names)} "
        f"found within a run of {SECONDS} seconds."
        for seed in dict.fromkeys(hunt.seed for hunt in hunts)
    ]
    return "\n\n".join([markdown_table(header, rows), *totals])
