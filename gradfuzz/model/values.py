"""Turning a case into the exact arrays that both sides compute on."""

import hashlib
from dataclasses import replace
from typing import TypeVar

import numpy as np

from gradfuzz.model.dtypes import Array, rounded
from gradfuzz.model.op import Op
from gradfuzz.model.operand import CallData, Operand, shortened
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.model.recipes import Recipe, expand, repeated

Arrays = dict[str, Array]
AnyCall = TypeVar("AnyCall", bound=CallData)

# Operands up to this size are stored as exact values.
EXACT_ELEMENTS = 1024
# What lies between a strided float operand's elements: conspicuous in a result. Between integers
# lies 0, which is a valid index if a kernel reads it as one.
FILLER = 77


def arrays_of(op: Op, case: CallData) -> Arrays:
    if any(operand.repeat for operand in case.operands):
        period = arrays_of(op, replace(case, operands=tuple(map(shortened, case.operands))))
        return {o.name: _in_full(o, period[o.name]) for o in case.operands}
    arrays = {operand.name: array_of(operand) for operand in case.operands}
    if op.constrain is not None:
        dtypes = {operand.name: operand.dtype for operand in case.operands}
        for name, mended in op.constrain(dict(arrays), case.options).items():
            arrays[name] = rounded(np.asarray(mended), dtypes[name]).copy(order="C")
    return arrays


def array_of(operand: Operand) -> Array:
    if operand.repeat:
        return _in_full(operand, array_of(shortened(operand)))
    if isinstance(operand.values, Recipe):
        array = expand(operand.values, operand.shape, operand.dtype)
    else:
        pattern = rounded(np.array(operand.values, np.float64), operand.dtype)
        array = repeated(pattern, operand.elements).reshape(operand.shape)
    if operand.strides and operand.expanded_axes:
        return np.broadcast_to(unexpanded(operand, array), operand.shape).copy(order="C")
    return array


def _in_full(operand: Operand, period: Array) -> Array:
    repeat = operand.repeat
    return extended(period, repeat.axis, operand.shape[repeat.axis]) if repeat else period


def extended(period: Array, axis: int, length: int) -> Array:
    """`period` over and over along `axis`, to that length."""
    widths = [(0, length - size if a == axis else 0) for a, size in enumerate(period.shape)]
    return np.pad(period, widths, mode="wrap")


def fill_with_repeats(tensor: Tensor, period: Tensor, axis: int) -> Tensor:
    """Writes `period` over and over along `axis`, and needs no memory for it."""
    done, length = period.shape[axis], tensor.shape[axis]
    tensor.narrow(axis, 0, done).copy_(period)
    while done < length:
        more = min(done, length - done)
        tensor.narrow(axis, done, more).copy_(tensor.narrow(axis, 0, more))
        done += more
    return tensor


def unexpanded(operand: Operand, array: Array) -> Array:
    """The elements that an expanded operand really stores."""
    axes = operand.expanded_axes
    return array[tuple(slice(1) if axis in axes else slice(None) for axis in range(array.ndim))]


def expansions_hold(case: CallData, arrays: Arrays) -> bool:
    """Whether every expanded operand is still constant along its axes after the op's constraint."""
    return all(
        np.array_equal(
            np.broadcast_to(unexpanded(operand, arrays[operand.name]), operand.shape),
            arrays[operand.name],
            equal_nan=operand.is_float,
        )
        for operand in case.operands
        if operand.expanded_axes
    )


def with_exact_values(op: Op, case: AnyCall) -> AnyCall:
    """The same case, with the values of its small operands written out."""
    arrays = arrays_of(op, case)
    operands = (
        replace(operand, values=tuple(arrays[operand.name].astype(np.float64).ravel().tolist()))
        if operand.elements <= EXACT_ELEMENTS
        else operand
        for operand in case.operands
    )
    return replace(case, operands=tuple(operands))


def checksum(arrays: Arrays) -> str:
    digest = hashlib.sha256()
    for array in arrays.values():
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:16]


def storage_of(operand: Operand, array: Array) -> Array:
    """The dense tensor that a strided operand is a view of."""
    strides = operand.strides
    if strides is None:
        return array
    filler = FILLER if operand.is_float else 0
    storage = np.full(strides.storage_shape(operand.shape), filler, array.dtype)
    if array.size:
        storage.transpose(strides.permutation)[strides.window or ...] = unexpanded(operand, array)
    return storage


def host_array(tensor: Tensor) -> Array:
    """Widened on the CPU, since a cast on the device would be one more kernel under test."""
    host = tensor.detach().cpu()
    narrow = host.dtype in (torch.float16, torch.bfloat16)
    return (host.float() if narrow else host).numpy(force=True)
