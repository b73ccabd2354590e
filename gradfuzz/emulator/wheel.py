"""What the installed torch and torch_npu wheels need, found without importing either."""

import mmap
import re
import struct
from collections.abc import Iterator
from importlib import metadata, util
from pathlib import Path

from gradfuzz.emulator.errors import EmulatorError

SUPPORTED_VERSION = "2.13.0"

_REMEDY = 'run `pip install ".[emulator]"` in the gradfuzz checkout'
_ACCELERATOR_LIBRARIES = ("libtorch_cuda.so", "libtorch_hip.so", "libtorch_xpu.so")
_CANN_SYMBOL = re.compile(r"(acl|rt[A-Z]|Msprof)\w+")
_ELF_SECTION = struct.Struct("<IIQQQQIIQQ")
_ELF_SYMBOL = struct.Struct("<IBBHQQ")
_DYNAMIC_SYMBOL_TABLE = 11


def installation_problem() -> str | None:
    """Why these wheels cannot run on the emulator, with the remedy."""
    for package in ("torch_npu", "torch"):
        try:
            version = metadata.version(package)
            _directory(package)
        except (metadata.PackageNotFoundError, EmulatorError):
            return f"{package} is not installed; {_REMEDY}"
        if version.partition("+")[0] != SUPPORTED_VERSION:
            return f"the emulator needs {package} {SUPPORTED_VERSION}, not {version}; {_REMEDY}"
    libraries = _directory("torch") / "lib"
    if any((libraries / name).exists() for name in _ACCELERATOR_LIBRARIES):
        return (
            "torch_npu only loads beside the CPU build of torch; "
            f"install torch {SUPPORTED_VERSION}+cpu in a separate environment, then {_REMEDY}"
        )
    return None


def linked_symbols() -> list[str]:
    """The CANN functions that must exist for the wheel to load."""
    package = _directory("torch_npu")
    libraries = [*package.glob("_C.*.so"), *(package / "lib").glob("*.so")]
    names = {name for library in libraries for name in _undefined_symbols(library)}
    return sorted(filter(_CANN_SYMBOL.fullmatch, names))


def aclnn_kernels() -> list[str]:
    """The aclnn kernels the wheel may look up."""
    with _mapped(_directory("torch_npu") / "lib" / "libtorch_npu.so") as image:
        names = re.findall(rb"(aclnn\w+)GetWorkspaceSize\0", image)
    return sorted({name.decode() for name in names})


def _directory(package: str) -> Path:
    spec = util.find_spec(package)
    if spec is None or spec.origin is None:
        raise EmulatorError(f"{package} is not installed")
    return Path(spec.origin).parent


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _undefined_symbols(library: Path) -> Iterator[str]:
    """Read a little-endian ELF64 file directly, so that binutils is not a requirement."""
    with _mapped(library) as image:
        (table_offset,) = struct.unpack_from("<Q", image, 0x28)
        (section_count,) = struct.unpack_from("<H", image, 0x3C)
        table = image[table_offset : table_offset + section_count * _ELF_SECTION.size]
        sections = list(_ELF_SECTION.iter_unpack(table))
        for _, kind, _, _, offset, size, names_section, *_ in sections:
            if kind != _DYNAMIC_SYMBOL_TABLE:
                continue
            names_offset = sections[names_section][4]
            for name, _, _, section, *_ in _ELF_SYMBOL.iter_unpack(image[offset : offset + size]):
                if section == 0:
                    start = names_offset + name
                    yield image[start : image.find(b"\0", start)].decode()
