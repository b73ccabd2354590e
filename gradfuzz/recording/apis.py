"""Matching an API's name with an op, and its arguments with the op's own."""

import contextlib
import inspect
from collections.abc import Callable
from functools import cache
from inspect import Parameter, Signature
from typing import Any

from gradfuzz.catalog import all_ops
from gradfuzz.model.op import Op
from gradfuzz.model.pytorch import F, torch
from gradfuzz.recording.seen import SeenCall, SeenTensor, UnusableCallError, tensors_in

Arguments = dict[str, Any]

# The APIs whose name is not their op's.
_OP_NAMES = {
    "_softmax": "softmax",
    "special_softmax": "softmax",
    "_log_softmax": "log_softmax",
    "special_log_softmax": "log_softmax",
    "_softmax_backward_data": "softmax_backward",
    "_log_softmax_backward_data": "log_softmax_backward",
    "_threshold": "threshold",
    "cross_entropy_loss": "cross_entropy",
    "nll_loss_nd": "nll_loss",
    "nll_loss2d": "nll_loss",
    "log_sigmoid": "logsigmoid",
    "native_layer_norm": "layer_norm",
    "fast_gelu": "npu_fast_gelu",
    "npu_add_relu": "add_relu",
}
# torch_npu's signatures, which are needed where it is not installed too: the tensors that a
# function requires, and its other parameters with their defaults.
_NPU_PARAMETERS: dict[str, tuple[tuple[str, ...], Arguments]] = {
    "npu_swiglu": (("input",), {"dim": -1}),
    "npu_geglu": (("input",), {"dim": -1, "approximate": 1, "activate_left": False}),
    "npu_scaled_masked_softmax": (("x", "mask"), {"scale": 1.0, "fixed_triu_mask": False}),
    "npu_cross_entropy_loss": (
        ("input", "target"),
        {
            "weight": None,
            "reduction": "mean",
            "ignore_index": -100,
            "label_smoothing": 0.0,
            "lse_square_scale_for_zloss": 0.0,
            "return_zloss": False,
        },
    ),
    "npu_rms_norm": (("input", "gamma"), {"epsilon": 1e-6}),
    "npu_add_rms_norm": (("x1", "x2", "gamma"), {"epsilon": 1e-6}),
    "npu_add_relu": (("x", "y"), {"through_fused": False}),
}
# These say how to call, warn or store, and change no value.
_WITHOUT_EFFECT = ("_stacklevel", "cudnn_enable", "input_dtype", "out")
# As aten numbers them.
_REDUCTIONS = {0: "none", 1: "mean", 2: "sum"}


def op_of(api: str) -> Op | None:
    name = _function_name(api)
    plain = name.removesuffix("_")
    candidates = (name, plain, _OP_NAMES.get(plain, ""))
    return next((all_ops()[name] for name in candidates if name in all_ops()), None)


def bind(op: Op, call: SeenCall) -> Arguments:
    """The call's arguments under the op's names and in its order, with defaults and no None."""
    own = next(iter(_signatures_of(op.reference)), None)
    kwargs = {_python_name(name): value for name, value in call.kwargs.items()}
    kwargs.pop("out", None)
    for signature in (*_signatures(call.api), *([own] if own else ())):
        try:
            bound = signature.bind(*call.args, **kwargs)
        except TypeError:
            continue
        bound.apply_defaults()
        defaults = {name: parameter.default for name, parameter in signature.parameters.items()}
        arguments = _modernised(op, dict(bound.arguments))
        if _function_name(call.api).endswith("_") and own and "inplace" in own.parameters:
            arguments["inplace"] = True
        return _under_own_names(op, own or signature, arguments, defaults)
    raise UnusableCallError(f"its arguments do not fit {op.name}")


def _function_name(api: str) -> str:
    """Without the prefix, and without the overload of "Aten.softmax.int"."""
    return api.split(".")[1] if "." in api else api


@cache
def _signatures(api: str) -> list[Signature]:
    """Those that a call of the API may have followed."""
    name = _function_name(api)
    if name in _NPU_PARAMETERS:
        tensors, others = _NPU_PARAMETERS[name]
        return [_signature_with(dict.fromkeys(tensors, Parameter.empty) | others)]
    if api.startswith("Functional.") and callable(function := getattr(F, name, None)):
        return _signatures_of(function)
    return _aten_signatures(name)


@cache
def _signatures_of(function: Callable[..., Any]) -> list[Signature]:
    try:
        return [inspect.signature(function)]
    except ValueError:
        # It is written in C++.
        return _aten_signatures(function.__name__)


def _aten_signatures(name: str) -> list[Signature]:
    packet: Any = getattr(torch.ops.aten, name, None)
    signatures = []
    for overload in packet.overloads() if hasattr(packet, "overloads") else ():
        arguments = getattr(packet, overload)._schema.arguments
        defaults = {
            _python_name(a.name): a.default_value if a.has_default_value() else Parameter.empty
            for a in arguments
        }
        # A few schemas have names or orders that Python does not allow.
        with contextlib.suppress(ValueError):
            if not any(argument.is_out for argument in arguments):
                signatures.append(_signature_with(defaults))
    return signatures


def _signature_with(defaults: Arguments) -> Signature:
    kind = Parameter.POSITIONAL_OR_KEYWORD
    return Signature([Parameter(name, kind, default=value) for name, value in defaults.items()])


def _python_name(parameter: str) -> str:
    return "input" if parameter == "self" else parameter


def _modernised(op: Op, arguments: Arguments) -> Arguments:
    """With the spellings of aten, and deprecated ones, turned into those of today's functions."""
    for name in _WITHOUT_EFFECT:
        arguments.pop(name, None)
    if type(reduction := arguments.get("reduction")) is int:
        arguments["reduction"] = _REDUCTIONS.get(reduction, reduction)
    averages, reduces = arguments.pop("size_average", None), arguments.pop("reduce", None)
    if averages is not None or reduces is not None:
        reduction = "sum" if averages is False else "mean"
        arguments["reduction"] = "none" if reduces is False else reduction
    if arguments.pop("half_to_float", False):
        arguments["dtype"] = str(torch.float32)
    first = next(tensors_in(arguments), None)
    if first and op.family == "softmax" and arguments.get("dim", 0) is None:
        # PyTorch's implicit choice.
        arguments["dim"] = 0 if len(first.shape) in (0, 1, 3) else 1
    return arguments


def _under_own_names(op: Op, own: Signature, given: Arguments, defaults: Arguments) -> Arguments:
    parameters = [p for p in own.parameters.values() if p.name not in _WITHOUT_EFFECT]
    arguments = {p.name: given[p.name] for p in parameters if p.name in given}
    # Tensors that the op calls otherwise keep their order.
    free = (parameter.name for parameter in parameters if parameter.name not in given)
    for name, value in given.items():
        if name in arguments:
            continue
        if any(tensors_in(value)) and (own_name := next(free, None)):
            arguments[own_name] = value
        elif value not in (None, defaults.get(name)) and not _is_implied(name, given):
            raise UnusableCallError(f"{op.name} has no argument {name!r}")
    ordered = {p.name: arguments.get(p.name, p.default) for p in parameters}
    return {k: v for k, v in ordered.items() if v is not None and v is not Parameter.empty}


def _is_implied(name: str, given: Arguments) -> bool:
    weight = given.get("weight")
    matches = isinstance(weight, SeenTensor) and given[name] == weight.shape
    return name == "normalized_shape" and matches
