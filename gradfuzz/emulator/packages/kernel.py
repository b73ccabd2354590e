"""Compiles a kernel against include/, and runs it on all its blocks."""

import ctypes
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from gradfuzz.emulator.errors import NotEmulated
from gradfuzz.emulator.packages.compiler import library_of
from gradfuzz.emulator.packages.launches import Problem
from gradfuzz.emulator.packages.package import ELEMENT_TYPES, ElementType, Kernel
from gradfuzz.emulator.packages.tiling import Tiling
from gradfuzz.emulator.packages.tiling_struct import TilingStruct

INCLUDE = Path(__file__).with_name("include")
_OPTIONS = (
    "-O1",
    "-w",
    # Kernels read one buffer as several types.
    "-fno-strict-aliasing",
    # A vector core rounds after each instruction.
    "-ffp-contract=off",
    # Kernels of one process have classes of the same names.
    "-fvisibility=hidden",
    "-fno-gnu-unique",
    # What a kernel needs and include/ only declares is then named at once, not at its first use.
    "-Wl,--no-undefined",
    "-D__CCE_AICORE__=220",
    # It hides the <<<...>>> launches that sources keep beside their kernels.
    "-D__CCE_KT_TEST__",
    f"-I{INCLUDE}",
)
_UNIT = """\
// Under __CCE_KT_TEST__, kernels print through it without including it.
#include <iostream>

#include "launch.h"

// An entry may have the name of one of libm's functions, as hypot has.
#define {entry} gradfuzz_entry
{macros}
{structs}
#define REGISTER_TILING_DEFAULT(Struct) using GradfuzzTiling = Struct
#define GET_TILING_DATA(name, address) GET_TILING_DATA_WITH_STRUCT(GradfuzzTiling, name, address)
#define GET_TILING_DATA_WITH_STRUCT(Struct, name, address) \\
    Struct name;                                           \\
    __builtin_memcpy(&name, address, sizeof name)

#include "{source}"

extern "C" __attribute__((visibility("default"))) int gradfuzz_launch(
    const gradfuzz::Launch *launch, gradfuzz::Problem *problems, int capacity) {{
    return gradfuzz::launch(gradfuzz_entry, *launch, problems, capacity);
}}
"""
_MOST_PROBLEMS = 32
# The severities of include/runtime/interface.h, whose structs these classes mirror.
_WARNING, _FAULT, _GAP, _SUSPICION = range(4)


class Buffer(ctypes.Structure):
    _fields_ = (
        ("address", ctypes.c_void_p),
        ("bytes", ctypes.c_uint64),
        ("name", ctypes.c_char_p),
        ("is_output", ctypes.c_uint64),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        ("tensors", ctypes.POINTER(Buffer)),
        ("tensor_count", ctypes.c_uint64),
        ("workspace_bytes", ctypes.c_uint64),
        ("tiling", ctypes.c_char_p),
        ("tiling_bytes", ctypes.c_uint64),
        ("tiling_key", ctypes.c_uint64),
        ("blocks", ctypes.c_uint64),
    )


class _Problem(ctypes.Structure):
    _fields_ = (
        ("severity", ctypes.c_int32),
        ("core", ctypes.c_int32),
        ("line", ctypes.c_int32),
        ("kind", ctypes.c_char * 36),
        ("file", ctypes.c_char * 512),
        ("message", ctypes.c_char * 512),
    )


class Problems(NamedTuple):
    warnings: list[Problem]
    faults: list[Problem]
    # What the emulation could not run.
    gaps: list[Problem]
    # Doubtful bytes that reached an output, and have left poison there.
    suspicions: list[Problem]


def run(
    kernel: Kernel,
    types: tuple[ElementType, ...],
    structs: Sequence[TilingStruct],
    tiling: Tiling,
    buffers: Sequence[Buffer],
) -> Problems:
    function = _compiled(kernel, types, tuple(structs), tiling.struct)
    if isinstance(function, NotEmulated):
        raise NotEmulated(*function.args)
    launch = _Launch(
        (Buffer * len(buffers))(*buffers),
        len(buffers),
        tiling.workspace_bytes,
        tiling.data,
        len(tiling.data),
        tiling.key,
        tiling.blocks,
    )
    records = (_Problem * _MOST_PROBLEMS)()
    count = function(ctypes.byref(launch), records, len(records))
    problems = Problems([], [], [], [])
    by_severity = {
        _WARNING: problems.warnings,
        _FAULT: problems.faults,
        _GAP: problems.gaps,
        _SUSPICION: problems.suspicions,
    }
    for record in records[:count]:
        by_severity[record.severity].append(_problem(record))
    return problems


@cache
def _compiled(
    kernel: Kernel,
    types: tuple[ElementType, ...],
    structs: tuple[TilingStruct, ...],
    chosen: TilingStruct | None,
) -> Any:
    """The launching function, or why there is none: a failure takes as long to find again."""
    declarations = {name: text for each in structs for name, text in each.declarations().items()}
    alias = f"using GradfuzzTiling = {chosen.name};\n" if chosen else ""
    source = _UNIT.format(
        entry=kernel.entry,
        macros="".join(f"#define {name} {value}\n" for name, value in _macros(kernel, types)),
        structs="".join(declarations.values()) + alias,
        source=kernel.source,
    )
    # A package may keep headers that its kernels share in this folder.
    shared = [f"-I{folder}" for folder in kernel.source.parents[1].glob("**/common")]
    try:
        return ctypes.CDLL(str(library_of(source, [*_OPTIONS, *shared]))).gradfuzz_launch
    except NotEmulated as lack:
        return lack


def _macros(kernel: Kernel, types: tuple[ElementType, ...]) -> Iterator[tuple[str, object]]:
    """What CANN's compiler tells a kernel of its tensors' dtypes."""
    for type in ELEMENT_TYPES.values():
        yield type.constant, type.code
    inputs = [parameter.name.upper() for parameter in kernel.inputs]
    outputs = [parameter.name.upper() for parameter in kernel.outputs]
    names = inputs + [f"{name}_REF" if name in inputs else name for name in outputs]
    for name, type in zip(names, types, strict=True):
        yield f"DTYPE_{name}", type.c_type
        yield f"ORIG_DTYPE_{name}", type.constant


def _problem(record: _Problem) -> Problem:
    file = Path(record.file.decode(errors="replace")).name
    place = f"{file}:{record.line}" if file else "the kernel's start"
    message = record.message.decode(errors="replace")
    return Problem(record.kind.decode(), place, record.core, message)
