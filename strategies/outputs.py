"""Asking an op's reference, on the CPU, what it returns."""

import contextlib
import warnings
from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import NamedTuple

from gradfuzz.model.calling import call
from gradfuzz.model.case import UPSTREAM, Case, Option
from gradfuzz.model.dtypes import FLOATS, INTEGERS, dtype_name
from gradfuzz.model.errors import UsageError
from gradfuzz.model.op import Op
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.model.values import Arrays
from gradfuzz.strategies.specs import TensorSpec

# Above this, nothing is computed at full size just to learn a shape.
HUGE = 2**23
# Even, and unlikely to be any other axis's length.
_STAND_IN_SIZE = 74


class InvalidCallError(UsageError):
    """The reference does not accept these arguments on the CPU."""


class Output(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    # The name of its upstream gradient. An integer or detached output has none.
    upstream: str | None


def reference_outputs(
    op: Op, tensors: dict[str, Tensor], options: Mapping[str, Option]
) -> tuple[Tensor, ...]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            returned = call(op.reference, tensors, options)
    except Exception as error:
        given = [f"{name}: {dtype_name(t.dtype)} {tuple(t.shape)}" for name, t in tensors.items()]
        given += [f"{name}={value!r}" for name, value in options.items()]
        raise InvalidCallError(
            f"op {op.name!r}: the reference rejects ({', '.join(given)}): "
            f"{type(error).__name__}: {error}"
        ) from error
    outputs = tuple(returned) if isinstance(returned, tuple | list) else (returned,)
    kinds = [dtype_name(o.dtype) if isinstance(o, Tensor) else type(o).__name__ for o in outputs]
    are_tensors = all(isinstance(output, Tensor) for output in outputs)
    if not (are_tensors and set(kinds) <= {*FLOATS, *INTEGERS} and set(kinds) & set(FLOATS)):
        raise UsageError(
            f"op {op.name!r}: the reference must return one tensor of {', '.join(FLOATS)}, or a "
            f"tuple of such and of integer tensors, not {', '.join(kinds) or 'an empty one'}"
        )
    return outputs


def reference_output(op: Op, tensors: dict[str, Tensor], options: Mapping[str, Option]) -> Tensor:
    """The first output."""
    return reference_outputs(op, tensors, options)[0]


def output_on_cpu(op: Op, case: Case, arrays: Arrays) -> Tensor:
    """The reference's first output in fp32. Raises `InvalidCallError` if it rejects the case."""
    inputs = {operand.name: torch.tensor(arrays[operand.name]) for operand in case.inputs}
    return reference_output(op, inputs, case.options)


def outputs_of(
    op: Op, specs: Mapping[str, TensorSpec], dtypes: tuple[str, ...], options: Mapping[str, Option]
) -> tuple[Output, ...]:
    """What the reference returns for tensors of those dtypes."""
    if _largest(specs) > HUGE:
        with contextlib.suppress(InvalidCallError):
            return _computed(op, specs, dtypes, options, "meta")
        # Some references read their tensors' values, which the meta device does not have.
        with contextlib.suppress(InvalidCallError):
            return _from_stand_in(op, specs, dtypes, options)
    return _computed(op, specs, dtypes, options, "cpu")


def runs_without_values(
    op: Op, specs: Mapping[str, TensorSpec], options: Mapping[str, Option]
) -> bool:
    """Whether the meta device takes the call. It checks shapes, and has no memory to overrun."""
    dtypes = tuple("float32" if spec.is_float else str(spec.dtype) for spec in specs.values())
    try:
        _computed(op, specs, dtypes, options, "meta")
    except UsageError:
        return False
    return True


def _computed(
    op: Op,
    specs: Mapping[str, TensorSpec],
    dtypes: tuple[str, ...],
    options: Mapping[str, Option],
    device: str,
) -> tuple[Output, ...]:
    tensors = {
        name: _valid_tensor(spec, getattr(torch, dtype), device)
        for (name, spec), dtype in zip(specs.items(), dtypes, strict=True)
    }
    outputs = reference_outputs(op, tensors, options)
    if len(outputs) == 1:
        return (Output(tuple(outputs[0].shape), dtype_name(outputs[0].dtype), UPSTREAM),)
    # Only autograd can tell which outputs are detached. A clone is no leaf, so may be overwritten.
    with torch.enable_grad():
        for name, spec in specs.items():
            if spec.is_float and spec.differentiable:
                fresh = _valid_tensor(spec, tensors[name].dtype, device)
                tensors[name] = fresh.requires_grad_().clone()
        outputs = reference_outputs(op, tensors, options)
    live = [index for index, output in enumerate(outputs) if output.requires_grad]
    # Every case has an upstream gradient, even that of an op with no derivative.
    live = live or [next(i for i, output in enumerate(outputs) if output.is_floating_point())]
    return tuple(
        Output(
            tuple(output.shape),
            dtype_name(output.dtype),
            f"{UPSTREAM}{index or ''}" if index in live else None,
        )
        for index, output in enumerate(outputs)
    )


def _from_stand_in(
    op: Op, specs: Mapping[str, TensorSpec], dtypes: tuple[str, ...], options: Mapping[str, Option]
) -> tuple[Output, ...]:
    """Computes with the longest axes made short, and puts their lengths back in the result."""
    real_sizes: dict[int, int] = {}
    while _largest(specs) > HUGE:
        real = max(size for spec in specs.values() for size in spec.shape)
        short = _STAND_IN_SIZE + 2 * len(real_sizes)
        if real <= short:
            break
        real_sizes[short] = real
        specs = {name: _shortened(spec, real, short) for name, spec in specs.items()}
        # An option such as CTC's blank may point into the axis.
        inside = [k for k, v in options.items() if type(v) is int and short <= v < real]
        options = {**options, **dict.fromkeys(inside, 0)}
    outputs = _computed(op, specs, dtypes, options, "cpu")
    known = {1, *(size for spec in specs.values() for size in spec.shape)}
    if any(size not in known for output in outputs for size in output.shape):
        raise InvalidCallError(f"op {op.name!r}: its output's shape does not follow a stand-in's")
    return tuple(o._replace(shape=tuple(real_sizes.get(s, s) for s in o.shape)) for o in outputs)


def _shortened(spec: TensorSpec, real: int, short: int) -> TensorSpec:
    spec = replace(spec, shape=tuple(short if size == real else size for size in spec.shape))
    if not spec.is_float and spec.high in (real, real - 1):
        # Labels or lengths along that axis.
        return replace(spec, high=short - 1, kinks=())
    return spec


def _largest(specs: Mapping[str, TensorSpec]) -> int:
    return max(prod(spec.shape) for spec in specs.values())


def _valid_tensor(spec: TensorSpec, dtype: torch.dtype, device: str) -> Tensor:
    if spec.example and len(spec.example) == prod(spec.shape):
        return torch.tensor(spec.example, device=device).to(dtype).reshape(spec.shape)
    if spec.example and spec.is_float and device == "cpu":
        noise = torch.rand(spec.shape, generator=torch.Generator().manual_seed(0))
        return torch.lerp(torch.tensor(spec.low), torch.tensor(spec.high), noise).to(dtype)
    value = _plain_value(spec)
    if dtype.is_floating_point:
        # A recorded range may be wider than the dtype that is tried.
        value = min(max(value, torch.finfo(dtype).min), torch.finfo(dtype).max)
    return torch.full(spec.shape, value, dtype=dtype, device=device)


def _plain_value(spec: TensorSpec) -> float:
    """A value that is valid in every element at once."""
    # A label to ignore, where there is one: listing every class takes some ops quadratic time.
    preferred = spec.choices if spec.is_float else spec.kinks
    return next(value for value in (*preferred, spec.high, spec.low, 0) if value is not None)
