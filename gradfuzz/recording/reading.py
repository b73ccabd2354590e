"""What `--like` reads: msprobe's dumps, recordings, case files, and ATK's and TTK's lists."""

import contextlib
import json
from dataclasses import replace
from pathlib import Path

from gradfuzz.model.errors import UsageError
from gradfuzz.recording.cann.files import case_lists_in, is_case_list, read_case_list
from gradfuzz.recording.collector import Collector
from gradfuzz.recording.folder import INDEX_FILE, read_case, read_recording
from gradfuzz.recording.msprobe import DUMP_FILE, read_dump
from gradfuzz.recording.recorded import RecordedCall, Recording, joined
from gradfuzz.store.files import read_text

# A larger file can only be a dump.
_LARGEST_CASE_FILE = 2**22


def read_calls(*paths: Path, checked: bool = True) -> Recording:
    """Each path is a dump, a recording, a case file, a list of CANN's cases, or a folder of them.

    Raises `UsageError` for what cannot be read. A recording without cases is no error here.
    To check each call against its op takes milliseconds, which a run spends within its own time.
    """
    collector, parts = Collector(), []
    files = [file for given in paths for file in _files_at(given)]
    case_lists = 0
    unreadable = []
    for path in files:
        if path.name == INDEX_FILE:
            parts.append(read_recording(path.parent))
        elif _is_case_file(path):
            parts.append(Recording((RecordedCall.of(read_case(path)),)))
        elif path.name != DUMP_FILE and is_case_list(path):
            case_lists += 1
            try:
                read_case_list(path, collector)
            except UsageError as error:
                if path in paths:
                    raise
                unreadable.append(str(error))
        else:
            read_dump(path, collector)
    dumped = collector.recording()
    recording = joined([*parts, dumped] if dumped.calls else parts)
    recording = replace(recording, is_written=case_lists == len(files), unreadable=unreadable)
    return recording.checked() if checked else recording


def _files_at(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise UsageError(f"{path}: no such file or folder")
    found = sorted(p for name in (DUMP_FILE, INDEX_FILE) for p in path.rglob(name) if p.is_file())
    found += case_lists_in(path, outside={file.parent for file in found})
    if not found:
        raise UsageError(
            f"{path}: it holds no {DUMP_FILE} of msprobe's, no recording, and no ATK or TTK file"
        )
    return found


def _is_case_file(path: Path) -> bool:
    if path.name != DUMP_FILE and path.stat().st_size <= _LARGEST_CASE_FILE:
        with contextlib.suppress(ValueError, RecursionError):
            data = json.loads(read_text(path))
            return isinstance(data, dict) and "operands" in data
    return False
