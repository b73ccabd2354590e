"""Conditions on a case that are particular to one bug, for the `condition` key of a known issue."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import numpy as np

from gradfuzz.model import formats
from gradfuzz.model.case import UPSTREAM, Case
from gradfuzz.model.dtypes import FLOAT_INFO
from gradfuzz.model.op import find_op
from gradfuzz.model.operand import Operand
from gradfuzz.model.values import Arrays

_WIDE_PATCH = 64
_WIDE_STRIDE = 256
_TILE = 16
_BY_INDEX = ("index_fill", "index_fill_", "index_copy", "index_copy_")


class Condition(NamedTuple):
    # The values come on demand, since those of a large case take long to make.
    holds: Callable[[Case, Callable[[], Arrays]], bool]
    # None for one that can be asked of any op.
    ops: tuple[str, ...] | None = None


def _no_target_has_labels(case: Case, arrays: Callable[[], Arrays]) -> bool:
    lengths = arrays().get("target_lengths", case.options.get("target_lengths"))
    return not np.any(np.asarray(lengths))


def _is_single_row(case: Case, arrays: Callable[[], Arrays]) -> bool:
    """Every axis is normalised. A first axis of length 1 before others passes for the batch."""
    shape = case.inputs[0].shape
    is_whole = np.size(np.asarray(case.options.get("normalized_shape"))) == len(shape)
    return is_whole and (len(shape) == 1 or shape[0] != 1)


def _is_antialiased_column(case: Case, arrays: Callable[[], Arrays]) -> bool:
    is_antialiased = case.op != "interpolate" or bool(case.options.get("antialias"))
    return is_antialiased and case.upstream.shape[-1] == 1


def _has_base_beyond_fp16(case: Case, arrays: Callable[[], Arrays]) -> bool:
    base = case.options.get("other" if case.op == "__rpow__" else "input")
    return isinstance(base, int | float) and abs(base) > FLOAT_INFO["float16"].largest


def _cuts_one_channel_into_patches(case: Case, arrays: Callable[[], Arrays]) -> bool:
    channels, width = case.inputs[1].shape[1], case.inputs[1].shape[-1]
    stride = np.ravel(np.asarray(case.options.get("stride", 1)))[-1]
    return bool(channels == 1 and stride == width >= _WIDE_PATCH)


def _has_no_running_statistics(case: Case, arrays: Callable[[], Arrays]) -> bool:
    return "running_mean" not in case.input_names


def _has_scalar(case: Case, arrays: Callable[[], Arrays]) -> bool:
    """A number other than 1 among the options, or a tensor of no axes."""
    numbers = [value for value in case.options.values() if type(value) in (int, float)]
    has_scalar_tensor = any(operand.shape == () for operand in case.inputs)
    return has_scalar_tensor or any(number != 1 for number in numbers)


def _overwrites_its_input(case: Case, arrays: Callable[[], Arrays]) -> bool:
    return bool(find_op(case.op).overwritten_among(case.input_names[:1], case.options))


def _is_unlike_fused_attention(case: Case, arrays: Callable[[], Arrays]) -> bool:
    """The batch or the values' heads are broadcast, or the values are wider than the queries."""
    query, key, value = (operand.shape for operand in case.inputs[:3])
    if not len(query) == len(key) == len(value) == 4:
        return False
    return query[0] != key[0] or key[:2] != value[:2] or value[3] > query[3]


def _product_underflows_fp16(case: Case, arrays: Callable[[], Arrays]) -> bool:
    factors = np.atleast_1d(np.abs(arrays()["input"], dtype=np.float64))
    dim = case.options.get("dim")
    products = factors.prod(dim if isinstance(dim, int) else None)
    return bool(np.any((products > 0) & (products < np.finfo(np.float16).tiny)))


def _has_one_row(case: Case, arrays: Callable[[], Arrays]) -> bool:
    return case.upstream.shape == (1,)


def _needs_wrapping(case: Case, arrays: Callable[[], Arrays]) -> bool:
    """The input is a scalar, or the dim or an index counts from the end."""
    dim = np.asarray(case.options.get("dim", 0))
    return bool(case.inputs[0].shape == () or dim < 0 or np.any(arrays()["index"] < 0))


def _has_long_index(case: Case, arrays: Callable[[], Arrays]) -> bool:
    return any(operand.name == "index" and operand.elements > _TILE for operand in case.inputs)


def _pads_by_a_stride(case: Case, arrays: Callable[[], Arrays]) -> bool:
    padding = np.asarray(case.options.get("output_padding", 0))
    return bool(np.any(padding >= np.asarray(case.options.get("stride", 1))))


def _has_tiled_wide_stride(case: Case, arrays: Callable[[], Arrays]) -> bool:
    tiled = [operand for operand in case.operands if operand.format in formats.PRIVATE]
    if _overwrites_its_input(case, arrays) and case.inputs[0] in tiled and case.inputs[0].strides:
        # What is written to a tiled view is copied in the same way, whatever its own format.
        tiled += case.inputs[1:]
    return any(_last_stride(operand) >= _WIDE_STRIDE for operand in tiled)


