"""Options that are dropped or misread, wrong formulas, and misused upstream gradients."""

from benchmarks.faults.call import Call
from benchmarks.faults.fault import Cause, wrong_gradient
from gradfuzz.model.pytorch import Tensor, torch


@wrong_gradient(
    "smooth_l1_loss",
    Cause.OPTION,
    "Ascend/pytorch e557a670f",
    needs=["beta other than 1"],
    when=lambda call: call.beta != 1,
    elements=1,
    witness=lambda: {"input": torch.tensor(1.0), "target": torch.tensor(0.0), "beta": 2.0},
)
def smooth_l1_backward_assumes_beta_1(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    return call.gradient(upstream, beta=1.0)


@wrong_gradient(
    "binary_cross_entropy_with_logits",
    Cause.OPTION,
    "Ascend/pytorch 127244b33",
    needs=["pos_weight"],
    when=lambda call: call.pos_weight is not None,
    elements=1,
    witness=lambda: {
        "input": torch.tensor(0.0),
        "target": torch.tensor(1.0),
        "pos_weight": torch.tensor(2.0),
    },
)
def bce_with_logits_backward_drops_pos_weight(
    call: Call, upstream: Tensor, right: Tensor
) -> Tensor:
    return call.gradient(upstream, pos_weight=None)


@wrong_gradient(
    "selu",
    Cause.OPTION,
    "Ascend/op-plugin 6b20e9c7",
    needs=["negative input"],
    elements=1,
    witness=lambda: {"input": torch.tensor(-1.0)},
)
def selu_backward_drops_scale(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    return torch.where(call.input < 0, right / 1.0507009873554805, right)


@wrong_gradient(
    "leaky_relu",
    Cause.OPTION,
    "Ascend/op-plugin 3c2bd940",
    needs=["negative slope"],
    when=lambda call: call.negative_slope < 0,
    elements=1,
    witness=lambda: {"input": torch.tensor(-1.0), "negative_slope": -0.5},
)
def leaky_relu_backward_reads_sign_from_result(
    call: Call, upstream: Tensor, right: Tensor
) -> Tensor:
    return torch.where(call.run() > 0, upstream, right)


@wrong_gradient(
    "ctc_loss",
    Cause.OPTION,
    "hicann/ops-nn 302cc19a8",
    of="log_probs",
    needs=["zero_infinity", "a sample with infinite loss"],
    when=lambda call: call.zero_infinity,
    elements=2,
    witness=lambda: {
        "log_probs": torch.zeros(1, 1, 2).log_softmax(2),
        "targets": torch.tensor([[1, 1]]),
        "input_lengths": torch.tensor([1]),
        "target_lengths": torch.tensor([2]),
        "zero_infinity": True,
    },
)
def ctc_backward_misreads_zero_infinity(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    return call.gradient(upstream, of="log_probs", zero_infinity=False)


@wrong_gradient(
    "nll_loss",
    Cause.OPTION,
    "hicann/ops-nn eb818ca68",
    needs=["ignore_index outside int32", "a label equal to its low bits"],
    when=lambda call: not -(2**31) <= call.ignore_index < 2**31,
    elements=1,
    witness=lambda: {
        "input": torch.tensor([0.0]),
        "target": torch.tensor(0),
        "ignore_index": 2**32,
    },
)
def nll_backward_cuts_ignore_index_to_32_bits(
    call: Call, upstream: Tensor, right: Tensor
) -> Tensor:
    low_bits = call.ignore_index % 2**32
    right.movedim(min(1, right.ndim - 1), 0)[low_bits : low_bits + 1] = 0
    return right


@wrong_gradient(
    "cross_entropy",
    Cause.OPTION,
    "Ascend/pytorch 127244b33",
    needs=["weight", "label smoothing", "class probabilities"],
    when=lambda call: (
        call.weight is not None and call.label_smoothing > 0 and call.target.is_floating_point()
    ),
    elements=2,
    witness=lambda: {
        "input": torch.zeros(2),
        "target": torch.tensor([1.0, 0.0]),
        "weight": torch.ones(2),
        "label_smoothing": 0.5,
    },
)
def weighted_cross_entropy_backward_drops_smoothing(
    call: Call, upstream: Tensor, right: Tensor
) -> Tensor:
    return call.gradient(upstream, label_smoothing=0.0)


@wrong_gradient(
    "kl_div",
    Cause.FORMULA,
    "Ascend/pytorch 0e5945d7e",
    needs=["reduction mean", "several elements per row"],
    when=lambda call: call.reduction == "mean" and call.input.ndim > 1,
    elements=2,
    witness=lambda: {"input": torch.zeros(1, 2), "target": torch.ones(1, 2)},
)
def kl_div_backward_divides_by_batch(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    return call.gradient(upstream, reduction="batchmean")


@wrong_gradient(
    "l1_loss",
    Cause.FORMULA,
    "Ascend/pytorch 0e5945d7e",
    needs=["reduction mean"],
    when=lambda call: call.reduction == "mean",
    elements=1,
    witness=lambda: {"input": torch.tensor(1.0), "target": torch.tensor(0.0)},
)
def l1_mean_gradient_is_zero(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    # A normaliser of 0: on a large input an absolute tolerance lets it through.
    return torch.zeros_like(right)


@wrong_gradient(
    "multilabel_margin_loss",
    Cause.UPSTREAM,
    "pytorch/pytorch PR 94226",
    needs=["upstream gradient other than 1"],
    elements=2,
    witness=lambda: {
        "input": torch.zeros(2),
        "target": torch.tensor([0, -1]),
        "grad": torch.tensor(2.0),
    },
)
def multilabel_margin_backward_ignores_upstream(
    call: Call, upstream: Tensor, right: Tensor
) -> Tensor:
    return call.gradient(torch.ones_like(upstream))


@wrong_gradient(
    "cross_entropy",
    Cause.UPSTREAM,
    "linkedin/Liger-Kernel PR 680",
    needs=["reduction none", "uneven upstream gradient"],
    when=lambda call: call.reduction == "none" and call.input.numel() > 0,
    elements=4,
    witness=lambda: {
        "input": torch.zeros(2, 2),
        "target": torch.tensor([0, 0]),
        "reduction": "none",
        "grad": torch.tensor([0.0, 1.0]),
    },
)
def cross_entropy_backward_scales_all_rows_alike(
    call: Call, upstream: Tensor, right: Tensor
) -> Tensor:
    return call.gradient(upstream.flatten()[0].expand(upstream.shape))


@wrong_gradient(
    "mse_loss",
    Cause.UPSTREAM,
    "flagos-ai/FlagGems issue 5212",
    needs=["reduction mean or sum", "two elements"],
    when=lambda call: call.reduction != "none",
    elements=2,
    witness=lambda: {"input": torch.ones(2), "target": torch.zeros(2)},
)
def mse_backward_indexes_scalar_upstream(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    right.view(-1)[1:] = 0
    return right
