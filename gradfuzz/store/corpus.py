"""Finding the shipped corpus, the user's, and the case files in them."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from gradfuzz.model.errors import UsageError
from gradfuzz.store.known import KNOWN_FILE
from gradfuzz.store.known import SHIPPED as SHIPPED
from gradfuzz.store.summary import RUNS_FOLDER, SUMMARY_FILE

# The bugs that only older releases of torch_npu have.
OLDER_RELEASES = SHIPPED / "releases"
# Where `gradfuzz keep` puts cases. The known-issue file marks the folder as a corpus.
LOCAL = Path("corpus")


def corpus_folders(given: Iterable[Path]) -> list[Path]:
    local = [LOCAL] if (LOCAL / KNOWN_FILE).is_file() else []
    folders = {folder.resolve(): folder for folder in (SHIPPED, OLDER_RELEASES, *local, *given)}
    return list(folders.values())


def known_files(folders: Iterable[Path]) -> list[Path]:
    return [folder / KNOWN_FILE for folder in folders if (folder / KNOWN_FILE).is_file()]


def is_shipped(path: Path) -> bool:
    """In a checkout, `keep` puts the user's own cases at the top of the shipped folder."""
    return path.resolve().parent.parent == SHIPPED


def own_cases(given: Sequence[Path]) -> list[Path]:
    """All that the given folders hold, and what `keep` has put in the usual place."""
    kept = [path for path in case_paths(corpus_folders([])) if not is_shipped(path)]
    return case_paths([*given, *kept])


def case_paths(paths: Iterable[Path]) -> list[Path]:
    found: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise UsageError(f"{path}: no such file or folder")
        files = sorted(_cases_under(path)) if path.is_dir() else [path]
        for file in files:
            found.setdefault(file.resolve(), file)
    return list(found.values())


def _cases_under(folder: Path) -> Iterable[Path]:
    is_output_folder = (folder / SUMMARY_FILE).exists()
    for file in folder.rglob("*.json"):
        # An output folder also holds summaries, and the reports of a replay.
        parts = file.relative_to(folder).parts
        is_in_reports = is_output_folder and parts[0] in (RUNS_FOLDER, "replay")
        is_hidden = any(part.startswith(".") for part in parts)
        if not (is_in_reports or is_hidden or file.name == SUMMARY_FILE):
            yield file
