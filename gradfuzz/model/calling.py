"""Calling an op's reference or implementation with a case's arguments."""

import inspect
import pkgutil
import re
from collections.abc import Mapping
from functools import cache, lru_cache, wraps
from typing import Any, TypeVar

from gradfuzz.model.op import Function
from gradfuzz.model.operand import Option, argument_name
from gradfuzz.model.pytorch import F, Tensor, torch

Item = TypeVar("Item")

# An operand that is a member of a list argument, such as "ws[0]".
MEMBER_NAME = re.compile(r"(\w+)\[(0|[1-9]\d{0,5})\]", re.ASCII)
# A dtype given as an option is stored by name.
DTYPE_OPTIONS = {str(d): d for d in (torch.float32, torch.float16, torch.bfloat16)}


# As they are before torch_npu, or a preloaded kernel library, can replace any.
_FUNCTIONAL = {id(f): name for name, f in sorted(vars(F).items()) if callable(f)}


def functional_name(function: Function | str) -> str | None:
    return _FUNCTIONAL.get(id(function))


@cache
def resolve(implementation: Function | str) -> Function:
    """What a program in this process would get by that name."""
    if isinstance(implementation, str):
        function: Function = pkgutil.resolve_name(implementation)
        return function
    name = functional_name(implementation)
    if name is None or getattr(F, name) is implementation:
        return implementation

    @wraps(implementation)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return getattr(F, name)(*args, **kwargs)

    return replacement


def by_argument(operands: Mapping[str, Item]) -> dict[str, Item | list[Item]]:
    """Gathers "ws[0]", "ws[1]"..., which come in that order, into one list named "ws"."""
    arguments: dict[str, Any] = {}
    for name, item in operands.items():
        if "[" in name:
            arguments.setdefault(argument_name(name), []).append(item)
        else:
            arguments[name] = item
    return arguments


def arguments_of(
    function: Function, tensors: Mapping[str, Tensor], options: Mapping[str, Option]
) -> tuple[list[Any], dict[str, Any]]:
    keywords: dict[str, Any] = by_argument(tensors)
    positional = [keywords.pop(name) for name in by_position(function, tuple(keywords))]
    for name, value in options.items():
        keywords[name] = DTYPE_OPTIONS.get(value, value) if isinstance(value, str) else value
    return positional, keywords


def call(function: Function, tensors: Mapping[str, Tensor], options: Mapping[str, Option]) -> Any:
    positional, keywords = arguments_of(function, tensors, options)
    return function(*positional, **keywords)


@lru_cache(maxsize=1024)
def by_position(function: Function, names: tuple[str, ...]) -> tuple[str, ...]:
    """The leading tensors that are required in that very place, or have no parameter by name."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:
        return names
    if all(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return ()
    keywords = {name for name, p in parameters.items() if p.kind is not p.POSITIONAL_ONLY}
    required = [
        name
        for name, p in parameters.items()
        if p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty
    ]
    count = 0
    for index, name in enumerate(names, 1):
        if name not in keywords or list(names[:index]) == required[:index]:
            count = index
    return names[:count]


def taking(function: Function, names: tuple[str, ...]) -> Function:
    """Takes the tensors of those names in that order, and passes them on as `call` would."""
    count = len(by_position(function, names))

    def passing_on(*tensors: Any, **options: Any) -> Any:
        keywords = {names[place]: tensors[place] for place in range(count, len(names))}
        return function(*tensors[:count], **keywords, **options)

    return passing_on
