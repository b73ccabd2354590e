"""mx_driving's ops that have a backward. Each is named `driving_NAME`, for `family:driving`."""

from gradfuzz.strategies.ops.driving import points, pooling, sampling, scatter

__all__ = ["points", "pooling", "sampling", "scatter"]
