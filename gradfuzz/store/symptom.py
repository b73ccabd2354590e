"""The one rule for whether two failures are the same finding.

It works on plain data, so that a search, several workers and merged reports all agree.
"""

import re
import sys
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, SerializerFunctionWrapHandler, field_serializer, field_validator

from gradfuzz.model.case import Case, is_output
from gradfuzz.model.failure import NUMERIC, Failure, Kind
from gradfuzz.store.needs import Extremes, Needs

# Needs that mark out a kernel's code path. The others may be accidents of the minimal case.
_FIRM = frozenset(
    {"dtypes", "mixed_dtypes", "label_dtypes", "formats", "strides", "same_tensor", "settings"}
)
# Shrinking one failure twice ends within this factor.
SAME_SIZE = 4
# What summary.json calls the property of an outline.
_STORED_KEY = "claim"
_MEMBER = re.compile(r"\[\d+\]")


class Symptom(BaseModel):
    """How a case fails and, once it has been examined, what the failure needs."""

    # The case without its values.
    outline: Case
    extremes: Extremes
    kind: Kind
    result: str
    # An error's words, without what changes from case to case.
    words: str = ""
    # The other results that go wrong with it.
    also: list[str] = []
    shrunk: bool = False
    # None until it has been examined.
    needs: Needs | None = None
    # The operands whose strides bring it on.
    strided: list[str] = []
    # Whether it goes away on small, plain values.
    particular_values: bool = False
    # Whether the wrong element is anywhere near its bound.
    close: bool = False
    # The one kernel that is to blame, such as "aten::threshold_backward", if that could be told.
    kernel: str | None = None

    @field_validator("outline", mode="before")
    @classmethod
    def _read_outline(cls, outline: Any) -> Any:
        if not isinstance(outline, dict):
            return outline
        return _renamed(outline, _STORED_KEY, "property_name")

    @field_serializer("outline", mode="wrap")
    def _write_outline(self, outline: Case, as_data: SerializerFunctionWrapHandler) -> Any:
        data = as_data(outline)
        # The finding names the modules.
        data.pop("made_in", None)
        return _renamed(data, "property_name", _STORED_KEY)

    @classmethod
    def of(cls, case: Case, failure: Failure, extremes: Extremes) -> "Symptom":
        operands = tuple(replace(operand, values=()) for operand in case.operands)
        extras: dict[str, Any] = {
            name: v for name, v in case.extras.items() if not isinstance(v, Case)
        }
        return cls.model_construct(
            outline=replace(case, operands=operands, extras=extras),
            # JSON has no infinity.
            extremes=Extremes(extremes.non_finite, min(extremes.magnitude, sys.float_info.max)),
            kind=failure.kind,
            result=failure.result,
            words=failure.signature[2],
            close=failure.is_close,
        )

    @property
    def is_near_miss(self) -> bool:
        """Lost precision, whose every instance has needs and a size of its own."""
        return self.particular_values and (self.close or self.kind == "imprecise")

    def looks_like(self, other: "Symptom") -> bool:
        """Whether `other` fails as this does, or more mildly, wherever it does so."""
        same_op = self.outline.op == other.outline.op
        same_property = self.outline.property_name == other.outline.property_name
        # A cast comes before the op, and fails alike for all of them.
        if self.result != "cast" and not (same_op and same_property):
            return False
        if self.kind in NUMERIC and other.kind in (self.kind, "imprecise"):
            return other.result in (self.result, *self.also)
        # The members of a list all take the same code.
        same_result = _MEMBER.sub("", self.result) == _MEMBER.sub("", other.result)
        return same_result and (self.kind, self.words) == (other.kind, other.words)

    def unmet_by(self, other: "Symptom") -> set[str]:
        return set((self.needs or Needs()).unmet(other.outline, lambda: other.extremes))

    def firmly_unmet_by(self, other: "Symptom") -> set[str]:
        unmet = self.unmet_by(other) & _FIRM
        # Which kinds of stride show a bug depends on the shape; whose strides do, does not.
        if any(o.strides for o in other.outline.operands if o.name in self.strided):
            unmet.discard("strides")
        return unmet

    def rules_out(self, other: "Symptom") -> bool:
        """Whether the experiments on this finding show that something else fails in `other`."""
        if self.firmly_unmet_by(other):
            return True
        cures = (self.needs or Needs()).except_options or {}
        options = other.outline.options
        switches = [name for name in cures if isinstance(options.get(name), bool | str)]
        return any(options[name] in cures[name] for name in switches)

    def is_same_finding(self, other: "Symptom") -> bool:
        if not (self.looks_like(other) or other.looks_like(self)):
            return False
        if self.result == "cast":
            return True
        return self._accounts_for(other) or other._accounts_for(self)

    def _accounts_for(self, other: "Symptom") -> bool:
        if self.needs is None:
            # Nothing can be said against it, unless the other has been examined.
            return other.needs is None
        firm = self.firmly_unmet_by(other)
        unmet = firm | (self.unmet_by(other) - _FIRM)
        if other.needs is None:
            return not unmet
        both = self, other
        particular = self.particular_values and other.particular_values
        if particular and self.needs.non_finite != other.needs.non_finite:
            return False
        one_lost_precision = any(s.is_near_miss and s.kind == "imprecise" for s in both)
        both_are_near_misses = self.is_near_miss and other.is_near_miss
        if one_lost_precision or both_are_near_misses:
            # Near misses differ in size, values and dtype, so only formats and strides part them.
            return not firm - {"dtypes"}
        small, large = sorted(max(s.outline.elements, 1) for s in both)
        both_are_shrunk = self.shrunk and other.shrunk
        if (particular or both_are_shrunk) and large > SAME_SIZE * small:
            return False
        # Two minimal cases of one finding fail in the same dtypes, formats and strides.
        if both_are_shrunk:
            unmet |= other.firmly_unmet_by(self)
        if self.particular_values:
            # Values that trip one 16-bit dtype need not trip the other.
            if all(s.outline.dtype != "float32" for s in both):
                unmet.discard("dtypes")
            unmet |= other.unmet_by(self) & {"non_finite", "min_magnitude"}
        return not unmet - {"min_elements"}

    @property
    def rank(self) -> tuple[bool, bool, bool, bool, int]:
        """Of several symptoms of one finding, the lowest makes the best report."""
        is_mild = self.kind == "imprecise"
        is_unexamined = self.needs is None
        return (
            is_mild,
            not self.shrunk,
            is_unexamined,
            not is_output(self.result),
            self.outline.elements,
        )


def _renamed(data: dict[str, Any], old: str, new: str) -> dict[str, Any]:
    return {new if key == old else key: value for key, value in data.items()}
