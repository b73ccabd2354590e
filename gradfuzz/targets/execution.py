"""Running one case on an adapter. This happens inside the worker."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gradfuzz.model.case import OUTPUT, UPSTREAM, Case, Operand, gradient_of
from gradfuzz.model.dtypes import Array, dtype_name
from gradfuzz.model.errors import GradfuzzError
from gradfuzz.model.failure import Failure
from gradfuzz.model.op import Op
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.model.values import Arrays, host_array, storage_of
from gradfuzz.targets.adapter import Adapter
from gradfuzz.targets.messages import Reply
from gradfuzz.targets.writable import Writable


@dataclass
class _Placed:
    operand: Operand
    sent: Array
    storage: Tensor
    leaf: Tensor


def execute(adapter: Adapter, op: Op, case: Case, arrays: Arrays) -> Reply:
    reply = Reply()
    function = adapter.implementation(op)
    if function is None:
        reply.excuse = "absent"
        return reply
    overwritten = op.overwritten(case.inputs[0].name, case.options)
    stage = "cast"
    placed: dict[str, _Placed] = {}
    try:
        for operand in case.operands:
            placed[operand.name] = _place(adapter, operand, arrays[operand.name], reply)
        stage = "forward"
        inputs = {operand.name: placed[operand.name].leaf for operand in case.inputs}
        for name in inputs.keys() & set(overwritten):
            inputs[name] = Writable.apply(inputs[name])  # type: ignore[no-untyped-call]
        with adapter.computing():
            output = adapter.forward(function, inputs, case.options)
        if not isinstance(output, Tensor):
            raise TypeError(f"the implementation returned {type(output).__name__}, not a tensor")
        # An in-place call owes its result to the input's memory.
        in_place = case.options.get("inplace")
        # Copied, as the backward pass may still write to it.
        reply.results[OUTPUT] = _result(
            inputs[case.inputs[0].name] if in_place else output, copy=True
        )
        stage = "backward"
        if output.shape == case.upstream.shape:
            _backward(adapter, output, placed, reply)
    except GradfuzzError:
        raise
    except Exception as error:
        adapter.classify(error, reply)
        reply.detail = reply.detail or adapter.describe(error)
        reply.failures.append(Failure("error", stage, adapter.describe(error)))
    if stage != "cast" and not (reply.spoilt or reply.excuse):
        _check_inputs(adapter, placed, overwritten, reply)
    return reply


def _place(adapter: Adapter, operand: Operand, array: Array, reply: Reply) -> _Placed:
    """Converts on the CPU, moves, casts, and only then cuts views, which a move would flatten."""
    sent = storage_of(operand, array)
    host = torch.from_numpy(sent).to(getattr(torch, operand.dtype))
    view = storage = adapter.upload(host, operand.format)
    if operand.strides:
        view = storage.permute(operand.strides.permutation)[operand.strides.window]
        view = view.expand(operand.shape)
    leaf = view.detach().requires_grad_(operand.requires_grad)
    if not adapter.has_format(leaf, operand.format):
        reply.downgraded.append(operand.name)
    return _Placed(operand, sent, storage, leaf)


def _backward(adapter: Adapter, output: Tensor, placed: dict[str, _Placed], reply: Reply) -> None:
    leaves = {name: item.leaf for name, item in placed.items() if item.operand.requires_grad}
    gradients: tuple[Tensor | None, ...] = (None,) * len(leaves)
    if leaves and output.requires_grad:
        with adapter.computing():
            gradients = torch.autograd.grad(
                output, list(leaves.values()), placed[UPSTREAM].leaf, allow_unused=True
            )
    for name, gradient in zip(leaves, gradients, strict=True):
        reply.results[gradient_of(name)] = None if gradient is None else _result(gradient)


def _result(tensor: Tensor, *, copy: bool = False) -> tuple[str, Array]:
    array = host_array(tensor)
    return dtype_name(tensor.dtype), array.copy() if copy else np.require(array, requirements="C")


def _check_inputs(
    adapter: Adapter, placed: dict[str, _Placed], overwritten: tuple[str, ...], reply: Reply
) -> None:
    for name, item in placed.items():
        try:
            now = host_array(item.storage)
        except Exception as error:
            adapter.classify(error, reply)
            if not reply.failures:
                reply.failures.append(Failure("error", "reading inputs", adapter.describe(error)))
            return
        if change := _change(item, now, may_write=name in overwritten):
            reply.failures.append(Failure("mutated-input", name, change))


def _change(item: _Placed, now: Array, *, may_write: bool) -> str | None:
    if item.leaf.shape != item.operand.shape or now.shape != item.sent.shape:
        return f"its shape became {tuple(item.leaf.shape)}"
    if (now == item.sent).all():
        return None
    changed = np.asarray((now != item.sent) & ((now == now) | (item.sent == item.sent)))
    strides = item.operand.strides

    def own(array: Any) -> Array:
        return np.asarray(
            array.transpose(strides.permutation)[strides.window] if strides else array
        )

    inside = int(own(changed).sum())
    if inside and not may_write:
        at = tuple(map(int, np.argwhere(own(changed))[0]))
        return (
            f"{inside:,} of {item.operand.elements:,} elements changed: "
            f"{list(at)} was {own(item.sent)[at]:g} and is now {own(now)[at]:g}"
        )
    outside = int(changed.sum()) - inside
    return (
        f"its storage changed outside the view, at {outside:,} of {changed.size:,} places"
        if outside
        else None
    )
