"""The dtypes that a kernel gets under autocast, which are not those that its caller passes."""

from dataclasses import replace
from functools import cache
from typing import Any

from gradfuzz.model.case import Strides
from gradfuzz.model.dtypes import FLOATS
from gradfuzz.model.pytorch import torch
from gradfuzz.recording.seen import SeenCall, SeenTensor

_DISPATCH_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "npu": "AutocastPrivateUse1"}
# The functions that reach autocast as an operator of another name.
_OPERATORS = {
    "__matmul__": "matmul",
    "__rmatmul__": "matmul",
    "cross_entropy": "cross_entropy_loss",
    "einsum": "bmm",
    "lstm": "linear",
    "gru": "linear",
    "rnn_relu": "linear",
    "rnn_tanh": "linear",
}


def autocast_dtype(device: str) -> torch.dtype | None:
    """None where autocast is off."""
    if device in _DISPATCH_KEYS and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


def as_the_kernel_got(call: SeenCall, device: str) -> SeenCall:
    """For a call that has returned under autocast.

    Whatever an op's rule is, to narrow, to widen or to promote, it casts all its float inputs to
    one dtype, and that is then the output's. An op without a rule gets them as they are.
    """
    dtype = next(output.dtype for output in call.outputs.values() if output.is_float)
    if not _has_a_rule(call.api, device):
        return call
    kwargs = {name: _cast(value, dtype) for name, value in call.kwargs.items()}
    return replace(call, args=_cast(call.args, dtype), kwargs=kwargs)


@cache
def _has_a_rule(api: str, device: str) -> bool:
    prefix, name, *_ = api.split(".")
    library = "aten" if prefix in ("Functional", "Tensor", "Torch", "Aten") else prefix.lower()
    operator = f"{library}::{_OPERATORS.get(name, name)}"
    return any(each.partition(".")[0] == operator for each in _operators_with_rules(device))


@cache
def _operators_with_rules(device: str) -> list[str]:
    return torch._C._dispatch_get_registrations_for_dispatch_key(_DISPATCH_KEYS[device])


def _cast(value: Any, dtype: str) -> Any:
    if isinstance(value, tuple):
        return tuple(_cast(item, dtype) for item in value)
    if not isinstance(value, SeenTensor) or value.dtype not in FLOATS or value.dtype == dtype:
        return value
    return replace(value, dtype=dtype, strides=_without_gaps(value.strides))


def _without_gaps(strides: Strides | None) -> Strides | None:
    """A cast makes a dense copy, whose axes are in the same order."""
    if strides is None:
        return None
    rank = len(strides.permutation)
    dense = Strides(strides.permutation, (1,) * rank, (0,) * rank)
    return dense if dense.kinds else None
