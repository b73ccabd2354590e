"""Runs a package's own tiling functions, which share a call's work out among the cores."""

import ctypes
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from gradfuzz.emulator.errors import NotEmulated, Refused
from gradfuzz.emulator.packages.stand_ins import load_against_stand_ins, stand_ins
from gradfuzz.emulator.packages.tiling_context import TensorFacts, TilingContext
from gradfuzz.emulator.packages.tiling_struct import Field, TilingStruct

_REFUSED, _LACKING = 1, 2
_ARRAY, _STRUCT = b"1", b"2"
# For a struct that the kernel declares itself, whose size the host cannot know.
_SPARE_DATA_BYTES = 16 * 1024
# CANN's logging macros put the source position, the thread and the op in brackets.
_LOG_PREFIX = re.compile(r"\[[^\]]*\]")


class _Registration(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("function", ctypes.c_void_p), ("make", ctypes.c_void_p))


class _FieldInfo(ctypes.Structure):
    _fields_ = (
        ("c_type", ctypes.c_char_p),
        ("name", ctypes.c_char_p),
        ("length", ctypes.c_size_t),
        ("struct_name", ctypes.c_char_p),
        ("struct_size", ctypes.c_size_t),
        ("kind", ctypes.c_char_p),
    )


class _TilingDef(ctypes.Structure):
    _fields_ = (
        ("fields_and_buffer", ctypes.c_void_p * 4),
        ("size", ctypes.c_size_t),
        ("class_name", ctypes.c_char_p),
    )


@dataclass(frozen=True)
class Tiling:
    key: int
    blocks: int
    workspace_bytes: int
    data: bytes
    # None where the kernel's own source declares it.
    struct: TilingStruct | None


class TilingLibrary:
    def __init__(self, path: Path) -> None:
        earlier = len(list(_registrations()))
        load_against_stand_ins(path)
        own = list(_registrations())[earlier:]
        self._functions = {each.name.decode(): each.function for each in own if each.function}
        self._makers = {each.name.decode(): each.make for each in own if each.make}
        self._structs: dict[str, TilingStruct] = {}

    def structs_of(self, op: str) -> list[TilingStruct]:
        """The op's struct, and any that it has for one tiling key alone."""
        names = [name for name in self._makers if re.fullmatch(rf"{op}(_\d+)?", name)]
        return [self._struct(name) for name in names]

    def tile(
        self,
        op: str,
        inputs: Sequence[TensorFacts],
        outputs: Sequence[TensorFacts],
        attributes: Sequence[bytes],
        *,
        deterministic: bool,
    ) -> Tiling:
        if op not in self._functions:
            raise NotEmulated("a tiling function that no OpDef registers")
        largest = max((struct.layout.itemsize for struct in self.structs_of(op)), default=0)
        context = TilingContext(
            op,
            inputs,
            outputs,
            attributes,
            data_capacity=largest + _SPARE_DATA_BYTES,
            deterministic=deterministic,
        )
        _call(self._functions[op], context, op)
        names = [name for name in (f"{op}_{context.key}", op) if name in self._makers]
        struct = self._struct(names[0]) if names else None
        return Tiling(context.key, context.blocks, context.workspace_bytes, context.data, struct)

    def _struct(self, registered_as: str) -> TilingStruct:
        if registered_as not in self._makers:
            raise NotEmulated(f"the tiling struct {registered_as.removesuffix('OpApi')}")
        if registered_as not in self._structs:
            make = ctypes.c_void_p(self._makers[registered_as])
            instance = _function("gradfuzz_instance", _TilingDef)(make)
            fields = map(self._field, _items(_function("gradfuzz_field", _FieldInfo), instance))
            struct = TilingStruct(instance.contents.class_name.decode(), tuple(fields))
            if struct.layout.itemsize != instance.contents.size:
                raise NotEmulated(f"the layout of {struct.name}")
            self._structs[registered_as] = struct
        return self._structs[registered_as]

    def _field(self, info: _FieldInfo) -> Field:
        name = info.name.decode()
        if info.kind == _STRUCT:
            return Field(name, self._struct(f"{info.struct_name.decode()}OpApi"))
        return Field(name, info.c_type.decode(), info.length if info.kind == _ARRAY else None)


@cache
def tiling_library(path: Path) -> TilingLibrary:
    return TilingLibrary(path)


def _call(function: int, context: TilingContext, op: str) -> None:
    words = ctypes.c_char_p()
    addresses = ctypes.c_void_p(function), ctypes.c_void_p(context.address)
    outcome = stand_ins().gradfuzz_tile(*addresses, ctypes.byref(words))
    text = (words.value or b"").decode(errors="replace")
    if outcome == _LACKING:
        raise NotEmulated(f"a tiling function that needs {text}")
    if outcome == _REFUSED:
        reason = " ".join(_LOG_PREFIX.sub("", text).split()) or "it logs no reason"
        raise Refused(f"the tiling function of {op} fails: {reason}")


def _registrations() -> Iterator[_Registration]:
    """Those of every library that has been loaded."""
    return _items(_function("gradfuzz_registration", _Registration))


def _function(name: str, points_to: type[ctypes.Structure]) -> Any:
    function = stand_ins()[name]
    function.restype = ctypes.POINTER(points_to)
    return function


def _items(item_at: Any, *arguments: Any) -> Iterator[Any]:
    pointers = (item_at(*arguments, ctypes.c_size_t(index)) for index in count())
    return (pointer.contents for pointer in takewhile(bool, pointers))
