"""summary.json: everything that a run established. Every report is made from this alone."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, model_validator

from gradfuzz.model.case import GRADIENTS
from gradfuzz.model.failure import CannStandard, Kind
from gradfuzz.store import migration
from gradfuzz.store.causes import have_one_cause
from gradfuzz.store.files import NEWEST_FORMAT, file_within, read_json
from gradfuzz.store.symptom import Symptom
from gradfuzz.targets.spec import COMPATIBLE_IMPL

SUMMARY_FILE = "summary.json"
# In an output folder, this one keeps the summary of each run that has written there.
RUNS_FOLDER = "runs"
# And this one has the cases and scripts of the known issues that were met.
KNOWN_FOLDER = "known"

# What became of a case. Only "passed" is evidence that a kernel is right.
Outcome = Literal[
    "passed",
    "uninformative",
    "failed",
    "known",
    "garbage",
    "downgraded",
    "fallback",
    "unsupported",
    "not-emulated",
    "no-bound",
    "absent",
    "out-of-memory",
    "avoided",
    "not-applicable",
    "unfit-shape",
    "not-recorded",
]
# The outcomes of cases that ran on the target as asked, and whose results meant something.
COMPARED: tuple[Outcome, ...] = ("passed", "failed", "known")
# Among the calls left out, this stands for compiled code. Nothing tells how often that ran.
COMPILED_CODE = "torch.compile"
ReplayStatus = Literal["passes", "fails", "still fails", "fails differently", "cannot run"]


class Platform(BaseModel, frozen=True):
    """What decides which kernel a case reaches, so that a pass elsewhere says nothing of it.

    Versions and --preload files are not part of it, since changing those is how a bug is fixed.
    """

    # Such as "npu", for any card.
    kind: str
    chip: str | None = None
    jit: bool = False
    compatible_impl: bool = False


class TargetSummary(BaseModel):
    name: str
    hardware: bool
    # Whether Triton's interpreter ran the kernels.
    interpreted: bool = False
    # The name with its chip, saying so when it is not hardware.
    label: str = ""
    chip: str | None = None
    versions: dict[str, str] = {}
    dtypes: list[str] = []
    # The private formats that the chip should have.
    formats: list[int] = []
    # Whether base formats take the aclop route too: for every op with JIT on, else for these.
    jit: bool = False
    always_aclop: list[str] = []
    # The options of torch_npu that every case ran under, as for torch.npu.set_option.
    options: dict[str, str] = {}

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]

    @property
    def platform(self) -> Platform:
        compatible = COMPATIBLE_IMPL in self.options
        return Platform(kind=self.kind, chip=self.chip, jit=self.jit, compatible_impl=compatible)


class Cell(BaseModel):
    """A case counts once for each private format among its operands, or under 0 if it has none."""

    dtype: str
    format: int
    outcomes: dict[Outcome, int] = {}

    @property
    def compared(self) -> int:
        return sum(self.outcomes.get(outcome, 0) for outcome in COMPARED)


class KernelSummary(BaseModel):
    """An Ascend C kernel of a custom-op package, as the emulator saw it."""

    name: str
    package: str = ""
    # The tiling keys that it is built for, and how many cases reached each.
    keys: list[int] = []
    reached: dict[int, int] = {}
    # The first of each kind at each line. Correct kernels have them too, so they fail no run.
    warnings: dict[str, str] = {}

    @property
    def not_reached(self) -> list[int]:
        return [key for key in self.keys if key not in self.reached]


class OpSummary(BaseModel):
    op: str
    family: str = ""
    built_in: bool = False
    # Whether the run only replayed stored cases of it, and so owes it no comparison.
    only_replayed: bool = False
    cases: int = 0
    draws: int = 0
    # All the time spent on the op, and the part of it that its findings cost.
    seconds: float = 0.0
    finding_seconds: float = 0.0
    # Further cases, which were run to excuse, confirm, shrink or explain a failure.
    reruns: int = 0
    largest: int = 0
    # Whether a timed run was to give it a large case.
    wants_large: bool = False
    # The device settings that its search was to cover, in the words that `settings` counts by.
    wanted_settings: list[str] = []
    # The largest error of any passing element, as a fraction of its bound.
    worst: float = 0.0
    outcomes: dict[Outcome, int] = {}
    cells: list[Cell] = []
    # The dtypes and formats that the op should be tested in on this target, 0 included.
    dtypes: list[str] = []
    formats: list[int] = []
    # Those that --dtypes and --formats named, whether or not the op and the target have them.
    named_dtypes: list[str] = []
    named_formats: list[int] = []
    # For each chosen property. One that has no outcome was not reached.
    properties: dict[str, dict[Outcome, int]] = {}
    # By dtype: the smallest relative error, in every element of a gradient, that would have shown.
    detectable: dict[str, float] = {}
    # How many cases had each trait, for Hypothesis's statistics.
    generated: dict[str, int] = {}
    # How many cases were compared in each device setting, such as "a second stream".
    settings: dict[str, int] = {}
    # By private format: how many casts asked for it, and how many got it.
    asked: dict[int, int] = {}
    obtained: dict[int, int] = {}
    kernels: list[KernelSummary] = []
    notes: list[str] = []

    @property
    def compared(self) -> int:
        return sum(self.outcomes.get(outcome, 0) for outcome in COMPARED)

    def cell(self, dtype: str, format: int) -> Cell | None:
        return next((c for c in self.cells if (c.dtype, c.format) == (dtype, format)), None)


class Picture(BaseModel):
    """Where the wrong elements lay before shrinking. The last axis runs across."""

    shape: list[int]
    # How many rows and columns of the result one character stands for.
    block: tuple[int, int]
    # "#" where any element is wrong, "." elsewhere.
    rows: list[str]


class FindingSummary(BaseModel, populate_by_name=True, serialize_by_alias=True):
    op: str
    kind: Kind
    status: Literal["new", "known"]
    # Relative to the output folder, like `script`.
    case: str
    elements: int
    property_name: str = Field(GRADIENTS, alias="property")
    flaky: bool = False
    # Whether it failed again when its case was run again.
    confirmed: bool = True
    # An imprecise result under --imprecise warn: shown, but it does not fail the run.
    warning: bool = False
    result: str = ""
    script: str = ""
    # The text to paste, without its replay and script lines.
    report: str = ""
    # Takes the place of `report` in summary.json, where the case's values may be a model's.
    report_without_values: str | None = None
    # True for a finding of 0.1.0, which did not ask whether its values may be a model's.
    unscreened: bool | None = None
    # The options, besides the case, that replaying it takes.
    replay_options: list[str] = []
    # What tells this finding from others of its op. A known one has its issue instead.
    symptom: Symptom | None = None
    # It is fixed once the case of this `CaseFile.digest` passes `tries` times on this platform.
    digest: str = ""
    tries: int = 1
    platform: Platform | None = None
    # How many cases ran into it, and how far into the op's search the first did.
    hits: int = 1
    after_cases: int = 0
    after_seconds: float = 0.0
    shrunk: bool = False
    issue: str | None = None
    reason: str | None = None
    # Whether that known issue was only read in source.
    predicted: bool | None = None
    picture: Picture | None = None
    # Under --like: the modules that made the call that shows it, or whose neighbour does.
    modules: list[str] | None = None
    # Only on a numeric finding.
    cann_standard: CannStandard | None = None
    # True if its case fails in the same way on a pull request's base.
    in_base: bool | None = None
    # Other ops' findings that have the same cause. Only reports and summary.json gather them so.
    same_cause: "list[FindingSummary] | None" = None

    @property
    def title(self) -> str:
        return self.report.partition("\n")[0] or f"{self.op}: {self.kind}"

    @property
    def fails_the_run(self) -> bool:
        return self.status == "new" and not (self.warning or self.in_base)

    @property
    def order(self) -> tuple[bool, bool, str, str, str]:
        """Where it stands among a summary's findings."""
        return self.status != "new", not self.shrunk, self.op, self.issue or "", self.case

    def has_the_cause_of(self, other: "FindingSummary") -> bool:
        if self.symptom is None or other.symptom is None:
            return False
        count_alike = (self.warning, self.in_base) == (other.warning, other.in_base)
        is_same_platform = self.platform == other.platform
        return count_alike and is_same_platform and have_one_cause(self.symptom, other.symptom)

    def is_same_failure(self, other: "FindingSummary") -> bool:
        """Whether the very same case failed in the same way."""
        same_case = bool(self.digest) and self.digest == other.digest
        return same_case and (self.kind, self.result) == (other.kind, other.result)

    def is_same_finding(self, other: "FindingSummary") -> bool:
        if self.issue != other.issue:
            return False
        if self.issue is not None:
            return self.op == other.op
        if self.is_same_failure(other):
            return True
        if self.symptom is None or other.symptom is None:
            return False
        return self.symptom.is_same_finding(other.symptom)

    @property
    def target_kind(self) -> str:
        return self.replay_option("--target").partition(":")[0]

    def replay_option(self, flag: str) -> str:
        options = self.replay_options
        return options[options.index(flag) + 1] if flag in options[:-1] else ""


