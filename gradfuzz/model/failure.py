"""One thing that went wrong in one case."""

import re
from dataclasses import dataclass, field
from typing import Literal

from gradfuzz.model.dtypes import Array

Kind = Literal[
    "wrong-value",
    "imprecise",
    "wrong-shape",
    "wrong-dtype",
    "missing-gradient",
    "mutated-input",
    "error",
    "crash",
    "hang",
    "leak",
    "biased",
    "accepts-invalid",
    # Any other way in which a property does not hold.
    "violation",
]
NUMERIC: tuple[Kind, ...] = ("wrong-value", "imprecise")
FATAL: tuple[Kind, ...] = ("crash", "hang")
# A fault that fires one time in three escapes this many tries once in 3,000.
FLAKY_TRIES = 20
# Within this many bounds, a wrong element looks like lost precision.
_CLOSE = 100


@dataclass(frozen=True)
class WrongElement:
    index: tuple[int, ...]
    observed: float
    # (value, bound) for each acceptable answer; more than one at a doubtful kink.
    expected: tuple[tuple[float, float], ...]


@dataclass(frozen=True)
class CannStandard:
    """What CANN's precision standard says of a whole result."""

    version: str
    # The share of elements that are within its tolerance.
    matched: float
    passes: bool
    # The largest absolute error. None where Inf or NaN stands in place of another value.
    max_error: float | None = None


@dataclass(frozen=True)
class Failure:
    kind: Kind
    # "output", "<input>.grad", a modified input's name, or the stage that raised.
    result: str
    message: str
    # The worst few elements, and a mask of them all.
    elements: tuple[WrongElement, ...] = ()
    wrong: Array | None = field(default=None, compare=False)
    # Whether the mask is of the few values that stand for a giant result, and so no map of it.
    is_sampled: bool = False
    # How far the worst element lies beyond its bound, as a share of its right value.
    off_by: float = field(default=0.0, compare=False)
    # Of a numeric failure, for the report alone.
    cann_standard: CannStandard | None = field(default=None, compare=False)

    @property
    def is_close(self) -> bool:
        return any(
            abs(element.observed - value) < _CLOSE * bound
            for element in self.elements[:1]
            for value, bound in element.expected
        )

    def is_no_worse_than(self, other: "Failure") -> bool:
        """Whether it is of the same kind, or a near miss where the other is a wrong value."""
        return self.kind == other.kind or (self.kind == "imprecise" and other.kind == "wrong-value")

    @property
    def signature(self) -> tuple[str, str, str]:
        """What stays the same while a case shrinks."""
        return self.kind, self.result, self.words

    @property
    def words(self) -> str:
        """Those of an error or a violation, without what changes from case to case."""
        text = self.message if self.kind in ("error", "violation") else ""
        if self.kind == "violation":
            # What follows a colon is evidence, which varies from case to case.
            text = text.partition(":")[0]
        # The C++ function that made the launch, which older findings do not name.
        text = re.sub(r"(?<=: )\S+: (?=(?:OPS|NPU) function error)", "", text)
        # Sizes, dtypes and addresses vary from case to case; CANN's six-digit codes do not.
        text = re.sub(r"\[[^\]]*\]|\([^)]*\)|0x[0-9a-f]+|-?(?<!\d)(?!\d{6}\b)\d+", "", text)
        text = re.sub(r"(?i)\b(dt_)?(b?float|half|double)\b", "", text)
        return " ".join(re.findall(r"\w+", text))[:160]
