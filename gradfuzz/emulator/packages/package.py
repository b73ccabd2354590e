"""An installed custom-op package: one vendor's folder, and what it says of each kernel."""

import ctypes
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import metadata
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from gradfuzz.emulator.errors import NotEmulated, UnsupportedDtype

# The folder name of the one chip whose cores include/ emulates.
_SOC = "ascend910b"
# A kernel with this ratio runs on one cube core for every two vector cores.
_WITH_CUBE_CORES = re.compile(r'"taskRation":\s*"[1-9]|"coreType":\s*"(AiCore|CubeCore)"')


class ElementType(NamedTuple):
    code: int
    constant: str
    c_type: str


ELEMENT_TYPES = {
    "float32": ElementType(0, "DT_FLOAT", "float"),
    "float16": ElementType(1, "DT_FLOAT16", "half"),
    "int8": ElementType(2, "DT_INT8", "int8_t"),
    "int32": ElementType(3, "DT_INT32", "int32_t"),
    "uint8": ElementType(4, "DT_UINT8", "uint8_t"),
    "int16": ElementType(6, "DT_INT16", "int16_t"),
    "uint16": ElementType(7, "DT_UINT16", "uint16_t"),
    "uint32": ElementType(8, "DT_UINT32", "uint32_t"),
    "int64": ElementType(9, "DT_INT64", "int64_t"),
    "uint64": ElementType(10, "DT_UINT64", "uint64_t"),
    "double": ElementType(11, "DT_DOUBLE", "double"),
    "bool": ElementType(12, "DT_BOOL", "bool"),
    "bfloat16": ElementType(27, "DT_BF16", "bfloat16_t"),
}


@dataclass(frozen=True)
class Parameter:
    name: str
    # One for each build of the kernel, in the same order for every parameter.
    dtypes: tuple[str, ...]


@dataclass(frozen=True)
class Kernel:
    name: str
    source: Path
    entry: str
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    keys: tuple[int, ...]

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return self.inputs + self.outputs

    def types_for(self, codes: Sequence[int | None]) -> tuple[ElementType, ...]:
        """Those of the first build that takes tensors of these dtypes. None is an absent one."""
        for build in zip(*(parameter.dtypes for parameter in self.parameters), strict=True):
            if not set(build) <= ELEMENT_TYPES.keys():
                continue
            types = tuple(ELEMENT_TYPES[dtype] for dtype in build)
            if all(code in (None, type.code) for code, type in zip(codes, types, strict=True)):
                return types
        constants = {type.code: type.constant for type in ELEMENT_TYPES.values()}
        given = [constants.get(code, str(code)) for code in codes if code is not None]
        raise UnsupportedDtype(", ".join(given))


class Package:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._tbe = folder / "op_impl" / "ai_core" / "tbe"
        self.tiling_library = self._tbe / "op_tiling" / "liboptiling.so"
        self._kernels: dict[str, Kernel] = {}

    @cached_property
    def label(self) -> str:
        """The Python package that ships it, with its version. Failing that, the vendor's name."""
        around = [folder for folder in self.folder.parents if (folder / "__init__.py").is_file()]
        if not around:
            return f"vendor {self.folder.name}"
        name = around[-1].name
        try:
            return f"{name} {metadata.version(name)}"
        except metadata.PackageNotFoundError:
            return name

    def kernel(self, name: str) -> Kernel:
        if name not in self._kernels:
            self._kernels[name] = self._read_kernel(name)
        return self._kernels[name]

    @cached_property
    def _descriptions(self) -> dict[str, Any]:
        files = sorted((self._tbe / "config" / _SOC).glob("*.json"))
        return {name: op for file in files for name, op in json.loads(file.read_bytes()).items()}

    def _read_kernel(self, name: str) -> Kernel:
        description = self._descriptions.get(name)
        if description is None:
            raise NotEmulated(f"no build for {_SOC} in {self.label}")
        stem = description["opFile"]["value"]
        source = next(self._tbe.glob(f"*_impl/**/{stem}.cpp"), None)
        if source is None:
            raise NotEmulated(f"no source, as {self.label} does not ship {stem}.cpp")
        builds = [file.read_text() for file in (self._tbe / "kernel" / _SOC / stem).glob("*.json")]
        if any(map(_WITH_CUBE_CORES.search, builds)):
            raise NotEmulated("cube cores")
        return Kernel(
            name,
            source,
            entry=description.get("opInterface", description["opFile"])["value"],
            inputs=tuple(_parameters(description, "input")),
            outputs=tuple(_parameters(description, "output")),
            keys=tuple(sorted({key for build in builds for key in _keys(json.loads(build))})),
        )


@cache
def package_of(library: str) -> Package:
    """`library` is its op_api/lib/libcust_opapi.so."""
    return Package(Path(library).absolute().parents[2])


def loading_problems() -> Iterator[str]:
    """Why aclnn libraries do not load. A package's own error says only that an op is missing."""
    for folder in filter(None, os.environ.get("ASCEND_CUSTOM_OPP_PATH", "").split(os.pathsep)):
        library = Path(folder, "op_api", "lib", "libcust_opapi.so")
        try:
            if library.is_file():
                ctypes.CDLL(str(library))
        except OSError as error:
            cause = str(error).removeprefix(f"{library}: ")
            yield f"the aclnn library of {Package(Path(folder)).label} does not load: {cause}"


def _parameters(description: dict[str, Any], role: str) -> Iterator[Parameter]:
    for key in takewhile(description.__contains__, (f"{role}{index}" for index in count())):
        if "initValue" in description[key]:
            raise NotEmulated("an output that CANN fills in advance")
        yield Parameter(description[key]["name"], tuple(description[key]["dtype"].split(",")))


def _keys(build: dict[str, Any]) -> Iterator[int]:
    """A build has one function for each tiling key, with the key at the end of its name."""
    for function in build.get("kernelList", []):
        yield int(function.get("tilingKey", function.get("kernelName", "").rpartition("_")[2]))