class PrivateFindings(BaseModel):
    """The findings of a summary that hold a model's values or local paths, as they really are."""

    format: int = NEWEST_FORMAT
    # By a hash of what the summary says in their place.
    findings: dict[str, FindingSummary] = {}

    @staticmethod
    def beside(summary: Path) -> Path:
        """It holds JSON, but every *.json file in a folder is taken for a case."""
        return summary.with_suffix(".private")

    @classmethod
    def of(cls, summary: Path) -> "PrivateFindings":
        """A summary that was sent to us comes without any."""
        path = cls.beside(summary)
        return read_json(path, cls) if path.is_file() else cls()

    def keep(self, whole: FindingSummary, *, shared: FindingSummary) -> None:
        if self._key(whole) != self._key(shared):
            self.findings[self._key(shared)] = whole

    def put_back(self, findings: list[FindingSummary]) -> None:
        for finding in findings:
            if whole := self.findings.get(self._key(finding)):
                finding.report = whole.report
                finding.report_without_values = whole.report_without_values
                finding.unscreened = whole.unscreened
                finding.replay_options = whole.replay_options
                finding.symptom = whole.symptom

    @staticmethod
    def _key(finding: FindingSummary) -> str:
        text = json.dumps([finding.case, finding.report, finding.replay_options])
        return hashlib.sha256(text.encode()).hexdigest()


