"""Faults in how a kernel shares rows among its cores, and cuts them to fit its local buffer."""

from math import prod

from benchmarks.faults.call import Call
from benchmarks.faults.fault import INVENTED, Cause, wrong_gradient, wrong_output
from benchmarks.faults.tensors import axis_length
from gradfuzz.model.pytorch import Tensor, torch

_TILINGS = {"group": "tilings", "size_gated": True}
_BLOCK_BYTES = 32


def _width(call: Call) -> int:
    return prod(call.normalized_shape)


def _rows(call: Call) -> int:
    return prod(call.input.shape[: -len(call.normalized_shape)])


def _is_ragged(tensor: Tensor, width: int) -> bool:
    """Whether a row of that width ends within a block."""
    return width * tensor.element_size() % _BLOCK_BYTES != 0


def _inner(tensor: Tensor, dim: int) -> int:
    return prod(tensor.shape[dim:][1:])


def _ramp(*shape: int) -> Tensor:
    return (torch.arange(prod(shape)) % 7.0).reshape(shape)


@wrong_output(
    "layer_norm",
    Cause.TILING,
    "hicann/ops-nn ef041fdfb",
    needs=["more than 2,048 rows", "a width from 129 to 255 that ends within a block"],
    when=lambda call: (
        _rows(call) > 2048 and 128 < _width(call) < 256 and _is_ragged(call.input, _width(call))
    ),
    elements=2049 * 129,
    witness=lambda: {"input": _ramp(2049, 129), "normalized_shape": (129,)},
    **_TILINGS,
)
def layer_norm_overruns_scratch_with_many_rows(call: Call, right: Tensor) -> Tensor:
    rows = right.reshape(_rows(call), -1)
    rows[2048:] += 1
    return rows.reshape(right.shape)


@wrong_gradient(
    "rms_norm",
    Cause.TILING,
    "hicann/ops-nn 375bb7d07",
    needs=["more rows than 40 cores", "a last core with fewer", "a width above 8,192"],
    when=lambda call: _rows(call) > 40 and _rows(call) % 40 != 0 and _width(call) > 8192,
    elements=41 * 8193,
    witness=lambda: {"input": _ramp(41, 8193), "normalized_shape": (8193,)},
    **_TILINGS,
)
def rms_norm_backward_tail_core_does_one_pass(
    call: Call, upstream: Tensor, right: Tensor
) -> Tensor:
    right.view(_rows(call), -1)[-1, 8192:] = 0
    return right


@wrong_output(
    "softmax",
    Cause.TILING,
    INVENTED,
    needs=["an axis longer than 256", "more than 256 elements after it"],
    when=lambda call: axis_length(call.input, call.dim) > 256 < _inner(call.input, call.dim),
    elements=257 * 257,
    witness=lambda: {"input": torch.zeros(257, 257), "dim": 0},
    **_TILINGS,
)
def softmax_skips_corner_of_two_split_axes(call: Call, right: Tensor) -> Tensor:
    split = right.reshape(-1, right.shape[call.dim], _inner(right, call.dim))
    split[:, 256:, 256:] = 0
    return split.reshape(right.shape)


@wrong_gradient(
    "log_softmax",
    Cause.TILING,
    INVENTED,
    needs=["an axis that is a multiple of 1,024", "more than 96 rows"],
    when=lambda call: (
        axis_length(call.input, call.dim) % 1024 == 0
        and call.input.numel() > 96 * axis_length(call.input, call.dim)
    ),
    elements=97 * 1024,
    witness=lambda: {"input": _ramp(97, 1024), "dim": 1},
    **_TILINGS,
)
def log_softmax_backward_takes_full_tail_for_empty(
    call: Call, upstream: Tensor, right: Tensor
) -> Tensor:
    right.movedim(call.dim, 0)[-1024:] = 0
    return right


@wrong_gradient(
    "silu",
    Cause.TILING,
    INVENTED,
    needs=["more than 2^21 elements", "a multiple of 256"],
    when=lambda call: call.input.numel() > 2**21 and call.input.numel() % 256 == 0,
    elements=2**21 + 256,
    witness=lambda: {"input": torch.ones(2**21 + 256)},
    **_TILINGS,
)
def silu_backward_drops_full_last_tile_when_large(
    call: Call, upstream: Tensor, right: Tensor
) -> Tensor:
    right.view(-1)[-256:] = 0
    return right


