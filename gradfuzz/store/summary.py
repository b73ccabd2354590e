"""summary.json: everything that a run established. Every report is made from this alone."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from gradfuzz.model.failure import Kind
from gradfuzz.store.files import FORMAT, read_json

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
]
# The outcomes of cases that ran on the target as asked, and whose results meant something.
COMPARED: tuple[Outcome, ...] = ("passed", "failed", "known")
ReplayStatus = Literal["passes", "fails", "still fails", "fails differently", "cannot run"]


class TargetSummary(BaseModel):
    name: str
    hardware: bool
    # The name with its chip, saying so when it is not hardware.
    label: str = ""
    chip: str | None = None
    versions: dict[str, str] = {}
    dtypes: list[str] = []
    # The private formats that the chip should have.
    formats: list[int] = []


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
    cases: int = 0
    draws: int = 0
    seconds: float = 0.0
    largest: int = 0
    # The largest error of any passing element, as a fraction of its bound.
    worst: float = 0.0
    outcomes: dict[Outcome, int] = {}
    cells: list[Cell] = []
    # The formats that the op should be tested in on this target, 0 included.
    formats: list[int] = []
    # By private format: how many casts asked for it, and how many got it.
    asked: dict[int, int] = {}
    obtained: dict[int, int] = {}
    # Failures on a device that had gone bad, which no case could be blamed for.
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


class Finding(BaseModel):
    op: str
    kind: Kind
    status: Literal["new", "known"]
    # Relative to the output folder, like `script`.
    case: str
    elements: int
    flaky: bool = False
    # An imprecise result under --imprecise warn: shown, but it does not fail the run.
    warning: bool = False
    result: str = ""
    script: str = ""
    # The text to paste, without its replay and script lines.
    report: str = ""
    # The options, besides the case, that replaying it takes.
    replay_options: list[str] = []
    # What is the same whenever this bug is found.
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

    def is_same_bug(self, other: "Finding") -> bool:
        if self.op != other.op or self.issue != other.issue:
            return False
        if self.issue is not None or self.case == other.case:
            return True
        small, large = sorted((max(self.elements, 1), max(other.elements, 1)))
        comparable = large <= 8 * small or not (self.shrunk and other.shrunk)
        return bool(self.signature) and self.signature == other.signature and comparable


class Replayed(BaseModel):
    path: str
    op: str
    status: ReplayStatus
    detail: str = ""
    # Whether every failure was a known issue.
    known: bool = False


class Summary(BaseModel):
    format: int = FORMAT
    target: TargetSummary
    cases: int = 0
    seconds: float = 0.0
    findings: list[Finding] = []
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

    @classmethod
    def read(cls, path: Path) -> "Summary":
        return read_json(path, cls)

    @property
    def new_findings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.fails_the_run]

    @property
    def warnings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.status == "new" and finding.warning]

    @property
    def formats_never_obtained(self) -> list[int]:
        asked = {format for op in self.ops for format, count in op.asked.items() if count}
        return sorted(f for f in asked if not any(op.obtained.get(f) for op in self.ops))

    @property
    def exit_status(self) -> int:
        if self.errors:
            return 2 if self.misused else 3
        if self.new_findings:
            return 1
        if any(op.unattributed for op in self.ops):
            return 3
        # A replayed case is asked for by name, so its pass counts even where it proves little.
        replayed = any(entry.status != "cannot run" for entry in self.replayed)
        compared = replayed or any(op.compared for op in self.ops)
        return 0 if compared and not self.formats_never_obtained else 3


def merge_findings(findings: Iterable[Finding]) -> list[Finding]:
    """Each bug once, in its smallest case, the new ones first."""
    merged: list[Finding] = []
    for finding in sorted(findings, key=lambda f: (f.status != "new", not f.shrunk, f.elements)):
        if same := next((kept for kept in merged if kept.is_same_bug(finding)), None):
            same.hits += finding.hits
        else:
            merged.append(finding.model_copy())
    return sorted(merged, key=lambda f: (f.status != "new", f.op, f.issue or "", f.case))


def merge_ops(parts: Iterable[OpSummary]) -> list[OpSummary]:
    merged: dict[str, OpSummary] = {}
    for part in parts:
        total = merged.setdefault(part.op, OpSummary(op=part.op))
        total.cases += part.cases
        total.unattributed += part.unattributed
        total.draws += part.draws
        total.seconds += part.seconds
        total.largest, total.worst = max(total.largest, part.largest), max(total.worst, part.worst)
        total.outcomes = dict(Counter(total.outcomes) + Counter(part.outcomes))
        total.asked = dict(Counter(total.asked) + Counter(part.asked))
        total.obtained = dict(Counter(total.obtained) + Counter(part.obtained))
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
        label=_joined_labels([target.label or target.name for target in targets]),
        chip=joined(target.chip for target in targets) or None,
        versions={p: joined(target.versions.get(p) for target in targets) for p in packages},
        dtypes=list(dict.fromkeys(dtype for target in targets for dtype in target.dtypes)),
        formats=sorted({format for target in targets for format in target.formats}),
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
    return Summary(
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
    )