class Replayed(BaseModel):
    path: str
    op: str
    status: ReplayStatus
    detail: str = ""
    # Whether every failure was a known issue.
    known: bool = False
    # Whether every other one was lost precision, under --imprecise warn.
    warning: bool = False
    # True if its wrong values are much less far off than when the case was saved.
    milder: bool | None = None
    # Whether the case is the user's, so that `detail` may quote a model's values.
    own_values: bool = False
    # The case's `CaseFile.digest`, how many times it passed, and where it ran.
    digest: str = ""
    passes: int = 0
    platform: Platform | None = None


class LeftOutCalls(BaseModel):
    # Or the name of the API, where no op has it.
    op: str
    calls: int
    reason: str


class ModelSummary(BaseModel):
    """Each call that takes and returns a float tensor counts as often as the model made it."""

    calls: int
    compared: int
    # The most frequent first. With `compared` they add up to `calls`.
    left_out: list[LeftOutCalls] = []
    # The percentage that the run had to compare.
    min_coverage: float = 0.0
    # True in a merged summary if one of its runs compared less than it had to.
    part_fell_short: bool | None = None
    # True if the calls are cases from ATK's or TTK's files, which no model made.
    written: bool | None = None
    # Those that --ops names one by one. A high share of all calls does not make up for any of them.
    named_ops: list[str] | None = None

    @property
    def has_uncounted_calls(self) -> bool:
        return any(entry.op == COMPILED_CODE for entry in self.left_out)

    @property
    def falls_short(self) -> bool:
        if self.min_coverage and self.has_uncounted_calls:
            return True
        return bool(self.part_fell_short) or 100 * self.compared < self.min_coverage * self.calls