@wrong_gradient(
    "glu",
    Cause.TILING,
    INVENTED,
    needs=["more rows than one copy takes, 4,095", "halves of over 8 that end within a block"],
    when=lambda call: (
        prod(call.input.shape[: call.dim]) > 4095
        and prod(call.input.shape[call.dim :]) > 16
        and _is_ragged(call.input, prod(call.input.shape[call.dim :]) // 2)
    ),
    elements=4096 * 18,
    witness=lambda: {"input": torch.ones(4096, 18)},
    **_TILINGS,
)
def glu_backward_pads_4095_rows_at_most(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    right.view(prod(right.shape[: call.dim]), -1)[4095:] = 0
    return right


@wrong_gradient(
    "cross_entropy",
    Cause.TILING,
    INVENTED,
    needs=["rows that give each of 48 cores the same, 2 or more", "more than 256 classes"],
    when=lambda call: (
        call.input.ndim == 2
        and len(call.input) in range(96, 2**31, 48)
        and call.input.shape[1] > 256
    ),
    elements=96 * 257,
    witness=lambda: {"input": torch.zeros(96, 257), "target": torch.zeros(96).long()},
    **_TILINGS,
)
def cross_entropy_backward_idles_last_core(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    right[-(len(right) // 48) :] = 0
    return right


@wrong_gradient(
    "prelu",
    Cause.TILING,
    INVENTED,
    of="weight",
    needs=["more than 1,024 weights", "a batch of more than 48"],
    when=lambda call: call.weight.numel() > 1024 and len(call.input) > 48,
    elements=49 * 1025,
    witness=lambda: {"input": -torch.ones(49, 1025), "weight": torch.ones(1025)},
    **_TILINGS,
)
def prelu_backward_merges_first_1024_weights(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    right[1024:] = 0
    return right


@wrong_gradient(
    "nll_loss",
    Cause.TILING,
    INVENTED,
    needs=["more than 2,048 weights", "more than 64 labels"],
    when=lambda call: (
        call.weight is not None and call.weight.numel() > 2048 and call.target.numel() > 64
    ),
    elements=65 * 2049,
    witness=lambda: {
        "input": torch.zeros(65, 2049),
        "target": torch.full((65,), 2048),
        "weight": torch.arange(1.0, 2050.0),
        "reduction": "sum",
    },
    **_TILINGS,
)
def nll_backward_keeps_2048_weights(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    return call.gradient(upstream, weight=call.weight[torch.arange(len(call.weight)) % 2048])


@wrong_gradient(
    "binary_cross_entropy_with_logits",
    Cause.TILING,
    INVENTED,
    needs=["a pos_weight of more than 512 elements", "broadcast more than 48 times"],
    when=lambda call: (
        call.pos_weight is not None and 512 < call.pos_weight.numel() < call.input.numel() / 48
    ),
    elements=49 * 513,
    witness=lambda: {
        "input": torch.zeros(49, 513),
        "target": torch.ones(49, 513),
        "pos_weight": torch.full((513,), 2.0),
        "reduction": "sum",
    },
    **_TILINGS,
)
def bce_backward_drops_long_broadcast_weight(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    return call.gradient(upstream, pos_weight=None)


@wrong_output(
    "max_unpool2d",
    Cause.TILING,
    INVENTED,
    needs=["more planes than 40 cores", "output planes of more than 4,096 elements"],
    when=lambda call: prod(call.input.shape[:-2]) > 40,
    elements=41 * 4097,
    witness=lambda: {
        "input": torch.ones(41, 1, 1),
        "indices": torch.zeros(41, 1, 1).long(),
        "kernel_size": (1, 4097),
    },
    **_TILINGS,
)
def unpool_clears_4096_of_a_second_plane(call: Call, right: Tensor) -> Tensor:
    planes = right.flatten(-2).flatten(0, -2)
    planes[40:, 4096:] += 1
    return planes.reshape(right.shape)


@wrong_gradient(
    "ctc_loss",
    Cause.TILING,
    INVENTED,
    of="log_probs",
    needs=["a target of more than 64 labels"],
    when=lambda call: bool((call.target_lengths > 64).any()),
    elements=65 * 3,
    witness=lambda: {
        "log_probs": torch.zeros(65, 3).log_softmax(1),
        "targets": torch.arange(65) % 2 + 1,
        "input_lengths": torch.tensor(65),
        "target_lengths": torch.tensor(65),
    },
    **_TILINGS,
)
def ctc_backward_skips_long_targets(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    return right.masked_fill(call.target_lengths[..., None] > 64, 0)
