"""Finding the tensors among a call's arguments, however they are nested, and swapping them."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

from gradfuzz.model.errors import UsageError
from gradfuzz.model.pytorch import Tensor, torch

# How far to look into objects that cannot be rebuilt, for a tensor that would go unchecked.
_DEPTH_SEARCHED = 4


def map_tensors(value: Any, name: str, change: Callable[[str, Tensor], Tensor]) -> Any:
    """`value` with `change(name, tensor)` for each tensor. Names are such as "args[1]['w']"."""
    if isinstance(value, Tensor):
        return change(name, value)
    if not any(_tensors_within(value, _DEPTH_SEARCHED)):
        return value
    if isinstance(value, dict):
        changed = copy.copy(value)
        for key, item in value.items():
            changed[key] = map_tensors(item, f"{name}[{key!r}]", change)
        return changed
    if isinstance(value, list | tuple):
        items = [map_tensors(item, f"{name}[{index}]", change) for index, item in enumerate(value)]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    raise UsageError(
        f"{name} is a {type(value).__name__} with tensors in it, which would go unchecked. "
        "Pass them as arguments, or in lists, tuples and dicts"
    )


def _tensors_within(value: Any, depth: int) -> Iterator[bool]:
    """Yields True for each. Lists, tuples and dicts are searched to any depth."""
    if isinstance(value, Tensor):
        yield True
    elif isinstance(value, torch.nn.Module):
        yield bool(value.state_dict())
    elif isinstance(value, Mapping | list | tuple | set | frozenset | deque):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_within(item, depth)
    elif depth and not isinstance(value, type | ModuleType):
        slots = [getattr(value, slot, None) for slot in getattr(value, "__slots__", ())]
        yield from _tensors_within([getattr(value, "__dict__", None), slots], depth - 1)
