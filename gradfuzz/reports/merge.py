"""`gradfuzz report`: several runs as one, and what changed since an earlier run."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from gradfuzz.model.errors import UsageError
from gradfuzz.reports.changes import changes_between
from gradfuzz.reports.publish import folder_lock, write_reports
from gradfuzz.reports.sharing import shareable, write_with_private
from gradfuzz.reports.terminal import closing_lines
from gradfuzz.store.base import mark_those_in_base
from gradfuzz.store.files import NEWEST_FORMAT, file_within, read_json, read_text, write_atomically
from gradfuzz.store.merging import each_once, merge_summaries
from gradfuzz.store.retest import open_findings, still_open, summary_to_replace
from gradfuzz.store.summary import (
    RUNS_FOLDER,
    FindingSummary,
    PrivateFindings,
    Summary,
    folder_of,
    own_file_name,
    summary_path,
)

_PARTS_FILE = Path(RUNS_FOLDER, "merged", "parts.json")


class _Parts(BaseModel):
    """The runs behind a merged summary, kept so that merging it again counts none twice."""

    format: int = NEWEST_FORMAT
    runs: list[Summary]


class _Stored(NamedTuple):
    summary: Summary
    # The folder that holds its cases and scripts.
    folder: Path


def report(
    sources: list[Path],
    against: Path | None,
    out: Path,
    *,
    bases: Sequence[Path] = (),
    verbose: bool = False,
) -> tuple[Summary, list[str]]:
    if not sources:
        raise UsageError("nothing to report on: give an output folder or a summary file")
    # Everything is read before anything is written, as `out` may be among the inputs.
    given = [_read(source) for source in sources]
    parts = _distinct_parts(given)
    runs = [part.summary for part in parts]
    base_runs = [run for base in bases for run in _runs_behind(_read(base))]
    for run in runs if bases else ():
        mark_those_in_base(run, base_runs)
    changes = None
    if against is not None:
        changes = changes_between(_runs_behind(_read(against)), runs, str(against))
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"--out {out}: {error.strerror}") from None
    with folder_lock(out):
        if replaced := summary_to_replace(out):
            given.append(_Stored(replaced, out))
        left_open = [(_left_open(stored, runs), stored.folder) for stored in given]
        notes = []
        for findings, folder in [(run.findings, folder) for run, folder in parts] + left_open:
            notes += _gather_files(findings, folder, out)
        if len({run.target.hardware for run in runs}) > 1:
            notes.append("The counts add up runs on hardware and runs that were not.")
        merged = merge_summaries(runs)
        merged.still_open = each_once(finding for findings, _ in left_open for finding in findings)
        merged.notes = list(dict.fromkeys(merged.notes + notes))
        _write_parts(out / _PARTS_FILE, runs)
        write_reports(merged, out, changes)
    return merged, closing_lines(merged, out, with_findings=True, changes=changes, verbose=verbose)


def _write_parts(path: Path, runs: list[Summary]) -> None:
    private = PrivateFindings()
    parts = _Parts(runs=[shareable(run, path, private) for run in runs])
    write_with_private(path, parts, private)


def _read(source: Path) -> _Stored:
    path = summary_path(source)
    return _Stored(Summary.read(path), folder_of(path))


def _distinct_parts(given: list[_Stored]) -> list[_Stored]:
    """Each run once, though it may be named twice or lie behind a merged summary too."""
    # A copy of a run may have had its files renamed, or may list other runs' open findings.
    may_differ: Any = {"findings": {"__all__": {"case", "script"}}, "still_open": True}
    parts: dict[str, _Stored] = {}
    for stored in given:
        for run in _runs_behind(stored):
            identity = repr(run.model_dump(exclude=may_differ))
            parts.setdefault(identity, _Stored(run, stored.folder))
    return list(parts.values())


def _runs_behind(stored: _Stored) -> list[Summary]:
    """The runs that a summary was merged from, or else the summary itself."""
    summary, folder = stored
    try:
        runs = read_json(folder / _PARTS_FILE, _Parts).runs
        private = PrivateFindings.of(folder / _PARTS_FILE)
    except UsageError:
        return [summary]
    for run in runs:
        private.put_back(run.findings)
        run.complete_older_findings(folder)
        # The merged summary knows best what is open, since `report` adds and closes some.
        run.still_open = summary.still_open
    # A later run may have replaced the merged summary.
    added = {"notes": summary.notes, "still_open": summary.still_open}
    if runs and merge_summaries(runs).model_copy(update=added) == summary:
        return runs
    return [summary]


def _left_open(stored: _Stored, runs: list[Summary]) -> list[FindingSummary]:
    """Its open findings that the merged runs neither report themselves nor close."""
    summary, folder = stored
    reported = [finding for run in runs for finding in run.findings]
    unreported = [
        finding.model_copy()
        for finding in open_findings(summary, folder)
        if not any(finding.is_same_failure(f) and finding.platform == f.platform for f in reported)
    ]
    # A pass from before a finding was made does not close it.
    later = [run for run in runs if run.started >= summary.finished]
    return still_open(unreported, later)


def _gather_files(findings: list[FindingSummary], folder: Path, out: Path) -> list[str]:
    """Copies the findings' files into `out` and points them there. Notes any that are missing."""
    missing = []

    def gather(name: str) -> str:
        if source := file_within(folder, name):
            return _copy(source, out, own_file_name(name))
        if name:
            missing.append(name)
        return own_file_name(name)

    for finding in findings:
        finding.case = gather(finding.case)
        finding.script = gather(finding.script)
    return [f"Not in {folder}, so not copied: {', '.join(missing)}"] if missing else []


def _copy(source: Path, out: Path, name: str) -> str:
    text = read_text(source)
    copy = out / name
    if copy.exists() and read_text(copy) != text:
        copy = copy.with_stem(f"{copy.stem}-{hashlib.sha256(text.encode()).hexdigest()[:6]}")
    if not copy.exists():
        write_atomically(copy, text)
    return copy.relative_to(out).as_posix()
