"""From a written case to the call that runs its kernel."""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from gradfuzz.model.dtypes import FLOATS
from gradfuzz.recording.apis import op_of
from gradfuzz.recording.cann.aclnn import APIS
from gradfuzz.recording.cann.building import call, leaf
from gradfuzz.recording.cann.kernels import KERNELS
from gradfuzz.recording.cann.written import WrittenCase
from gradfuzz.recording.seen import SeenCall, SeenTensor, UnusableCallError

NO_FUNCTION = "no PyTorch function or declared op is known to run it"
_ACLNN = "aclnn"
_IN_PLACE = "inplace_"
# TTK names a Python function by its module.
_MODULES = {
    "torch.nn.functional": "Functional",
    "torch.ops.aten": "Aten",
    "torch.ops.npu": "NPU",
    "torch.Tensor": "Tensor",
    "torch_npu": "NPU",
    "torch": "Torch",
}
# It lets the cube unit round its operands, which torch_npu decides by its own settings.
_CHOSEN_BY_TORCH_NPU = "cube_math_type"
_MOST_DRAWS = 6
_WORD_STARTS = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


def _bare(name: str) -> str:
    """A kernel is "leaky_relu" in one place of CANN, and "LeakyRelu" in another."""
    return name.replace("_", "").lower()


_ROWS = {_bare(_ACLNN + name): row for name, row in APIS.items()}
_ROWS |= {_bare(name): row for name, row in KERNELS.items()}


def call_of(case: WrittenCase) -> SeenCall:
    """Raises `UnusableCallError`."""
    return replace(_first_reading(case), other_readings=partial(_other_readings, case))


def _other_readings(case: WrittenCase) -> Iterator[SeenCall]:
    """Two things in the first reading are our own choice, and may keep it from being compared."""
    first = _first_reading(case)
    # A forward kernel's case does not ask for the backward pass, which the target may lack.
    if first.written_for == "forward":
        yield _without_gradients(first)
    # A draw from a range may give zeros everywhere, as a mean of -90 does for a GELU.
    if case.redrawn is not None:
        for draw in range(1, _MOST_DRAWS):
            with contextlib.suppress(UnusableCallError, ValueError, OverflowError):
                yield _first_reading(case.redrawn(draw))


def _without_gradients(seen: SeenCall) -> SeenCall:
    def constant(value: Any) -> Any:
        return replace(value, requires_grad=False) if isinstance(value, SeenTensor) else value

    kwargs = {name: constant(value) for name, value in seen.kwargs.items()}
    return replace(seen, args=tuple(map(constant, seen.args)), kwargs=kwargs)


def _first_reading(case: WrittenCase) -> SeenCall:
    seen = _call_that_runs(case)
    return replace(seen, written_for="backward" if seen.upstreams else "forward")


def _call_that_runs(case: WrittenCase) -> SeenCall:
    attributes = {_parameter_name(name): value for name, value in case.attributes.items()}
    attributes.pop(_CHOSEN_BY_TORCH_NPU, None)
    row = _ROWS.get(_bare(case.name))
    if row is None:
        return _call_by_name(case.name, case.args, attributes)
    try:
        return _call_by_row(row, case, attributes)
    except (TypeError, ValueError, AttributeError, LookupError):
        # A file can hold anything in any place, such as a number where a tensor belongs.
        named = f", with the attributes {', '.join(case.attributes)}" if case.attributes else ""
        raise UnusableCallError(f"its arguments do not fit {case.name}{named}") from None


def _call_by_row(
    row: Callable[..., SeenCall], case: WrittenCase, attributes: dict[str, Any]
) -> SeenCall:
    parameters = inspect.signature(row).parameters
    if "data_format" in parameters and not case.name.startswith(_ACLNN):
        attributes = {"data_format": case.layout, **attributes}
    # In an API, attributes may come between the tensors.
    args = list(case.args)
    for place, parameter in enumerate(parameters.values()):
        is_positional = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        if is_positional and parameter.name in attributes and place < len(args):
            args.insert(place, attributes.pop(parameter.name))
    return row(*args, **attributes)


def _call_by_name(name: str, args: tuple[Any, ...], attributes: dict[str, Any]) -> SeenCall:
    """Most of CANN's names and orders of arguments are aten's own."""
    api = next(filter(op_of, _apis_named(name)), None)
    if api is None:
        raise UnusableCallError(NO_FUNCTION)
    seen = call(api, *args, **attributes)
    # A backward op is the kernel itself, and need have no derivative.
    is_forward = not api.endswith(("_backward", "_grad"))
    if is_forward and args and isinstance(args[0], SeenTensor) and args[0].dtype in FLOATS:
        return replace(seen, args=(leaf(args[0]), *args[1:]))
    return seen


def _apis_named(name: str) -> list[str]:
    module, _, function = name.rpartition(".")
    if module:
        return [f"{_MODULES[module]}.{function}"] if module in _MODULES else []
    words = _snake_case(name.removeprefix(_ACLNN))
    if words.startswith(_IN_PLACE):
        words = f"{words.removeprefix(_IN_PLACE)}_"
    return [f"Aten.{words}", f"NPU.npu_{words}"] if words.isidentifier() else []


def _parameter_name(attribute: str) -> str:
    return _snake_case(attribute).removesuffix("_optional")


def _snake_case(name: str) -> str:
    return _WORD_STARTS.sub("_", name).lower()
