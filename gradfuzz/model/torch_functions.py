"""PyTorch's functions by name, so that any of them can be an op without being declared.

A function has its last name, such as `conv2d`, unless one from an earlier namespace has that name
too. Then it has its namespace in front, as in `linalg_norm` and `Tensor_unfold`.
"""

import inspect
import pkgutil
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from inspect import Parameter, Signature
from typing import Any

from gradfuzz.model.preconditions import check_preconditions
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.model.signatures import aten_signatures, python_signature, schemas_of, written_by
from gradfuzz.model.subscripts import Name, is_subscript, names_in, value_of

# The earlier one gets a name that two have.
NAMESPACES = {
    "F": "torch.nn.functional",
    "torch": "torch",
    "Tensor": "torch.Tensor",
    "linalg": "torch.linalg",
    "special": "torch.special",
    "fft": "torch.fft",
    "aten": "torch.ops.aten",
    "masked": "torch.masked",
}
# aten's ops for these namespaces have the namespace in their names.
_PREFIXED_IN_ATEN = ("linalg", "special", "fft")
# torch.nn.functional keeps these only as wrappers of torch's.
_DEPRECATED_IN_F = ("sigmoid", "tanh")
# These compute a view, and are read rather than called.
_ATTRIBUTES = ("T", "H", "mT", "mH", "real", "data")
# Functions on tensors that neither aten nor `torch.overrides` lists.
_UNLISTED = ("upsample", "upsample_bilinear", "upsample_nearest", "__setitem__", "new_tensor")
# What aten's schemas do not mark as written to, by the function's last name.
_RUNNING_STATISTICS = ("running_mean", "running_var")
# After its result, each returns what it saves for its own backward kernel. Devices differ in the
# dtype, the shape and even the meaning of that, so it is judged through the gradients alone.
_NATIVE_NORMS = re.compile(r"_?native_\w+_norm(_legit(_no_training)?)?|_batch_norm_\w+_update")
_RANDOM_FILLS = ("uniform_", "normal_", "rand_like", "randn_like")
_RENORMALISING = ("embedding", "embedding_bag")
# These reach into autograd, memory or pickling, and some check nothing that they are given.
_NO_COMPUTATION = re.compile(
    r"backward|register_\w+|retain_grad|share_memory_|set_?|set_data|record_stream|_reshape_alias\w*"
    r"|_?sparse_\w+|__(setstate|reduce_ex|deepcopy|dlpack\w*|array\w*|format|repr)__"
)
# For an argument that no signature names: "arg2" is the third.
_BY_PLACE = re.compile(r"arg(\d{1,2})")
_CONSTANTS = {
    str(value): value
    for value in vars(torch).values()
    if type(value) in (torch.dtype, torch.memory_format, torch.layout)
}


