"""How Hypothesis prints a case: as the code that builds it, less the fields at their defaults."""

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
                printer.pretty(value)
