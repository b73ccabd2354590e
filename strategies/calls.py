"""A drawn call, and making a case of it in a given style."""

import contextlib
import warnings
from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any

from gradfuzz.model import formats
from gradfuzz.model.calling import DTYPE_OPTIONS, call
from gradfuzz.model.case import UPSTREAM, Case, Operand, Option, Strides
from gradfuzz.model.dtypes import FLOATS, dtype_name
from gradfuzz.model.errors import UsageError
from gradfuzz.model.op import Op
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.model.values import Arrays, arrays_of, expansions_hold
from gradfuzz.strategies.filling import fill
from gradfuzz.strategies.specs import TensorSpec
from gradfuzz.strategies.styles import OperandStyle, Style

# Padding and stepping can multiply a tensor's storage by hundreds.
_STORAGE_FLOOR, _STORAGE_GROWTH, _STORAGE_CEILING = 2**21, 17, 2**25
_MODEST_PADDING = 6


class InvalidCallError(UsageError):
    """The reference does not accept these arguments on the CPU."""


class Call:
    """The shapes and options of one call of an op."""

    def __init__(self, op: Op, arguments: Any) -> None:
        if not isinstance(arguments, Mapping):
            raise UsageError(f"op {op.name!r}: `arguments` must draw dicts, not {arguments!r}")
        self.op, self.arguments = op, arguments
        self.specs = {k: v for k, v in arguments.items() if isinstance(v, TensorSpec)}
        self.options = {
            name: _option(op, name, value)
            for name, value in arguments.items()
            if name not in self.specs and value is not None
        }
        if UPSTREAM in self.specs or not any(spec.is_float for spec in self.specs.values()):
            raise UsageError(
                f"op {op.name!r}: `arguments` needs a strategies.tensor(...), and none may be "
                f"named {UPSTREAM!r}, which is the upstream gradient"
            )
        self._outputs: dict[tuple[str, ...], tuple[tuple[int, ...], str]] = {}

    @property
    def input_elements(self) -> int:
        return max(prod(spec.shape) for spec in self.specs.values())

    @property
    def elements(self) -> int:
        """The size of the largest tensor, the result included."""
        return max(self.input_elements, prod(self._fp32_output()[0]))

    def fits(self, format: int) -> bool:
        """Whether the first tensor can take `format` at a modest cost in padding."""
        shape = next(iter(self.specs.values())).shape
        takes = formats.takes_rank(format, len(shape))
        return takes and formats.stored_elements(shape, format) <= _MODEST_PADDING * prod(shape)

    def _fp32_output(self) -> tuple[tuple[int, ...], str]:
        return self._output(tuple(spec.dtype or "float32" for spec in self.specs.values()))

    def changing(self, name: str, value: Option) -> "Call":
        """The same call with another value for one argument, which may make it invalid."""
        # Labels that stand for the old value, such as those to ignore, follow it.
        followers = {
            key: replace(spec, kinks=(value,))
            for key, spec in self.specs.items()
            if not spec.is_float and spec.kinks == (self.options.get(name),) and type(value) is int
        }
        return Call(self.op, {**self.arguments, **followers, name: value})

    def case(self, style: Style) -> Case:
        kinks = [v for v in self.options.values() if isinstance(v, float) and v - v == 0]
        dtypes = [
            spec.dtype or style.of(name).dtype or style.dtype for name, spec in self.specs.items()
        ]
        shape, dtype = self._fp32_output()
        if any(operand.dtype for operand in style.operands.values()):
            try:
                dtype = self._output(tuple(dtypes))[1]
            except InvalidCallError:
                # Dtypes are mixed only where the CPU's forward takes them.
                return self.case(style.changing(style.operands, dtype=None))
        elif style.dtype != "float32":
            dtype = style.dtype
            # The CPU lacks some 16-bit kernels that a device has.
            with contextlib.suppress(InvalidCallError):
                dtype = self._output(tuple(dtypes))[1]
        specs = {**self.specs, UPSTREAM: TensorSpec(shape, differentiable=False)}
        wanted = [n for n, spec in self.specs.items() if spec.is_float and spec.differentiable]
        wanted = [name for name in wanted if style.of(name).requires_grad] or wanted[:1]
        overwritten = self.op.overwritten(next(iter(self.specs)), self.options)
        operands = (
            _laid_out(
                Operand(
                    name,
                    spec.shape,
                    dtype,
                    fill(spec, style.of(name).values, dtype, kinks),
                    requires_grad=name in wanted,
                ),
                style.of(name),
                # Writing to an expanded tensor is an error, and pooling gives no such indices.
                may_expand=name not in overwritten and spec.pooling is None,
            )
            for (name, spec), dtype in zip(specs.items(), [*dtypes, dtype], strict=True)
        )
        case = Case(self.op.name, tuple(operands), self.options)
        expanded = [operand.name for operand in case.inputs if operand.expanded_axes]
        if expanded and self.op.constrain and not expansions_hold(case, arrays_of(self.op, case)):
            return self.case(style.changing(expanded, strides=()))
        return case

    def _output(self, dtypes: tuple[str, ...]) -> tuple[tuple[int, ...], str]:
        """The result's shape and dtype, as the CPU gives them."""
        if dtypes not in self._outputs:
            tensors = {
                name: torch.full(spec.shape, _plain_value(spec), dtype=getattr(torch, dtype))
                for (name, spec), dtype in zip(self.specs.items(), dtypes, strict=True)
            }
            output = reference_output(self.op, tensors, self.options)
            self._outputs[dtypes] = tuple(output.shape), dtype_name(output.dtype)
        return self._outputs[dtypes]


