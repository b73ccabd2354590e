"""Checking one call on the caller's own tensors, with no worker in between."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from hypothesis import strategies as st

from gradfuzz.by_hand.nesting import map_tensors
from gradfuzz.model.case import OUTPUT, UPSTREAM, Case, Operand, gradient_of
from gradfuzz.model.chips import Family, family_of
from gradfuzz.model.dtypes import FLOATS, INTEGERS, dtype_name, rounded
from gradfuzz.model.errors import UsageError
from gradfuzz.model.failure import Failure
from gradfuzz.model.op import Function, Op
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.model.recipes import Recipe, expand
from gradfuzz.model.steps import BoundCall, Place
from gradfuzz.model.values import Arrays, host_array
from gradfuzz.oracle.expectation import Expectation, Results
from gradfuzz.oracle.whole_calls import written_out

Upstream = Tensor | Sequence[Tensor | None] | None


class _Arguments:
    """The caller's arguments. To the oracle they are one list of tensors, named "tensors[0]"..."""

    def __init__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self._args, self._kwargs = args, kwargs
        self.tensors: dict[str, Tensor] = {}
        # What the caller knows each by, such as "args[1][0]" or "weight".
        self.labels: dict[str, str] = {}
        self._mapped(self._note)

    def bound(self, function: Function) -> Function:
        def with_tensors(tensors: list[Tensor]) -> Any:
            remaining = iter(tensors)
            args, kwargs = self._mapped(lambda label, tensor: next(remaining))
            return function(*args, **kwargs)

        return with_tensors

    def call(self, function: Function, tensors: Mapping[str, Tensor]) -> BoundCall:
        bound = self.bound(function)
        return BoundCall(lambda given: bound(list(given.values())), dict(tensors), {}, Place("cpu"))

    def _note(self, label: str, tensor: Tensor) -> Tensor:
        name = f"tensors[{len(self.tensors)}]"
        self.tensors[name], self.labels[name] = tensor, label
        return tensor

    def _mapped(self, change: Function) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args = map_tensors(self._args, "args", change)
        return args, {key: map_tensors(item, key, change) for key, item in self._kwargs.items()}


def check_directly(
    implementation: Function,
    reference: Function,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    *,
    grad: Upstream = None,
    fused: bool = False,
) -> list[Failure]:
    arguments = _Arguments(args, kwargs)
    inputs = _inputs(arguments, reference)
    outputs = _on_cpu(arguments, reference, inputs)
    upstream = _upstream(grad, outputs)
    operands = {name: _upstream_operand(name, outputs[name]) for name in upstream}
    arrays = {name: host_array(tensor).copy() for name, tensor in arguments.tensors.items()}
    for output, operand in operands.items():
        arrays[operand.name] = rounded(host_array(upstream[output]), operand.dtype)

    results = _run(arguments.call(implementation, _leaves(arguments.tensors, inputs)), upstream)

    name = getattr(implementation, "__name__", "implementation")
    op = Op(
        name=name,
        reference=arguments.bound(written_out(reference)),
        implementation=implementation,
        arguments=st.nothing(),
        fused=fused,
    )
    case = Case(name, (*inputs, *operands.values()), {})
    expected = Expectation(op, case, lambda: None, arrays=arrays)
    failures = expected.compare(results, family=_family_of(arguments.tensors)).failures
    labels = arguments.labels | {
        gradient_of(k): gradient_of(v) for k, v in arguments.labels.items()
    }
    return [
        replace(failure, result=labels.get(failure.result, failure.result))
        for failure in (*failures, *_mutations(arguments.tensors, inputs, arrays))
    ]


def _family_of(tensors: Mapping[str, Tensor]) -> Family | None:
    """Of the chip that the tensors are on, whose conventions the results may follow."""
    for tensor in tensors.values():
        if tensor.device.type == "npu":
            return family_of(torch.get_device_module("npu").get_device_name(tensor.device.index))
    return None


def _inputs(arguments: _Arguments, reference: Function) -> list[Operand]:
    inputs, firsts = [], dict[int, str]()
    for name, tensor in arguments.tensors.items():
        if (dtype := dtype_name(tensor.dtype)) not in (*FLOATS, *INTEGERS):
            raise UsageError(
                f"{arguments.labels[name]} is {dtype}; "
                f"the oracle takes {', '.join((*FLOATS, *INTEGERS))}"
            )
        operand = Operand(name, tuple(tensor.shape), dtype, (), requires_grad=tensor.requires_grad)
        inputs.append(replace(operand, same_as=firsts.get(id(tensor))))
        firsts.setdefault(id(tensor), name)
    if not any(operand.is_float for operand in inputs):
        raise UsageError("assert_gradients_match needs a float tensor among its arguments")
    if any(operand.requires_grad for operand in inputs):
        return inputs
    floats = [operand.name for operand in inputs if operand.is_float and not operand.same_as]
    wanted = {name for name in floats if _differentiates(arguments, reference, inputs, name)}
    return _requiring_grad(inputs, wanted)


