"""A test case as its file has it, in the terms that ATK and TTK share."""

import difflib
import math
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gradfuzz.model.dtypes import FLOAT_INFO, OTHER_SPELLINGS
from gradfuzz.recording.seen import SeenTensor, Statistics

_DTYPES = {**OTHER_SPELLINGS, "fp64": "float64", "double": "float64"}
# CANN's own names, such as input_formats and input_ori_formats, are less alike than this.
_LIKENESS_OF_A_SLIP = 0.9
_MOST_AXES = 16
_LONGEST_AXIS = 2**62


@dataclass(frozen=True)
class WrittenCase:
    # Where it stands in its file, such as "case 7" or "line 12".
    place: str
    # An aclnn API with its prefix, a kernel such as "leaky_relu", or a function such as "torch.mm".
    name: str
    # In the order of the API or the kernel. ATK gives the attributes here too.
    args: tuple[Any, ...]
    attributes: dict[str, Any] = field(default_factory=dict)
    # The layout that TTK gives the first tensor, such as "NHWC".
    layout: str = "ND"
    # From a number: the same case with other draws for what its file leaves to chance.
    redrawn: Callable[[int], "WrittenCase"] | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class BadCase:
    """One that cannot be read. The others in its file still are."""

    place: str
    why: str


def tensor_of(shape: Any, dtype: Any, values: Statistics) -> SeenTensor:
    """Raises `ValueError`. Values past the dtype's range are brought within it."""
    is_list = isinstance(shape, list | tuple) and len(shape) <= _MOST_AXES
    if not (is_list and all(map(_is_size, shape))):
        raise ValueError(f"a shape must be a list of sizes, not {shape!r:.60}")
    if not isinstance(dtype, str):
        raise ValueError(f"a dtype must be a name, not {dtype!r:.60}")
    sizes = tuple(int(number(size)) for size in shape)
    spelling = plain_word(dtype)
    name = _DTYPES.get(spelling, spelling)
    largest = FLOAT_INFO[name].largest if name in FLOAT_INFO else float(_LONGEST_AXIS)
    low, high = (
        None if end is None else min(max(end, -largest), largest)
        for end in (values.low, values.high)
    )
    rate = values.rate
    if values.specials and rate is None:
        # Each must occur. Many of an Inf or a NaN would leave no finite result to compare.
        rate = 1 / max(math.prod(sizes), 2)
    within = Statistics(low, high, values.mean, values.deviation, values.specials, rate)
    return SeenTensor(sizes, name, statistics=within)


def _is_size(value: Any) -> bool:
    """A tool that has been over the file may have turned 3 into 3.0, or into text."""
    try:
        size = number(value)
    except ValueError:
        return False
    return not isinstance(value, bool) and size.is_integer() and 0 <= size < _LONGEST_AXIS


def check_spelling(given: Collection[str], optional: Iterable[str]) -> None:
    """Raises `ValueError`. Files have many keys that we do not read, so a slip would go unseen."""
    for name in optional:
        close = difflib.get_close_matches(name, given, n=1, cutoff=_LIKENESS_OF_A_SLIP)
        if close and name not in given:
            raise ValueError(f"{close[0]!r} is not read; did you mean {name!r}?")


def plain_word(text: str) -> str:
    """Without the capitals, spaces and full-width letters that it may have been typed with."""
    return unicodedata.normalize("NFKC", text).strip().lower()


def between(low: float, high: float, also: Sequence[float] = ()) -> Statistics:
    """An end that is Inf or NaN occurs among the values, and says nothing about the others."""
    low, high = (high, low) if low > high else (low, high)
    finite = [end if math.isfinite(end) else None for end in (low, high)]
    # By their text, in which NaN equals NaN.
    odd_ends = {repr(end): end for end in (low, high) if not math.isfinite(end)}
    is_all_one = finite == [None, None] and len(odd_ends) == 1 and not also
    specials = (*odd_ends.values(), *also)
    return Statistics(finite[0], finite[1], specials=specials, rate=1.0 if is_all_one else None)


def number(value: Any) -> float:
    """Raises `ValueError`. Text such as "1e-6" and "-inf" counts too."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"expected a number, not {value!r:.60}") from None
