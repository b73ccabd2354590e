"""Ops that only move or add up elements. PyTorch's own kernel carries both values and errors.

The kernel would apply an option to the errors too. So an op that scales by a number, or writes one,
does not belong here: it needs a rule or a composite.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradfuzz.model.dtypes import Array
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.oracle.approx import Approx
from gradfuzz.oracle.summation import running_total_error

VIEWS = frozenset(
    {"view", "_unsafe_view", "_reshape_alias", "expand", "permute", "transpose", "t"}
    | {"squeeze", "unsqueeze", "select", "slice", "diagonal", "unfold", "as_strided"}
    | {"split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes", "unbind"}
)
_COPIES = frozenset(
    {"cat", "stack", "flip", "roll", "repeat", "tril", "triu", "masked_select", "take"}
    | {"gather", "index", "index_select", "masked_scatter", "masked_scatter_backward"}
    | {"select_backward", "slice_backward", "diagonal_backward", "select_scatter", "slice_scatter"}
    | {"max_unpool2d", "max_unpool3d", "diagonal_scatter"}
)
_SUMS = frozenset({"scatter_add", "unfold_backward"})
# They take the tensor, what says where, the source, and perhaps whether to add to what is there.
_PUTS = frozenset({"put", "index_put", "_index_put_impl", "_unsafe_index_put"})
MOVEMENTS = _COPIES | _SUMS | _PUTS | {"scatter"}


def adds_up(name: str, args: Sequence[Any]) -> bool:
    return name in _SUMS or (name in _PUTS and any(args[3:4]))


def move(
    name: str,
    kernel: Callable[..., Any],
    args: list[Any],
    kwargs: dict[str, Any],
    dtype: str = "float32",
) -> Any:
    """`dtype` is that of the result, in which these ops keep their running totals."""

    def carry(part: Callable[[Approx], Array]) -> Any:
        result = kernel(*_tensors(args, part), **kwargs)
        return result.numpy() if isinstance(result, Tensor) else [t.numpy() for t in result]

    value = carry(lambda x: x.value)
    if adds_up(name, args):
        terms = carry(lambda x: np.sign(np.abs(x.value) + x.errors))
        magnitude = carry(lambda x: np.abs(x.value))
        inherited = carry(lambda x: x.errors)
        rounding = running_total_error(magnitude, inherited, terms, dtype)
        return Approx(value, inherited + np.where(np.isfinite(value), rounding, 0))
    error = carry(lambda x: x.errors) if _inexact(args) else None
    if isinstance(value, list):
        return [Approx(v, error and error[index]) for index, v in enumerate(value)]
    if name in _PUTS or name == "scatter":
        return _with_any_winner(Approx(value, error), *_writes(name, args))
    return Approx(value, error)


def _writes(name: str, args: list[Any]) -> tuple[Array, Approx]:
    """For each write: its position in the flattened result, and what is written."""
    positions = np.arange(args[0].value.size).reshape(args[0].shape)
    if name == "scatter":
        _, dim, index, source = args
        if not index.size:
            return index, source
        used = tuple(map(slice, index.shape[: len(source.shape)]))
        return on_arrays(torch.gather, positions, dim, index), source[(*used, ...)]
    _, index, source = args[:3]
    if name == "put":
        return on_arrays(torch.take, positions, index), source
    places = on_arrays(torch.ops.aten.index, positions, index)
    # The source may have more axes of length 1 than there are to fill.
    shape = np.broadcast_shapes(places.shape, source.shape)
    return places, source.expand(shape)


def _with_any_winner(result: Approx, places: Array, written: Approx) -> Approx:
    """PyTorch does not say which of several writes to one place wins, so any of them may."""
    places = places.ravel()
    repeated = np.bincount(places)[places] > 1
    if not repeated.any():
        return result
    places, rivals = places[repeated], written.moved(np.ravel)[repeated]
    winners = result.value.ravel()[places]
    same = (rivals.value == winners) | (np.isnan(rivals.value) & np.isnan(winners))
    error = result.errors.flatten()
    np.maximum.at(error, places, np.where(same, 0, np.abs(rivals.value - winners)) + rivals.errors)
    return Approx(result.value, error.reshape(result.shape))


def on_arrays(kernel: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Array:
    """One of PyTorch's kernels, on NumPy arrays."""
    return kernel(*_tensors(args, lambda x: x.value), **kwargs).numpy()


def _inexact(args: Any) -> bool:
    if isinstance(args, Approx):
        return args.error is not None
    return isinstance(args, list | tuple) and any(map(_inexact, args))


def _tensors(argument: Any, part: Callable[[Approx], Array]) -> Any:
    if isinstance(argument, list | tuple):
        return [_tensors(item, part) for item in argument]
    if isinstance(argument, Approx):
        argument = np.asarray(part(argument))
    if isinstance(argument, np.ndarray | np.generic):
        return torch.from_numpy(np.require(argument, requirements=["C", "W"]))
    return argument
