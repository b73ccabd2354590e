"""How a drawn call is run: dtypes, formats, strides and values, apart from any shape.

A style fits any shape, so it stays put while a call shrinks. `layouts` and `values` draw its parts.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from gradfuzz.model import formats
from gradfuzz.model.case import Case, Operand, Strides
from gradfuzz.model.dtypes import FLOATS, parse_dtype
from gradfuzz.model.recipes import Distribution, Recipe
from gradfuzz.strategies.specs import as_shape

STRIDE_KINDS = ("permuted", "stepped", "offset", "expanded")


@dataclass(frozen=True)
class ValueStyle:
    distribution: Distribution = "whole"
    seed: int = 0
    # These are cut down to what the operand's dtype and limits allow.
    scale: float = 2.0
    offset: float = 0.0
    # Kinds of special value, scattered at `rate` and put in `placed` single positions, or in runs.
    specials: tuple[str, ...] = ()
    rate: float = 0.0
    placed: int = 0
    # Values to repeat in place of all the above, if the operand admits them.
    exact: tuple[float, ...] = ()
    # A recipe to follow in place of the kinds above, with this style's seed, if it is admitted.
    recipe: Recipe | None = None


@dataclass(frozen=True)
class OperandStyle:
    values: ValueStyle = field(default_factory=ValueStyle)
    # None follows the case's dtype.
    dtype: str | None = None
    format: int = formats.NO_CAST
    strides: tuple[str, ...] = ()
    # Picks the axes and steps of `strides`.
    stride_seed: int = 0
    # A given case's own strides, which stay for as long as they fit the two fields above.
    exact_strides: Strides | None = None
    requires_grad: bool = True
    # An earlier input to pass in this one's place, where the call allows it.
    same_as: str | None = None
    # For the upstream gradient of one of several outputs: that output is left unused.
    omitted: bool = False


@dataclass(frozen=True)
class Style:
    dtype: str
    operands: dict[str, OperandStyle]

    def of(self, name: str) -> OperandStyle:
        return self.operands.get(name) or OperandStyle(ValueStyle(seed=len(name)))

    def changing(self, names: Iterable[str], **changes: Any) -> "Style":
        changed = {name: replace(self.of(name), **changes) for name in names}
        return Style(self.dtype, self.operands | changed)


@dataclass(frozen=True)
class Support:
    """What may be generated: what the op and the target both take, and the user asked for."""

    dtypes: tuple[str, ...]
    # The private ones.
    formats: tuple[int, ...]
    # Whether there are format labels at all, which only Ascend has.
    labelled: bool
    strided: bool
    mixed_dtypes: bool
    non_finite: bool
    # Whether a case may be all in base formats.
    base: bool = True
    # The shapes of the op's first tensor, if they are fixed.
    shapes: tuple[tuple[int, ...], ...] = ()

    @property
    def is_empty(self) -> bool:
        return not self.dtypes or not (self.base or self.formats)

    def narrowed(
        self,
        dtypes: Iterable[object] | None = None,
        storage_formats: Iterable[object] | None = None,
        shapes: Iterable[Iterable[int]] | None = None,
    ) -> "Support":
        """Only those dtypes, formats and shapes, in any spelling. None leaves one as it is."""
        support = replace(self, shapes=tuple(dict.fromkeys(map(as_shape, shapes or ()))))
        if dtypes is not None:
            names = {parse_dtype(dtype, FLOATS) for dtype in dtypes}
            support = replace(support, dtypes=tuple(d for d in self.dtypes if d in names))
        if storage_formats is not None:
            asked = {formats.canonical(formats.parse_format(each)) for each in storage_formats}
            private = tuple(format for format in self.formats if format in asked)
            support = replace(support, formats=private, base=self.base and formats.BASE in asked)
        return support

    def allows(self, case: Case) -> bool:
        """Whether the case's dtype and formats are among these. Shapes may differ, to shrink."""
        if not case.private_formats <= set(self.formats):
            return False
        if not self.base and not all(map(self._is_tiled_if_it_can_be, case.operands)):
            return False
        has_format = self.base or case.inputs[0].format in self.formats
        return has_format and any(operand.dtype in self.dtypes for operand in case.inputs)

    def _is_tiled_if_it_can_be(self, operand: Operand) -> bool:
        can_be = all(formats.can_hold(format, operand.shape) for format in self.formats)
        return operand.format in self.formats or not can_be
