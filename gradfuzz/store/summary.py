"""summary.json: everything that a run established. Every report is made from this alone."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from gradfuzz.model.case import GRADIENTS
from gradfuzz.model.failure import Kind
from gradfuzz.store.files import NEWEST_FORMAT, read_json
from gradfuzz.store.symptom import Symptom

SUMMARY_FILE = "summary.json"

# What became of a case. Only "passed" is evidence that a kernel is right.
Outcome = Literal[
    "passed",
    "uninformative",
    "failed",
    "known",
    "downgraded",
    "fallback",
    "unsupported",
    "not-emulated",
    "absent",
    "out-of-memory",
    "avoided",
    "not-applicable",
    "unfit-shape",
]
# The outcomes of cases that ran on the target as asked, and whose results meant something.
COMPARED: tuple[Outcome, ...] = ("passed", "failed", "known")
ReplayStatus = Literal["passes", "fails", "still fails", "fails differently", "cannot run"]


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


class Cell(BaseModel):
    """A case counts once for each private format among its operands, or under 0 if it has none."""

    dtype: str
    format: int
    outcomes: dict[Outcome, int] = {}

    @property
    def compared(self) -> int:
        return sum(self.outcomes.get(outcome, 0) for outcome in COMPARED)


class OpSummary(BaseModel):
    op: str
    family: str = ""
    built_in: bool = False
    cases: int = 0
    draws: int = 0
    seconds: float = 0.0
    largest: int = 0
    # The largest error of any passing element, as a fraction of its bound.
    worst: float = 0.0
    outcomes: dict[Outcome, int] = {}
    cells: list[Cell] = []
    # The dtypes and formats that the op should be tested in on this target, 0 included.
    dtypes: list[str] = []
    formats: list[int] = []
    # For each chosen property. One that has no outcome was not reached.
    properties: dict[str, dict[Outcome, int]] = {}
    # By dtype: the smallest relative error, in every element of a gradient, that would have shown.
    detectable: dict[str, float] = {}
    # How many cases had each trait, for Hypothesis's statistics.
    generated: dict[str, int] = {}
    # By private format: how many casts asked for it, and how many got it.
    asked: dict[int, int] = {}
    obtained: dict[int, int] = {}
    # Format 1 only: failures on a device that had gone bad, which are now findings too.
    unattributed: int = 0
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
    # The options, besides the case, that replaying it takes.
    replay_options: list[str] = []
    # What tells this bug from others. Format 1 has only a hash of that, the signature.
    symptom: Symptom | None = None
    signature: str = ""
    # How many cases ran into it, and how far into the op's search the first did.
    hits: int = 1
    after_cases: int = 0
    after_seconds: float = 0.0
    shrunk: bool = False
    issue: str | None = None
    reason: str | None = None
    picture: Picture | None = None

    @property
    def title(self) -> str:
        return self.report.partition("\n")[0] or f"{self.op}: {self.kind}"

    @property
    def fails_the_run(self) -> bool:
        return self.status == "new" and not self.warning

    def is_same_bug(self, other: "FindingSummary") -> bool:
        if self.issue != other.issue:
            return False
        if self.issue is not None or self.case == other.case:
            return self.op == other.op
        if self.symptom and other.symptom:
            return self.symptom.is_same_bug(other.symptom)
        small, large = sorted((max(self.elements, 1), max(other.elements, 1)))
        comparable = large <= 8 * small or not (self.shrunk and other.shrunk)
        alike = self.op == other.op and self.signature == other.signature
        return bool(self.signature) and alike and comparable

    @property
    def target_kind(self) -> str:
        return self.replay_option("--target").partition(":")[0]

    def replay_option(self, flag: str) -> str:
        options = self.replay_options
        return options[options.index(flag) + 1] if flag in options[:-1] else ""


class Replayed(BaseModel):
    path: str
    op: str
    status: ReplayStatus
    detail: str = ""
    # Whether every failure was a known issue.
    known: bool = False
    # Whether every other one was lost precision, under --imprecise warn.
    warning: bool = False


class Summary(BaseModel):
    format: int = NEWEST_FORMAT
    target: TargetSummary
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
    # The cells that the run given as --against compared, and that are now refused or fall back.
    lost_cells: list[str] = []
    # Earlier runs' findings in this folder that were not retested, kept for a run that can.
    still_open: list[FindingSummary] = []

    @classmethod
    def read(cls, path: Path) -> "Summary":
        return read_json(path, cls)

    @property
    def new_findings(self) -> list[FindingSummary]:
        return [finding for finding in self.findings if finding.fails_the_run]

    @property
    def warnings(self) -> list[FindingSummary]:
        return [finding for finding in self.findings if finding.status == "new" and finding.warning]

    @property
    def formats_never_obtained(self) -> list[int]:
        asked = {format for op in self.ops for format, count in op.asked.items() if count}
        return sorted(f for f in asked if not any(op.obtained.get(f) for op in self.ops))


def merge_findings(findings: Iterable[FindingSummary]) -> list[FindingSummary]:
    """Each bug once, in its smallest case, the new ones first."""
    merged: list[FindingSummary] = []
    for finding in sorted(findings, key=_preference):
        if same := next((kept for kept in merged if kept.is_same_bug(finding)), None):
            same.hits += finding.hits
        else:
            merged.append(finding.model_copy())
    return sorted(
        merged, key=lambda f: (f.status != "new", not f.shrunk, f.op, f.issue or "", f.case)
    )


def _preference(finding: FindingSummary) -> tuple[object, ...]:
    """A failing finding never gives way to a warning."""
    rank = finding.symptom.rank if finding.symptom else (False, not finding.shrunk)
    return finding.status != "new", finding.warning, rank, finding.elements


def merge_ops(parts: Iterable[OpSummary]) -> list[OpSummary]:
    merged: dict[str, OpSummary] = {}
    for part in parts:
        total = merged.setdefault(part.op, OpSummary(op=part.op))
        total.family = total.family or part.family
        total.built_in |= part.built_in
        total.cases += part.cases
        total.unattributed += part.unattributed
        total.draws += part.draws
        total.seconds += part.seconds
        total.largest, total.worst = max(total.largest, part.largest), max(total.worst, part.worst)
        total.outcomes = dict(Counter(total.outcomes) + Counter(part.outcomes))
        total.asked = dict(Counter(total.asked) + Counter(part.asked))
        total.obtained = dict(Counter(total.obtained) + Counter(part.obtained))
        total.generated = dict(Counter(total.generated) + Counter(part.generated))
        for name, outcomes in part.properties.items():
            total.properties[name] = dict(Counter(total.properties.get(name)) + Counter(outcomes))
        for dtype, error in part.detectable.items():
            # A part may have met fewer of the gradients, so only the larger figure is safe.
            total.detectable[dtype] = max(error, total.detectable.get(dtype, error))
        total.dtypes = list(dict.fromkeys(total.dtypes + part.dtypes))
        total.formats = sorted({*total.formats, *part.formats})
        total.notes = list(dict.fromkeys(total.notes + part.notes))
        for cell in part.cells:
            if same := total.cell(cell.dtype, cell.format):
                same.outcomes = dict(Counter(same.outcomes) + Counter(cell.outcomes))
            else:
                total.cells.append(cell.model_copy())
    return list(merged.values())


def merge_targets(targets: list[TargetSummary]) -> TargetSummary:
    """The whole counts as hardware only if every part does."""

    def joined(texts: Iterable[str | None]) -> str:
        return " + ".join(dict.fromkeys(filter(None, texts)))

    kinds = {target.name.partition(":")[0] for target in targets}
    names = {target.name for target in targets}
    packages = dict.fromkeys(package for target in targets for package in target.versions)
    return TargetSummary(
        name=joined(sorted(names if len(names) == 1 else kinds)),
        hardware=all(target.hardware for target in targets),
        interpreted=any(target.interpreted for target in targets),
        label=_joined_labels([target.label or target.name for target in targets]),
        chip=joined(target.chip for target in targets) or None,
        versions={p: joined(target.versions.get(p) for target in targets) for p in packages},
        dtypes=list(dict.fromkeys(dtype for target in targets for dtype in target.dtypes)),
        formats=sorted({format for target in targets for format in target.formats}),
        jit=all(target.jit for target in targets),
        always_aclop=sorted({op for target in targets for op in target.always_aclop}),
    )


def _joined_labels(labels: list[str]) -> str:
    """ "npu:0 (chip)" and "npu:1 (chip)" give "npu:0, npu:1 (chip)"."""
    names_by_details: dict[str, list[str]] = {}
    for label in sorted(set(labels)):
        name, bracket, details = label.partition(" (")
        names_by_details.setdefault(bracket + details, []).append(name)
    return " + ".join(", ".join(names) + details for details, names in names_by_details.items())


def merge_summaries(runs: list[Summary]) -> Summary:
    endings = {run.ending for run in runs} - {"complete"}
    span = max(run.finished for run in runs) - min(run.started for run in runs)
    timed = [run for run in runs if run.busy is not None and run.seconds > 0]
    busy_seconds = sum((run.busy or 0) * run.seconds for run in timed)
    return Summary(
        busy=round(busy_seconds / sum(run.seconds for run in timed), 3) if timed else None,
        target=merge_targets([run.target for run in runs]),
        cases=sum(run.cases for run in runs),
        # Runs side by side take no longer than the time they span.
        seconds=min(sum(run.seconds for run in runs), max(span, *(run.seconds for run in runs))),
        findings=merge_findings(finding for run in runs for finding in run.findings),
        seeds=list(dict.fromkeys(seed for run in runs for seed in run.seeds)),
        started=min(run.started for run in runs),
        finished=max(run.finished for run in runs),
        ending=max(endings, default="complete"),
        errors=list(dict.fromkeys(error for run in runs for error in run.errors)),
        misused=any(run.misused for run in runs),
        notes=list(dict.fromkeys(note for run in runs for note in run.notes)),
        no_longer_failing=sorted({issue for run in runs for issue in run.no_longer_failing}),
        ops=merge_ops(op for run in runs for op in run.ops),
        replayed=[entry for run in runs for entry in run.replayed],
        unreached=list(dict.fromkeys(name for run in runs for name in run.unreached)),
        lost_cells=list(dict.fromkeys(cell for run in runs for cell in run.lost_cells)),
        still_open=list({f.case: f for run in runs for f in run.still_open}.values()),
    )
