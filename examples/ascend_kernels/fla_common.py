"""What fla's op files share."""

from collections.abc import Callable
from math import prod

import torch
from hypothesis import strategies as st
from interpreted import INTERPRETED

import gradfuzz
from gradfuzz.strategies import TensorSpec, shapes, tensor

Shape = tuple[int, ...]

# The interpreter takes some 10 ms a program. This gives each of 40 cores three.
_MOST_PROGRAMS = 128

FLAG = st.sampled_from([False, True])
USUALLY = st.sampled_from([False, True, True, True])
SELDOM = st.sampled_from([False, False, False, True])
OUT_FEATURES = st.sampled_from([1, 2, 3, 5, 17])


def define(name: str, reference: Callable, arguments: st.SearchStrategy, **keywords) -> None:
    """Declares the function `name` of fla_kernels.py as the op fla_NAME."""
    gradfuzz.define(
        f"fla_{name}",
        reference=reference,
        implementation=f"fla_kernels:{name}",
        arguments=arguments,
        # A Triton kernel reads plain memory.
        formats=(),
        **keywords,
    )


def affordable(programs: float) -> bool:
    """Whether a launch of about so many programs is quick enough. On a card, any is."""
    return programs <= _MOST_PROGRAMS or not INTERPRETED


def rows(shape: Shape) -> int:
    return prod(shape[:-1])


def row_shapes(fits: Callable[[Shape], bool], **ranks: int) -> st.SearchStrategy[Shape]:
    """There may be no rows, but a row is never empty."""
    return shapes(**{"min_rank": 1, **ranks}).filter(lambda shape: shape[-1] > 0 and fits(shape))


def optional(draw: st.DrawFn, shape: Shape, given=USUALLY, **keywords) -> TensorSpec | None:
    return tensor(shape, **keywords) if draw(given) else None


def wide(x: torch.Tensor | None) -> torch.Tensor | None:
    """The kernels work in fp32, so the references round only where a kernel stores a tensor."""
    return None if x is None else x.float()
