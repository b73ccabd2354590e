"""What is known of a call that some program made, before it is matched with an op."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from gradfuzz.model import formats
from gradfuzz.model.case import Strides
from gradfuzz.model.dtypes import FLOATS

Pass = Literal["forward", "backward"]

# A minimum below this, far from the other values, is a mask such as -1e4 or the dtype's lowest.
_MASK_LEVEL = -9000.0
_MASK_DISTANCE = 100


class UnusableCallError(Exception):
    """Why a call cannot become a case. It is counted and listed, and the others go on."""


@dataclass(frozen=True)
class Statistics:
    """Of a tensor's ordinary values. None where a dump does not tell."""

    low: float | None = None
    high: float | None = None
    mean: float | None = None
    deviation: float | None = None
    # Inf, NaN and masks, and the fraction of elements that hold one.
    specials: tuple[float, ...] = ()
    rate: float | None = None


def is_mask(lowest: float, highest: float) -> bool:
    return lowest < _MASK_LEVEL and -lowest > _MASK_DISTANCE * abs(highest)


@dataclass(frozen=True)
class SeenTensor:
    shape: tuple[int, ...]
    dtype: str
    requires_grad: bool = False
    statistics: Statistics = field(default_factory=Statistics)
    # All of them, in row-major order, for a small tensor in a recording.
    values: tuple[float, ...] | None = None
    format: int = formats.NO_CAST
    strides: Strides | None = None
    # Equal for the arguments of one call that are the very same tensor.
    identity: int | None = None

    @property
    def is_float(self) -> bool:
        """In any width, also those that no case can hold."""
        return "float" in self.dtype


@dataclass(frozen=True)
class Opaque:
    """An argument that is neither a tensor nor plain data, such as a generator."""

    type_name: str


# Which device a script named does not matter: a case runs on the target's.
DEVICE = Opaque("device")


@dataclass
class SeenCall:
    # As msprobe spells it: "Functional.relu", "Tensor.relu_", "NPU.npu_swiglu"...
    api: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # These two are by the output's position, and are filled in if the program gets that far.
    outputs: dict[int, SeenTensor] = field(default_factory=dict)
    upstreams: dict[int, SeenTensor] = field(default_factory=dict)
    # A dump does not tell, so only a recording can rule it out.
    may_be_autocast: bool = True
    # For a written case: the pass in which its kernel runs. Only that one's results count for it.
    written_for: Pass | None = None
    # For a written case: other calls that fit what its file says, should this one not be compared.
    other_readings: Callable[[], Iterable["SeenCall"]] = field(
        default=tuple, repr=False, compare=False
    )


def overwrites_its_first(api: str) -> bool:
    name = api.split(".")[1]
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def tensors_in(value: Any) -> Iterator[SeenTensor]:
    if isinstance(value, SeenTensor):
        yield value
    elif isinstance(value, tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def layout_of(value: Any) -> Hashable:
    """All of an argument but the values in its tensors."""
    if isinstance(value, SeenTensor):
        layout = value.format, value.strides, value.identity
        return value.shape, value.dtype, value.requires_grad, layout
    if isinstance(value, dict):
        return tuple((name, layout_of(item)) for name, item in sorted(value.items()))
    if isinstance(value, tuple):
        return tuple(map(layout_of, value))
    # As text, NaN equals NaN, 1 is not True, and a slice can be hashed.
    return repr(value)


def special_values_of(value: Any) -> Hashable:
    """A call with a mask, a NaN or an ignored label is another call than one without."""
    return tuple(
        repr(tensor.statistics.specials)
        if tensor.dtype in FLOATS
        else (tensor.statistics.low or 0) < 0
        for tensor in tensors_in(value)
    )


def magnitude_of(call: SeenCall) -> tuple[bool, float]:
    """Orders calls that differ only in their values. Those with a tensor of zeros are least."""
    largest = []
    for tensor in tensors_in((call.args, call.kwargs)):
        ends = [end for end in (tensor.statistics.low, tensor.statistics.high) if end is not None]
        if tensor.dtype in FLOATS and ends:
            largest.append(max(map(abs, ends)))
    return all(largest), max(largest, default=-math.inf)
