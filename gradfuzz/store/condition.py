"""A condition on cases: what a finding needs, and where a known issue applies."""

from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from gradfuzz.model import formats as storage_formats
from gradfuzz.model.case import Case, Option
from gradfuzz.model.values import Arrays

FloatName = Literal["float32", "float16", "bfloat16"]
StrideKind = Literal["permuted", "stepped", "offset", "expanded"]


class Condition(BaseModel):
    """Every key that is set must hold. docs/files.md describes each."""

    model_config = ConfigDict(extra="forbid")

    dtypes: list[FloatName] | None = None
    mixed_dtypes: bool | None = None
    formats: list[Literal[0, 3, 4, 29]] | None = None
    strides: list[StrideKind] | None = None
    # Whose formats, strides and ranks count; by default anyone's.
    operands: list[str] | None = None
    ranks: list[int] | None = None
    options: dict[str, list[Option]] | None = None
    except_options: dict[str, list[Option]] | None = None
    given: list[str] | None = None
    requires_grad: list[str] | None = None
    empty: bool | None = None
    broadcast: bool | None = None
    min_elements: int | None = None
    non_finite: bool | None = None
    min_magnitude: float | None = None

    def matches(self, case: Case, arrays: Callable[[Case], Arrays]) -> bool:
        return next(self.unmet(case, arrays), None) is None

    def widened(self, case: Case, arrays: Callable[[Case], Arrays]) -> "Condition":
        """The least change after which `case` matches."""
        traits: dict[str, list[Any]] = {
            "dtypes": [case.dtype],
            "formats": sorted(case.private_formats) or [0],
            "strides": [kind for operand in case.operands for kind in operand.stride_kinds],
        }
        update: dict[str, Any] = {
            key: sorted({*getattr(self, key), *traits[key]}) if traits.get(key) else None
            for key in self.unmet(case, arrays)
        }
        return self.model_copy(update=update)

    def unmet(self, case: Case, arrays: Callable[[Case], Arrays]) -> Iterator[str]:
        """The keys that do not hold, those that look at values last."""
        dtypes = {operand.dtype for operand in case.inputs if operand.is_float}
        chosen = [o for o in case.operands if self.operands is None or o.name in self.operands]
        formats = {o.format for o in chosen} & set(storage_formats.PRIVATE) or {0}
        strides = {kind for operand in chosen for kind in operand.stride_kinds}
        shapes = {operand.shape for operand in case.inputs[:2] if operand.is_float}
        tests: dict[str, Callable[[], bool]] = {
            "dtypes": lambda: not dtypes.isdisjoint(self.dtypes or ()),
            "mixed_dtypes": lambda: (len(dtypes) > 1) == self.mixed_dtypes,
            "formats": lambda: not formats.isdisjoint(self.formats or ()),
            "strides": lambda: not strides.isdisjoint(self.strides or ()),
            "ranks": lambda: max((len(o.shape) for o in chosen), default=0) in (self.ranks or ()),
            "options": lambda: all(_options_among(case, self.options)),
            "except_options": lambda: not any(_options_among(case, self.except_options)),
            "given": lambda: {o.name for o in case.inputs} >= set(self.given or ()),
            "requires_grad": lambda: (
                {o.name for o in case.inputs if o.requires_grad} >= set(self.requires_grad or ())
            ),
            "empty": lambda: case.has_empty == self.empty,
            "broadcast": lambda: (len(shapes) > 1) == self.broadcast,
            "min_elements": lambda: case.elements >= (self.min_elements or 0),
            "non_finite": lambda: has_non_finite(arrays(case)) == self.non_finite,
            "min_magnitude": lambda: largest_magnitude(arrays(case)) >= (self.min_magnitude or 0),
        }
        return (key for key, test in tests.items() if getattr(self, key) is not None and not test())


def _options_among(case: Case, table: dict[str, list[Option]] | None) -> Iterator[bool]:
    return (case.options.get(name) in values for name, values in (table or {}).items())


def has_non_finite(arrays: Arrays) -> bool:
    return not all(np.isfinite(array).all() for array in arrays.values())


def largest_magnitude(arrays: Arrays) -> float:
    floats = [array for array in arrays.values() if array.dtype.kind == "f"]
    return max(float(np.fmax.reduce(np.abs(array), None, initial=0)) for array in floats)
