"""Ops that only move or add up elements. PyTorch's own kernel carries both values and errors.

The kernel would apply an option to the errors too. So an op that scales by a number, or writes one,
does not belong here: it needs a rule or a composite.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradfuzz.model.dtypes import FLOAT_INFO, Array
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.oracle.approx import Approx
from gradfuzz.oracle.summation import summation_error

VIEWS = frozenset(
    {"view", "_unsafe_view", "_reshape_alias", "expand", "permute", "transpose", "t"}
    | {"squeeze", "unsqueeze", "select", "slice", "diagonal", "unfold", "as_strided"}
    | {"split", "split_with_sizes", "unsafe_split", "unbind"}
)
_COPIES = frozenset(
    {"cat", "stack", "flip", "roll", "repeat", "tril", "triu", "masked_select"}
    | {"gather", "index", "index_select", "masked_scatter", "masked_scatter_backward"}
    | {"select_backward", "slice_backward", "diagonal_backward", "select_scatter", "slice_scatter"}
    | {"max_unpool2d", "max_unpool3d", "scatter"}
)
ACCUMULATING = frozenset({"scatter_add", "index_put", "_index_put_impl", "unfold_backward"})
MOVEMENTS = VIEWS | _COPIES | ACCUMULATING


def move(name: str, kernel: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    if name in ("view", "_unsafe_view") and isinstance(args[1], list):
        # By far the commonest, and NumPy does it ten times faster.
        return args[0].reshape(tuple(args[1]))

    def carry(part: Callable[[Approx], Array]) -> Any:
        result = kernel(*_tensors(args, part), **kwargs)
        return result.numpy() if isinstance(result, Tensor) else [t.numpy() for t in result]

    value = carry(lambda x: x.value)
    if name in ACCUMULATING:
        terms = carry(lambda x: np.sign(np.abs(x.value)))
        magnitude = carry(lambda x: np.abs(x.value))
        rounding = magnitude * 2 * summation_error(terms)
        # Partial sums of fp32 can overflow even where the whole does not.
        rounding = np.where(magnitude > FLOAT_INFO["float32"].largest, np.inf, rounding)
        return Approx(value, carry(lambda x: x.errors) + np.where(np.isfinite(value), rounding, 0))
    error = carry(lambda x: x.errors) if _inexact(args) else None
    if isinstance(value, list):
        return [Approx(v, error and error[index]) for index, v in enumerate(value)]
    return Approx(value, error)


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
    if isinstance(argument, np.ndarray):
        return torch.from_numpy(np.require(argument, requirements=["C", "W"]))
    return argument
