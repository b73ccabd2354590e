"""A finding as text, short enough to paste."""

import math
from typing import Any

import numpy as np

from gradfuzz.catalog import find_op
from gradfuzz.model import formats
from gradfuzz.model.calling import DTYPE_OPTIONS, by_position, functional_name
from gradfuzz.model.case import OUTPUT, Case, Operand, Option
from gradfuzz.model.dtypes import Array, rounded
from gradfuzz.model.failure import Failure
from gradfuzz.model.op import Function
from gradfuzz.model.recipes import Recipe
from gradfuzz.model.values import array_of

_VALUES_SHOWN = 12
_LONGEST_CYCLE = 8


def describe(case: Case, failure: Failure, target: str, lines: dict[str, str]) -> str:
    implementation = find_op(case.op).implementation
    width = max(len(operand.name) for operand in case.operands)
    operands = [f"{operand.name:{width}}  {_operand(operand)}" for operand in case.operands]
    extra = [f"{label:8} {text}" for label, text in lines.items() if text]
    body = [
        call_text(implementation, function_name(implementation), case),
        *operands,
        failure.message,
        *extra,
    ]
    return "\n  ".join([f"{case.op}: {_what(failure)} on {target}", *body])


def _what(failure: Failure) -> str:
    name = failure.result.removesuffix(".grad")
    result = name if name == OUTPUT else f"gradient of {name}"
    return {
        "wrong-value": f"wrong {result}",
        "imprecise": f"imprecise {result}",
        "wrong-shape": f"wrong shape of {result}",
        "wrong-dtype": f"wrong dtype of {result}",
        "missing-gradient": f"missing {result}",
        "mutated-input": f"{name} was modified",
        "error": f"error in {name}",
    }.get(failure.kind, failure.kind)


def function_name(function: Function | str) -> str:
    if isinstance(function, str):
        return function.replace(":", ".")
    name = getattr(function, "__name__", "")
    if isinstance(owner := getattr(function, "__self__", None), type):
        return f"{owner.__name__}.{name}"
    if public := functional_name(function):
        return f"F.{public}"
    return name if name.isidentifier() else "implementation"


def call_text(function: Function | str, name: str, case: Case) -> str:
    names = tuple(operand.name for operand in case.inputs)
    positional = names if isinstance(function, str) else by_position(function, names)
    arguments = [*positional, *(f"{n}={n}" for n in names if n not in positional)]
    arguments += [f"{key}={_option(value)}" for key, value in case.options.items()]
    return f"{name}({', '.join(arguments)})"


def _option(value: Option) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f"float({str(value)!r})"
    return str(value) if value in DTYPE_OPTIONS else repr(value)


def _operand(operand: Operand) -> str:
    parts = [operand.dtype, str(operand.shape)]
    if operand.format != formats.NO_CAST:
        parts.append(f"format {operand.format} {formats.NAMES[operand.format]}")
    if operand.strides:
        storage = np.empty(operand.strides.storage_shape(operand.shape), np.int8)
        view = storage.transpose(operand.strides.permutation)[operand.strides.window]
        strides = tuple(
            0 if axis in operand.expanded_axes else s for axis, s in enumerate(view.strides)
        )
        parts.append(f"{', '.join(operand.stride_kinds)}: strides {strides}")
    return f"{' '.join(parts)}  {_values(operand)}".rstrip()


def _values(operand: Operand) -> str:
    array = array_of(operand)
    if array.size <= _VALUES_SHOWN:
        return literal(array, operand.dtype) if array.size else ""
    if (pattern := cycle_of(array)) is not None:
        text = literal(pattern, operand.dtype)
        return f"all {text[1:-1]}" if len(pattern) == 1 else f"{text} repeated"
    flat = array.ravel()
    common = 0 if np.count_nonzero(flat == 0) >= np.count_nonzero(flat == 1) else 1
    if len(others := np.flatnonzero(flat != common)) <= 4:
        places = (list(map(int, np.unravel_index(at, array.shape))) for at in others)
        values = (literal(flat[at], operand.dtype) for at in others)
        return f"all {common} but " + ", ".join(
            f"{v} at {p}" for v, p in zip(values, places, strict=True)
        )
    origin = operand.values.distribution if isinstance(operand.values, Recipe) else "values"
    return f"{origin} from {np.fmin.reduce(flat):g} to {np.fmax.reduce(flat):g}"


def cycle_of(array: Array) -> Array | None:
    """The few values that `array` repeats, if it does."""
    flat = array.ravel()
    for period in range(1, min(_LONGEST_CYCLE, flat.size // 2) + 1):
        if flat[period:].tobytes() == flat[:-period].tobytes():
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
