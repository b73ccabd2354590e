"""Naming the arguments of a call of a PyTorch function that has no declaration."""

import itertools
from collections.abc import Iterator, Mapping
from inspect import Parameter, Signature
from typing import Any

from gradfuzz.model.signatures import python_name
from gradfuzz.model.subscripts import Name, subscript_of
from gradfuzz.model.torch_functions import TorchFunction, names_by_place
from gradfuzz.recording.seen import Opaque, SeenTensor, UnusableCallError

Arguments = dict[str, Any]

# These say where to put a result or how to warn, and change no value.
_WITHOUT_EFFECT = ("out", "_stacklevel", "device", "non_blocking", "pin_memory", "generator")
_LISTS_OF_SIZES = ("List[int]", "Optional[List[int]]")
# What Python may pass for each type in a schema, as far as that tells overloads apart.
_PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "Tensor": (SeenTensor,),
    "int": (int, SeenTensor),
    "float": (int, float, SeenTensor),
    "number": (int, float),
    "bool": (bool,),
    "str": (str,),
    "ScalarType": (str,),
    "MemoryFormat": (str,),
    "Device": (Opaque,),
}


def named_arguments(
    function: TorchFunction, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Arguments:
    """Each is a tensor, a tuple of tensors or an option. Those at their default are left out."""
    kwargs = {python_name(name): value for name, value in kwargs.items()}
    for name in _WITHOUT_EFFECT:
        kwargs.pop(name, None)
    if function.last_name == "to":
        # A case is on its target already, so only the cast is left of this call.
        args = tuple(arg for arg in args if not _is_device(arg))
    readings = [_reading(signature, args, kwargs) for signature in function.signatures]
    fitting = [reading for reading in readings if reading is not None]
    if fitting:
        _, named = min(fitting, key=lambda reading: reading[0])
    else:
        named = dict(zip(names_by_place(function, len(args)), args, strict=True)) | kwargs
        named = {name: value for name, value in named.items() if value is not None}
    arguments: Arguments = {}
    for name, value in named.items():
        if name not in _WITHOUT_EFFECT:
            arguments |= _storable(name, value)
    return arguments


def _is_device(value: Any) -> bool:
    is_name = isinstance(value, str) and not value.startswith("torch.")
    return is_name or value == Opaque("device")


def _reading(
    signature: Signature, args: tuple[Any, ...], kwargs: Arguments
) -> tuple[int, Arguments] | None:
    """The arguments under the signature's names, after the number of them that it does not suit."""
    parameters = signature.parameters
    unknown = {name: value for name, value in kwargs.items() if name not in parameters}
    known = {name: value for name, value in kwargs.items() if name in parameters}
    try:
        bound = signature.bind(*_with_sizes_gathered(signature, args), **known).arguments
    except TypeError:
        return None
    misfits = len(unknown) + sum(not _suits(parameters[name], bound[name]) for name in bound)
    named = {
        name: value for name, value in bound.items() if not _goes_unsaid(parameters[name], value)
    }
    return misfits, named | {name: value for name, value in unknown.items() if value is not None}


def _with_sizes_gathered(signature: Signature, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """`x.view(2, 3)` stands for `x.view((2, 3))`."""
    positional = [p for p in signature.parameters.values() if p.kind is not p.KEYWORD_ONLY]
    takes_sizes = len(positional) == 2 and positional[1].annotation in _LISTS_OF_SIZES
    if takes_sizes and len(args) > 1 and all(type(arg) is int for arg in args[1:]):
        return args[0], args[1:]
    return args


def _suits(parameter: Parameter, value: Any) -> bool:
    if parameter.annotation is Parameter.empty:
        return True
    return _is_of_type(parameter.annotation, value)


def _is_of_type(schema_type: str, value: Any) -> bool:
    outer, _, inner = schema_type.removesuffix("]").partition("[")
    if outer == "Optional":
        return value is None or _is_of_type(inner, value)
    if outer == "List":
        if isinstance(value, tuple | list):
            return all(_is_of_type(inner, item) for item in value)
        # One size may stand for all.
        return inner == "int" and type(value) is int
    if outer == "int" and isinstance(value, bool):
        return False
    return isinstance(value, _PYTHON_TYPES.get(outer, object))


def _goes_unsaid(parameter: Parameter, value: Any) -> bool:
    default = parameter.default
    if value is None:
        # C++ takes None for "as by default". In Python it may mean something else.
        is_from_schema = parameter.annotation is not Parameter.empty
        is_optional = is_from_schema and parameter.annotation.startswith("Optional")
        return default in (None, Parameter.empty) or (is_from_schema and not is_optional)
    if isinstance(default, list):
        default = tuple(default)
    return type(value) is type(default) and bool(value == default)


def _storable(name: str, value: Any) -> Arguments:
    """The argument as a case holds it, after any tensors that have to be taken out of it."""
    if isinstance(value, SeenTensor | bool | int | float | str):
        return {name: value}
    if isinstance(value, tuple | list) and name != "index":
        are_tensors = bool(value) and all(isinstance(item, SeenTensor) for item in value)
        if are_tensors or all(type(item) is int for item in value):
            return {name: tuple(value)}
    tensors: Arguments = {}
    variables = (f"{name}_{number}" for number in itertools.count())
    text = subscript_of(_with_names(name, value, tensors, variables))
    return {**tensors, name: text}


def _with_names(name: str, value: Any, tensors: Arguments, variables: Iterator[str]) -> Any:
    def named(item: Any) -> Any:
        return _with_names(name, item, tensors, variables)

    if isinstance(value, SeenTensor):
        variable = next(variables)
        tensors[variable] = value
        return Name(variable)
    if isinstance(value, tuple | list):
        return type(value)(map(named, value))
    if isinstance(value, slice):
        return slice(named(value.start), named(value.stop), named(value.step))
    if value is None or value is Ellipsis or isinstance(value, bool | int | float | str):
        return value
    raise UnusableCallError(f"a case cannot hold its argument {name!r}")
