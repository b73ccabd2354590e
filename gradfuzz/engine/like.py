"""Samples of cases that were not drawn: a model's own calls, and stored cases."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property

from gradfuzz.engine.drawing import Drawer, Origin
from gradfuzz.engine.sample import Sample
from gradfuzz.engine.sampler import Sampler
from gradfuzz.model.case import UPSTREAM, Case, Operand
from gradfuzz.model.recipes import Recipe
from gradfuzz.recording.describing import admits, call_like, style_like
from gradfuzz.recording.resizing import resized
from gradfuzz.strategies.calls import Call
from gradfuzz.strategies.shapes import Shape, Wanted
from gradfuzz.strategies.specs import TensorSpec
from gradfuzz.strategies.styles import OperandStyle, Style

_DRAWS_TO_TAKE_A_SHAPE = 8


@dataclass(frozen=True)
class _Source:
    """A case, and the call and style that stand for it."""

    case: Case
    call: Call
    style: Style


@dataclass(frozen=True, kw_only=True)
class GivenSample(Sample):
    """A style says less than a case does, so what was not varied comes from the case itself."""

    source: _Source

    @cached_property
    def case(self) -> Case:
        source = self.source
        if self.call is source.call and self.style == source.style:
            case = source.case.plain
        else:
            unused = [name for name in self.call.upstreams if name not in self.style.operands]
            case = self._restored(self.call.case(self.style.changing(unused, omitted=True)))
        extras = {k: drawn(case) if callable(drawn) else drawn for k, drawn in self.extras.items()}
        return replace(case, property_name=self.property_name, extras=extras)

    def _restored(self, case: Case) -> Case:
        originals = {operand.name: operand for operand in self.source.case.operands}
        operands: dict[str, Operand] = {}
        for operand in case.operands:
            name = operand.name
            if operand.same_as:
                operand = replace(operands[operand.same_as], name=name, same_as=operand.same_as)
            elif name in originals:
                spec = self.call.specs.get(name) or TensorSpec(operand.shape)
                styles = self.style.of(name), self.source.style.of(name)
                operand = _with_own_values(operand, originals[name], spec, *styles)
                operand = _with_own_strides(operand, originals[name], *styles)
            operands[name] = operand
        return replace(case, operands=tuple(operands.values()))


def _with_own_values(
    operand: Operand, original: Operand, spec: TensorSpec, now: OperandStyle, then: OperandStyle
) -> Operand:
    if not isinstance(operand.values, Recipe):
        return replace(operand, values=operand.values[: operand.elements])
    recipe = original.values
    unchanged = replace(now.values, seed=then.values.seed) == then.values
    if not (isinstance(recipe, Recipe) and unchanged) or recipe.pooling or spec.pooling:
        return operand
    reseeded = replace(recipe, seed=now.values.seed)
    return replace(operand, values=reseeded) if admits(spec, recipe) else operand


def _with_own_strides(
    operand: Operand, original: Operand, now: OperandStyle, then: OperandStyle
) -> Operand:
    unchanged = (now.strides, now.stride_seed) == (then.strides, then.stride_seed)
    same_rank = len(operand.shape) == len(original.shape)
    # Which axes may be expanded depends on the op's constraint, which the call has seen to.
    allowed = set(original.expanded_axes) <= set(operand.expanded_axes) or operand.name.startswith(
        UPSTREAM
    )
    if operand.strides and unchanged and same_rank and allowed:
        return replace(operand, strides=original.strides)
    return operand


def sample_of(sampler: Sampler, case: Case) -> Sample:
    """A sample whose case is `case`, which the sampler's op must take. Nothing is computed."""
    source = _Source(case, call_like(sampler.drawer.op, case), style_like(case))
    return GivenSample(
        source.call, source.style, Origin(0), case.property_name, dict(case.extras), source=source
    )


def at_shape(drawer: Drawer, call: Call, shape: Shape) -> Call | None:
    """None if the op's strategy has no such shape: a kernel may have limits that the CPU lacks."""
    origins = (Origin(seed, Wanted(shape=shape)) for seed in range(_DRAWS_TO_TAKE_A_SHAPE))
    return resized(call, shape) if any(map(drawer.draw, origins)) else None


def sampler_for_shrinking(sampler: Sampler, sample: Sample) -> Sampler:
    """One that keeps a model's own options as the shapes shrink. No strategy would draw those."""
    if not isinstance(sample, GivenSample):
        return sampler
    resizing = copy.copy(sampler)
    resizing.drawer = _ResizingDrawer(sampler.drawer.op, sampler.support)
    return resizing


class _ResizingDrawer(Drawer):
    def redraw(self, call: Call, origin: Origin, shape: Shape) -> list[tuple[Call, Origin]]:
        alike = at_shape(self, call, shape)
        return [(alike, origin)] if alike else super().redraw(call, origin, shape)
