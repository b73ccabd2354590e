"""The signatures of PyTorch's functions. Those written in C++ have theirs in aten's schemas."""

import contextlib
import inspect
import keyword
import re
from collections.abc import Callable
from functools import cache
from inspect import Parameter, Signature
from typing import Any

from gradfuzz.model.operand import UPSTREAM
from gradfuzz.model.pytorch import torch

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


@cache
def schemas_of(name: str) -> list[Any]:
    """Those of aten's op that work on tensors, without the `out=` forms.

    aten also has TorchScript's arithmetic on plain numbers, and functions such as `save`.
    """
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()
    schemas = [getattr(packet, overload)._schema for overload in overloads]
    return [schema for schema in schemas if _works_on_tensors(schema)]


def _works_on_tensors(schema: Any) -> bool:
    if any(argument.is_out for argument in schema.arguments):
        return False
    takes_one = any("Tensor" in str(argument.type) for argument in schema.arguments)
    returns_one = any("Tensor" in str(result.type) for result in schema.returns)
    return takes_one and (returns_one or schema.is_mutable)


def written_by(name: str) -> set[str]:
    """The arguments that some overload of aten's op writes to."""
    return {
        python_name(argument.name)
        for schema in schemas_of(name)
        for argument in schema.arguments
        if argument.alias_info and argument.alias_info.is_write
    }


@cache
def aten_signatures(name: str) -> list[Signature]:
    """Each parameter is annotated with its type in the schema, such as "Optional[List[int]]"."""
    signatures = []
    for schema in schemas_of(name):
        # A few schemas have orders that Python does not allow.
        with contextlib.suppress(ValueError):
            signatures.append(Signature([_parameter(each) for each in schema.arguments]))
    return signatures


def _parameter(argument: Any) -> Parameter:
    return Parameter(
        python_name(argument.name),
        Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
        default=argument.default_value if argument.has_default_value() else Parameter.empty,
        annotation=str(argument.real_type),
    )


def python_signature(function: Callable[..., Any]) -> Signature | None:
    """None for a function written in C++, and for one that only passes `*args` on."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (ValueError, TypeError):
        return None
    if any(parameter.kind is Parameter.VAR_POSITIONAL for parameter in parameters):
        return None
    named = [parameter for parameter in parameters if parameter.kind not in _VARIADIC]
    return Signature([p.replace(name=python_name(p.name), annotation=p.empty) for p in named])


def python_name(parameter: str) -> str:
    """What a case calls the parameter. A script has a variable of that name."""
    if parameter == "self":
        return "input"
    is_taken = keyword.iskeyword(parameter) or re.fullmatch(rf"{UPSTREAM}\d*", parameter)
    return f"{parameter}_" if is_taken else parameter
