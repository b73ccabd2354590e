"""What Liger's op files share: how a kernel is called, and which shapes it gets."""

import importlib
import os
from math import prod
from typing import Any

import torch
from hypothesis import strategies as st
from interpreted import INTERPRETED

import gradfuzz
from gradfuzz import strategies as gs

Shape = tuple[int, ...]

# Liger itself picks this backend only on an NPU. LIGER_OPS=liger_kernel.ops names the generic one.
_OPS = os.environ.get("LIGER_OPS", "liger_kernel.ops.backends._ascend.ops")
# The interpreter takes milliseconds a row. This is past two rows for each of 40 cores, which is
# the largest grid that Liger launches for so few.
FEW_ROWS = 100
# Enough for every core to take a second tile of 8,192 elements.
_FEW_ELEMENTS = 2**19


def define(name: str, **declaration: Any) -> None:
    # A Triton kernel reads plain memory, so private formats do not apply.
    gradfuzz.define(f"liger_ascend_{name}", family="liger", formats=(), **declaration)


def apply(function: str, *arguments: object) -> Any:
    """Calls an autograd Function, and drops the outputs that were not asked for."""
    returned = getattr(importlib.import_module(_OPS), function).apply(*arguments)
    return tuple(r for r in returned if r is not None) if isinstance(returned, tuple) else returned


def with_own_upstream(output: torch.Tensor) -> torch.Tensor:
    """For `in_place=True`, which is documented to write over the upstream gradient."""
    if output.requires_grad:
        output.register_hook(lambda grad: None if grad is None else grad.clone())
    return output


def fitted(shape: Shape, most_rows: int = FEW_ROWS) -> Shape:
    """The shape itself on a card. For the interpreter, long axes are halved until it fits."""
    *rows, width = shape
    while INTERPRETED and prod(rows) > most_rows:
        longest = rows.index(max(rows))
        rows[longest] = (rows[longest] + 1) // 2
    while INTERPRETED and prod(rows) * width > _FEW_ELEMENTS:
        width = (width + 1) // 2
    return (*rows, width)


def rows(
    *, min_rank: int = 1, max_rank: int = 4, most_rows: int = FEW_ROWS
) -> st.SearchStrategy[Shape]:
    """Shapes whose last axis is a row. There may be no rows, but no row is empty."""
    shapes = gs.shapes(min_rank=min_rank, max_rank=max_rank)
    return shapes.map(lambda shape: fitted((*shape[:-1], max(shape[-1], 1)), most_rows))


def optional(argument: object) -> st.SearchStrategy[Any]:
    return st.sampled_from([None, argument])


def hidden_sizes(classes: int) -> st.SearchStrategy[int]:
    """For a linear layer before a loss. Its product is torch's own, so a narrow one will do."""
    return st.sampled_from(
        [size for size in (1, 2, 5, 16, 33) if size == 1 or size * classes <= _FEW_ELEMENTS]
    )
