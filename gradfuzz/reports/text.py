"""A finding as text, short enough to paste."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from gradfuzz.catalog import find_op
from gradfuzz.model import formats
from gradfuzz.model.calling import DTYPE_OPTIONS, by_argument, by_position, functional_name
from gradfuzz.model.case import GRADIENTS, Case, Operand, Option, Strides
from gradfuzz.model.device_settings import setting_in_words
from gradfuzz.model.dtypes import Array, rounded
from gradfuzz.model.failure import CannStandard, Failure
from gradfuzz.model.op import Function
from gradfuzz.model.operand import shortened
from gradfuzz.model.recipes import Recipe
from gradfuzz.model.subscripts import Name, without_data
from gradfuzz.model.torch_functions import TorchFunction
from gradfuzz.model.values import array_of
from gradfuzz.reports.wording import without_numbers

_VALUES_SHOWN = 12
_EXCEPTIONS_SHOWN = 4
_LONGEST_CYCLE = 8
_LABEL_WIDTH = 8
# A larger operand is described from a smaller one with the same recipe.
_MOST_ELEMENTS_READ = 2**24


_DERIVED = {"grad": "gradient of", "grad2": "second derivative of", "tangent": "JVP of"}
_TITLES = {
    "wrong-value": "wrong {}",
    "imprecise": "imprecise {}",
    "wrong-shape": "wrong shape of {}",
    "wrong-dtype": "wrong dtype of {}",
    "missing-gradient": "missing {}",
    "mutated-input": "{} was modified",
    "error": "error in {}",
    "leak": "memory leak",
    "biased": "biased {}",
    "accepts-invalid": "an invalid call is accepted",
    "violation": "property violated in {}",
}


def describe(case: Case, failure: Failure, target: str, lines: dict[str, str]) -> str:
    body = [*describe_call(case), failure.message, *_labelled(lines)]
    return "\n  ".join([f"{case.op}: {title(failure)} on {target}", *body])


def describe_without_values(
    case: Case, failure: Failure, target: str, lines: dict[str, str]
) -> str:
    width = max(len(operand.name) for operand in case.operands)
    options = case.options if find_op(case.op).is_declared else without_data(case.options)
    body = [_call(replace(case, options=options))]
    body += [f"{operand.name:{width}}  {_layout(operand)}" for operand in case.operands]
    if case.property_name != GRADIENTS:
        body += _labelled({"property": case.property_name})
    body += _settings(case)
    body.append(without_numbers(failure.message))
    body += _labelled({"values": "they may be a model's, so they stay in the case file", **lines})
    return "\n  ".join([f"{case.op}: {title(failure)} on {target}", *body])


def describe_standard(standard: CannStandard) -> str:
    verdict = "would pass it" if standard.passes else "fails it too"
    # Rounded down, so that a share just short of the 99% that is asked for does not read as that.
    percent = math.floor(standard.matched * 1000) / 10
    error = "not finite" if standard.max_error is None else f"{standard.max_error:.3g}"
    return f"standard {standard.version} {verdict}: {percent:g}% match, largest error {error}"


def describe_call(case: Case) -> list[str]:
    width = max(len(operand.name) for operand in case.operands)
    lines = [_call(case)]
    lines += [f"{operand.name:{width}}  {_operand(operand)}" for operand in case.operands]
    if case.property_name != GRADIENTS:
        lines += _labelled({"property": case.property_name})
    lines += _labelled({name: _extra(extra, case) for name, extra in case.extras.items()})
    return lines + _settings(case)


def _settings(case: Case) -> list[str]:
    words = [setting_in_words(name, value) for name, value in case.settings.changed.items()]
    return _labelled({"settings": ", ".join(words)})


def title(failure: Failure) -> str:
    """What went wrong, such as "wrong gradient of input (again)"."""
    result, _, label = failure.result.partition("@")
    name, _, suffix = result.rpartition(".")
    subject = f"{_DERIVED[suffix]} {name}" if name and suffix in _DERIVED else result
    text = _TITLES.get(failure.kind, failure.kind).format(subject)
    return f"{text} ({label})" if label else text


def _labelled(lines: dict[str, str]) -> list[str]:
    return [f"{label:{_LABEL_WIDTH}} {text}" for label, text in lines.items() if text]


def _call(case: Case) -> str:
    op = find_op(case.op)
    # Only the target can read the signature of a "module:function", so the reference's stands in.
    is_unread = isinstance(op.implementation, str) and not op.built_in
    signed = op.reference if is_unread else op.implementation
    return call_text(signed, function_name(op.implementation), case)


def _extra(extra: Option | Case, case: Case) -> str:
    """An option, or another call with those of its operands that differ from the case's."""
    if not isinstance(extra, Case):
        return _option(extra)
    ours = {operand.name: operand for operand in case.operands}
    differences = []
    for operand in extra.operands:
        counterpart = ours.get(operand.name)
        if counterpart is None or _layout(operand) != _layout(counterpart):
            same_values = counterpart and _same_values(operand, counterpart)
            difference = _layout(operand) if same_values else _operand(operand)
            differences.append(f"{operand.name} {difference}")
        elif not operand.same_as and not _same_values(operand, counterpart):
            differences.append(f"{operand.name} {_values(operand)}")
    return f"{_call(extra)} with {'; '.join(differences) or 'the same operands'}"


def _same_values(a: Operand, b: Operand) -> bool:
    # They are also compared by their text, in which NaN equals NaN.
    return a.shape == b.shape and (a.values == b.values or repr(a.values) == repr(b.values))


def function_name(function: Function | str) -> str:
    if isinstance(function, str):
        return function.replace(":", ".")
    name = getattr(function, "__name__", "")
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type):
        return f"{owner.__name__}.{name}"
    if public := functional_name(function):
        return f"F.{public}"
    return name if name.isidentifier() else "implementation"


