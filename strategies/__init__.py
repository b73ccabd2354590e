"""Hypothesis strategies: `cases` of any op, and the building blocks for an op's `arguments`.

An op's strategy describes a call: shapes, options and what values are valid. `cases` adds dtypes,
formats, strides and values to it.
"""

from gradfuzz.strategies.axes import broadcastable_shapes, dims
from gradfuzz.strategies.cases import cases
from gradfuzz.strategies.shapes import shapes
from gradfuzz.strategies.specs import TensorSpec, labels, tensor

__all__ = ["TensorSpec", "broadcastable_shapes", "cases", "dims", "labels", "shapes", "tensor"]
