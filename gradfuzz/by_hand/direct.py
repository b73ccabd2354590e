"""Checking one call on the caller's own tensors, with no worker in between."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from hypothesis import strategies as st

from gradfuzz.model.case import OUTPUT, UPSTREAM, Case, Operand, gradient_of
from gradfuzz.model.dtypes import FLOATS, INTEGERS, dtype_name, rounded
from gradfuzz.model.errors import UsageError
from gradfuzz.model.failure import Failure
from gradfuzz.model.op import Function, Op
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.model.recipes import Recipe, expand
from gradfuzz.model.values import host_array
from gradfuzz.oracle.compare import Observed, compare
from gradfuzz.oracle.reference import Reference
from gradfuzz.strategies.calls import reference_output


def check_directly(
    implementation: Function,
    reference: Function,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    grad: Tensor | None,
) -> list[Failure]:
    named = {**{f"args[{index}]": arg for index, arg in enumerate(args)}, **kwargs}
    tensors = {name: value for name, value in named.items() if isinstance(value, Tensor)}

    def bound(function: Function) -> Function:
        def with_tensors(*grouped: Any) -> Any:
            given = [t for item in grouped for t in (item if isinstance(item, list) else [item])]
            values = list({**named, **dict(zip(tensors, given, strict=True))}.values())
            return function(
                *values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True))
            )

        return with_tensors

    name = getattr(implementation, "__name__", "implementation")
    op = Op(
        name,
        bound(reference),
        implementation,
        st.nothing(),
        "",
        FLOATS,
        (),
        True,
        True,
        (),
        None,
        None,
    )
    inputs = tuple(_operand(key, tensor) for key, tensor in tensors.items())
    if not any(operand.is_float for operand in inputs):
        raise UsageError("assert_gradients_match needs a float tensor among its arguments")
    if not any(operand.requires_grad for operand in inputs):
        inputs = tuple(
            replace(o, requires_grad=_differentiable(op, tensors, o.name)) for o in inputs
        )
    arrays = {key: host_array(tensor).copy() for key, tensor in tensors.items()}
    like = _on_cpu(op, tensors)
    upstream = Operand(UPSTREAM, tuple(like.shape), dtype_name(like.dtype), Recipe("normal"))
    if grad is not None and grad.shape != like.shape:
        raise UsageError(f"grad has shape {tuple(grad.shape)}, but the output has {upstream.shape}")
    drawn = expand(Recipe("normal"), upstream.shape, upstream.dtype)
    arrays[UPSTREAM] = drawn if grad is None else rounded(host_array(grad), upstream.dtype)

    leaves = {o.name: tensors[o.name].detach().requires_grad_(o.requires_grad) for o in inputs}
    with torch.enable_grad():
        output = bound(implementation)(*leaves.values())
    results: dict[str, Tensor | None] = {OUTPUT: output.detach().cpu().clone()}
    wanted = {key: leaf for key, leaf in leaves.items() if leaf.requires_grad}
    gradients: tuple[Tensor | None, ...] = (None,) * len(wanted)
    if wanted and output.requires_grad and output.shape == like.shape:
        grad = torch.from_numpy(drawn).to(like.dtype) if grad is None else grad
        gradients = torch.autograd.grad(
            output, list(wanted.values()), grad.to(output.device), allow_unused=True
        )
    if output.shape == like.shape:
        results |= dict(zip(map(gradient_of, wanted), gradients, strict=True))

    case = Case(name, (*inputs, upstream), {})
    observed = {
        k: None if t is None else Observed(dtype_name(t.dtype), host_array(t))
        for k, t in results.items()
    }
    failures = compare(case, observed, [((), Reference(op, case, arrays))]).failures
    return failures + [
        Failure("mutated-input", key, "the call changed it")
        for key, tensor in tensors.items()
        if not np.array_equal(host_array(tensor), arrays[key], equal_nan=tensor.is_floating_point())
    ]


def _operand(name: str, tensor: Tensor) -> Operand:
    dtype = dtype_name(tensor.dtype)
    if dtype not in (*FLOATS, *INTEGERS):
        raise UsageError(f"{name} is {dtype}; the oracle takes {', '.join((*FLOATS, *INTEGERS))}")
    return Operand(name, tuple(tensor.shape), dtype, (), requires_grad=tensor.requires_grad)


def _on_cpu(op: Op, tensors: Mapping[str, Tensor], requiring_grad: str | None = None) -> Tensor:
    copies = {
        k: t.detach().cpu().clone().requires_grad_(k == requiring_grad) for k, t in tensors.items()
    }
    with torch.enable_grad():
        return reference_output(op, copies, {})


def _differentiable(op: Op, tensors: Mapping[str, Tensor], name: str) -> bool:
    try:
        return tensors[name].is_floating_point() and _on_cpu(op, tensors, name).requires_grad
    except UsageError:
        # PyTorch refuses a gradient for some arguments, such as nll_loss's weight.
        return False
