"""What the installed torch and torch_npu wheels need, found without importing either."""

import builtins
import mmap
import re
import struct
from collections.abc import Iterator
from importlib import util
from pathlib import Path

from gradfuzz.emulator.errors import EmulatorError

# Those on which the `npu` profile has been run, each beside the torch of the same number.
TRIED_RELEASES = ("2.7.1", "2.9.1", "2.10.0", "2.13.0")

_REMEDY = 'run `pip install ".[emulator]"` in the gradfuzz checkout'
_ACCELERATOR_LIBRARIES = ("libtorch_cuda.so", "libtorch_hip.so", "libtorch_xpu.so")
_MAIN_LIBRARY = {"torch": "lib/libtorch_python.so", "torch_npu": "lib/libtorch_npu.so"}
_CANN_SYMBOL = re.compile(r"(acl|rt[A-Z]|Msprof|Hccl)\w+")
_VERSION = re.compile(r"""^__version__ = ['"](.+)['"]""", re.MULTILINE)
_PYBIND_INTERNALS = re.compile(rb"__pybind11_internals_v\w+")
_ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_ELF_SECTION = struct.Struct("<IIQQQQIIQQ")
_ELF_SYMBOL = struct.Struct("<IBBHQQ")
_DYNAMIC_SYMBOL_TABLE = 11
_WEAK_BINDING = 2


def installation_problem() -> str | None:
    """Why these wheels cannot run together, with the remedy. Raises if one is missing or broken."""
    npu_version, torch_version = version("torch_npu"), version("torch")
    remedy = f"install the CPU build of the torch that torch_npu {npu_version} was built for"
    if _numbers(npu_version)[:2] != _numbers(torch_version)[:2]:
        series = ".".join(_numbers(npu_version)[:2])
        return f"torch_npu {npu_version} needs torch {series}, not {torch_version}; {remedy}"
    libraries = _directory("torch") / "lib"
    if any((libraries / name).exists() for name in _ACCELERATOR_LIBRARIES):
        return (
            "torch_npu only loads beside the CPU build of torch; "
            f"in a separate environment, {remedy}"
        )
    if mismatch := _binding_mismatch():
        return f"{mismatch}, so importing both would crash; {remedy}, as PyTorch publishes it"
    return None


def untried_remark() -> str | None:
    """Says so unless the emulator is known to serve this very pair of releases."""
    npu_version, torch_version = version("torch_npu"), version("torch")
    if npu_version in TRIED_RELEASES and torch_version.removesuffix("+cpu") == npu_version:
        return None
    return (
        f"torch_npu {npu_version} with torch {torch_version} is untried on the emulator "
        f"(tried: {', '.join(TRIED_RELEASES)}), so a finding may be the emulator's fault"
    )


def version(package: str) -> str:
    """Of the copy that would be imported, which may be a build that pip does not know of."""
    path = _directory(package) / "version.py"
    found = _VERSION.search(path.read_text(errors="replace")) if path.is_file() else None
    if found is None:
        raise EmulatorError(f"{path} gives no version; build or install {package} again")
    return found[1]


def linked_symbols() -> list[str]:
    """The CANN functions that must exist for the wheel to load."""
    package = _directory("torch_npu")
    libraries = [*package.glob("_C.*.so"), *(package / "lib").glob("*.so")]
    names = {name for library in libraries for name in undefined_symbols(library)}
    return sorted(filter(_CANN_SYMBOL.fullmatch, names))


def aclnn_kernels() -> list[str]:
    """The aclnn kernels the wheel may look up."""
    with _mapped(_main_library("torch_npu")) as image:
        names = re.findall(rb"(aclnn\w+)GetWorkspaceSize\0", image)
    return sorted({name.decode() for name in names})


def _numbers(version: str) -> list[str]:
    return re.findall(r"\d+", version)


def _binding_mismatch() -> str | None:
    """torch_npu extends torch's classes, which it finds in a registry that both must name alike."""
    ours, theirs = _pybind_internals("torch_npu"), _pybind_internals("torch")
    # Older pybind11 keeps the registry in builtins, where an environment can give it two names.
    if ours is None or theirs is None or ours == theirs or hasattr(builtins, ours):
        return None
    return f"torch_npu and torch were built with different pybind11 internals ({ours}, {theirs})"


def _pybind_internals(package: str) -> str | None:
    with _mapped(_main_library(package)) as image:
        found = _PYBIND_INTERNALS.search(image)
        return found[0].decode() if found else None


def _main_library(package: str) -> Path:
    return _directory(package) / _MAIN_LIBRARY[package]


def _directory(package: str) -> Path:
    spec = util.find_spec(package)
    if spec is None or spec.origin is None:
        raise EmulatorError(f"{package} is not installed; {_REMEDY}")
    return Path(spec.origin).parent


def _mapped(path: Path) -> mmap.mmap:
    try:
        with path.open("rb") as file:
            if file.read(len(_ELF_64_LITTLE_ENDIAN)) == _ELF_64_LITTLE_ENDIAN:
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        cause = "it is not a 64-bit ELF library"
    except OSError as error:
        cause = error.strerror or str(error)
    raise EmulatorError(f"cannot read {path}: {cause}; build or install its package again")


def undefined_symbols(library: Path, *, optional: bool = True) -> Iterator[str]:
    """Read a little-endian ELF64 file directly, so that binutils is not a requirement.

    The `optional` ones are weak: the library loads without them.
    """
    with _mapped(library) as image:
        (table_offset,) = struct.unpack_from("<Q", image, 0x28)
        (section_count,) = struct.unpack_from("<H", image, 0x3C)
        table = image[table_offset : table_offset + section_count * _ELF_SECTION.size]
        sections = list(_ELF_SECTION.iter_unpack(table))
        for _, kind, _, _, offset, size, names_section, *_ in sections:
            if kind != _DYNAMIC_SYMBOL_TABLE:
                continue
            names_offset = sections[names_section][4]
            symbols = _ELF_SYMBOL.iter_unpack(image[offset : offset + size])
            for name, info, _, section, *_ in symbols:
                if name and section == 0 and (optional or info >> 4 != _WEAK_BINDING):
                    start = names_offset + name
                    yield image[start : image.find(b"\0", start)].decode()
