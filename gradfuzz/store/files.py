"""Reading and writing the user's files: any editor's encoding, clear errors, atomic writes."""

import contextlib
import json
import os
import secrets
from pathlib import Path
from typing import Any, TypeVar

import charset_normalizer
from pydantic import BaseModel, ValidationError

from gradfuzz.model.errors import UsageError

Model = TypeVar("Model", bound=BaseModel)

# Files are written in the newest format, and read in any.
OLDEST_FORMAT = 1
NEWEST_FORMAT = 2
_LARGEST_FILE = 2**26
# What editors save, on Chinese and Western Windows too. Among all encodings, a short text is
# often taken for a rare one.
_ENCODINGS = ["utf_8", "utf_16", "gb18030", "cp1252"]


def encoding_of(path: Path, raw: bytes) -> str:
    """`raw` is the file's content, or its start."""
    # The library judges by how natural a text looks, and takes some valid UTF-8 for Chinese.
    with contextlib.suppress(UnicodeDecodeError):
        raw.decode("utf-8")
        return "utf-8-sig"
    match = charset_normalizer.from_bytes(raw, cp_isolation=_ENCODINGS).best()
    if match is None:
        raise UsageError(f"{path}: not a text file; save it as UTF-8")
    return match.encoding


def read_text(path: Path) -> str:
    try:
        if path.exists() and not path.is_file():
            raise UsageError(f"{path}: not a regular file")
        if path.stat().st_size > _LARGEST_FILE:
            raise UsageError(f"{path}: the file is larger than {_LARGEST_FILE >> 20} MB")
        raw = path.read_bytes()
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    text = raw.decode(encoding_of(path, raw))
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path, model: type[Model]) -> Model:
    return validate(str(path), read_json_data(path), model)


def read_json_data(path: Path) -> dict[str, Any]:
    try:
        data: dict[str, Any] = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: not valid JSON: {error}") from None
    check_format(path, data)
    return data


def check_format(path: Path, data: Any) -> None:
    version = data.get("format") if isinstance(data, dict) else None
    if type(version) is not int or version < OLDEST_FORMAT:
        raise UsageError(
            f"{path}: not a gradfuzz file: it needs a top-level `format`, "
            f"from {OLDEST_FORMAT} to {NEWEST_FORMAT}"
        )
    if version > NEWEST_FORMAT:
        raise UsageError(
            f"{path}: format {version} is newer than this gradfuzz reads ({NEWEST_FORMAT}); "
            "upgrade it"
        )


def validate(place: str, data: Any, model: type[Model]) -> Model:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        # A misspelt key explains the missing one that comes with it, so it goes first.
        unknown = ("extra_forbidden", "unexpected_keyword_argument")
        first = min(error.errors(), key=lambda e: (e["type"] not in unknown, -len(e["loc"])))
        where = ".".join(str(part) for part in first["loc"] if "[" not in str(part))
        if first["type"] in unknown:
            raise UsageError(f"{place}: unknown key {where!r}") from None
        cause = first["msg"].removeprefix("Value error, ")
        if isinstance(first["input"], str | int | float):
            cause += f", not {first['input']!r:.60}"
        if where:
            cause = f"{where}: {cause}"
        raise UsageError(f"{place}: {cause}") from None


def file_within(folder: Path, name: str) -> Path | None:
    """The name comes from a stored file, so it may not lead out of the folder."""
    try:
        path = (folder / name).resolve()
        return path if path.is_relative_to(folder.resolve()) and path.is_file() else None
    except (OSError, ValueError, RuntimeError):
        return None


def write_atomically(path: Path, text: str) -> None:
    """The file is whole or absent, whatever happens to this process or the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
