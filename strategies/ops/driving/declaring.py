"""What the declarations of mx_driving's ops share.

An op's limits are those of its page in DrivingSDK's manual. Its strategy keeps to them, and its
reference raises beyond them, so that no edit of a case leaves them either.

Each implementation imports mx_driving itself, since only a worker may.
"""

from typing import Any

from hypothesis import strategies as st

from gradfuzz.model.op import DRIVING_FAMILY, Arguments, Function, define
from gradfuzz.strategies.shapes import Shape, halved, shapes
from gradfuzz.strategies.specs import TensorSpec, labels
from gradfuzz.strategies.tables import weighted

# For an axis that the manual sets no limit on.
ANY = 2**30
# The floats in a block of 32 bytes.
BLOCK = 8
# For axes that multiply the size of a call, such as the points of each query.
FEW = weighted({1: 6, 2: 5, 3: 4, 4: 3, 5: 2, 8: 2, 9: 2, 17: 1})
# For axes that a tiling deals out among 40 cores, or cuts into rounds.
MANY = weighted(
    {1: 4, 2: 4, 3: 4, 5: 3, 8: 2, 9: 3, 17: 2, 33: 2, 40: 2, 41: 3, 65: 2, 81: 2, 129: 2, 321: 1}
    | {1025: 1, 2561: 1}
)


def declare(
    implementation: Function,
    reference: Function,
    arguments: st.SearchStrategy[Arguments],
    **keywords: Any,
) -> None:
    """The op takes the name of its implementation. `keywords` are those of `define`."""
    define(
        implementation.__name__,
        reference=reference,
        implementation=implementation,
        arguments=arguments,
        family=DRIVING_FAMILY,
        formats=(),
        by_default=False,
        **{"dtypes": ["float32"], **keywords},
    )


def draw_sizes(draw: st.DrawFn, *limits: int, scale: int = 1) -> Shape:
    """The shape of a call's first tensor, which is not empty, with a limit for each axis."""
    rank = len(limits)
    shape = draw(shapes(min_rank=rank, max_rank=rank, min_size=1, scale=scale))
    return tuple(map(halved, shape, limits))


def draw_many(draw: st.DrawFn, *, each: int, most_elements: int = 2**17) -> int:
    """A number of things that take `each` elements."""
    return halved(draw(MANY), max(1, most_elements // each))


def multiple_of(unit: int, size: int) -> int:
    return -(-size // unit) * unit


def indices(shape: Shape, below: int) -> TensorSpec:
    return labels(shape, classes=below, dtype="int32")


def require(is_met: object, limit: str) -> None:
    if not is_met:
        raise ValueError(f"mx_driving needs {limit}")


def require_filled(*tensors: Any) -> None:
    require(all(tensor.numel() for tensor in tensors), "tensors that are not empty")
