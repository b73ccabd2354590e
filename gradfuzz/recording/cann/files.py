"""Finding ATK's and TTK's files, and handing their cases to a collector."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from gradfuzz.model.errors import UsageError
from gradfuzz.recording.cann import atk, ttk
from gradfuzz.recording.cann.calls import call_of
from gradfuzz.recording.cann.written import BadCase, WrittenCase
from gradfuzz.recording.collector import Collector
from gradfuzz.recording.seen import UnusableCallError
from gradfuzz.store.files import read_text

_TABLES = (".csv", ".tsv")
_SUFFIXES = (".json", *_TABLES)
# A file that is named so is meant to hold cases, whatever has become of it.
_USUAL_NAMES = ("atk_", "ttk_")


def is_case_list(path: Path) -> bool:
    if path.name.lower().startswith(_USUAL_NAMES) and path.suffix.lower() in _SUFFIXES:
        return True
    with contextlib.suppress(UsageError):
        text = read_text(path)
        return atk.is_atk(text) or ttk.is_ttk(text)
    return False


def case_lists_in(folder: Path, *, outside: set[Path]) -> list[Path]:
    """`outside` are folders whose own files are known to be something else."""
    files = (path for path in folder.rglob("*") if path.suffix.lower() in _SUFFIXES)
    return sorted(p for p in files if p.parent not in outside and p.is_file() and is_case_list(p))


def cases_in(path: Path) -> Iterator[WrittenCase | BadCase]:
    """Raises `UsageError` if none can be read."""
    text = read_text(path)
    is_table = path.suffix.lower() in _TABLES or ttk.is_ttk(text)
    try:
        yield from ttk.cases_in(text) if is_table else atk.cases_in(text)
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None


def read_case_list(path: Path, collector: Collector) -> None:
    """Raises `UsageError` for a broken file."""
    for number, case in enumerate(cases_in(path)):
        add_case(case, path, number, collector)


def add_case(case: WrittenCase | BadCase, path: Path, number: int, collector: Collector) -> None:
    if isinstance(case, BadCase):
        collector.leave_out(path.name, f"{case.place}: {case.why}")
        return
    try:
        call = call_of(case)
    except UnusableCallError as error:
        collector.leave_out(case.name, str(error))
    else:
        # A finding names the case, where for a model it names the module.
        collector.add(call, (str(path), number), {f"{path.name}, {case.place}": 1}, exact=True)