def _requiring_grad(inputs: list[Operand], names: set[str]) -> list[Operand]:
    return [replace(o, requires_grad=(o.same_as or o.name) in names) for o in inputs]


def _differentiates(
    arguments: _Arguments, reference: Function, inputs: list[Operand], name: str
) -> bool:
    try:
        outputs = _on_cpu(arguments, reference, _requiring_grad(inputs, {name}))
    except UsageError:
        # PyTorch refuses a gradient for some arguments, such as nll_loss's weight.
        return False
    has_gradient = any(output.requires_grad for output in outputs.values())
    return has_gradient and not _lacks_a_derivative(outputs)


def _lacks_a_derivative(outputs: Mapping[str, Tensor]) -> bool:
    """An op without one, such as scatter with `reduce`, raises only in the backward pass."""
    waiting = [output.grad_fn for output in outputs.values()]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return any(node.name() == "torch::autograd::NotImplemented" for node in seen)


def _leaves(tensors: Mapping[str, Tensor], inputs: list[Operand]) -> dict[str, Tensor]:
    """The same memory, so that strides and formats stay, but none of the caller's graph."""
    leaves = {o.name: tensors[o.name].detach().requires_grad_(o.requires_grad) for o in inputs}
    return {operand.name: leaves[operand.same_as or operand.name] for operand in inputs}


def _on_cpu(arguments: _Arguments, reference: Function, inputs: list[Operand]) -> dict[str, Tensor]:
    copies = {name: tensor.detach().cpu().clone() for name, tensor in arguments.tensors.items()}
    try:
        with torch.enable_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return arguments.call(reference, _leaves(copies, inputs)).forward()
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise UsageError(f"the reference rejects these arguments on the CPU: {cause}") from error


def _upstream(grad: Upstream, outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """By the name of its output."""
    floats = [name for name, output in outputs.items() if dtype_name(output.dtype) in FLOATS]
    if not floats:
        raise UsageError(f"the reference must return a tensor of {', '.join(FLOATS)}")
    if grad is None:
        # Saved statistics have no gradient.
        names = [name for name in floats if outputs[name].requires_grad] or floats[:1]
        return {name: _pseudo_random(outputs[name], seed) for seed, name in enumerate(names)}
    if not isinstance(grad, Tensor) and len(grad) != len(outputs):
        raise UsageError(f"grad has {len(grad)} entries, but there are {len(outputs)} outputs")
    if isinstance(grad, Tensor) and len(outputs) > 1:
        raise UsageError(f"there are {len(outputs)} outputs: give grad a tensor or None for each")
    given = zip(outputs, [grad] if isinstance(grad, Tensor) else grad, strict=True)
    upstream = {name: tensor.detach() for name, tensor in given if tensor is not None}
    if not upstream:
        raise UsageError("grad needs a tensor for at least one output")
    for name, tensor in upstream.items():
        shape, expected = tuple(tensor.shape), tuple(outputs[name].shape)
        if name not in floats:
            raise UsageError(f"{name} is {dtype_name(outputs[name].dtype)}: its grad must be None")
        if shape != expected:
            raise UsageError(f"grad has shape {shape}, but the {name} has {expected}")
    return upstream


def _pseudo_random(like: Tensor, seed: int) -> Tensor:
    values = expand(Recipe("normal", seed), tuple(like.shape), dtype_name(like.dtype))
    return torch.from_numpy(values).to(like.dtype)


def _upstream_operand(output_name: str, output: Tensor) -> Operand:
    name = output_name.replace(OUTPUT, UPSTREAM)
    return Operand(name, tuple(output.shape), dtype_name(output.dtype), ())


def _run(call: BoundCall, upstream: Mapping[str, Tensor]) -> Results:
    def read(named: Mapping[str, Tensor | None]) -> Results:
        return {
            name: None if t is None else (dtype_name(t.dtype), host_array(t).copy())
            for name, t in named.items()
        }

    with torch.enable_grad():
        outputs = call.forward()
        results = read(outputs)
        # Only now is it known where each output lives.
        call.upstream = {
            name: tensor.to(outputs[name].device) if name in outputs else tensor
            for name, tensor in upstream.items()
        }
        return {**results, **read(call.backward(outputs))}


def _mutations(
    tensors: Mapping[str, Tensor], inputs: list[Operand], before: Arrays
) -> Iterator[Failure]:
    for operand in inputs:
        now, then = host_array(tensors[operand.name]), before[operand.name]
        if not operand.same_as and not np.array_equal(now, then, equal_nan=operand.is_float):
            yield Failure("mutated-input", operand.name, "the call changed it")
