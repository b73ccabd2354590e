"""Formulas that are right on paper, but overflow, cancel or round too early."""

from math import nan

from benchmarks.faults.call import Call
from benchmarks.faults.fault import Cause, wrong_gradient, wrong_output
from benchmarks.faults.tensors import NARROW
from gradfuzz.model.failure import NUMERIC
from gradfuzz.model.pytorch import F, Tensor, torch


@wrong_output(
    "relu6",
    Cause.OVERFLOW,
    "tinygrad/tinygrad PR 18028",
    needs=["large input"],
    kinds=NUMERIC,
    elements=1,
    witness=lambda: {"input": torch.tensor(1e9)},
)
def relu6_subtracts_two_relus(call: Call, right: Tensor) -> Tensor:
    return torch.where(call.input.isfinite(), F.relu(call.input) - F.relu(call.input - 6), right)


@wrong_gradient(
    "celu",
    Cause.OVERFLOW,
    "tinygrad/tinygrad PR 17852",
    needs=["large input"],
    elements=1,
    witness=lambda: {"input": torch.tensor(89.0)},
)
def celu_backward_overflows_in_unused_branch(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    overflows = (call.input.float() / call.alpha).exp().isinf()
    return right.masked_fill(overflows & (call.input > 0), nan)


@wrong_output(
    "log_softmax",
    Cause.OVERFLOW,
    "pytorch/pytorch issue 38839",
    needs=["logits that share a large offset"],
    kinds=NUMERIC,
    elements=2,
    witness=lambda: {"input": torch.tensor([-1e7, -1e7]), "dim": 0},
)
def log_softmax_rounds_at_the_offset(call: Call, right: Tensor) -> Tensor:
    logits = call.input.float()
    return torch.where(right.isfinite(), logits - logits.logsumexp(call.dim, keepdim=True), right)


@wrong_gradient(
    "mse_loss",
    Cause.OVERFLOW,
    "hicann/ops-nn 8e6b992ef",
    needs=["reduction mean", "a gradient near the dtype's limit"],
    when=lambda call: call.reduction == "mean" and call.weight is None,
    elements=2,
    witness=lambda: {"input": torch.tensor([4e4, 0.0]).half(), "target": torch.zeros(2).half()},
)
def mse_backward_divides_after_overflowing(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    undivided = call.gradient(upstream, reduction="sum")
    return torch.where(undivided.isinf(), undivided, right)


@wrong_gradient(
    "cross_entropy",
    Cause.PRECISION,
    "linkedin/Liger-Kernel PR 1341",
    needs=["16-bit logits", "a true class with probability near 1", "no weight or smoothing"],
    when=lambda call: (
        call.input.dtype in NARROW
        and not call.target.is_floating_point()
        and call.weight is None
        and call.label_smoothing == 0
    ),
    kinds=NUMERIC,
    elements=2,
    witness=lambda: {
        "input": torch.tensor([[[7.0], [0.0]]]).bfloat16(),
        "target": torch.tensor([[0]]),
    },
)
def cross_entropy_backward_rounds_probability(
    call: Call, upstream: Tensor, right: Tensor
) -> Tensor:
    class_axis = min(1, right.ndim - 1)
    leaf = call.input.float().requires_grad_()
    with torch.enable_grad():
        loss = F.nll_loss(
            leaf.contiguous(),
            call.target.contiguous(),
            ignore_index=call.ignore_index,
            reduction=call.reduction,
        )
        (at_labels,) = torch.autograd.grad(loss, leaf, upstream.float().contiguous())
    rounded = leaf.softmax(class_axis).to(right.dtype).float()
    return torch.where((at_labels != 0) & (rounded > 0.5), at_labels * (1 - rounded), right)


@wrong_output(
    "log_softmax_backward",
    Cause.PRECISION,
    "pytorch/pytorch issue 55657",
    needs=["float16", "a sum that float16 cannot hold"],
    when=lambda call: call.output.dtype == torch.float16 and call.output.numel() > 1,
    kinds=NUMERIC,
    elements=2,
    witness=lambda: {
        "grad_output": torch.tensor([2048.0, 1.0]).half(),
        "output": torch.zeros(2).half(),
        "dim": 0,
    },
)
def log_softmax_backward_accumulates_in_float16(call: Call, right: Tensor) -> Tensor:
    # NumPy, unlike PyTorch, rounds a running float16 sum at every step.
    totals = call.grad_output.numpy().cumsum(call.dim).take([-1], call.dim)
    return call.grad_output.float() - call.output.float().exp() * torch.from_numpy(totals).float()


@wrong_gradient(
    "multilabel_soft_margin_loss",
    Cause.PRECISION,
    "pytorch/pytorch issue 55657",
    needs=["more than 256 classes", "bfloat16"],
    when=lambda call: call.input.dtype == torch.bfloat16 and call.input.shape[-1] > 256,
    kinds=NUMERIC,
    elements=257,
    size_gated=True,
    witness=lambda: {"input": torch.zeros(257).bfloat16(), "target": torch.zeros(257).bfloat16()},
)
def multilabel_soft_margin_counts_in_bfloat16(
    call: Call, upstream: Tensor, right: Tensor
) -> Tensor:
    # In bfloat16, 256 + 1 is 256.
    return right.float() * (right.shape[-1] / 256)
