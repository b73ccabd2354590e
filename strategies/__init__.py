"""The public building blocks for an op's `arguments` strategy.

A strategy describes a call: shapes, options and what values are valid. gradfuzz then runs each
call in several dtypes, formats, strides and sets of values.
"""

from gradfuzz.strategies.shapes import broadcastable_shapes, dims, shapes
from gradfuzz.strategies.specs import TensorSpec, labels, tensor

__all__ = ["TensorSpec", "broadcastable_shapes", "dims", "labels", "shapes", "tensor"]