def variable_name(operand_name: str) -> str:
    """What a script calls an operand: ws_0 for "ws[0]"."""
    return operand_name.replace("[", "_").removesuffix("]")


def call_text(function: Function | str, name: str, case: Case) -> str:
    variables = by_argument({o.name: Name(variable_name(o.name)) for o in case.inputs})
    if isinstance(function, TorchFunction):
        return function.text({**variables, **case.options})
    texts = {k: f"[{', '.join(v)}]" if isinstance(v, list) else v for k, v in variables.items()}
    names = tuple(texts)
    positional = names if isinstance(function, str) else by_position(function, names)
    arguments = [text if key in positional else f"{key}={text}" for key, text in texts.items()]
    arguments += [f"{key}={_option(value)}" for key, value in case.options.items()]
    return f"{name}({', '.join(arguments)})"


def _option(value: Option) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f"float({str(value)!r})"
    return str(value) if value in DTYPE_OPTIONS else repr(value)


def _operand(operand: Operand) -> str:
    values = "" if operand.same_as else _values(operand)
    return f"{_layout(operand)}  {values}".rstrip()


def _layout(operand: Operand) -> str:
    if operand.same_as:
        return f"the same tensor as {operand.same_as}"
    parts = [operand.dtype, str(operand.shape)]
    if operand.format != formats.NO_CAST:
        parts.append(f"format {operand.format} {formats.NAMES[operand.format]}")
    if operand.strides:
        strides = _in_elements(operand.strides, operand.shape)
        parts.append(f"{', '.join(operand.stride_kinds)}: strides {strides}")
    return " ".join(parts)


def _in_elements(strides: Strides, shape: tuple[int, ...]) -> tuple[int, ...]:
    """As `Tensor.stride()` gives them."""
    storage = strides.storage_shape(shape)
    places = zip(strides.permutation, strides.steps, strict=True)
    return tuple(math.prod(storage[place + 1 :]) * step for place, step in places)


def _values(operand: Operand) -> str:
    if repeat := operand.repeat:
        return f"{_values(shortened(operand))}; repeats every {repeat.period} on axis {repeat.axis}"
    origin: str = operand.values.distribution if isinstance(operand.values, Recipe) else "values"
    if origin == "whole":
        # That is the stored name of a recipe of integers.
        origin = "integers"
    if operand.elements > _MOST_ELEMENTS_READ:
        if origin == "pooled":
            return "indices from max pooling"
        return _spread(origin, array_of(_smaller(operand)), located=False)
    array = array_of(operand)
    if array.size <= _VALUES_SHOWN:
        return literal(array, operand.dtype) if array.size else ""
    if (pattern := cycle_of(array)) is not None:
        text = literal(pattern, operand.dtype)
        return f"all {text[1:-1]}" if len(pattern) == 1 else f"{text} repeated"
    common = 0 if np.count_nonzero(array == 0) >= np.count_nonzero(array == 1) else 1
    others = np.flatnonzero(array != common)
    if len(others) <= _EXCEPTIONS_SHOWN:
        return f"all {common} but " + ", ".join(
            f"{literal(array.flat[at], operand.dtype)} at {_index(at, array)}" for at in others
        )
    return _spread(origin, array, located=True)


def _smaller(operand: Operand) -> Operand:
    shape = list(operand.shape)
    while math.prod(shape) > _MOST_ELEMENTS_READ:
        shape[shape.index(max(shape))] //= 2
    return replace(operand, shape=tuple(shape), strides=None)


def _spread(origin: str, array: Array, *, located: bool) -> str:
    """The range of the finite values, and then every kind of value that is not finite."""
    is_finite = np.isfinite(array)
    finite = array if is_finite.all() else array[is_finite]
    parts = []
    if finite.size:
        parts.append(f"{origin} from {finite.min():g} to {finite.max():g}")
    if finite.size < array.size:
        masks = {"nan": np.isnan(array), "inf": np.isposinf(array), "-inf": np.isneginf(array)}
        for name, mask in masks.items():
            places = np.flatnonzero(mask)
            if places.size:
                parts.append(f"{name} at {_places(places, array)}" if located else f"some {name}")
    return ", ".join(parts)


def _places(places: Array, array: Array) -> str:
    if len(places) > _EXCEPTIONS_SHOWN:
        return f"{_index(places[0], array)} and {len(places) - 1:,} more places"
    return " and ".join(str(_index(at, array)) for at in places)


def _index(flat_index: Any, array: Array) -> list[int]:
    return list(map(int, np.unravel_index(flat_index, array.shape)))


def cycle_of(array: Array) -> Array | None:
    """The few values that `array` repeats, if it does."""
    flat = array.ravel()
    # The start rules most periods out, which spares copying millions of elements for each.
    parts = flat[: 2 * _LONGEST_CYCLE], flat
    for period in range(1, min(_LONGEST_CYCLE, flat.size // 2) + 1):
        if all(part[period:].tobytes() == part[:-period].tobytes() for part in parts):
            return flat[:period]
    return None


def literal(array: Any, dtype: str) -> str:
    """Nested lists, with the fewest digits that give each value back exactly."""
    if np.ndim(array):
        return f"[{', '.join(literal(item, dtype) for item in array)}]"
    value = array.item()
    if not isinstance(value, float) or not math.isfinite(value):
        return str(value)
    if value % 1 == 0 and abs(value) < 1e9:
        return f"{value:.0f}."
    texts = (f"{value:.{digits}g}" for digits in range(1, 18))
    return next(text for text in texts if rounded(np.array([float(text)]), dtype)[0] == value)
