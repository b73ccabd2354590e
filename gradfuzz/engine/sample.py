"""A case together with where it came from, which is what lets it be varied."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gradfuzz.case import Case
from gradfuzz.engine.drawing import Origin
from gradfuzz.strategies.calls import Call
from gradfuzz.strategies.styles import Style


@dataclass(frozen=True)
class Sample:
    call: Call
    style: Style
    # What Hypothesis drew the call, or the call that it was shrunk from, with.
    origin: Origin

    @cached_property
    def case(self) -> Case:
        return self.call.case(self.style)

    @property
    def names(self) -> list[str]:
        return [operand.name for operand in self.case.operands]

    def styled(self, style: Style) -> "Sample":
        return Sample(self.call, style, self.origin)

    def changing(self, names: list[str] | None = None, **changes: Any) -> "Sample":
        """With the style of the named operands, by default all, changed."""
        return self.styled(self.style.changing(self.names if names is None else names, **changes))

    def in_dtype(self, dtype: str) -> "Sample":
        return self.styled(Style(dtype, self.changing(dtype=None).style.operands))
