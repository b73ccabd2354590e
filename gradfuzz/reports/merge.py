"""`gradfuzz report`: several runs as one, and what changed since an earlier run."""

import hashlib
from pathlib import Path

from pydantic import BaseModel

from gradfuzz.model.errors import UsageError
from gradfuzz.reports import wording
from gradfuzz.reports.changes import changes_between
from gradfuzz.reports.publish import RUNS_FOLDER, folder_lock, write_json, write_reports
from gradfuzz.reports.terminal import closing_lines
from gradfuzz.store.files import NEWEST_FORMAT, read_json, read_text, write_atomically
from gradfuzz.store.summary import SUMMARY_FILE, Summary, merge_summaries

_PARTS_FILE = Path(RUNS_FOLDER, "merged", "parts.json")


class _Parts(BaseModel):
    """The runs behind a merged summary, kept so that merging it again counts none twice."""

    format: int = NEWEST_FORMAT
    runs: list[Summary]


def report(
    sources: list[Path], against: Path | None, out: Path, *, verbose: bool = False
) -> tuple[Summary, list[str]]:
    if not sources:
        raise UsageError("nothing to report on: give an output folder or a summary file")
    # Everything is read before anything is written, as `out` may be among the inputs.
    found = _distinct_runs(sources)
    earlier = [run for run, _ in _distinct_runs([against])] if against else []
    runs = [run for run, _ in found]
    changes = changes_between(earlier, runs, str(against)) if against else None
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"--out {out}: {error.strerror}") from None
    with folder_lock(out):
        notes = [note for run, folder in found for note in _gather_files(run, folder, out)]
        merged = merge_summaries(runs)
        if len({run.target.hardware for run in runs}) > 1:
            notes.append("The counts add up runs on hardware and runs that were not.")
        merged.notes = list(dict.fromkeys(merged.notes + notes))
        write_json(out / _PARTS_FILE, _Parts(runs=runs))
        write_reports(merged, out, changes)
    return merged, closing_lines(merged, out, with_findings=True, changes=changes, verbose=verbose)


def _distinct_runs(sources: list[Path]) -> list[tuple[Summary, Path]]:
    """Each run once, with the folder that holds its cases and scripts."""
    # A copy of a run may have had its files renamed.
    file_names = {"findings": {"__all__": {"case", "script"}}}
    runs: dict[str, tuple[Summary, Path]] = {}
    for source in sources:
        path = source / SUMMARY_FILE if source.is_dir() else source
        in_runs = path.name != SUMMARY_FILE and path.resolve().parent.name == RUNS_FOLDER
        folder = path.resolve().parent.parent if in_runs else path.parent
        for run in _parts(Summary.read(path), folder):
            runs.setdefault(repr(run.model_dump(exclude=file_names)), (run, folder))
    return list(runs.values())


def _parts(summary: Summary, folder: Path) -> list[Summary]:
    try:
        runs = read_json(folder / _PARTS_FILE, _Parts).runs
    except UsageError:
        return [summary]
    # A later run may have replaced the merged summary.
    unchanged = (
        runs and merge_summaries(runs).model_copy(update={"notes": summary.notes}) == summary
    )
    return runs if unchanged else [summary]


def _gather_files(run: Summary, folder: Path, out: Path) -> list[str]:
    """Copies the findings' files into `out` and points them there. Notes any that are missing."""
    missing = []
    for finding in run.findings + run.still_open:
        for field, name in (("case", finding.case), ("script", finding.script)):
            if source := wording.finding_file(folder, name):
                setattr(finding, field, _copy(source, out))
            elif name:
                setattr(finding, field, Path(name).name)
                missing.append(name)
    return [f"Not in {folder}, so not copied: {', '.join(missing)}"] if missing else []


def _copy(source: Path, out: Path) -> str:
    text, copy = read_text(source), out / source.name
    if copy.exists() and read_text(copy) != text:
        copy = copy.with_stem(f"{copy.stem}-{hashlib.sha256(text.encode()).hexdigest()[:6]}")
    if not copy.exists():
        write_atomically(copy, text)
    return copy.name
