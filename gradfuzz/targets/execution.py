"""Running one request on an adapter. This happens inside the worker."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gradfuzz.catalog import find_op, find_steps
from gradfuzz.model.case import OUTPUT, Case, Operand
from gradfuzz.model.dtypes import Array, dtype_name
from gradfuzz.model.errors import GradfuzzError
from gradfuzz.model.failure import Failure
from gradfuzz.model.placing import leaf_in, on_host
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.model.steps import BoundCall, Place, forward_and_backward
from gradfuzz.model.values import Arrays, arrays_of, host_array, storage_of
from gradfuzz.targets.adapter import Adapter
from gradfuzz.targets.giant import change_in, giant_storage, read_result
from gradfuzz.targets.messages import Reply, Request


@dataclass
class Placed:
    operand: Operand
    sent: Array
    storage: Tensor
    leaf: Tensor


def execute(adapter: Adapter, request: Request) -> Reply:
    case, reply = request.case, Reply()
    if adapter.implementation(find_op(case.op)) is None:
        return Reply(excuse="absent")
    steps = find_steps(*request.steps) if request.steps else forward_and_backward
    call = None
    try:
        placed = place(adapter, case, request.arrays)
        reply.downgraded = [
            name
            for name, item in placed.items()
            if adapter.format_of(item.leaf) != max(item.operand.format, 0)
        ]
        arguments = {name: _argument(adapter, value) for name, value in request.arguments.items()}
        call = _bound(adapter, case, placed)
        if find_op(case.op).is_random:
            torch.manual_seed(0)
        for results in steps(call, **arguments):
            for name, tensor in results.items():
                # An in-place call owes its result to the input's memory.
                if name == OUTPUT and case.options.get("inplace"):
                    tensor = call.inputs[case.inputs[0].name]
                if case.repeats and tensor is not None:
                    _note_giant(case, name, tensor, reply)
                else:
                    reply.results[name] = None if tensor is None else _copied(tensor)
    except GradfuzzError:
        raise
    except Exception as error:
        adapter.classify(error, reply)
        reply.detail = reply.detail or adapter.describe(error)
        stage = call.stage if call else "cast"
        reply.failures.append(Failure("error", stage, adapter.describe(error)))
    if call is not None:
        reply.failures += [Failure("violation", *complaint) for complaint in call.complaints]
        if not (reply.spoilt or reply.excuse):
            _check_inputs(adapter, case, placed, reply)
    return reply


def place(where: Place, case: Case, arrays: Arrays) -> dict[str, Placed]:
    placed: dict[str, Placed] = {}
    for operand in case.operands:
        twin = placed.get(operand.same_as or "")
        placed[operand.name] = twin or _place(where, operand, arrays[operand.name])
    return placed


def _place(where: Place, operand: Operand, array: Array) -> Placed:
    if operand.repeat:
        sent, host = array, giant_storage(operand, array)
    else:
        sent = storage_of(operand, array)
        host = on_host(operand, sent)
    is_in_place = operand.repeat and where.device == "cpu"
    storage = host if is_in_place else where.upload(host, operand.format)
    return Placed(operand, sent, storage, leaf_in(storage, operand))


def _argument(adapter: Adapter, value: Any) -> Any:
    """The steps get another case as a call of its own."""
    if not isinstance(value, Case):
        return value
    return _bound(adapter, value, place(adapter, value, arrays_of(find_op(value.op), value)))


def _bound(adapter: Adapter, case: Case, placed: dict[str, Placed]) -> BoundCall:
    op = find_op(case.op)
    function = adapter.implementation(op)
    assert function is not None
    return BoundCall(
        lambda tensors: adapter.forward(function, tensors, case.options),
        {operand.name: placed[operand.name].leaf for operand in case.inputs},
        {output: placed[operand.name].leaf for output, operand in case.upstreams.items()},
        adapter,
        op.overwritten_among(case.input_names, case.options),
    )


def _copied(tensor: Tensor) -> tuple[str, Array]:
    """A later step may still write to the tensor, whose memory the array can share."""
    array = host_array(tensor)
    return dtype_name(tensor.dtype), array if array.flags.owndata else array.copy(order="C")


def _note_giant(case: Case, name: str, tensor: Tensor, reply: Reply) -> None:
    array, origins = read_result(case, name, tensor)
    reply.results[name] = dtype_name(tensor.dtype), array
    reply.origins |= {name: origins} if origins else {}


def _check_inputs(adapter: Adapter, case: Case, placed: dict[str, Placed], reply: Reply) -> None:
    overwritten = find_op(case.op).overwritten_among(case.input_names, case.options)
    for name, item in placed.items():
        if name != item.operand.name:
            continue
        try:
            change = _change(item, may_write=name in overwritten)
        except Exception as error:
            adapter.classify(error, reply)
            if not reply.failures:
                reply.failures.append(Failure("error", "reading inputs", adapter.describe(error)))
            return
        if change:
            reply.failures.append(Failure("mutated-input", name, change))


def _change(item: Placed, *, may_write: bool) -> str | None:
    if item.operand.repeat and item.leaf.shape == item.operand.shape:
        return change_in(item.operand, item.sent, item.storage, may_write=may_write)
    now = item.sent if item.operand.repeat else host_array(item.storage)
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
