"""Matching an API's name with an op, and its arguments with the op's own."""

import inspect
from collections.abc import Callable
from functools import cache
from inspect import Parameter, Signature
from typing import Any

from gradfuzz.catalog import all_ops
from gradfuzz.model.op import Op, find_op
from gradfuzz.model.pytorch import F, torch
from gradfuzz.model.signatures import aten_signatures, python_name, python_signature
from gradfuzz.model.torch_functions import TorchFunction, function_in, function_named
from gradfuzz.recording.binding import Arguments, named_arguments
from gradfuzz.recording.fused_ops import FUSED_PARAMETERS
from gradfuzz.recording.seen import SeenCall, SeenTensor, UnusableCallError, tensors_in

__all__ = ["Arguments", "bind", "op_of"]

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
    "batch_norm_gather_stats_update": "npu_batch_norm_gather_stats_update",
    "npu_add_relu": "add_relu",
}
_NAMESPACES = {
    "Functional": "F",
    "Torch": "torch",
    "Tensor": "Tensor",
    "Aten": "aten",
    "VF": "torch",
}
_OPERATORS = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "div": "div"}
_OPERATORS |= {"pow": "pow", "mod": "remainder", "floordiv": "floor_divide", "matmul": "matmul"}
# Methods that are another one's work. A move between devices is what every case begins with.
_SAME_METHODS = {
    **{f"__{operator}__": method for operator, method in _OPERATORS.items()},
    **{f"__i{operator}__": f"{method}_" for operator, method in _OPERATORS.items()},
    **{"__neg__": "neg", "__abs__": "abs", "__rtruediv__": "__rdiv__"},
    **dict.fromkeys(("cpu", "cuda", "npu"), "to"),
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
    **FUSED_PARAMETERS,
}
# These say how to call, warn or store, and change no value.
_WITHOUT_EFFECT = {"_stacklevel", "cudnn_enable", "input_dtype", "out"}
_WITHOUT_EFFECT |= {"gen_mask_parallel", "sync", "restore_shape", "tuning_config"}
# As aten numbers them.
_REDUCTIONS = {0: "none", 1: "mean", 2: "sum"}


def op_of(api: str) -> Op | None:
    """The declared op that the API computes, or else PyTorch's function as an op of its own."""
    name = _function_name(api)
    plain = name.removesuffix("_")
    candidates = (name, plain, _OP_NAMES.get(plain, ""))
    if declared := next((all_ops()[name] for name in candidates if name in all_ops()), None):
        return declared
    function = _function_of(api)
    return find_op(_usual_form(function).name) if function else None


@cache
def _function_of(api: str) -> TorchFunction | None:
    namespace, name = _NAMESPACES.get(api.partition(".")[0]), _function_name(api)
    if namespace is None:
        return None
    if namespace == "Tensor":
        return function_in(namespace, _SAME_METHODS.get(name, name))
    # The functions of torch.linalg and its like are known by aten's names, such as "linalg_inv".
    return function_in(namespace, name) or function_named(name)


@cache
def _usual_form(function: TorchFunction) -> TorchFunction:
    """`x.sum(0)`, `torch.sum(x, 0)` and aten's `sum` are one op."""
    usual = function_named(function.aten_name)
    if usual is None or function.namespace not in ("Tensor", "aten"):
        return function
    if function.namespace == "aten":
        return function if usual.is_written_in_python else usual
    if usual.namespace == "F" and usual.is_written_in_python:
        # Such as F.unfold, which has nothing to do with the method.
        return function
    orders = [list(signature.parameters) for signature in usual.signatures]
    takes_the_tensor_later = any("input" in order[1:] for order in orders)
    takes_it_first = any(order[:1] == ["input"] for order in orders)
    return function if takes_the_tensor_later and not takes_it_first else usual


def _as_a_function_call(call: SeenCall) -> tuple[tuple[Any, ...], Arguments]:
    """A method that is written in Python may have other names for what it requires."""
    function = _function_of(call.api)
    is_method = function and function.namespace == "Tensor" and function.is_written_in_python
    signature = python_signature(function.function) if function and is_method else None
    args, kwargs = list(call.args), dict(call.kwargs)
    for parameter in list(signature.parameters.values())[len(args) :] if signature else ():
        if parameter.default is parameter.empty and parameter.name in kwargs:
            args.append(kwargs.pop(parameter.name))
    return tuple(args), kwargs


def bind(op: Op, call: SeenCall) -> Arguments:
    """The call's arguments under the op's names and in its order, with no None.

    A declared op's defaults are written out, since its known issues go by them.
    """
    if isinstance(op.reference, TorchFunction):
        return named_arguments(op.reference, *_as_a_function_call(call))
    own = next(iter(_signatures_of(op.reference)), None)
    kwargs = {python_name(name): value for name, value in call.kwargs.items()}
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
    return aten_signatures(name)


@cache
def _signatures_of(function: Callable[..., Any]) -> list[Signature]:
    try:
        return [inspect.signature(function)]
    except ValueError:
        # It is written in C++.
        return aten_signatures(function.__name__)


def _signature_with(defaults: Arguments) -> Signature:
    kind = Parameter.POSITIONAL_OR_KEYWORD
    return Signature([Parameter(name, kind, default=value) for name, value in defaults.items()])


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
    free = (p.name for p in parameters if p.name not in given and p.kind is not p.KEYWORD_ONLY)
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
