"""Compiles the shim into a per-user cache and loads it."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from gradfuzz.emulator import wheel
from gradfuzz.emulator.errors import EmulatorError
from gradfuzz.emulator.shim import exports

_SOURCES = Path(__file__).parent
CORE = "libascendcl.so"
# Empty libraries that depend on the core, so that lookups in any of them find its symbols.
_FACADES = (
    "libhccl.so",
    "libacl_op_compiler.so",
    "libge_runner.so",
    "libgraph.so",
    "libacl_tdt_channel.so",
    "libopapi.so",
    "libnnopbase.so",
)
_NO_COMPILER = "no C compiler was found; install gcc or clang, or name one in CC"

Signatures = Mapping[str, Sequence[str]]


def compiler_problem() -> str | None:
    """Why the shim can be neither built nor taken from the cache."""
    if _compiler() is None and not _is_complete(_cache_entry()):
        return _NO_COMPILER
    return None


def load(signatures: Signatures) -> ctypes.CDLL:
    """Load the shim under CANN's library names, building it first if need be."""
    try:
        entry = _cache_entry()
        if not _is_complete(entry):
            _build_cache_entry(entry, signatures)
        return _load(entry)
    except OSError:
        # The cache is unwritable or damaged. Loaded libraries outlive their files.
        try:
            with tempfile.TemporaryDirectory(prefix="gradfuzz-emulator-") as directory:
                _build(Path(directory), signatures)
                return _load(Path(directory))
        except OSError as error:
            raise EmulatorError(f"cannot build or load the emulator's shim: {error}") from error


def cache_folder() -> Path:
    root = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(root):
        root = os.path.expanduser("~/.cache")
    return Path(root, "gradfuzz")


def _cache_entry() -> Path:
    # The kernels count as source, since their signatures become C prototypes.
    sources = [*_SOURCES.glob("*.[ch]"), *_SOURCES.parent.rglob("*.py")]
    digest = hashlib.sha256("".join(platform.libc_ver()).encode())
    for source in sorted(sources):
        digest.update(source.read_bytes())
    # Two builds of one version can need different exports, so the version will not do.
    digest.update(repr((wheel.linked_symbols(), wheel.aclnn_kernels())).encode())
    key = f"{platform.machine()}-{digest.hexdigest()[:16]}"
    return cache_folder() / "emulator" / key


def _is_complete(directory: Path) -> bool:
    return all(os.path.isfile(directory / name) for name in (CORE, *_FACADES))


def _build_cache_entry(entry: Path, signatures: Signatures) -> None:
    entry.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="building-", dir=entry.parent) as directory:
        _build(Path(directory), signatures)
        entry.mkdir(exist_ok=True)
        # Each rename is atomic and concurrent builders produce interchangeable files.
        for name in (CORE, *_FACADES):
            os.replace(Path(directory, name), entry / name)


def _build(directory: Path, signatures: Signatures) -> None:
    generated = directory / "exports.c"
    generated.write_text(
        exports.generate(wheel.linked_symbols(), wheel.aclnn_kernels(), signatures)
    )
    sources = [generated, *sorted(_SOURCES.glob("*.c"))]
    # -Bsymbolic keeps short internal names from binding to another library's.
    options = ["-std=gnu11", "-O1", "-pthread", "-Wl,-Bsymbolic", f"-I{_SOURCES}"]
    _link(directory / CORE, [*options, *map(str, sources), "-ldl"])
    for name in _FACADES:
        _link(directory / name, ["-Wl,--no-as-needed", str(directory / CORE)])


def _link(library: Path, arguments: list[str]) -> None:
    compiler = _compiler()
    if compiler is None:
        raise EmulatorError(_NO_COMPILER)
    options = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", str(library)]
    result = subprocess.run(
        [*compiler, *options, *arguments], capture_output=True, text=True, errors="replace"
    )
    if result.returncode != 0:
        lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
        detail = next((line for line in lines if "error" in line), lines[-1])
        raise EmulatorError(f"{compiler[0]} could not build {library.name}: {detail}")


def _compiler() -> list[str] | None:
    try:
        chosen = shlex.split(os.environ.get("CC", ""))
    except ValueError:
        return None
    candidates = [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]
    return next((command for command in candidates if shutil.which(command[0])), None)


def _load(directory: Path) -> ctypes.CDLL:
    # The loader resolves the wheel's dependencies against sonames that are already loaded.
    core = ctypes.CDLL(str(directory / CORE))
    for name in _FACADES:
        ctypes.CDLL(str(directory / name))
    return core
