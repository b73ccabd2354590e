"""`gradfuzz export`: from a failing case to a bug report and a regression test."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gradfuzz.catalog import load_op_files
from gradfuzz.commands.evidence import NoFailureError, evidence_of
from gradfuzz.engine.check import Checker
from gradfuzz.engine.schedule import Clock
from gradfuzz.engine.workers import Workers
from gradfuzz.model.errors import UsageError
from gradfuzz.reports.issue import Evidence, issue_text
from gradfuzz.reports.regression_test import regression_test
from gradfuzz.run.local import launcher
from gradfuzz.run.settings import Settings
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.corpus import corpus_folders, is_shipped, known_files
from gradfuzz.store.files import write_atomically
from gradfuzz.store.known import read_known
from gradfuzz.store.validation import check_file

# Well within any file system's limit, with room for a prefix and a suffix.
_LONGEST_NAME = 100


def export(path: Path, out: Path, given: Mapping[str, Any]) -> None:
    file = CaseFile.read(path)
    recorded = file.finding.target if file.finding else None
    settings = Settings.parse({**given, "target": given["target"] or recorded})
    clock = Clock()
    load_op_files(settings.target.op_files)
    check_file(path, file)
    if file.finding and file.finding.own_op and not settings.target.op_files:
        raise UsageError(f"{path}: it is not of the built-in {file.op}; give its --op-file")
    issues = read_known(known_files(corpus_folders([])))
    spec = settings.target.resolved()
    with launcher(clock) as launch:
        workers = Workers(spec, launch, clock, timeout=settings.timeout, risky=settings.risky)
        try:
            evidence = evidence_of(file, Checker(workers, issues))
        except NoFailureError as error:
            raise NoFailureError(
                f"{path}: nothing to export: {error}. "
                "A finding needs the options of its `replay` line"
            ) from None
    texts = texts_of(evidence, path.stem)
    write_new(out, texts)
    print(f"{path}: fails on {evidence.info.label}")
    print("\n".join(f"wrote {out / name}" for name in texts))
    # A recorded call has no finding to say where its values are from.
    has_own_values = file.finding.own_values if file.finding else not is_shipped(path)
    if has_own_values:
        print("Both files hold the case's values, which may be your model's. Look before you send.")
    if spec.preload:
        hint = "; give them to `gradfuzz emulate --preload`" if spec.kind == "emulator" else ""
        print(f"The test does not load your --preload files{hint}.")


def texts_of(evidence: Evidence, stem: str) -> dict[str, str]:
    """The issue and the test, by file name."""
    name = re.sub(r"\W+", "_", stem, flags=re.ASCII).strip("_")[:_LONGEST_NAME] or evidence.case.op
    test_name = f"test_{name}.py"
    test = regression_test(evidence)
    return {f"{name}.md": issue_text(evidence, test_name, test), test_name: test}


def write_new(folder: Path, texts: Mapping[str, str]) -> None:
    """Writes nothing if a file is in the way: even an earlier export may have been edited since."""
    try:
        for name, text in texts.items():
            path = folder / name
            is_same = path.is_file() and path.read_bytes() == text.encode()
            if os.path.lexists(path) and not is_same:
                raise UsageError(f"{path} exists and differs; remove it, or use another --out")
        for name, text in texts.items():
            write_atomically(folder / name, text)
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}") from None
