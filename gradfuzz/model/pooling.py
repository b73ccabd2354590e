"""The max pooling that an unpooling's indices come from."""

from collections.abc import Mapping
from typing import Any

from gradfuzz.model.recipes import Pooling

UNPOOL_RANKS = {f"max_unpool{rank}d": rank for rank in (1, 2, 3)}
_MOST_POOLED_AXES = 3
_LONGEST_AXIS = 2**30


def pools_to(pooling: Pooling, shape: tuple[int, ...]) -> bool:
    rank = len(pooling.source)
    columns = (pooling.source, pooling.kernel, pooling.stride, pooling.padding, shape[-rank:])
    if not 1 <= rank <= _MOST_POOLED_AXES or any(len(column) != rank for column in columns):
        return False
    return all(
        min(source, kernel, stride) >= 1
        and max(source, kernel, stride) <= _LONGEST_AXIS
        and 0 <= padding <= kernel // 2
        and (source + 2 * padding - kernel) // stride + 1 == size
        for source, kernel, stride, padding, size in zip(*columns, strict=True)
    )


def pooling_for(rank: int, shape: tuple[int, ...], options: Mapping[str, Any]) -> Pooling:
    """The pooling that an unpooling with these options undoes."""
    kernel, padding = (
        per_axis(options["kernel_size"], rank),
        per_axis(options.get("padding", 0), rank),
    )
    stride = per_axis(options.get("stride") or kernel, rank)
    axes = zip(shape[-rank:], stride, kernel, padding, strict=True)
    inferred = tuple((size - 1) * step + window - 2 * pad for size, step, window, pad in axes)
    return Pooling((options.get("output_size") or inferred)[-rank:], kernel, stride, padding)


def per_axis(size: int | tuple[int, ...], rank: int) -> tuple[int, ...]:
    return (size,) * rank if isinstance(size, int) else size
