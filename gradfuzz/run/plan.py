"""What a run is to do. It is plain data, so that it can be sent to another host."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from gradfuzz.catalog import all_properties, find_op, load_op_files, select_ops
from gradfuzz.model.case import FREES_MEMORY, GRADIENTS, REPEATABLE
from gradfuzz.model.errors import TargetError, UsageError
from gradfuzz.model.giant import GIANT_CASES, is_giant
from gradfuzz.model.op import op_named
from gradfuzz.recording.reading import read_calls
from gradfuzz.recording.recorded import RecordedCall, Recording
from gradfuzz.reports.wording import grouped, listed
from gradfuzz.run.settings import Settings
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.corpus import corpus_folders, is_shipped, known_files, own_cases
from gradfuzz.store.known import read_known
from gradfuzz.store.retest import open_findings, summary_to_replace
from gradfuzz.store.summary import FindingSummary, LeftOutCalls, Summary, folder_of, summary_path

# The engine comes upon these by itself, whatever it was asked to check.
_ALWAYS_CHECKED = (GRADIENTS, REPEATABLE, FREES_MEMORY)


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
    # What --like has read.
    recording: Recording = field(default_factory=lambda: Recording(()))
    known_files: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The run to compare with, and what the output folder held open before this run.
    against: Summary | None = None
    inherited: list[FindingSummary] = field(default_factory=list)

    @classmethod
    def of(cls, settings: Settings) -> "Plan":
        """Reads the user's files, so that a mistake in one shows before any target starts."""
        load_op_files(settings.target.op_files)
        plan = cls(settings)
        if replaced := summary_to_replace(settings.out):
            plan.inherited = open_findings(replaced, settings.out)
        if not settings.no_known:
            plan.known_files = [*known_files(corpus_folders(settings.corpus)), *settings.known]
            read_known(plan.known_files)
        if settings.against is not None:
            plan.against = Summary.read(summary_path(settings.against))
        if settings.like is not None:
            plan._add_recorded_calls(settings.like)
        return plan

    def _add_recorded_calls(self, path: Path) -> None:
        self.recording = read_calls(path, checked=False)
        self.notes += self.recording.notes
        if self.settings.cases and any(is_giant(call.elements) for call in self.recording.distinct):
            most = GIANT_CASES - 1
            self.notes.append(f"each op got at most {most} giant neighbours; --time allows more")

    @property
    def owed(self) -> list[str]:
        return list(map(str, (*self.open_cases, *self.owed_cases)))

    @property
    def recorded_ops(self) -> list[str]:
        return list(dict.fromkeys(call.op for call in self.recording.distinct))

    @property
    def calls(self) -> dict[int, RecordedCall]:
        """The model's distinct calls that this run is to compare, by number."""
        numbered = enumerate(self.recording.distinct)
        return {number: call for number, call in numbered if call.op in self.searches}

    @property
    def calls_left_out(self) -> list[LeftOutCalls]:
        """Those that never became a case. They count too, unless the run is of other ops."""
        if self.settings.ops is None and self.searches.keys() >= set(self.recorded_ops):
            return list(self.recording.left_out)
        named = [op.name for op in select_ops(self.settings.ops)] if self.settings.ops else []
        return [left for left in self.recording.left_out if left.op in (*named, *self.searches)]

    def chosen_ops(self) -> list[str]:
        settings = self.settings
        if settings.like is None:
            return [op.name for op in select_ops(settings.ops, settings.target.op_files)]
        ops = self.recorded_ops
        left_out = [left.op for left in self.recording.left_out]
        if settings.ops is not None:
            named = {op.name for op in select_ops(settings.ops)}
            ops = [op for op in ops if op in named]
            left_out = [op for op in left_out if op in named]
        if not (ops or left_out):
            of_ops = f" of --ops {settings.ops}" if settings.ops else ""
            raise UsageError(f"--like {settings.like} has no call{of_ops} to run")
        return ops

    @property
    def named_ops(self) -> list[str]:
        """Those that --ops names one by one, and not by their family."""
        words = filter(None, map(str.strip, (self.settings.ops or "").split(",")))
        return [find_op(word).name for word in words if not word.startswith("family:")]

    @property
    def unrecorded_ops(self) -> list[str]:
        """Those that --ops names and --like has no call of. One call is enough for a family."""
        if self.settings.like is None or self.settings.ops is None:
            return []
        unrecorded = []
        for word in filter(str.strip, self.settings.ops.split(",")):
            named = [op.name for op in select_ops(word)]
            if set(self.recorded_ops).isdisjoint(named):
                unrecorded += named
        return list(dict.fromkeys(unrecorded))

    def search(self, searches: dict[str, list[str]]) -> None:
        """Also takes up the open findings of those ops and properties, on this kind of target."""
        self.searches = searches
        kind = _kind_of_target(self.settings)
        # Both folders may hold the same case, and running it once retests both findings.
        to_retest = {
            (finding.digest or path, finding.tries, finding.warning): (path, finding)
            for path, finding in self._earlier_findings()
            if finding.target_kind == kind and self._searches_for(finding)
        }
        self.open_cases = []
        for path, finding in to_retest.values():
            if finding.warning:
                self.optional_cases.append(path)
            else:
                self.open_cases.append(path)

    def _earlier_findings(self) -> Iterator[tuple[Path, FindingSummary]]:
        """The open ones of the output folder and of --against, each with its case file."""
        for finding in self.inherited:
            yield self.settings.out / finding.case, finding
        if self.against is not None and self.settings.against is not None:
            folder = folder_of(summary_path(self.settings.against))
            for finding in open_findings(self.against, folder):
                yield folder / finding.case, finding

    def _searches_for(self, finding: FindingSummary) -> bool:
        properties = self.searches.get(finding.op)
        if not properties:
            return False
        return finding.property_name in (*properties, *_ALWAYS_CHECKED)

    def replay(self, paths: Iterable[Path]) -> None:
        """A timed search may leave out shipped cases, but never the user's own."""
        is_timed_search = bool(self.searches and self.settings.seconds)
        for path in paths:
            if is_timed_search and is_shipped(path):
                self.optional_cases.append(path)
            else:
                self.owed_cases.append(path)

    def replay_own_corpus(self) -> None:
        """The user's cases of the ops that are searched. A note names the others."""
        left_out = []
        for path in own_cases(self.settings.corpus):
            if reason := self._why_not_replayed(path):
                left_out.append((reason, str(path)))
            else:
                self.replay([path])
        for reason, paths in grouped(left_out).items():
            self.notes.append(f"not replayed, as {reason}: {listed(paths, brief=True)}")

    def _why_not_replayed(self, path: Path) -> str | None:
        try:
            file = CaseFile.read(path)
        except UsageError:
            # The loop reports a bad file, and goes on with the others.
            return None
        if op_named(file.op) and file.op not in self.searches:
            return "its op is not in this run"
        return why_left_out(path, file, self.settings)


def why_left_out(path: Path, file: CaseFile, settings: Settings, flag: str = "--") -> str | None:
    """Why a corpus case is not for this run. `flag` is how its options begin."""
    if not op_named(file.op):
        return f"op {file.op!r} needs its {flag}op-file"
    if file.property_name not in all_properties():
        return f"property {file.property_name!r} needs its {flag}op-file"
    if is_shipped(path) and not find_op(file.op).built_in:
        return f"it is for the built-in {file.op}, which an op file has replaced"
    if file.large and not settings.large:
        return f"it is marked large; name it, or give {flag}large"
    if settings.max_elements and file.case.elements > settings.max_elements:
        return f"it is larger than {flag}max-elements"
    if not settings.allows(file.case):
        return f"it is outside {flag}dtypes, {flag}formats or {flag}shape"
    return None


def _kind_of_target(settings: Settings) -> str:
    try:
        return settings.target.resolved().kind
    except TargetError:
        # The run reports the cause when it tries to start the target.
        return settings.target.kind