def _last_stride(operand: Operand) -> int:
    if operand.strides is None or not operand.shape:
        return 1
    place = operand.strides.permutation[-1]
    inner_axes = operand.strides.storage_shape(operand.shape)[place + 1 :]
    return operand.strides.steps[-1] * prod(inner_axes)


def _has_tiled_input_unlike_a_matrix(case: Case, arrays: Callable[[], Arrays]) -> bool:
    """A product takes a matrix view of it, which then has another shape than its storage."""
    tiled = [operand for operand in case.inputs if operand.format in formats.PRIVATE]
    return any(not _is_whole_matrix(operand) for operand in tiled)


def _is_whole_matrix(operand: Operand) -> bool:
    return len(operand.shape) == 2 and set(operand.stride_kinds) <= {"permuted"}


def _products_leave_fp32(case: Case, arrays: Callable[[], Arrays]) -> bool:
    """The longer side of a triangle squared, or either side times the upstream gradient."""
    x, y, grad = (np.abs(arrays()[name], dtype=np.float64) for name in ("x", "y", UPSTREAM))
    limits = np.finfo(np.float32)
    # Half the largest, since two squares are added.
    return any(
        np.any((product > limits.max / 2) | ((product > 0) & (product < limits.tiny)))
        for product in (np.fmax(x, y) ** 2, x * grad, y * grad)
    )


def _has_negative_box(case: Case, arrays: Callable[[], Arrays]) -> bool:
    return bool(np.any(arrays()["boxes"] < 0))


def _has_wide_heads(case: Case, arrays: Callable[[], Arrays]) -> bool:
    """Wider than the floats of one repeat of a vector instruction."""
    return any(operand.name == "value" and operand.shape[-1] > 64 for operand in case.inputs)


def _has_tasks_left_over(case: Case, arrays: Callable[[], Arrays]) -> bool:
    """Batch times queries times heads is no multiple of 8."""
    return bool(np.prod(case.inputs[0].shape[:3]) % 8)


def _most_points_in_a_voxel(arrays: Callable[[], Arrays]) -> int:
    coors = arrays()["coors"]
    voxels = np.ravel_multi_index(tuple(coors.T), tuple(coors.max(0) + 1))
    return int(np.unique(voxels, return_counts=True)[1].max())


def _has_long_voxel(case: Case, arrays: Callable[[], Arrays]) -> bool:
    return _most_points_in_a_voxel(arrays) > 1000


def _has_crowded_voxel(case: Case, arrays: Callable[[], Arrays]) -> bool:
    """Its points' features, padded to multiples of 8, about fill a core's buffer."""
    padded_width = -(-case.inputs[0].shape[1] // 8) * 8
    return _most_points_in_a_voxel(arrays) * padded_width > 40_000


CONDITIONS = {
    "crowded-voxel": Condition(_has_crowded_voxel, ("driving_dynamic_scatter",)),
    "long-voxel": Condition(_has_long_voxel, ("driving_dynamic_scatter",)),
    "tasks-left-over": Condition(_has_tasks_left_over, ("driving_geometric_kernel_attention",)),
    "negative-box": Condition(_has_negative_box, ("driving_border_align",)),
    "products-leave-fp32": Condition(_products_leave_fp32, ("driving_hypot",)),
    "wide-heads": Condition(_has_wide_heads, ("driving_geometric_kernel_attention",)),
    "no-running-statistics": Condition(_has_no_running_statistics, ("_native_batch_norm_legit",)),
    "wide-patches": Condition(_cuts_one_channel_into_patches, ("conv1d",)),
    "base-beyond-fp16": Condition(_has_base_beyond_fp16, ("__rpow__", "pow")),
    "antialiased-column": Condition(
        _is_antialiased_column, ("interpolate", "_upsample_bilinear2d_aa")
    ),
    "no-target-has-labels": Condition(_no_target_has_labels, ("ctc_loss",)),
    "single-row": Condition(_is_single_row, ("layer_norm", "native_layer_norm")),
    "product-underflows-fp16": Condition(_product_underflows_fp16, ("prod",)),
    "unlike-fused-attention": Condition(
        _is_unlike_fused_attention, ("scaled_dot_product_attention",)
    ),
    "one-row": Condition(_has_one_row, ("addmv",)),
    "needs-wrapping": Condition(_needs_wrapping, _BY_INDEX),
    "long-index": Condition(_has_long_index, _BY_INDEX),
    "pads-by-a-stride": Condition(_pads_by_a_stride, ("conv_transpose1d", "conv_transpose2d")),
    "has-scalar": Condition(_has_scalar),
    "in-place": Condition(_overwrites_its_input),
    "tiled-wide-stride": Condition(_has_tiled_wide_stride),
    "tiled-input-unlike-a-matrix": Condition(_has_tiled_input_unlike_a_matrix),
}