@dataclass(frozen=True)
class TorchFunction:
    """It takes a case's tensors and options by name, and makes the call that they stand for."""

    namespace: str
    last_name: str

    def __call__(self, **arguments: Any) -> Any:
        check_preconditions(self.last_name, arguments)
        args, kwargs = self.arranged(arguments)
        args = [_constant(value) for value in args]
        kwargs = {name: _constant(value) for name, value in kwargs.items()}
        if self.is_attribute:
            return getattr(args[0], self.last_name)
        # It is looked up each time, since a kernel library may have replaced it.
        returned = self.function(*args, **kwargs)
        if returned is None and "input" in self.overwrites:
            # As `x[index] = value` does, it leaves its result in its first argument.
            return args[0]
        if _NATIVE_NORMS.fullmatch(self.last_name):
            returned = returned[0]
        statistics = [arguments[name].clone() for name in self._statistics_among(arguments)]
        if isinstance(returned, tuple | list):
            return *(output for output in returned if output is not None), *statistics
        return (returned, *statistics) if statistics else returned

    def _statistics_among(self, arguments: Mapping[str, Any]) -> list[str]:
        """A norm updates them in place. They count as its last outputs, so as to be compared."""
        return [name for name in _RUNNING_STATISTICS if arguments.get(name) is not None]

    @property
    def is_random(self) -> bool:
        """It is then seeded, so that a failure comes again with the same mask."""
        return "dropout" in self.last_name or self.last_name in _RANDOM_FILLS

    @property
    def function(self) -> Any:
        return getattr(_namespace(self.namespace), self.last_name, None)

    @property
    def is_attribute(self) -> bool:
        return self.namespace == "Tensor" and self.last_name in _ATTRIBUTES

    @property
    def aten_name(self) -> str:
        is_prefixed = self.namespace in _PREFIXED_IN_ATEN
        return f"{self.namespace}_{self.last_name}" if is_prefixed else self.last_name

    @property
    def name(self) -> str:
        is_first = _first_called(self.last_name) == self
        return self.last_name if is_first else f"{self.namespace}_{self.last_name}"

    @cached_property
    def is_written_in_python(self) -> bool:
        return self.namespace != "aten" and inspect.isfunction(inspect.unwrap(self.function))

    @cached_property
    def signatures(self) -> list[Signature]:
        own = python_signature(self.function) if self.is_written_in_python else None
        if own is not None:
            return [own]
        signatures = aten_signatures(self.aten_name)
        if self.namespace == "Tensor":
            return [_with_input_first(s) for s in signatures if "input" in s.parameters]
        return signatures

    @cached_property
    def overwrites(self) -> tuple[str, ...]:
        names = written_by(self.aten_name)
        is_in_place = self.last_name.endswith("_") and not self.last_name.endswith("__")
        if is_in_place or self.last_name == "__setitem__":
            names.add("input")
        if "batch_norm" in self.last_name or self.last_name == "instance_norm":
            names.update(_RUNNING_STATISTICS)
        return tuple(sorted(names))

    def overwrites_with(self, options: Mapping[str, object]) -> tuple[str, ...]:
        """The further inputs that these options make it write to."""
        is_renormalising = self.last_name in _RENORMALISING and "max_norm" in options
        return ("weight",) if is_renormalising else ()

    def arranged(self, arguments: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The required arguments by position, and the others by keyword."""
        given = _with_subscripts_read(arguments)
        positional = _positional_names(self, tuple(given))
        # A case leaves out what is None.
        args = [given.pop(name, None) for name in positional]
        return args, given

    def text(self, arguments: Mapping[str, Any]) -> str:
        """The call as code. `arguments` has a `Name` for each tensor."""
        if self.last_name == "__getitem__":
            index = arguments["index"]
            return f"input{index}" if is_subscript(index) else f"input[{index!r}]"
        args, kwargs = self.arranged(arguments)
        texts = [_code(value) for value in args]
        texts += [f"{name}={_code(value)}" for name, value in kwargs.items()]
        if self.is_attribute:
            return f"{texts[0]}.{self.last_name}"
        if self.namespace != "Tensor":
            path = "F" if self.namespace == "F" else NAMESPACES[self.namespace]
            call = f"{path}.{self.last_name}({', '.join(texts)})"
            is_cut = _NATIVE_NORMS.fullmatch(self.last_name)
            call += "[0]" if is_cut else ""
            if statistics := self._statistics_among(arguments):
                is_tuple = len(schemas_of(self.aten_name)[0].returns) > 1
                star = "*" if is_tuple and not is_cut else ""
                return f"({star}{call}, {', '.join(statistics)})"
            return call
        call = f"{texts[0]}.{self.last_name}({', '.join(texts[1:])})"
        return f"{call} or {texts[0]}" if self.last_name == "__setitem__" else call


@cache
def function_named(name: str) -> TorchFunction | None:
    """By any name that it has, which need not be its own: `linalg_inv` gives `inv`."""
    namespace, _, rest = name.partition("_")
    first = _first_called(name)
    is_aten_spelling = namespace in _PREFIXED_IN_ATEN and first and first.namespace == "aten"
    if first and not is_aten_spelling:
        return first
    return (function_in(namespace, rest) if namespace in NAMESPACES else None) or first


@cache
def function_in(namespace: str, last_name: str) -> TorchFunction | None:
    """The function, under the earliest namespace that has the very same one."""
    candidate = TorchFunction(namespace, last_name)
    if not _computes_on_tensors(candidate):
        return None
    first = _first_called(last_name)
    return first if first and first.function is candidate.function else candidate


@cache
def _first_called(last_name: str) -> TorchFunction | None:
    candidates = (TorchFunction(namespace, last_name) for namespace in NAMESPACES)
    return next(filter(_computes_on_tensors, candidates), None)


def _computes_on_tensors(candidate: TorchFunction) -> bool:
    """A case file names its op, so `torch.save` and its like must never be one."""
    namespace, last_name = candidate.namespace, candidate.last_name
    if candidate.is_attribute:
        return True
    if _NO_COMPUTATION.fullmatch(last_name) or (namespace == "F" and last_name in _DEPRECATED_IN_F):
        return False
    function = candidate.function
    if not callable(function) or isinstance(function, type):
        return False
    if namespace == "masked":
        return getattr(function, "__module__", "") == "torch.masked._ops"
    if schemas_of(candidate.aten_name) or last_name in _UNLISTED:
        return True
    return namespace != "aten" and id(function) in _overridable()


@cache
def _overridable() -> dict[int, Any]:
    by_namespace = torch.overrides.get_overridable_functions()
    return {id(function): function for each in by_namespace.values() for function in each}


@cache
def _namespace(name: str) -> Any:
    return Tensor if name == "Tensor" else pkgutil.resolve_name(NAMESPACES[name])


def _with_input_first(signature: Signature) -> Signature:
    """A method's own tensor comes first, which in `where` it does not."""
    parameters = sorted(signature.parameters.values(), key=lambda each: each.name != "input")
    return Signature(parameters, __validate_parameters__=False)


def names_by_place(function: TorchFunction, count: int) -> list[str]:
    """For the positional arguments of a call that none of the function's signatures fits."""
    names = ["input", *(f"arg{place}" for place in range(1, count))]
    if function.last_name in ("__getitem__", "__setitem__"):
        names[1:] = ["index", "value"]
    return names[:count]


@lru_cache(maxsize=4096)
def _positional_names(function: TorchFunction, given: tuple[str, ...]) -> list[str]:
    places = [int(match[1]) for name in given if (match := _BY_PLACE.fullmatch(name))]
    if function.last_name in ("__getitem__", "__setitem__"):
        return names_by_place(function, 2 if function.last_name == "__getitem__" else 3)
    if places or not function.signatures:
        return names_by_place(function, max(places, default=0) + 1)

    def misfits(signature: Signature) -> tuple[int, int]:
        unknown = [name for name in given if name not in signature.parameters]
        missing = [name for name in _required(signature) if name not in given]
        return len(unknown), len(missing)

    best = min(function.signatures, key=misfits)
    if "input" in given and "input" not in best.parameters:
        return ["input"]
    # Python has no way to pass `from` by name. It follows the tensor, as in `uniform_`.
    return list(dict.fromkeys([*_required(best), *({"from_"} & set(given))]))


def _required(signature: Signature) -> list[str]:
    return [
        name
        for name, parameter in signature.parameters.items()
        if parameter.default is Parameter.empty and parameter.kind is not Parameter.KEYWORD_ONLY
    ]


def _with_subscripts_read(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """An operand that a subscript names is no argument of its own."""
    given = dict(arguments)
    for name, value in arguments.items():
        if is_subscript(value):
            given[name] = value_of(value, arguments)
            for operand in names_in(value):
                given.pop(operand, None)
    return given


def _constant(value: Any) -> Any:
    """A case holds a dtype or a memory format by its name."""
    return _CONSTANTS.get(value, value) if type(value) is str else value


def _code(value: Any) -> str:
    return repr(Name(value) if type(value) is str and value in _CONSTANTS else value)
