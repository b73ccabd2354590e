"""What a run is to do. It is plain data, so that it can be sent to another host."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from gradfuzz.catalog import all_ops, all_properties, find_op, load_op_files, select_ops
from gradfuzz.model.case import FREES_MEMORY, GRADIENTS, REPEATABLE, Case
from gradfuzz.model.errors import TargetError, UsageError
from gradfuzz.model.giant import GIANT_CASES, is_giant, repeating
from gradfuzz.recording.reading import read_calls
from gradfuzz.run.settings import Settings
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.corpus import corpus_folders, is_shipped, known_files
from gradfuzz.store.known import read_known
from gradfuzz.store.summary import SUMMARY_FILE, FindingSummary, Summary


@dataclass
class Plan:
    settings: Settings
    # The properties to search, by op.
    searches: dict[str, list[str]] = field(default_factory=dict)
    # Earlier runs' findings, which every worker tries first.
    open_cases: list[Path] = field(default_factory=list)
    # Stored cases that the run must try to be green, and those that it tries as time allows.
    owed_cases: list[Path] = field(default_factory=list)
    optional_cases: list[Path] = field(default_factory=list)
    # A model's own calls, by op and then by name.
    recorded: dict[str, dict[str, Case]] = field(default_factory=dict)
    known_files: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The run to compare with, and what the output folder held open before this run.
    against: Summary | None = None
    inherited: list[FindingSummary] = field(default_factory=list)

    @classmethod
    def of(cls, settings: Settings) -> "Plan":
        """Reads the user's files, so that a mistake in one shows before any target starts."""
        load_op_files(settings.target.op_files)
        plan = cls(settings, inherited=_open_findings(settings.out))
        if not settings.no_known:
            plan.known_files = [*known_files(corpus_folders(settings.corpus)), *settings.known]
            read_known(plan.known_files)
        if settings.against is not None:
            plan.against = Summary.read(summary_path(settings.against))
        if settings.like is not None:
            recording = read_calls(settings.like)
            for number, case in enumerate(recording.cases, 1):
                plan.recorded.setdefault(case.op, {})[f"recorded call {number} ({case.op})"] = (
                    repeating(find_op(case.op), case)
                )
            plan.notes += recording.lines()
            if settings.cases and any(is_giant(case.elements) for case in recording.cases):
                most = GIANT_CASES - 1
                plan.notes.append(
                    f"each op got at most {most} giant neighbours; --time allows more"
                )
        return plan

    @property
    def owed(self) -> list[str]:
        calls = [name for op in self.searches for name in self.recorded.get(op, ())]
        return [*map(str, (*self.open_cases, *self.owed_cases)), *calls]

    def chosen_ops(self) -> list[str]:
        settings = self.settings
        ops = [op.name for op in select_ops(settings.ops, settings.target.op_files)]
        if settings.like is None:
            return ops
        if ops := [op for op in self.recorded if op in ops or not settings.ops]:
            return ops
        raise UsageError(f"--like {settings.like} has no call to run. {' '.join(self.notes)}")

    def search(self, searches: dict[str, list[str]]) -> None:
        """Also takes up the open findings of those ops and properties, on this kind of target."""
        self.searches, settings = searches, self.settings
        earlier = [(settings.out, finding) for finding in self.inherited]
        if self.against is not None and settings.against is not None:
            folder = summary_path(settings.against).parent
            earlier += [(folder, f) for f in self.against.findings + self.against.still_open]
        kind, paths = _kind_of_target(settings), {}
        for folder, finding in earlier:
            properties = searches.get(finding.op, ())
            # The engine comes upon these two by itself, whatever it was asked to check.
            wanted = properties and finding.property_name in (
                *properties,
                GRADIENTS,
                REPEATABLE,
                FREES_MEMORY,
            )
            path = folder / Path(finding.case).name
            if (
                wanted
                and finding.status == "new"
                and finding.target_kind == kind
                and path.is_file()
            ):
                paths[path.name] = path, finding.warning
        self.open_cases = [path for path, is_warning in paths.values() if not is_warning]
        self.optional_cases += [path for path, is_warning in paths.values() if is_warning]

    def replay(self, paths: Iterable[Path]) -> None:
        """A timed search may leave out shipped cases, but never the user's own."""
        for path in paths:
            optional = is_shipped(path) and self.searches and self.settings.seconds
            (self.optional_cases if optional else self.owed_cases).append(path)


def why_left_out(path: Path, file: CaseFile, settings: Settings, flag: str = "--") -> str | None:
    """Why a corpus case is not for this run. `flag` is how its options begin."""
    if file.op not in all_ops() or file.property_name not in all_properties():
        unknown = (
            f"op {file.op!r}" if file.op not in all_ops() else f"property {file.property_name!r}"
        )
        return f"{unknown} needs its {flag}op-file"
    if is_shipped(path) and not all_ops()[file.op].built_in:
        return f"it is for the built-in {file.op}, which an op file has replaced"
    if file.large and not settings.large:
        return f"it is marked large; name it, or give {flag}large"
    if file.case.elements > (settings.max_elements or file.case.elements):
        return f"it is larger than {flag}max-elements"
    if not settings.allows(file.case):
        return f"it is outside {flag}dtypes, {flag}formats or {flag}shape"
    return None


def summary_path(run: Path) -> Path:
    return run / SUMMARY_FILE if run.is_dir() else run


def _open_findings(folder: Path) -> list[FindingSummary]:
    if not (folder / SUMMARY_FILE).is_file():
        return []
    try:
        earlier = Summary.read(folder / SUMMARY_FILE)
    except UsageError as error:
        raise UsageError(
            f"{error}. It may list open findings: remove it, or use another --out"
        ) from None
    findings = [f for f in earlier.findings + earlier.still_open if f.status == "new"]
    # To delete a finding's case is to drop the finding.
    return [finding for finding in findings if (folder / Path(finding.case).name).is_file()]


def _kind_of_target(settings: Settings) -> str:
    try:
        return settings.target.resolved().kind
    except TargetError:
        # Starting it reports the cause.
        return settings.target.kind
