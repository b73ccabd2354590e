"""Writing the reports into an output folder, which several runs may share."""

import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from gradfuzz.model.errors import UsageError
from gradfuzz.reports.changes import Changes
from gradfuzz.reports.html import HTML_FILE, render_html
from gradfuzz.reports.junit import JUNIT_FILE, render_junit
from gradfuzz.reports.markdown import MARKDOWN_FILE, render_markdown
from gradfuzz.reports.sharing import write_summary
from gradfuzz.store.files import write_atomically
from gradfuzz.store.merging import merge_summaries
from gradfuzz.store.summary import RUNS_FOLDER, SUMMARY_FILE, Summary

# How many seconds a file server's clock may lag behind this host's.
_CLOCK_SKEW = 300


def publish(summary: Summary, folder: Path, run_id: str, changes: Changes | None = None) -> None:
    own_file = folder / RUNS_FOLDER / f"{run_id}.json"
    with folder_lock(folder):
        write_summary(own_file, summary)
        runs = sorted([summary, *_overlapping(summary, own_file)], key=lambda run: run.started)
        whole = merge_summaries(runs) if len(runs) > 1 else summary
        write_reports(whole, folder, changes)


def folder_lock(folder: Path) -> FileLock:
    folder.mkdir(parents=True, exist_ok=True)
    return FileLock(folder / ".reports.lock")


def write_reports(summary: Summary, folder: Path, changes: Changes | None = None) -> None:
    # The summary is written first, because the others can be made again from it.
    write_summary(folder / SUMMARY_FILE, summary)
    write_atomically(folder / JUNIT_FILE, render_junit(summary, folder, changes))
    write_atomically(folder / MARKDOWN_FILE, render_markdown(summary, folder, changes))
    write_atomically(folder / HTML_FILE, render_html(summary, folder, changes))


def _overlapping(summary: Summary, own_file: Path) -> Iterator[Summary]:
    finished = summary.finished or time.time()
    for path in sorted(set(own_file.parent.glob("*.json")) - {own_file}):
        try:
            written = path.stat().st_mtime
            if written < summary.started - _CLOCK_SKEW:
                continue
            other = Summary.read(path)
        except (OSError, UsageError):
            continue
        # A killed run says "running" for ever, so it lasts only until it last wrote.
        if other.started < finished and summary.started < (other.finished or written):
            yield other
