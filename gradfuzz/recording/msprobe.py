"""Reading the dump.json that Ascend's msprobe writes at level L1 or mix."""

import math
import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from gradfuzz.model.dtypes import dtype_name
from gradfuzz.model.errors import UsageError
from gradfuzz.recording.apis import op_of
from gradfuzz.recording.collector import Collector
from gradfuzz.recording.json_stream import JsonStream
from gradfuzz.recording.seen import Opaque, SeenCall, SeenTensor, Statistics, is_mask
from gradfuzz.store.files import encoding_of

DUMP_FILE = "dump.json"
_FOREIGN = "not an msprobe dump.json"
# A module's entry has its count last, and repeats what its APIs' entries say.
_API_ENTRY = re.compile(r"(?P<call>(?P<api>\w+\.[\w.]+)\.\d+)\.(?P<direction>forward|backward)")
_LARGEST_FLOAT32 = 3.5e38
_LONGEST_BYTE_ORDER_MARK = 4


def read_dump(path: Path, collector: Collector) -> None:
    try:
        with path.open("rb") as raw:
            encoding = encoding_of(path, raw.read(_LONGEST_BYTE_ORDER_MARK))
        # A dump can be too large to hold, so only its start tells the encoding. That is enough,
        # since only paths and strings among the options can be anything but ASCII.
        with path.open(encoding=encoding, errors="replace") as file:
            _read(JsonStream(file), collector)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: {error}") from None


def _read(stream: JsonStream, collector: Collector) -> None:
    if stream.peek() != "{":
        raise ValueError(
            f"{_FOREIGN}: {'it is no JSON object' if stream.peek() else 'it is empty'}"
        )
    has_data = False
    for key in stream.keys():  # noqa: SIM118
        if key == "data" and stream.peek() == "{":
            has_data = True
            _read_entries(stream, collector)
        elif (value := stream.value()) != "pytorch" and key == "framework":
            raise ValueError(f"it is a dump of {value!r:.40}, and gradfuzz reads PyTorch's")
    if not has_data:
        raise ValueError(f'{_FOREIGN}: it has no "data" object')
    if stream.peek():
        raise ValueError("there is more text after the dump; give each dump a file of its own")


def _read_entries(stream: JsonStream, collector: Collector) -> None:
    # Only the calls that the collector keeps are remembered for their backward entries.
    kept: dict[str, SeenCall] = {}
    names: dict[Hashable, str] = {}
    entries = apis = 0
    for key in stream.keys():  # noqa: SIM118
        entry, entries = stream.value(), entries + 1
        if not (match := _API_ENTRY.fullmatch(key)) or key.startswith("Module."):
            continue
        apis += 1
        name, api = match["call"], match["api"]
        if not isinstance(entry, dict):
            raise ValueError(f"{_FOREIGN}: the entry {key!r:.80} is no object")
        if match["direction"] == "backward":
            if name in kept:
                kept[name].upstreams = _by_position(entry.get("input"))
        elif op_of(api) is None:
            collector.leave_out(api)
        elif (distinct := collector.add(call := _call(api, key, entry))) is not None:
            kept.pop(names.get(distinct, ""), None)
            kept[name], names[distinct] = call, name
    if entries and not apis:
        raise ValueError(
            'it has no entry for an API, such as "Functional.relu.0.forward"; '
            "have msprobe dump at level L1 or mix"
        )


def _call(api: str, key: str, entry: dict[str, Any]) -> SeenCall:
    args, kwargs = entry.get("input_args"), entry.get("input_kwargs") or {}
    if not isinstance(args, list) or not isinstance(kwargs, dict):
        raise ValueError(f'{_FOREIGN}: the entry {key!r:.80} needs a list of "input_args"')
    named = {name: _argument(value) for name, value in kwargs.items()}
    return SeenCall(api, _argument(args), named, _by_position(entry.get("output")))


def _by_position(items: Any) -> dict[int, SeenTensor]:
    arguments = _argument(items if isinstance(items, list) else [items])
    return {index: item for index, item in enumerate(arguments) if isinstance(item, SeenTensor)}


def _argument(item: Any) -> Any:
    if isinstance(item, list):
        return tuple(map(_argument, item))
    if not isinstance(item, dict):
        return item
    shape = item.get("shape")
    if isinstance(shape, list) and all(type(size) is int and size >= 0 for size in shape):
        dtype, requires_grad = dtype_name(item.get("dtype")), item.get("requires_grad") is True
        return SeenTensor(tuple(shape), dtype, requires_grad, _statistics(item, shape))
    if shape is not None and "dtype" in item:
        raise ValueError(f"a tensor's shape must be a list of whole numbers, not {shape!r:.60}")
    return _argument(item["value"]) if "value" in item else Opaque(str(item.get("type")))


def _statistics(tensor: dict[str, Any], shape: list[int]) -> Statistics:
    low, high, mean, norm = (_number(tensor.get(key)) for key in ("Min", "Max", "Mean", "Norm"))
    if low is None or high is None or low > high:
        return Statistics()
    if math.isnan(low) or math.isnan(high):
        return Statistics(specials=(math.nan,), rate=1 / _count(shape))
    masked = mean is not None and is_mask(low, high)
    specials = tuple(end for end in {low, high} if math.isinf(end) or (masked and end == low))
    if specials:
        least, most = (None if end in specials else end for end in (low, high))
        rate = 1.0 if low == high else None
        return Statistics(least, most, specials=tuple(sorted(specials)), rate=rate)
    if mean is None or norm is None or not (math.isfinite(mean) and math.isfinite(norm)):
        return Statistics(low, high)
    variance = norm * norm / _count(shape) - mean * mean
    return Statistics(low, high, mean, math.sqrt(max(variance, 0)))


def _count(shape: list[int]) -> float:
    return float(min(max(math.prod(shape), 1), _LARGEST_FLOAT32))


def _number(value: Any) -> float | None:
    """Some versions write Inf and NaN as strings, and a bool tensor's ends as true and false."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return math.copysign(math.inf, number) if abs(number) > _LARGEST_FLOAT32 else number
