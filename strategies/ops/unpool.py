"""The unpool family, on indices from real and often overlapping max pooling."""

from dataclasses import replace
from math import prod

import numpy as np
from hypothesis import strategies as st

from gradfuzz.model.dtypes import Array
from gradfuzz.model.op import Arguments, define
from gradfuzz.model.pytorch import F
from gradfuzz.model.recipes import Pooling
from gradfuzz.strategies import labels, shapes, tensor
from gradfuzz.strategies.tables import weighted

_WINDOW_SIZES = weighted({1: 3, 2: 5, 3: 3, 4: 1})
_OUTPUT_SIZES = weighted({"inferred": 3, "given": 2, "with batch": 1})


@st.composite
def _arguments(draw: st.DrawFn, rank: int) -> Arguments:
    kernel = tuple(draw(_WINDOW_SIZES) for _ in range(rank))
    stride = tuple(draw(_WINDOW_SIZES) for _ in range(rank)) if draw(st.booleans()) else None
    padded = draw(st.booleans())
    padding = tuple(draw(st.integers(0, size // 2)) if padded else 0 for size in kernel)
    output_size, steps = draw(_OUTPUT_SIZES), stride or kernel
    # Pooling drops a remainder shorter than the stride; only output_size can restore it.
    spare = [0 if output_size == "inferred" else draw(st.integers(0, s - 1)) for s in steps]
    shape = draw(shapes(min_rank=rank + 1, max_rank=rank + 2, scale=prod(steps)))
    if 0 in shape:
        # Only a batch may be empty.
        shape = (0, *(size or 1 for size in shape[-rank - 1 :]))
    batched = len(shape) == rank + 2
    padding = tuple(
        pad if (size - 1) * step + window > 2 * pad else 0
        for size, step, window, pad in zip(shape[-rank:], steps, kernel, padding, strict=True)
    )
    source = tuple(
        (shape[axis] - 1) * steps[axis] + kernel[axis] - 2 * padding[axis] + spare[axis]
        for axis in range(-rank, 0)
    )
    indices = labels(shape, classes=prod(source))
    sizes = {"inferred": None, "given": source, "with batch": shape[:-rank] + source}
    return {
        "input": tensor(shape),
        "indices": replace(indices, pooling=Pooling(source, kernel, steps, padding)),
        "kernel_size": kernel,
        "stride": stride,
        "padding": padding,
        "output_size": sizes[output_size if batched or output_size != "with batch" else "given"],
    }


def _equal_values_at_equal_indices(arrays: dict[str, Array], options: Arguments) -> Arguments:
    """On a card, which of two writes to one place wins is a race."""
    values, indices = arrays["input"], arrays["indices"]
    if values.size == 0:
        return {}
    planes = prod(values.shape[: -len(options["kernel_size"])])
    places = indices.reshape(planes, -1) + np.arange(planes)[:, None] * (int(indices.max()) + 1)
    first = np.full(int(places.max()) + 1, values.size)
    np.minimum.at(first, places.ravel(), np.arange(values.size))
    return {"input": values.ravel()[first[places]].reshape(values.shape)}


for _rank in (1, 2, 3):
    define(
        f"max_unpool{_rank}d",
        family="unpool",
        reference=getattr(F, f"max_unpool{_rank}d"),
        arguments=_arguments(_rank),
        constrain=_equal_values_at_equal_indices,
    )
