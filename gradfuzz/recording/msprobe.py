"""Reading the dump.json that Ascend's msprobe writes at level L1 or mix."""

import contextlib
import math
import re
import sys
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gradfuzz.model.dtypes import dtype_name
from gradfuzz.model.errors import UsageError
from gradfuzz.recording.collector import Collector
from gradfuzz.recording.json_stream import JsonStream
from gradfuzz.recording.recorded import NO_MODULE
from gradfuzz.recording.seen import (
    DEVICE,
    Opaque,
    SeenCall,
    SeenTensor,
    Statistics,
    is_mask,
    overwrites_its_first,
    tensors_in,
)
from gradfuzz.store.files import encoding_of

DUMP_FILE = "dump.json"
# At level mix this lies beside the dump, and names the module that each entry belongs to.
_CONSTRUCT_FILE = "construct.json"
_MODULE_ENTRY = re.compile(r"Module\.(?:(?P<path>.+)\.)?(?P<type>\w+)\.(?:forward|backward)\.\d+")
_FOREIGN = "not an msprobe dump.json"
# A module's entry has its count last, and repeats what its APIs' entries say.
_API_ENTRY = re.compile(r"(?P<api>\w+\.[\w.]+)\.(?P<number>\d+)\.(?P<direction>forward|backward)")
_ASK_FOR_INPUTS = 'have msprobe dump with "data_mode": ["all"]'
_LARGEST_FLOAT32 = 3.5e38
_LONGEST_BYTE_ORDER_MARK = 4
_PARTS_OF_A_SLICE = 3


class _Entry(NamedTuple):
    key: str
    api: str
    # Each API's calls are counted from 0.
    number: int
    is_forward: bool
    content: dict[str, Any]


def read_dump(path: Path, collector: Collector) -> None:
    """The order of a JSON object's keys means nothing, so a backward entry may come first.

    A dump can be too large to hold. So it is read twice: for its calls, and then for the upstream
    gradients of those that the collector keeps.
    """
    try:
        kept = _collect_calls(path, collector)
        for entry in _entries(path):
            if not entry.is_forward and (call := kept.get((entry.api, entry.number))):
                call.upstreams = _by_position(entry.content.get("input"))
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: {error}") from None


def _collect_calls(path: Path, collector: Collector) -> dict[tuple[str, int], SeenCall]:
    """Returns those that the collector keeps, by API and number."""
    kept: dict[Hashable, tuple[tuple[str, int], SeenCall]] = {}
    modules = _modules_by_entry(path.with_name(_CONSTRUCT_FILE))
    for entry in _entries(path):
        if not entry.is_forward:
            continue
        call = _call(entry.api, entry.key, entry.content)
        if not _counts(call, has_returned=bool(entry.content.get("output"))):
            continue
        place = str(path), entry.number, entry.api
        distinct = collector.add(call, place, {modules.get(entry.key, NO_MODULE): 1})
        if distinct is not None:
            kept[distinct] = (entry.api, entry.number), call
    return dict(kept.values())


def _counts(call: SeenCall, *, has_returned: bool) -> bool:
    """Whether it takes a float tensor, and returns one or never returned."""
    takes = any(tensor.is_float for tensor in tensors_in((call.args, call.kwargs)))
    return takes and (not has_returned or any(t.is_float for t in call.outputs.values()))


def _modules_by_entry(path: Path) -> dict[str, str]:
    if not path.is_file():
        return {}
    modules = {}
    # The names are only for the report, so a file that was cut short gives those that it has.
    with path.open(encoding="utf-8", errors="replace") as file, contextlib.suppress(ValueError):
        stream = JsonStream(file)
        for key in stream.keys():  # noqa: SIM118
            parent = stream.value()
            if isinstance(parent, list) and parent:
                # Under Megatron, the number of the micro-batch follows.
                parent = parent[0]
            if isinstance(parent, str):
                match = _MODULE_ENTRY.fullmatch(parent)
                modules[key] = sys.intern(match["path"] or match["type"] if match else parent)
    return modules


def _entries(path: Path) -> Iterator[_Entry]:
    with path.open("rb") as raw:
        encoding = encoding_of(path, raw.read(_LONGEST_BYTE_ORDER_MARK))
    # Only the file's start tells the encoding. That is enough, since only paths and strings among
    # the options can be anything but ASCII.
    with path.open(encoding=encoding, errors="replace") as file:
        yield from _entries_of_dump(JsonStream(file))


def _entries_of_dump(stream: JsonStream) -> Iterator[_Entry]:
    if stream.peek() != "{":
        raise ValueError(
            f"{_FOREIGN}: {'it is no JSON object' if stream.peek() else 'it is empty'}"
        )
    has_data = False
    for key in stream.keys():  # noqa: SIM118
        if key == "data" and stream.peek() == "{":
            has_data = True
            yield from _entries_of_data(stream)
        elif (value := stream.value()) != "pytorch" and key == "framework":
            raise ValueError(f"it is a dump of {value!r:.40}, and gradfuzz reads PyTorch's")
    if not has_data:
        raise ValueError(f'{_FOREIGN}: it has no "data" object')
    if stream.peek():
        raise ValueError("there is more text after the dump; give each dump a file of its own")


def _entries_of_data(stream: JsonStream) -> Iterator[_Entry]:
    entries = apis = forwards = 0
    for key in stream.keys():  # noqa: SIM118
        content = stream.value()
        entries += 1
        if not (match := _API_ENTRY.fullmatch(key)) or key.startswith("Module."):
            continue
        apis += 1
        if not isinstance(content, dict):
            raise ValueError(f"{_FOREIGN}: the entry {key!r:.80} is no object")
        is_forward = match["direction"] == "forward"
        forwards += is_forward
        yield _Entry(key, match["api"], int(match["number"]), is_forward, content)
    if entries and not apis:
        raise ValueError(
            'it has no entry for an API, such as "Functional.relu.0.forward"; '
            "have msprobe dump at level L1 or mix"
        )
    if apis and not forwards:
        raise ValueError(f"it has backward passes only; {_ASK_FOR_INPUTS}")


def _call(api: str, key: str, entry: dict[str, Any]) -> SeenCall:
    if "output" in entry and entry.keys().isdisjoint({"input_args", "input_kwargs"}):
        raise ValueError(f"the entry {key!r:.80} has outputs only; {_ASK_FOR_INPUTS}")
    args, kwargs = entry.get("input_args"), entry.get("input_kwargs") or {}
    if not isinstance(args, list) or not isinstance(kwargs, dict):
        raise ValueError(f'{_FOREIGN}: the entry {key!r:.80} needs a list of "input_args"')
    named = {name: _argument(value) for name, value in kwargs.items()}
    outputs = _by_position(entry.get("output"))
    if not outputs and args and overwrites_its_first(api):
        outputs = _by_position(args[0])
    return SeenCall(api, _argument(args), named, outputs)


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
    kind = str(item.get("type"))
    if kind == "torch.device":
        return DEVICE
    if kind == "ellipsis":
        return Ellipsis
    if kind == "torch.memory_format" and item.get("format"):
        return f"torch.{item['format']}"
    if "value" not in item:
        return Opaque(kind)
    value = _argument(item["value"])
    is_slice = kind == "slice" and isinstance(value, tuple) and len(value) == _PARTS_OF_A_SLICE
    return slice(*value) if is_slice else value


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