def reference_output(op: Op, tensors: dict[str, Tensor], options: Mapping[str, Option]) -> Tensor:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            output = call(op.reference, tensors, options)
    except Exception as error:
        given = [f"{name}: {dtype_name(t.dtype)} {tuple(t.shape)}" for name, t in tensors.items()]
        given += [f"{name}={value!r}" for name, value in options.items()]
        raise InvalidCallError(
            f"op {op.name!r}: the reference rejects ({', '.join(given)}): "
            f"{type(error).__name__}: {error}"
        ) from error
    if not isinstance(output, Tensor) or dtype_name(output.dtype) not in FLOATS:
        what = dtype_name(output.dtype) if isinstance(output, Tensor) else type(output).__name__
        raise UsageError(
            f"op {op.name!r}: the reference must return one tensor of {', '.join(FLOATS)}, "
            f"not {what}"
        )
    return output


def output_on_cpu(op: Op, case: Case, arrays: Arrays) -> Tensor:
    """The reference's output in fp32. Raises `InvalidCallError` if it rejects the case."""
    inputs = {operand.name: torch.tensor(arrays[operand.name]) for operand in case.inputs}
    return reference_output(op, inputs, case.options)


def _plain_value(spec: TensorSpec) -> float:
    """A value that is valid in every element at once."""
    # A label to ignore, where there is one: listing every class takes some ops quadratic time.
    preferred = spec.choices if spec.is_float else spec.kinks
    return next(value for value in (*preferred, spec.high, spec.low, 0) if value is not None)


def _option(op: Op, name: str, value: Any) -> Option:
    if isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, torch.dtype) and str(value) in DTYPE_OPTIONS:
        return str(value)
    if isinstance(value, list | tuple) and all(isinstance(item, int) for item in value):
        return tuple(value)
    raise UsageError(
        f"op {op.name!r}: argument {name}={value!r} cannot be stored in a case. Use "
        "strategies.tensor(shape) for a tensor; an option is a number, string, int tuple or None"
    )


def _laid_out(operand: Operand, style: OperandStyle, *, may_expand: bool) -> Operand:
    """Gives the operand the style's format and strides, as far as its shape and memory allow."""
    format = (
        style.format if formats.takes_rank(style.format, len(operand.shape)) else formats.NO_CAST
    )
    kinds = [kind for kind in style.strides if may_expand or kind != "expanded"]
    strides = _strides(operand.shape, kinds, style.stride_seed) if kinds else None
    if strides is None and format == formats.NO_CAST:
        return operand
    budget = min(max(_STORAGE_FLOOR, _STORAGE_GROWTH * operand.elements), _STORAGE_CEILING)
    for choice in ((format, strides), (format, None), (formats.NO_CAST, strides)):
        candidate = replace(operand, format=choice[0], strides=choice[1])
        if candidate.stored_elements <= budget:
            return candidate
    return operand


def _strides(shape: tuple[int, ...], kinds: list[str], seed: int) -> Strides | None:
    rank = len(shape)
    if rank == 0 or 0 in shape:
        return None
    order, steps, starts = list(range(rank)), [1] * rank, [0] * rank
    # Strides mean nothing on an axis of length 1.
    long_axes = [axis for axis in range(rank) if shape[axis] > 1][::-1] or [rank - 1]
    axis = long_axes[(seed >> 2) % len(long_axes)]
    if "permuted" in kinds and rank > 1:
        if seed % 4 == 0:
            order.reverse()
        elif seed % 4 == 1 and rank > 2:
            # Channels last.
            order.append(order.pop(1))
        else:
            other = long_axes[((seed >> 2) + 1) % len(long_axes)]
            other = other if other != axis else axis - 1
            order[axis], order[other] = order[other], order[axis]
    if "stepped" in kinds:
        steps[axis] = 2 + (seed >> 8) % 4 // 3
    if "offset" in kinds:
        # On the outermost axis the view stays contiguous, and only its storage offset tells.
        starts[order[0] if seed % 2 else axis] = (1, 1, 3, 2)[(seed >> 10) % 4]
    if "expanded" in kinds:
        # On every axis is what `.sum().backward()` gives.
        for expanded in long_axes if seed % 3 == 0 else [axis]:
            steps[expanded] = 0 if shape[expanded] > 1 else steps[expanded]
    strides = Strides(tuple(order), tuple(steps), tuple(starts))
    return strides if strides.kinds else None
