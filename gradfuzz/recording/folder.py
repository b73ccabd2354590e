"""A recording on disk: ordinary case files, and an index of what they leave out."""

from collections import Counter
from pathlib import Path

from pydantic import BaseModel, ConfigDict, PositiveInt

from gradfuzz.catalog import find_op
from gradfuzz.model.case import Case
from gradfuzz.model.errors import UsageError
from gradfuzz.recording.cases import MOST_ELEMENTS_COMPUTED
from gradfuzz.recording.recorded import NO_MODULE, RecordedCall, Recording
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.files import NEWEST_FORMAT, read_json, write_atomically
from gradfuzz.store.merging import merge_left_out
from gradfuzz.store.summary import LeftOutCalls
from gradfuzz.store.validation import check_case

# It holds JSON, but every *.json file in a folder is taken for a case.
INDEX_FILE = "recording.index"


class _LeftOutEntry(BaseModel):
    """`LeftOutCalls` under the keys that an index has for it."""

    model_config = ConfigDict(extra="forbid")

    api: str
    why: str
    calls: int


class _Index(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: int = NEWEST_FORMAT
    # The names of the case files, in the order of the calls.
    cases: list[str]
    # By case file: how often each module made its call. A file that is not here counts once.
    modules: dict[str, dict[str, PositiveInt]] = {}
    left_out: list[_LeftOutEntry] = []
    notes: list[str] = []

    def modules_of(self, name: str) -> dict[str, int]:
        return self.modules.get(name) or {NO_MODULE: 1}

    def calls_left_out(self) -> list[LeftOutCalls]:
        return [LeftOutCalls(op=e.api, calls=e.calls, reason=e.why) for e in self.left_out]


def prepare_folder(folder: Path) -> None:
    """Fails now rather than after a long script, and never mixes a recording with other files."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if (folder / INDEX_FILE).exists():
            # Writing the index back shows that the folder can be written to.
            _write_index(folder, read_json(folder / INDEX_FILE, _Index))
        elif any(folder.iterdir()):
            raise UsageError(f"--out {folder}: it holds other files; give a new or empty folder")
        else:
            _write_index(folder, _Index(cases=[]))
    except OSError as error:
        raise UsageError(f"--out {folder}: {error.strerror}") from None


def write_recording(recording: Recording, folder: Path, note: str, *, replace: bool = True) -> int:
    """In place of the folder's recording, or added to it. Returns how many earlier calls stay."""
    index = folder / INDEX_FILE
    earlier = read_json(index, _Index) if index.exists() else _Index(cases=[])
    kept = _Index(cases=[]) if replace else earlier
    modules = {name: Counter(kept.modules_of(name)) for name in kept.cases}
    for call, case in zip(recording.distinct, recording.cases, strict=True):
        file = CaseFile.as_it_is(case, note=note)
        name = f"{file.stem}.json"
        write_atomically(folder / name, file.text())
        modules.setdefault(name, Counter()).update(call.modules)
    left_out = merge_left_out([*kept.calls_left_out(), *recording.left_out])
    written = _Index(
        cases=list(modules),
        modules={name: dict(counts) for name, counts in modules.items()},
        left_out=[_LeftOutEntry(api=e.op, why=e.reason, calls=e.calls) for e in left_out],
        notes=list(dict.fromkeys([*kept.notes, *recording.notes])),
    )
    _write_index(folder, written)
    replaced = set(earlier.cases) - set(written.cases)
    for path in folder.glob("*.json"):
        if path.name in replaced:
            path.unlink()
    return len(kept.cases)


def _write_index(folder: Path, index: _Index) -> None:
    write_atomically(folder / INDEX_FILE, index.model_dump_json(indent=2) + "\n")


def read_recording(folder: Path) -> Recording:
    """The files that are there count, so that a user can add cases or take some away.

    They are not checked against their ops yet.
    """
    index = read_json(folder / INDEX_FILE, _Index)
    order = {name: position for position, name in enumerate(index.cases)}
    paths = sorted(folder.glob("*.json"), key=lambda p: (order.get(p.name, len(order)), p.name))
    distinct = []
    left_out = index.calls_left_out()
    for path in paths:
        modules = index.modules_of(path.name)
        try:
            case = CaseFile.read(path).case.plain
            find_op(case.op)
        except UsageError as error:
            # The file is named after its op.
            op = path.stem.rpartition("-")[0] or path.stem
            left_out.append(LeftOutCalls(op=op, calls=sum(modules.values()), reason=str(error)))
        else:
            distinct.append(RecordedCall(case.op, case, modules))
    notes = list(index.notes)
    if index.left_out and "modules" not in index.model_fields_set:
        notes.append("this recording is of an older release, which kept few ops: record it again")
    return Recording(tuple(distinct), merge_left_out(left_out), tuple(notes))


def read_case(path: Path) -> Case:
    case = CaseFile.read(path).case.plain
    try:
        check_case(find_op(case.op), case, most_computed=MOST_ELEMENTS_COMPUTED)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    return case
