"""`gradfuzz replay`."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gradfuzz.catalog import all_ops, load_op_files
from gradfuzz.commands.run import conclude, started
from gradfuzz.engine.clock import Clock
from gradfuzz.engine.replay import load
from gradfuzz.model.errors import UsageError
from gradfuzz.run.recorder import Recorder
from gradfuzz.run.settings import Settings
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.corpus import case_paths, corpus_folders, known_issues
from gradfuzz.store.summary import SUMMARY_FILE, Summary
from gradfuzz.store.update import Update
from gradfuzz.targets.nursery import Nursery


def replay(given: Mapping[str, Any], paths: list[Path], nursery: Nursery | None) -> int:
    settings = Settings.parse(given)
    load_op_files(settings.target.op_files)
    known_issues(settings)
    found = case_paths(paths or corpus_folders(settings))
    if not found:
        raise UsageError(f"no case files in {', '.join(map(str, paths))}")
    # Every file is read before the target starts, so that a bad one is reported at once.
    files = {path: load(path) if paths else CaseFile.read(path) for path in found}
    heading = settings.heading(generating=False)
    recorder, clock = Recorder(_folder(settings, given), settings.target.name, []), Clock()
    print(f"gradfuzz: {heading}", flush=True)
    with started(settings, clock, recorder, nursery) as session:
        for path, file in files.items() if session else ():
            name = _shortened(path)
            if file.op not in all_ops():
                print(f"{name}: skipped: op {file.op!r} needs its --op-file")
            elif file.large and not settings.large and path not in paths:
                print(f"{name}: skipped: it is marked large; name it, or give --large")
            elif session:
                try:
                    entry, _ = session.replay(path)
                except UsageError as error:
                    recorder.absorb(Update.of_error(error))
                    continue
                status = (
                    "cannot run on this target" if entry.status == "cannot run" else entry.status
                )
                print(f"{name}: {status}" + f" ({entry.detail})" * bool(entry.detail), flush=True)
    return conclude(recorder, interrupted=clock.stop_requested)


def _folder(settings: Settings, given: Mapping[str, Any]) -> Path:
    """Replaying last night's finding must not replace last night's report."""
    with contextlib.suppress(UsageError):
        if not given["out"] and Summary.read(settings.out / SUMMARY_FILE).seeds:
            return settings.out / "replay"
    return settings.out


def _shortened(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
