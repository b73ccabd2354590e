"""`gradfuzz replay`."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from gradfuzz.commands.run import conclude
from gradfuzz.model.errors import UsageError
from gradfuzz.run.plan import Plan, why_left_out
from gradfuzz.run.recorder import Recorder
from gradfuzz.run.session import conduct
from gradfuzz.run.settings import Settings
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.corpus import case_paths, corpus_folders
from gradfuzz.store.summary import SUMMARY_FILE, Summary
from gradfuzz.store.update import Update
from gradfuzz.targets.nursery import Nursery


def replay(given: Mapping[str, Any], paths: list[Path], nursery: Nursery | None) -> int:
    settings = Settings.parse(given)
    if not given["out"]:
        settings = replace(settings, out=_spare_folder(settings.out))
    plan = Plan.of(settings)
    left_out = []
    found = case_paths(paths or corpus_folders(settings.corpus))
    if not found:
        raise UsageError(f"no case files in {', '.join(map(str, paths))}")
    for path in found:
        # The loop reports a bad file, and goes on with the others.
        with contextlib.suppress(UsageError):
            reason = path not in paths and why_left_out(path, CaseFile.read(path), settings)
            if reason and not (paths and "op-file" in reason):
                left_out.append(f"{_shortened(path)}: skipped: {reason}")
                continue
        plan.replay([path])
    heading = settings.heading(generating=False)
    recorder = Recorder(plan, _print_entry)
    print("\n".join([f"gradfuzz: {heading}", *left_out]), flush=True)
    summary = conduct(plan, recorder, nursery=nursery)
    return conclude(summary, recorder, verbose=bool(given.get("verbose")))


def _print_entry(update: Update) -> None:
    if entry := update.replayed:
        status = "cannot run on this target" if entry.status == "cannot run" else entry.status
        detail = f" ({entry.detail})" if entry.detail else ""
        print(f"{_shortened(Path(entry.path))}: {status}{detail}", flush=True)


def _spare_folder(folder: Path) -> Path:
    """Replaying last night's finding must not replace last night's report."""
    with contextlib.suppress(UsageError):
        if Summary.read(folder / SUMMARY_FILE).seeds:
            return folder / "replay"
    return folder


def _shortened(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