class Summary(BaseModel):
    format: int = NEWEST_FORMAT
    target: TargetSummary
    # Only under --like.
    model: ModelSummary | None = None
    cases: int = 0
    seconds: float = 0.0
    # The share of those in which the target had a case to work on: the mean over its cards.
    busy: float | None = None
    findings: list[FindingSummary] = []
    seeds: list[int] = []
    # Seconds since the epoch.
    started: float = 0.0
    finished: float = 0.0
    # "running" while the run goes on, and if it was killed.
    ending: Literal["complete", "interrupted", "running"] = "complete"
    # Why the run could not do its job: the target did not start, or was lost.
    errors: list[str] = []
    # Whether one of them is the user's mistake, such as a reference that cannot be bounded.
    misused: bool = False
    notes: list[str] = []
    # Known issues whose case passed.
    no_longer_failing: list[str] = []
    ops: list[OpSummary] = []
    replayed: list[Replayed] = []
    # The stored or recorded cases that the run had to try, and did not reach.
    unreached: list[str] = []
    # The dtype and format pairs that the --against run compared, and that no longer run.
    lost_cells: list[str] = []
    # Earlier runs' findings in this folder that were not retested, kept for a run that can.
    still_open: list[FindingSummary] = []

    @classmethod
    def read(cls, path: Path) -> "Summary":
        summary = read_json(path, cls)
        summary.findings = _each_on_its_own(summary.findings)
        PrivateFindings.of(path).put_back(summary.all_findings)
        summary.complete_older_findings(folder_of(path))
        return summary

    @model_validator(mode="before")
    @classmethod
    def _read_older_errors(cls, data: Any) -> Any:
        return migration.with_bad_device_as_error(data)

    def complete_older_findings(self, folder: Path) -> None:
        """Gives the findings of earlier releases what it takes to close them."""
        for finding in self.all_findings:
            if not finding.digest:
                finding.unscreened = True
            if not finding.digest and (case := file_within(folder, finding.case)):
                finding.digest, finding.tries = migration.digest_and_tries(case)
            if finding.platform is None:
                finding.platform = _platform_of(finding, self.target)

    @property
    def searched_ops(self) -> list[OpSummary]:
        """A replay has no seed. Those of earlier releases do not mark their ops."""
        return [op for op in self.ops if self.seeds and not op.only_replayed]

    @property
    def all_findings(self) -> list[FindingSummary]:
        """The run's own, and the earlier ones that are still open."""
        return self.findings + self.still_open

    @property
    def new_findings(self) -> list[FindingSummary]:
        return by_cause(finding for finding in self.findings if finding.fails_the_run)

    @property
    def warnings(self) -> list[FindingSummary]:
        return by_cause(each for each in self.findings if each.status == "new" and each.warning)

    @property
    def formats_never_obtained(self) -> list[int]:
        asked = {format for op in self.ops for format, count in op.asked.items() if count}
        return sorted(f for f in asked if not any(op.obtained.get(f) for op in self.ops))


def by_cause(findings: Iterable[FindingSummary]) -> list[FindingSummary]:
    """One finding for each cause, with the others in its `same_cause`."""
    groups: list[list[FindingSummary]] = []
    for finding in findings:
        fitting = (each for each in groups if all(map(finding.has_the_cause_of, each)))
        if group := next(fitting, None):
            group.append(finding)
        else:
            groups.append([finding])
    return [_gathered(group) for group in groups]


def _gathered(group: list[FindingSummary]) -> FindingSummary:
    """The smallest case makes the report."""
    first, *others = sorted(group, key=lambda finding: (finding.elements, len(finding.report)))
    return first.model_copy(update={"same_cause": others}) if others else first


def _each_on_its_own(gathered: list[FindingSummary]) -> list[FindingSummary]:
    others = [other for finding in gathered for other in finding.same_cause or ()]
    if not others:
        return gathered
    firsts = [finding.model_copy(update={"same_cause": None}) for finding in gathered]
    return sorted([*firsts, *others], key=lambda finding: finding.order)


def own_file_name(name: str) -> str:
    """A name from another host or a stored file is never allowed to lead to any other folder."""
    path = Path(name)
    return f"{KNOWN_FOLDER}/{path.name}" if path.parent == Path(KNOWN_FOLDER) else path.name


def summary_path(run: Path) -> Path:
    """Users name a run by its output folder, or by its summary."""
    return run / SUMMARY_FILE if run.is_dir() else run


def folder_of(summary: Path) -> Path:
    """The output folder that holds a summary's cases and scripts."""
    parent = summary.resolve().parent
    if summary.name != SUMMARY_FILE and parent.name == RUNS_FOLDER:
        return parent.parent
    return summary.parent


def _platform_of(finding: FindingSummary, target: TargetSummary) -> Platform:
    """An older finding may come from another run than its summary, so its own words count first."""
    kind = finding.target_kind or target.kind
    chip, jit = migration.chip_and_jit(finding.title) or (target.chip, target.jit)
    return Platform(kind=kind, chip=chip, jit=jit)
