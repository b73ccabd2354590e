"""Reading ATK's files: a JSON list of cases, each with the arguments of an aclnn API in order."""

import json
import math
import re
import unicodedata
from collections.abc import Iterator
from functools import partial
from random import Random
from typing import Any

from gradfuzz.recording.cann.written import (
    BadCase,
    WrittenCase,
    between,
    check_spelling,
    number,
    plain_word,
    tensor_of,
)
from gradfuzz.recording.seen import Statistics

_INTERVAL = re.compile(r"\s*([(\[])([^,]+),([^,]+)([)\]])\s*")
# How far inside an open end the values stay, as a share of the interval. bf16 can still tell it.
_MARGIN = 2.0**-7
_DEVIATIONS_TO_AN_END = 3
# Each has a plural, for the members of a list.
_KINDS = ("tensor", "scalar", "attr")
_ABSENT = ("null", "none", "default")
# It tells ATK how to store the tensors, and is no argument of the API.
_NO_PARAMETER = "non_param"


def is_atk(text: str) -> bool:
    return text.lstrip().startswith("[") and '"inputs"' in text


def cases_in(text: str) -> Iterator[WrittenCase | BadCase]:
    """Raises `ValueError` if the text is no list."""
    try:
        entries = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not valid JSON: {error}") from None
    if not isinstance(entries, list):
        raise ValueError("an ATK file is a JSON list of cases")
    for index, entry in enumerate(entries):
        place = f"case {_id_of(entry, index)}"
        try:
            yield _case(place, entry)
        except (ValueError, OverflowError, RecursionError) as error:
            yield BadCase(place, str(error))


def _id_of(entry: Any, index: int) -> int:
    """It seeds the case's draws, so 7, 7.0 and "7" have to be the same."""
    try:
        return int(number(entry["id"]))
    except (TypeError, KeyError, ValueError, OverflowError):
        return index


def _case(place: str, entry: Any, draw: int = 0) -> WrittenCase:
    name = entry.get("aclnn_name") if isinstance(entry, dict) else None
    if not (isinstance(name, str) and name.strip() and isinstance(entry.get("inputs"), list)):
        raise ValueError('it needs an "aclnn_name" and a list of "inputs"')
    # Where it gives a range for an option, every run takes the same values from it.
    rng = Random(f"{place}, draw {draw}" if draw else place)
    inputs = [each for each in entry["inputs"] if not _is_for_atk_alone(each)]
    args = tuple(_argument(each, rng) for each in inputs)
    api = "aclnn" + unicodedata.normalize("NFKC", name).strip().removeprefix("aclnn")
    return WrittenCase(place, api, args, redrawn=partial(_case, place, entry))


def _is_for_atk_alone(given: Any) -> bool:
    return isinstance(given, dict) and given.get("dtype") == _NO_PARAMETER


def _argument(given: Any, rng: Random) -> Any:
    if isinstance(given, list):
        return tuple(_argument(item, rng) for item in given)
    if not isinstance(given, dict) or not isinstance(given.get("type"), str):
        raise ValueError(f'an input must be an object with a "type", not {given!r:.60}')
    kind = plain_word(given["type"])
    if not kind.startswith(_KINDS):
        raise ValueError(f"an input's type must be tensor, scalar or attr, not {kind!r:.60}")
    check_spelling(given, ("range_values", "shape", "dtype", "required"))
    values = given.get("range_values")
    if isinstance(values, list) and len(values) == 1:
        values = values[0]
    is_unset = values is None or (isinstance(values, str) and plain_word(values) in _ABSENT)
    if kind.startswith("tensor"):
        # With a shape, "default" asks for values of the executor's choosing.
        is_optional = given.get("required") is False and values != "default"
        if is_unset and (is_optional or given.get("shape") is None):
            return None
        statistics = Statistics() if is_unset else _statistics(values, rng)
        return tensor_of(given.get("shape"), given.get("dtype"), statistics)
    dtype = plain_word(str(given.get("dtype")))
    if dtype.startswith("str"):
        # Here "none" is a reduction.
        choice = rng.choice(values) if isinstance(values, list) and values else values
        return None if choice in ("null", "default") else choice
    return None if is_unset else _scalar(values, dtype, rng)


def _statistics(values: Any, rng: Random) -> Statistics:
    if isinstance(values, dict):
        mean = _scalar(values.get("mean", 0), "double", rng)
        deviation = abs(_scalar(values.get("std", 1), "double", rng))
        reach = _DEVIATIONS_TO_AN_END * deviation
        return between(mean - reach, mean + reach)
    if isinstance(values, list) and len(values) == 2:
        return between(number(values[0]), number(values[1]))
    if isinstance(values, list) and values:
        return Statistics(specials=tuple(map(number, values)), rate=1.0)
    if isinstance(values, str) and (interval := _INTERVAL.fullmatch(values)):
        low, high = number(interval[2]), number(interval[3])
        margin = (high - low) * _MARGIN if math.isfinite(high - low) else 0.0
        return between(low + margin * (interval[1] == "("), high - margin * (interval[4] == ")"))
    return between(number(values), number(values))


def _scalar(values: Any, dtype: str, rng: Random) -> float:
    """One of the values, as a bool or an int where the dtype is one."""
    seen = _statistics(values, rng)
    is_whole = "int" in dtype or "bool" in dtype
    if seen.low is None or seen.high is None:
        value = rng.choice(seen.specials)
    elif is_whole and type(values) is int:
        # A float would lose the last digits of a large one.
        value = values
    elif is_whole:
        value = rng.randint(int(seen.low), int(seen.high))
    else:
        value = seen.low if seen.low == seen.high else rng.uniform(seen.low, seen.high)
    if "bool" in dtype:
        return bool(value)
    return int(value) if is_whole and math.isfinite(value) else value
