"""Taking this machine's paths out of a text that is to leave it."""

import re
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

_STAND_IN = "<path>"
_PART = r"[^\s/'\"`:,;()<>\[\]{}]+"
# This matches neither a URL, a quotient nor "and/or".
# A path from the root has two parts, or is a file.
_PATH = re.compile(
    rf"(?:{_STAND_IN}|file://|(?<![\w.~/)\]])(?:~\w*|\.\.?))(?:/+{_PART})+/?"
    rf"|(?<![\w.~/)\]])/(?=[^\W\d]|\.\w)(?:{_PART}(?:/+{_PART})+/?|{_PART}\.[a-z]+\b)"
)
_FILE_NAME = re.compile(r"[\w-]+\.(?:py|so|c|cc|cpp|h|json)(?:\.\d+)*\.?")


def without_paths(text: str, files: Iterable[Path] = ()) -> str:
    """The name of a source file or library stays. `files` are any that the text may name."""
    folders = [Path.cwd(), Path("~").expanduser(), Path(sys.prefix), Path(tempfile.gettempdir())]
    folders += [path.parent for file in files for path in (file.absolute(), file.resolve())]
    # These go first and as they are, since a pattern cannot know that a space is part of one.
    for folder in sorted({str(f) for f in folders if f.name}, key=len, reverse=True):
        text = re.sub(rf"(?<![\w.)\]]){re.escape(folder)}(?![\w-])", _STAND_IN, text)
    return _PATH.sub(_shortened, text)


def _shortened(path: re.Match[str]) -> str:
    name = path[0].rpartition("/")[2]
    return f"{_STAND_IN}/{name}" if _FILE_NAME.fullmatch(name) else _STAND_IN
