"""How Hypothesis prints a case: as the code that builds it, less the fields at their defaults."""

import math
from dataclasses import MISSING, fields
from typing import Any


class PrintsBriefly:
    """For dataclasses."""

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        given = {}
        for field in fields(self):  # type: ignore[arg-type]
            default = field.default if field.default_factory is MISSING else field.default_factory()
            if getattr(self, field.name) != default:
                given[field.name] = getattr(self, field.name)
        with printer.group(4, f"{type(self).__name__}(", ")"):
            for index, (name, value) in enumerate(given.items()):
                if index:
                    printer.text(",")
                    printer.breakable()
                printer.text(f"{name}=")
                printer.pretty(_pasteable(value))


class _NonFinite(float):
    """Python prints these as `inf` and `nan`, which are no names in a user's test."""

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(f'float("{self}")')


def _pasteable(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_pasteable, value))
    if isinstance(value, dict):
        return {key: _pasteable(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return _NonFinite(value)
    return value
