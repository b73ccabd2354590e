"""Calling an op's reference or implementation with a case's arguments."""

import inspect
import pkgutil
from collections.abc import Mapping
from functools import cache
from typing import Any

from gradfuzz.case import Option
from gradfuzz.op import Function
from gradfuzz.pytorch import Tensor, torch

# A dtype given as an option is stored by name.
DTYPE_OPTIONS = {str(d): d for d in (torch.float32, torch.float16, torch.bfloat16)}


def resolve(implementation: Function | str) -> Function:
    if not isinstance(implementation, str):
        return implementation
    function: Function = pkgutil.resolve_name(implementation)
    return function


def call(function: Function, tensors: Mapping[str, Tensor], options: Mapping[str, Option]) -> Any:
    keywords: dict[str, Any] = dict(tensors)
    positional = [keywords.pop(name) for name in by_position(function, tuple(tensors))]
    for name, value in options.items():
        keywords[name] = DTYPE_OPTIONS.get(value, value) if isinstance(value, str) else value
    return function(*positional, **keywords)


@cache
def by_position(function: Function, names: tuple[str, ...]) -> tuple[str, ...]:
    """The leading tensors to pass by position: up to the last that has no parameter of its name."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:
        return names
    keywords = {name for name, p in parameters.items() if p.kind is not p.POSITIONAL_ONLY}
    unnamed = [index for index, name in enumerate(names) if name not in keywords]
    return names[: unnamed[-1] + 1] if unnamed else ()
