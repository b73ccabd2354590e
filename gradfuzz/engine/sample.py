"""A case together with where it came from, which is what lets it be varied."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from gradfuzz.engine.drawing import Origin
from gradfuzz.model.case import GRADIENTS, Case
from gradfuzz.strategies.calls import Call
from gradfuzz.strategies.styles import Style


@dataclass(frozen=True)
class Sample:
    call: Call
    style: Style
    # What Hypothesis drew the call, or the call that it was shrunk from, with.
    origin: Origin
    # The property to check, and what else was drawn for it. A function stands for its value at the
    # case, so that it follows the case as that shrinks.
    property_name: str = GRADIENTS
    extras: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def case(self) -> Case:
        case = self.call.case(self.style)
        if self.property_name == GRADIENTS:
            return case
        extras = {k: drawn(case) if callable(drawn) else drawn for k, drawn in self.extras.items()}
        return replace(case, property_name=self.property_name, extras=extras)

    @property
    def names(self) -> list[str]:
        return [operand.name for operand in self.case.operands]

    def styled(self, style: Style) -> "Sample":
        return replace(self, style=style)

    def changing(self, names: list[str] | None = None, **changes: Any) -> "Sample":
        """With the style of the named operands, by default all, changed."""
        return self.styled(self.style.changing(self.names if names is None else names, **changes))

    def in_dtype(self, dtype: str) -> "Sample":
        return self.styled(Style(dtype, self.changing(dtype=None).style.operands))
