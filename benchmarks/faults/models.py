"""Faults on the code paths that a model's shapes take, and in sums as long as a model's."""

from math import prod

from benchmarks.faults.call import Call
from benchmarks.faults.fault import INVENTED, Cause, wrong_gradient, wrong_output
from benchmarks.faults.tensors import axis_length
from gradfuzz.model.failure import NUMERIC
from gradfuzz.model.pytorch import Tensor, torch

_MODEL_SHAPES = {"group": "model_shapes", "size_gated": True}
# Beside the whole sum, a few lost terms can look like lost precision.
_LONG_SUMS = {"group": "long_sums", "size_gated": True, "kinds": NUMERIC}
_TILE, _CORES = 16, 24


def _hidden(call: Call) -> int:
    return prod(call.normalized_shape)


def _rows(call: Call) -> int:
    return prod(call.input.shape[: -len(call.normalized_shape)])


@wrong_output(
    "softmax",
    Cause.TILING,
    INVENTED,
    needs=["three axes longer than 16"],
    when=lambda call: sum(size > _TILE for size in call.input.shape) >= 3,
    elements=(_TILE + 1) ** 3,
    witness=lambda: {"input": torch.zeros(17, 17, 17), "dim": 1},
    **_MODEL_SHAPES,
)
def softmax_skips_corner_of_three_tiled_axes(call: Call, right: Tensor) -> Tensor:
    right[tuple(slice(_TILE if size > _TILE else 0, None) for size in right.shape)] = 0
    return right


@wrong_gradient(
    "layer_norm",
    Cause.TILING,
    INVENTED,
    needs=["a hidden size that is a multiple of 128", "25 to 47 rows"],
    when=lambda call: _hidden(call) % 128 == 0 and _CORES < _rows(call) < 2 * _CORES,
    elements=(_CORES + 1) * 128,
    witness=lambda: {
        "input": torch.eye(25, 128),
        "normalized_shape": (128,),
        "grad": torch.eye(25, 128).flip(1),
    },
    **_MODEL_SHAPES,
)
def layer_norm_backward_gives_each_core_one_row(
    call: Call, upstream: Tensor, right: Tensor
) -> Tensor:
    right.view(_rows(call), _hidden(call))[_CORES:] = 0
    return right


@wrong_output(
    "rms_norm",
    Cause.TILING,
    INVENTED,
    needs=["a hidden size that is a multiple of 512", "20 to 24 rows"],
    when=lambda call: _hidden(call) % 512 == 0 and _hidden(call) and 20 <= _rows(call) <= _CORES,
    elements=20 * 512,
    witness=lambda: {"input": torch.eye(20, 512), "normalized_shape": (512,)},
    **_MODEL_SHAPES,
)
def rms_norm_splits_rows_between_two_cores(call: Call, right: Tensor) -> Tensor:
    # Each core of a pair takes the mean of its own half.
    halves = call.input.float().reshape(-1, _hidden(call) // 2)
    normal = call.run(input=halves, normalized_shape=halves.shape[1:], weight=None)
    return normal.reshape(right.shape) * (1 if call.weight is None else call.weight)


@wrong_gradient(
    "cross_entropy",
    Cause.INDEX_WIDTH,
    INVENTED,
    needs=["a vocabulary", "a label above 32,767"],
    when=lambda call: call.target.dtype == torch.int64 and call.input.numel() > 2**15,
    elements=2**15 + 1,
    witness=lambda: {"input": torch.zeros(2**15 + 1), "target": torch.tensor(2**15)},
    **_MODEL_SHAPES,
)
def cross_entropy_backward_saves_labels_in_15_bits(
    call: Call, upstream: Tensor, right: Tensor
) -> Tensor:
    is_cut = (call.target >= 2**15) & (call.target != call.ignore_index)
    if not is_cut.any():
        return right
    return call.gradient(upstream, target=torch.where(is_cut, call.target % 2**15, call.target))


@wrong_output(
    "l1_loss",
    Cause.TILING,
    INVENTED,
    needs=["reduction mean or sum", "more than 65,536 terms", "not a multiple of 8"],
    when=lambda call: (
        call.reduction != "none" and call.weight is None and call.input.numel() > 2**16
    ),
    elements=2**16 + 1,
    witness=lambda: {"input": torch.ones(2**16 + 1), "target": torch.zeros(2**16 + 1)},
    **_LONG_SUMS,
)
def l1_long_sum_drops_last_partial_block(call: Call, right: Tensor) -> Tensor:
    terms = (call.input.double() - call.target.double()).abs().flatten()
    if len(terms) % 8 == 0:
        return right
    total = terms[: len(terms) // 8 * 8].sum()
    return total / len(terms) if call.reduction == "mean" else total


@wrong_gradient(
    "prelu",
    Cause.TILING,
    INVENTED,
    of="weight",
    needs=["one weight", "more than 16,384 terms", "not a multiple of 16"],
    when=lambda call: (
        call.weight.numel() == 1 and call.input.numel() > 2**14 and call.input.numel() % _TILE != 0
    ),
    elements=2**14 + 1,
    witness=lambda: {"input": -torch.ones(2**14 + 1), "weight": torch.ones(1)},
    **_LONG_SUMS,
)
def prelu_weight_gradient_drops_tail(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    kept = upstream.flatten().clone()
    kept[len(kept) // _TILE * _TILE :] = 0
    return call.gradient(kept.reshape(upstream.shape), of="weight")


@wrong_output(
    "log_softmax_backward",
    Cause.TILING,
    "hicann/ops-nn ec486e93b",
    needs=["an axis longer than 16,384", "of odd length"],
    when=lambda call: axis_length(call.output, call.dim) in range(2**14 + 1, 2**31, 2),
    elements=2**14 + 1,
    witness=lambda: {
        "grad_output": torch.ones(2**14 + 1),
        "output": torch.zeros(2**14 + 1),
        "dim": 0,
    },
    **_LONG_SUMS,
)
def log_softmax_backward_folds_without_odd_term(call: Call, right: Tensor) -> Tensor:
    grad = call.grad_output.double()
    total = grad.narrow(call.dim, 0, grad.shape[call.dim] - 1).sum(call.dim, keepdim=True)
    return grad - call.output.double().exp() * total
