"""Faults that need only a storage format, and a size that crosses or exactly fills its tile."""

from benchmarks.faults.call import Call
from benchmarks.faults.fault import INVENTED, TILES, Cause, wrong_gradient, wrong_output
from benchmarks.faults.tensors import FRACTAL_NZ, FRACTAL_Z, NC1HWC0, format_of
from gradfuzz.model.pytorch import Tensor

_TILE = 16
_IN_A_FORMAT = {"group": TILES, "target": "emulator", "size_gated": True}


@wrong_output(
    "relu",
    Cause.FORMAT,
    INVENTED,
    needs=["format 3", "four axes", "17 channels"],
    when=lambda call: (
        format_of(call.input) == NC1HWC0 and call.input.ndim == 4 and call.input.shape[1] > _TILE
    ),
    elements=_TILE + 1,
    **_IN_A_FORMAT,
)
def relu_does_one_block_of_format_3(call: Call, right: Tensor) -> Tensor:
    right[:, _TILE:] = 0
    return right


@wrong_gradient(
    "leaky_relu",
    Cause.FORMAT,
    INVENTED,
    needs=["format 4", "four axes", "17 outputs"],
    when=lambda call: (
        format_of(call.input) == FRACTAL_Z and call.input.ndim == 4 and len(call.input) > _TILE
    ),
    elements=_TILE + 1,
    **_IN_A_FORMAT,
)
def leaky_relu_backward_does_one_block_of_format_4(
    call: Call, upstream: Tensor, right: Tensor
) -> Tensor:
    right[_TILE:] = 0
    return right


@wrong_output(
    "softmax",
    Cause.FORMAT,
    INVENTED,
    needs=["format 29", "17 rows", "17 columns"],
    when=lambda call: format_of(call.input) == FRACTAL_NZ and min(call.input.shape[-2:]) > _TILE,
    elements=(_TILE + 1) ** 2,
    **_IN_A_FORMAT,
)
def softmax_walks_format_29_tiles_by_row(call: Call, right: Tensor) -> Tensor:
    # The tiles are stored column by column, so the two beside the first change places.
    count = min(_TILE, *(size - _TILE for size in right.shape[-2:]))
    first, second, stored = slice(count), slice(_TILE, _TILE + count), right.clone()
    stored[..., first, second] = right[..., second, first]
    stored[..., second, first] = right[..., first, second]
    return stored


@wrong_gradient(
    "log_softmax",
    Cause.FORMAT,
    INVENTED,
    needs=["format 29", "columns that fill their last tile"],
    when=lambda call: format_of(call.input) == FRACTAL_NZ and call.input.shape[-1] % _TILE == 0,
    elements=_TILE,
    **_IN_A_FORMAT,
)
def log_softmax_backward_masks_full_format_29_tile(
    call: Call, upstream: Tensor, right: Tensor
) -> Tensor:
    # The last tile keeps `columns % 16` columns.
    right[..., -_TILE:] = 0
    return right
