"""Conditions on a case that are particular to one op, for the `condition` key of a known issue."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradfuzz.model.case import Case
from gradfuzz.model.dtypes import FLOAT_INFO
from gradfuzz.model.values import Arrays

_WIDE_PATCH = 64


class Condition(NamedTuple):
    # The values come on demand, since those of a large case take long to make.
    holds: Callable[[Case, Callable[[], Arrays]], bool]
    ops: tuple[str, ...]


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


CONDITIONS = {
    "no-running-statistics": Condition(_has_no_running_statistics, ("_native_batch_norm_legit",)),
    "wide-patches": Condition(_cuts_one_channel_into_patches, ("conv1d",)),
    "base-beyond-fp16": Condition(_has_base_beyond_fp16, ("__rpow__", "pow")),
    "antialiased-column": Condition(
        _is_antialiased_column, ("interpolate", "_upsample_bilinear2d_aa")
    ),
    "no-target-has-labels": Condition(_no_target_has_labels, ("ctc_loss",)),
    "single-row": Condition(_is_single_row, ("layer_norm",)),
}
