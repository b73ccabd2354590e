"""A drawn call, and making a case of it in a given style."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import combinations
from math import prod
from typing import Any

import numpy as np

from gradfuzz.model.calling import DTYPE_OPTIONS
from gradfuzz.model.case import UPSTREAM, Case, Operand, Option
from gradfuzz.model.errors import UsageError
from gradfuzz.model.giant import repeating
from gradfuzz.model.op import Op
from gradfuzz.model.pytorch import torch
from gradfuzz.model.values import arrays_of, expansions_hold
from gradfuzz.strategies.filling import fill
from gradfuzz.strategies.layouts import fit_layout
from gradfuzz.strategies.outputs import (
    HUGE,
    InvalidCallError,
    Output,
    output_on_cpu,
    outputs_of,
    reference_output,
)
from gradfuzz.strategies.shapes import Shape
from gradfuzz.strategies.specs import TensorSpec, holds
from gradfuzz.strategies.styles import Style

__all__ = ["Call", "InvalidCallError", "output_on_cpu", "reference_output"]

_RESULT_DTYPES: dict[Hashable, tuple[str, ...]] = {}
_MOST_REMEMBERED = 10_000


class Call:
    """The shapes and options of one call of an op."""

    def __init__(self, op: Op, arguments: Any) -> None:
        if not isinstance(arguments, Mapping):
            raise UsageError(f"op {op.name!r}: `arguments` must draw dicts, not {arguments!r}")
        self.op, self.arguments = op, arguments
        # The members of a list are named "ws[0]", "ws[1]" and so on.
        self.specs: dict[str, TensorSpec] = {}
        self.options: dict[str, Option] = {}
        for name, value in arguments.items():
            if isinstance(value, TensorSpec):
                self.specs[name] = value
            elif _is_list_of_tensors(value):
                self.specs |= {f"{name}[{index}]": spec for index, spec in enumerate(value)}
            elif value is not None:
                self.options[name] = _option(op, name, value)
        if UPSTREAM in self.specs or not any(spec.is_float for spec in self.specs.values()):
            raise UsageError(
                f"op {op.name!r}: `arguments` needs a strategies.tensor(...), and none may be "
                f"named {UPSTREAM!r}, which is the upstream gradient"
            )
        self.input_elements = max(prod(spec.shape) for spec in self.specs.values())
        self._outputs: dict[tuple[str, ...], tuple[Output, ...]] = {}

    @property
    def shape(self) -> Shape:
        """That of the first tensor."""
        return next(iter(self.specs.values())).shape

    @cached_property
    def elements(self) -> int:
        """The size of the largest tensor, the results included."""
        return max(self.input_elements, *(prod(output.shape) for output in self.outputs))

    @cached_property
    def outputs(self) -> tuple[Output, ...]:
        """What the reference returns in fp32."""
        return self._outputs_in(tuple(spec.dtype or "float32" for spec in self.specs.values()))

    @cached_property
    def upstreams(self) -> tuple[str, ...]:
        """The names of the upstream gradients that it can take."""
        names = tuple(output.upstream for output in self.outputs if output.upstream)
        if taken := [name for name in names if name in self.specs]:
            raise UsageError(
                f"op {self.op.name!r}: no argument may be named {taken[0]!r}, which is an "
                "upstream gradient"
            )
        return names

    @cached_property
    def overwritten(self) -> tuple[str, ...]:
        return self.op.overwritten_among(list(self.specs), self.options)

    @cached_property
    def twins(self) -> tuple[tuple[str, str], ...]:
        """The pairs of inputs, the earlier one first, that one tensor could serve as."""
        return tuple(
            (first, second)
            for first, second in combinations(self.specs, 2)
            if self.specs[second].can_take(self.specs[first])
            and not {first, second} & set(self.overwritten)
        )

    def changing(self, name: str, value: Option) -> "Call":
        """The same call with another value for one argument, which may make it invalid."""
        # Labels that stand for the old value, such as those to ignore, follow it.
        followers = {
            key: replace(spec, kinks=(value,) if holds(spec.dtype, value) else ())
            for key, spec in self.specs.items()
            if key in self.arguments
            and spec.dtype
            and not spec.is_float
            and spec.kinks == (self.options.get(name),)
            and type(value) is int
        }
        return Call(self.op, {**self.arguments, **followers, name: value})

    def case(self, style: Style) -> Case:
        try:
            dtypes = self._dtypes(style)
        except InvalidCallError:
            if not any(operand.dtype for operand in style.operands.values()):
                raise
            # Dtypes are mixed only where the CPU's forward takes them.
            return self.case(style.changing(style.operands, dtype=None))
        upstreams = [output for output in self.outputs if output.upstream]
        kept = [name for name, own in style.operands.items() if not own.omitted]
        used = [output for output in upstreams if output.upstream in kept] or upstreams[:1]
        specs = self.specs | {str(output.upstream): TensorSpec(output.shape) for output in used}
        wanted = [n for n, spec in self.specs.items() if spec.is_float and spec.differentiable]
        wanted = [name for name in wanted if style.of(name).requires_grad] or wanted[:1]
        kinks = [v for v in self.options.values() if isinstance(v, float) and v - v == 0]
        operands: dict[str, Operand] = {}
        for name, spec in specs.items():
            own = style.of(name)
            if own.same_as and (own.same_as, name) in self.twins:
                first = operands[own.same_as]
                if name in wanted:
                    first = operands[first.name] = replace(first, requires_grad=True)
                operands[name] = replace(first, name=name, same_as=first.name)
                continue
            # Writing to an expanded tensor is an error, and pooling gives no such indices.
            may_expand = bool(own.strides) and name not in self.overwritten and not spec.pooling
            format, strides = fit_layout(spec.shape, own, may_expand=may_expand)
            values = fill(spec, own.values, dtypes[name], kinks)
            operands[name] = Operand(
                name, spec.shape, dtypes[name], values, format, strides, name in wanted
            )
        case = Case(self.op.name, tuple(operands.values()), self.options)
        return repeating(self.op, self._kept_valid(case, style) if self.op.constrain else case)

    def _kept_valid(self, case: Case, style: Style) -> Case:
        """Gives up expansion and aliasing where the op's constraint would break them."""
        expanded = [operand.name for operand in case.inputs if operand.expanded_axes]
        aliases = {operand.name: operand.same_as for operand in case.inputs if operand.same_as}
        if not expanded and not aliases:
            return case
        arrays = arrays_of(self.op, case) if self.input_elements <= HUGE else None
        if expanded and not (arrays and expansions_hold(case, arrays)):
            return self.case(style.changing(expanded, strides=(), same_as=None))
        for name, first in aliases.items():
            if not (arrays and np.array_equal(arrays[name], arrays[first], equal_nan=True)):
                return self.case(style.changing([name], same_as=None))
        return case

    def _dtypes(self, style: Style) -> dict[str, str]:
        """Those of the inputs and of the upstream gradients."""
        dtypes = {}
        for name, spec in self.specs.items():
            own = style.of(name)
            twin = own.same_as if own.same_as and (own.same_as, name) in self.twins else name
            dtypes[name] = spec.dtype or style.of(twin).dtype or style.dtype
        inputs = tuple(dtypes.values())
        if not any(operand.dtype for operand in style.operands.values()):
            results = self._result_dtypes(inputs, style.dtype)
        elif self.input_elements <= HUGE:
            results = tuple(output.dtype for output in self._outputs_in(inputs))
        else:
            raise InvalidCallError("too large to ask the CPU whether it takes mixed dtypes")
        pairs = zip(self.outputs, results, strict=True)
        return dtypes | {output.upstream: dtype for output, dtype in pairs if output.upstream}

    def _result_dtypes(self, inputs: tuple[str, ...], dtype: str) -> tuple[str, ...]:
        """For a case that is all in `dtype`. Sizes play no part, so other calls' answers serve."""
        key = (self._signature, inputs)
        if key not in _RESULT_DTYPES:
            if len(_RESULT_DTYPES) > _MOST_REMEMBERED:
                _RESULT_DTYPES.clear()
            try:
                _RESULT_DTYPES[key] = tuple(output.dtype for output in self._outputs_in(inputs))
            except InvalidCallError:
                # The CPU lacks some 16-bit kernels that a device has.
                return (dtype,) * len(self.outputs)
        return _RESULT_DTYPES[key]

    @cached_property
    def _signature(self) -> Hashable:
        """What else a result's dtype may depend on. A 0-D tensor counts for less in promotion."""
        tensors = [(name, spec.shape == (), 0 in spec.shape) for name, spec in self.specs.items()]
        return self.op, len(self.outputs), *tensors, *self.options.items()

    def _outputs_in(self, dtypes: tuple[str, ...]) -> tuple[Output, ...]:
        if dtypes not in self._outputs:
            self._outputs[dtypes] = outputs_of(self.op, self.specs, dtypes, self.options)
        return self._outputs[dtypes]


def _is_list_of_tensors(value: Any) -> bool:
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(member, TensorSpec) for member in value)


def _option(op: Op, name: str, value: Any) -> Option:
    if isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, torch.dtype) and str(value) in DTYPE_OPTIONS:
        return str(value)
    if isinstance(value, list | tuple) and all(isinstance(item, int) for item in value):
        return tuple(value)
    raise UsageError(
        f"op {op.name!r}: argument {name}={value!r} cannot be stored in a case. Use "
        "strategies.tensor(shape) for a tensor, or a list of them; an option is a number, string, "
        "int tuple or None"
    )
