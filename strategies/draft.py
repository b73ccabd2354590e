"""A draft: a case that can be edited."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from gradfuzz.model.case import GRADIENTS, Case, Operand
from gradfuzz.model.device_settings import BASELINE, DeviceSettings
from gradfuzz.model.op import Op
from gradfuzz.model.recipes import Recipe
from gradfuzz.strategies.calls import Call
from gradfuzz.strategies.drawing import Origin, declared_specs
from gradfuzz.strategies.filling import admits, finite_range, listed_values
from gradfuzz.strategies.resizing import Specs, call_of
from gradfuzz.strategies.specs import TensorSpec
from gradfuzz.strategies.styles import OperandStyle, Style, ValueStyle


@dataclass(frozen=True)
class Draft:
    """The call has the shapes and options. The style has the rest, and fits any shape."""

    call: Call
    style: Style
    # None for a call that the op's strategy did not draw.
    origin: Origin | None = None
    property_name: str = GRADIENTS
    # What the property drew. A function stands for its value at the case, so it follows each edit.
    extras: dict[str, Any] = field(default_factory=dict)
    # The case that the draft was made of, until its call or its style is edited.
    unedited: Case | None = None
    settings: DeviceSettings = BASELINE
    # The modules that made the call which it began as. Unlike a case's, these outlast an edit.
    made_in: tuple[str, ...] = field(default=(), compare=False)

    @classmethod
    def of(cls, op: Op, case: Case) -> "Draft":
        """The draft of a stored or recorded case, which `op` must take. Nothing is computed."""
        call = _call_like(op, case)
        draft = cls(call, _style_like(case), unedited=case.plain, settings=case.settings)
        return replace(draft, made_in=case.made_in).under(case.property_name, dict(case.extras))

    @cached_property
    def case(self) -> Case:
        """Raises `InvalidCallError` if the op's reference refuses the call."""
        plain = self.unedited or self.call.case(self.style)
        if self.property_name == GRADIENTS:
            return plain.with_settings(self.settings)
        # The other calls that are made from it have no settings of their own.
        plain = plain.with_settings(BASELINE)
        extras = {
            name: extra(plain) if callable(extra) else extra for name, extra in self.extras.items()
        }
        case = replace(plain, property_name=self.property_name, extras=extras)
        return case.with_settings(self.settings)

    @property
    def names(self) -> list[str]:
        return [operand.name for operand in self.case.operands]

    @property
    def plain(self) -> "Draft":
        return self.under(GRADIENTS, {})

    def under(self, property_name: str, extras: dict[str, Any]) -> "Draft":
        return replace(self, property_name=property_name, extras=extras)

    def with_settings(self, settings: DeviceSettings) -> "Draft":
        if settings == self.settings:
            return self
        # The plain call is passed on, so that it is not built a second time.
        return replace(self, settings=settings, unedited=self.case.plain)

    def with_call(self, call: Call, origin: Origin | None = None) -> "Draft":
        return replace(self, call=call, origin=origin, unedited=None)

    def with_style(self, style: Style) -> "Draft":
        if style == self.style:
            return self
        return replace(self, style=style, unedited=None)

    def changing(self, names: Iterable[str] | None = None, **changes: Any) -> "Draft":
        """With fields of `OperandStyle` changed in the named operands, by default in all."""
        if names is None:
            names = self.names
        return self.with_style(self.style.changing(names, **changes))

    def in_dtype(self, dtype: str) -> "Draft":
        unmixed = self.changing(dtype=None)
        return self.with_style(Style(dtype, unmixed.style.operands))


def _call_like(op: Op, case: Case) -> Call:
    specs = {operand.name: _spec(op, operand) for operand in case.inputs}
    if not op.is_declared:
        for operand in case.inputs:
            if not isinstance(operand.values, Recipe):
                specs[operand.name] = replace(specs[operand.name], example=operand.values)
    if op.kernel == "ctc_loss":
        specs |= _padded_if_ragged(specs)
    return call_of(op, specs, case.options)


def _style_like(case: Case) -> Style:
    operands = {
        operand.name: OperandStyle(
            _value_style(operand, seed),
            dtype=operand.dtype if _is_mixed_in(operand, case) else None,
            format=operand.format,
            strides=operand.stride_kinds,
            exact_strides=operand.strides,
            requires_grad=operand.requires_grad,
            same_as=operand.same_as,
        )
        for seed, operand in enumerate(case.operands)
    }
    return Style(case.dtype, operands)


def _is_mixed_in(operand: Operand, case: Case) -> bool:
    return operand.is_float and operand.dtype != case.dtype and operand in case.inputs


def _spec(op: Op, operand: Operand) -> TensorSpec:
    low, high = finite_range(operand.values)
    if not operand.is_float:
        limits = math.floor(low), math.floor(high)
        return TensorSpec(operand.shape, operand.dtype, *limits, finite=True, differentiable=False)
    declared = declared_specs(op, operand.name, is_float=True)
    fitting = (spec for spec in declared if admits(spec, operand.values))
    # Where no strategy vouches for more, the range that was seen is the known limit.
    is_finite = all(map(math.isfinite, listed_values(operand.values)))
    spec = next(fitting, None) or TensorSpec(operand.shape, low=low, high=high, finite=is_finite)
    always_differentiable = bool(declared) and all(each.differentiable for each in declared)
    return replace(
        spec,
        shape=operand.shape,
        dtype=operand.dtype if any(spec.dtype for spec in declared) else None,
        differentiable=operand.requires_grad or always_differentiable,
        cutoff=None,
    )


def _padded_if_ragged(specs: Specs) -> Specs:
    """Joined targets need lengths that add up, which limits on each length cannot say."""
    targets, lengths = specs["targets"], specs["target_lengths"]
    if len(targets.shape) == 1 and lengths.low != lengths.high:
        return {"targets": replace(targets, shape=(*lengths.shape, int(lengths.high or 0)))}
    return {}


def _value_style(operand: Operand, seed: int) -> ValueStyle:
    """The operand's own values, and behind them the kind of values that an edit falls back on."""
    values = operand.values
    low, high = finite_range(values)
    middle = low / 2 + high / 2
    reach = high / 2 - low / 2
    if not isinstance(values, Recipe):
        return ValueStyle("uniform", seed, reach or abs(middle) / 2 or 0.5, middle, exact=values)
    if values.distribution in ("choice", "pooled"):
        return ValueStyle("uniform", values.seed, reach, middle, recipe=values)
    return ValueStyle(values.distribution, values.seed, values.scale, values.offset, recipe=values)
