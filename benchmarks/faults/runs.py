"""Faults that need a whole tile of special values, which scattered ones hardly ever make."""

from math import inf, nan

from benchmarks.faults.call import Call
from benchmarks.faults.fault import INVENTED, Cause, wrong_output
from benchmarks.faults.tensors import axis_length
from gradfuzz.model.pytorch import Tensor, torch

_RUNS = {"group": "runs", "size_gated": True}
_BLOCK, _TILE = 32, 16


@wrong_output(
    "cross_entropy",
    Cause.NON_FINITE,
    INVENTED,
    needs=["reduction mean", "a block of 32 labels that are all ignored", "another label"],
    when=lambda call: (
        call.reduction == "mean"
        and call.target.dtype == torch.int64
        and call.target.numel() > _BLOCK
    ),
    elements=_BLOCK + 1,
    witness=lambda: {"input": torch.zeros(33, 1), "target": torch.tensor([-100] * 32 + [0])},
    **_RUNS,
)
def cross_entropy_averages_each_block_of_labels(call: Call, right: Tensor) -> Tensor:
    blocks = (call.target.flatten() == call.ignore_index).unfold(0, _BLOCK, _BLOCK)
    return right.masked_fill(blocks.all(1).any(), nan)


@wrong_output(
    "softmax",
    Cause.NON_FINITE,
    "FlagOpen/FlagGems 16f4e691",
    needs=["a row that starts with 32 masked logits"],
    when=lambda call: axis_length(call.input, call.dim) > _BLOCK,
    elements=_BLOCK + 1,
    witness=lambda: {"input": torch.tensor([-inf] * 32 + [0.0]), "dim": 0},
    **_RUNS,
)
def softmax_rescales_by_masked_first_block(call: Call, right: Tensor) -> Tensor:
    first = call.input.narrow(call.dim, 0, _BLOCK)
    return right.masked_fill((first == -inf).all(call.dim, keepdim=True), nan)


@wrong_output(
    "log_softmax",
    Cause.NON_FINITE,
    INVENTED,
    needs=["the last axis", "a masked tile of 16 by 16 to the right of the diagonal"],
    when=lambda call: (
        call.input.ndim > 1
        and call.dim in (-1, call.input.ndim - 1)
        and call.input.shape[-2] >= _TILE
        and call.input.shape[-1] >= 2 * _TILE
    ),
    elements=2 * _TILE**2,
    witness=lambda: {"input": torch.ones(16, 32).tril().log(), "dim": 1},
    **_RUNS,
)
def log_softmax_leaves_causally_masked_tile_unwritten(call: Call, right: Tensor) -> Tensor:
    def tiles(tensor: Tensor) -> Tensor:
        return tensor.unfold(-2, _TILE, _TILE).unfold(-2, _TILE, _TILE)

    skipped = tiles(call.input == -inf).all(-1).all(-1).triu(1)
    tiles(right).masked_fill_(skipped[..., None, None] & (tiles(right) == -inf), 0)
    return right
