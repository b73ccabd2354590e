"""A kernel's tiling struct. Packages do not ship it, so it is rebuilt from the host's fields."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gradfuzz.emulator.errors import NotEmulated
from gradfuzz.emulator.packages.launches import TilingData

_SCALARS = {
    "bool": "bool",
    "char": "int8",
    "int": "int32",
    "size_t": "uint64",
    "half": "float16",
    "float": "float32",
    "double": "float64",
    **{f"{u}int{bits}_t": f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True)
class Field:
    # Empty for padding.
    name: str
    type: "str | TilingStruct"
    # None unless it is an array.
    length: int | None = None

    @property
    def layout(self) -> np.dtype[Any]:
        if isinstance(self.type, TilingStruct):
            return self.type.layout
        if self.type not in _SCALARS:
            raise NotEmulated(f"a tiling field of type {self.type}")
        element = np.dtype(_SCALARS[self.type])
        return element if self.length is None else np.dtype((element, (self.length,)))


@dataclass(frozen=True)
class TilingStruct:
    name: str
    fields: tuple[Field, ...]

    @cached_property
    def layout(self) -> np.dtype[Any]:
        """The host has put in all the padding that there is."""
        return np.dtype([(name, field.layout) for name, field in self._named_fields])

    def declarations(self) -> dict[str, str]:
        """In C++, by name, with each nested struct before the one that holds it."""
        declarations, members = {}, ""
        for name, field in self._named_fields:
            type = field.type
            if isinstance(type, TilingStruct):
                declarations.update(type.declarations())
                type = type.name
            brackets = "" if field.length is None else f"[{field.length}]"
            members += f"    {type} {name}{brackets};\n"
        return {**declarations, self.name: f"struct {self.name} {{\n{members}}};\n"}

    def read(self, data: bytes) -> TilingData:
        return self._values(np.frombuffer(data, self.layout, count=1)[0]) if self.fields else {}

    def _values(self, record: Any) -> TilingData:
        values: TilingData = {}
        for field in self.fields:
            if isinstance(field.type, TilingStruct):
                inner = field.type._values(record[field.name])
                values.update({f"{field.name}.{name}": value for name, value in inner.items()})
            elif field.name:
                values[field.name] = record[field.name].tolist()
        return values

    @property
    def _named_fields(self) -> list[tuple[str, Field]]:
        return [(field.name or f"padding_{at}", field) for at, field in enumerate(self.fields)]
