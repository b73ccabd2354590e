"""A case as the strategies would have drawn it, so that the engine can vary and shrink it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gradfuzz.model.calling import by_argument
from gradfuzz.model.case import Case, Operand, Option
from gradfuzz.model.domains import DEFAULT_IGNORE_INDEX, END_OF_LABELS, class_count
from gradfuzz.model.op import Op
from gradfuzz.model.pooling import UNPOOL_RANKS, pooling_for, pools_to
from gradfuzz.model.recipes import Recipe
from gradfuzz.recording.examples import declared_specs
from gradfuzz.strategies.calls import Call
from gradfuzz.strategies.specs import TensorSpec, holds
from gradfuzz.strategies.styles import OperandStyle, Style, ValueStyle

Specs = dict[str, TensorSpec]

# How many times its scale a recipe reaches from its offset.
_REACH = {"normal": 3}
_WITH_IGNORE_INDEX = ("nll_loss", "cross_entropy", "npu_cross_entropy")


def call_like(op: Op, case: Case) -> Call:
    specs = {operand.name: _spec(op, operand) for operand in case.inputs}
    if op.kernel == "ctc_loss":
        specs |= _padded_if_ragged(specs)
    return call_of(op, specs, case.options)


def call_of(op: Op, specs: Specs, options: Mapping[str, Option]) -> Call:
    """With labels, lengths and indices held to what the shapes allow."""
    arguments: dict[str, Any] = by_argument(specs | _valid_integers(op.kernel, specs, options))
    return Call(op, {**arguments, **options})


def style_like(case: Case) -> Style:
    operands = {
        operand.name: OperandStyle(
            _value_style(operand, turn),
            dtype=operand.dtype if _is_mixed_in(operand, case) else None,
            format=operand.format,
            strides=operand.stride_kinds,
            requires_grad=operand.requires_grad,
            same_as=operand.same_as,
        )
        for turn, operand in enumerate(case.operands)
    }
    return Style(case.dtype, operands)


def finite_range(values: Recipe | tuple[float, ...]) -> tuple[float, float]:
    """Limits that hold every finite value. Nothing is expanded."""
    listed = _listed(values)
    if isinstance(values, Recipe) and values.distribution not in ("choice", "pooled"):
        reach = abs(values.scale) * _REACH.get(values.distribution, 1)
        low = -math.inf if values.low is None else values.low
        high = math.inf if values.high is None else values.high
        listed += tuple(min(max(values.offset + side, low), high) for side in (-reach, reach))
    finite = [value for value in listed if math.isfinite(value)]
    return min(finite, default=0.0), max(finite, default=0.0)


def admits(spec: TensorSpec, values: Recipe | tuple[float, ...]) -> bool:
    if isinstance(values, Recipe) and values.distribution not in ("choice", "pooled"):
        bulk = replace(values, specials=(), placed=(), run=None)
        ends = finite_range(bulk) if spec.is_float else map(math.floor, finite_range(bulk))
        if spec.choices or not all(map(replace(spec, kinks=()).admits, ends)):
            return False
    return all(map(spec.admits, _listed(values)))


def _listed(values: Recipe | tuple[float, ...]) -> tuple[float, ...]:
    if not isinstance(values, Recipe):
        return values
    run = (values.run.value,) if values.run else ()
    return (*values.specials, *(value for _, value in values.placed), *run)


def _is_mixed_in(operand: Operand, case: Case) -> bool:
    return operand.is_float and operand.dtype != case.dtype and operand in case.inputs


def _spec(op: Op, operand: Operand) -> TensorSpec:
    low, high = finite_range(operand.values)
    if not operand.is_float:
        limits = math.floor(low), math.floor(high)
        return TensorSpec(operand.shape, operand.dtype, *limits, finite=True, differentiable=False)
    declared = declared_specs(op, operand.name, is_float=True)
    fitting = (spec for spec in declared if admits(spec, operand.values))
    # A model may go beyond what the strategy draws. Its own range is then the known limit.
    spec = next(fitting, None) or TensorSpec(operand.shape, low=low, high=high, finite=True)
    return replace(
        spec,
        shape=operand.shape,
        dtype=operand.dtype if any(spec.dtype for spec in declared) else None,
        differentiable=operand.requires_grad or all(spec.differentiable for spec in declared),
        cutoff=None,
    )


def _padded_if_ragged(specs: Specs) -> Specs:
    """Joined targets need lengths that add up, which limits on each length cannot say."""
    targets, lengths = specs["targets"], specs["target_lengths"]
    if len(targets.shape) == 1 and lengths.low != lengths.high:
        return {"targets": replace(targets, shape=(*lengths.shape, int(lengths.high or 0)))}
    return {}


def _valid_integers(kernel: str, specs: Specs, options: Mapping[str, Option]) -> Specs:
    if kernel == "ctc_loss":
        steps, *_, classes = specs["log_probs"].shape
        return {
            "targets": _labels(specs["targets"], classes),
            "input_lengths": _at_most(specs["input_lengths"], steps),
            "target_lengths": _at_most(specs["target_lengths"], specs["targets"].shape[-1]),
        }
    if rank := UNPOOL_RANKS.get(kernel):
        pooling = pooling_for(rank, specs["indices"].shape, options)
        indices = _labels(specs["indices"], math.prod(pooling.source))
        return {
            "indices": replace(
                indices, pooling=pooling if pools_to(pooling, indices.shape) else None
            )
        }
    if not kernel or "target" not in specs or specs["target"].is_float:
        return {}
    ignored = options.get("ignore_index", DEFAULT_IGNORE_INDEX)
    special = {"multilabel_margin_loss": END_OF_LABELS} | dict.fromkeys(_WITH_IGNORE_INDEX, ignored)
    return {
        "target": _labels(specs["target"], class_count(specs["input"].shape), special.get(kernel))
    }


def _labels(spec: TensorSpec, classes: int, special: Option = None) -> TensorSpec:
    dtype = spec.dtype if spec.dtype and holds(spec.dtype, classes - 1) else "int64"
    kinks = (special,) if isinstance(special, int) and holds(dtype, special) else ()
    return replace(spec, dtype=dtype, low=0, high=max(classes - 1, 0), kinks=kinks)


def _at_most(spec: TensorSpec, most: int) -> TensorSpec:
    return replace(spec, low=min(spec.low or 0, most), high=min(spec.high or 0, most), kinks=())


def _value_style(operand: Operand, turn: int) -> ValueStyle:
    """The kinds of special value only say what is there, for the engine to take away."""
    values, (low, high) = operand.values, finite_range(operand.values)
    middle, half = low / 2 + high / 2, high / 2 - low / 2
    if not isinstance(values, Recipe):
        return ValueStyle("uniform", turn, half or abs(middle) / 2, middle, exact=values)
    if values.distribution in ("choice", "pooled"):
        return ValueStyle("uniform", values.seed, half, middle)
    unusual = [value for value in _listed(values) if not math.isfinite(value)]
    masked = all(value == -math.inf for value in unusual)
    kinds = (
        ("masked" if masked else "non-finite",)
        if unusual
        else ("large",)
        if _listed(values)
        else ()
    )
    rate = values.rate if unusual else 0.0
    return ValueStyle(values.distribution, values.seed, values.scale, values.offset, kinds, rate)
