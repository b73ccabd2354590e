"""Faults at particular values: kinks, ties, NaN and infinity."""

from math import inf, nan

from benchmarks.faults.call import Call
from benchmarks.faults.fault import Cause, wrong_gradient, wrong_output
from gradfuzz.model.pytorch import Tensor, torch


@wrong_gradient(
    "relu6",
    Cause.KINK,
    "tinygrad/tinygrad PR 18028",
    needs=["input exactly 6"],
    elements=1,
    witness=lambda: {"input": torch.tensor(6.0)},
)
def relu6_passes_gradient_at_6(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    return torch.where(call.input == 6, upstream, right)


@wrong_gradient(
    "add_relu",
    Cause.KINK,
    "tinygrad/tinygrad PR 18028",
    of="x",
    needs=["a sum of exactly 0"],
    elements=1,
    witness=lambda: {"x": torch.tensor(0.0), "y": torch.tensor(0.0), "through_fused": False},
)
def add_relu_passes_gradient_at_0(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    return torch.where(call.x == -call.y, upstream, right)


@wrong_gradient(
    "hardtanh",
    Cause.KINK,
    "tinygrad/tinygrad PR 18028",
    needs=["min_val other than -1", "input exactly on it"],
    when=lambda call: call.min_val != -1,
    elements=1,
    witness=lambda: {"input": torch.tensor(0.0), "min_val": 0.0},
)
def hardtanh_passes_gradient_at_custom_bound(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    return torch.where(call.input.double() == call.min_val, upstream, right)


@wrong_gradient(
    "smooth_l1_loss",
    Cause.KINK,
    "pytorch/pytorch issue 96813",
    needs=["beta 0", "input equal to target"],
    when=lambda call: call.beta == 0 and call.input.shape == call.target.shape,
    elements=1,
    witness=lambda: {"input": torch.tensor(0.0), "target": torch.tensor(0.0), "beta": 0.0},
)
def smooth_l1_backward_divides_zero_by_zero(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    return right.masked_fill(call.input == call.target, nan)


@wrong_output(
    "huber_loss",
    Cause.KINK,
    "BobMcDear/attorch issue 13",
    needs=["reduction none", "a difference below -delta"],
    when=lambda call: call.reduction == "none" and call.weight is None,
    elements=1,
    witness=lambda: {"input": torch.tensor(0.0), "target": torch.tensor(2.0), "reduction": "none"},
)
def huber_compares_signed_difference(call: Call, right: Tensor) -> Tensor:
    difference = call.input.float() - call.target.float()
    return torch.where(difference < -call.delta, difference**2 / 2, right)


@wrong_gradient(
    "threshold",
    Cause.NON_FINITE,
    "hicann/ops-nn 3dec8c86e",
    needs=["NaN input"],
    elements=1,
    witness=lambda: {"input": torch.tensor(nan), "threshold": 0.0, "value": 0.0},
)
def threshold_backward_drops_gradient_at_nan(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    return right.masked_fill(call.input.isnan(), 0)


@wrong_gradient(
    "relu6",
    Cause.NON_FINITE,
    "tenstorrent/tt-metal issue 57455",
    needs=["NaN input"],
    elements=1,
    witness=lambda: {"input": torch.tensor(nan)},
)
def relu6_gradient_is_6_at_nan(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    return right.masked_fill(call.input.isnan(), 6)


@wrong_output(
    "log_softmax",
    Cause.NON_FINITE,
    "FlagOpen/FlagGems 16f4e691",
    needs=["a row that starts with a masked logit"],
    when=lambda call: call.input.numel() > 1,
    elements=2,
    witness=lambda: {"input": torch.tensor([-inf, 0.0]), "dim": 0},
)
def log_softmax_fails_on_leading_masked_logit(call: Call, right: Tensor) -> Tensor:
    return right.masked_fill(call.input.narrow(call.dim, 0, 1) == -inf, nan)
