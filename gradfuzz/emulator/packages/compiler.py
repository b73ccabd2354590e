"""Compiles C++ into shared libraries, in a per-user cache that any number of workers may share."""

import atexit
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from filelock import FileLock

from gradfuzz.emulator.errors import NotEmulated
from gradfuzz.emulator.packages.launches import watcher
from gradfuzz.emulator.shim.build import cache_folder

_NO_COMPILER = "no C++ compiler at hand; install g++ 12 or newer, or name one in CXX"
# Left in an entry of the cache: the files that the compiler read, one to a line.
_READ_FILES = "read-files"
# The folder of a file in a compiler's message, which would be a path of this machine.
_FOLDER = re.compile(r"(?<!\S)/\S*/")


def library_of(source: str, options: Sequence[str], *, name: str = "kernel.so") -> Path:
    """Builds it unless the cache holds one made from this text, and from the files it includes."""
    recipe = repr([platform.machine(), platform.libc_ver(), os.environ.get("CXX"), options, name])
    entry = _root() / _digest([recipe.encode(), source.encode()])
    if library := _current(entry, name):
        return library
    entry.mkdir(exist_ok=True)
    with watcher().compiling(), FileLock(entry / "lock"):
        # Another worker may have built it during the wait for the lock.
        return _current(entry, name) or _build(entry, name, source, options)


@cache
def _root() -> Path:
    root = cache_folder() / "ascend-c"
    try:
        root.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    except OSError:
        root = Path(tempfile.mkdtemp(prefix="gradfuzz-ascend-c-"))
        atexit.register(shutil.rmtree, root, ignore_errors=True)
    return root


def _current(entry: Path, name: str) -> Path | None:
    try:
        library = _place(entry, name, (entry / _READ_FILES).read_text().splitlines())
    except OSError:
        return None
    return library if library.is_file() else None


def _place(entry: Path, name: str, read_files: Iterable[str]) -> Path:
    """An edit to any of the files gives another path, so a loaded library is never replaced."""
    return entry / _digest(Path(file).read_bytes() for file in read_files) / name


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:24]


def _build(entry: Path, name: str, source: str, options: Sequence[str]) -> Path:
    # It stays, for whoever wants to see what was compiled, or to run the compiler by hand.
    unit = entry / "unit.cpp"
    unit.write_text(source)
    with tempfile.TemporaryDirectory(prefix="building-", dir=entry) as folder:
        built, rule, listing = Path(folder, name), Path(folder, "rule"), Path(folder, _READ_FILES)
        linking = ["-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", str(built)]
        _compile(["-std=c++17", "-MMD", "-MF", str(rule), *linking, str(unit), *options])
        _, *read_files = shlex.split(rule.read_text().replace("\\\n", " ").replace("'", "\\'"))
        library = _place(entry, name, read_files)
        library.parent.mkdir(exist_ok=True)
        listing.write_text("\n".join(read_files))
        # Each rename is atomic, so a reader without the lock sees a whole file or none.
        built.replace(library)
        listing.replace(entry / _READ_FILES)
    return library


def _compile(arguments: list[str]) -> None:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["g++"]
    if not shutil.which(compiler[0]):
        raise NotEmulated(_NO_COMPILER)
    result = subprocess.run(
        [*compiler, *arguments],
        capture_output=True,
        text=True,
        errors="replace",
        env={**os.environ, "LC_ALL": "C"},
    )
    if result.returncode != 0:
        lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
        first = next((line for line in lines if re.search("error|undefined", line)), lines[-1])
        raise NotEmulated(f"code that {Path(compiler[0]).name} refuses: {_FOLDER.sub('', first)}")
