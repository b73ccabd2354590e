"""Results of the wrong shape or dtype, or none at all, and inputs that get written to."""

from benchmarks.faults.call import Call
from benchmarks.faults.fault import Cause, wrong_call, wrong_gradient, wrong_output
from benchmarks.faults.tensors import NARROW
from gradfuzz.model.pytorch import Tensor, torch


@wrong_call(
    "threshold_backward",
    Cause.SHAPE,
    "Ascend/op-plugin 907feba9",
    needs=["input broadcast to the gradient"],
    kinds=("wrong-shape",),
    elements=1,
    witness=lambda: {"grad_output": torch.ones(1), "input": torch.tensor(1.0), "threshold": 0.0},
)
def threshold_backward_sizes_result_from_input(call: Call) -> Tensor:
    output = call.run()
    return output if output.shape == call.input.shape else output.sum_to_size(call.input.shape)


@wrong_call(
    "nll_loss",
    Cause.SHAPE,
    "Ascend/pytorch 90cbe38de",
    needs=["4-D input", "reduction none"],
    when=lambda call: call.input.ndim == 4 and call.reduction == "none",
    kinds=("wrong-shape",),
    elements=1,
    witness=lambda: {
        "input": torch.zeros(1, 1, 1, 1),
        "target": torch.tensor([[[0]]]),
        "reduction": "none",
    },
)
def nll_2d_result_is_flat(call: Call) -> Tensor:
    return call.run().flatten()


@wrong_gradient(
    "kl_div",
    Cause.SHAPE,
    "pytorch/pytorch issue 78867",
    of="target",
    needs=["broadcasting", "the target's gradient"],
    when=lambda call: call.input.shape != call.target.shape,
    kinds=("error",),
    elements=1,
    witness=lambda: {"input": torch.zeros(1), "target": torch.tensor(1.0)},
)
def kl_div_backward_cannot_broadcast(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    raise RuntimeError("the operands of the backward kernel differ in shape")


@wrong_gradient(
    "prelu",
    Cause.DEGENERATE,
    "hicann/ops-nn 36a79ee4b",
    needs=["rank below 2"],
    when=lambda call: call.input.ndim < 2,
    kinds=("error",),
    elements=1,
    witness=lambda: {"input": torch.tensor(1.0), "weight": torch.tensor(1.0)},
)
def prelu_backward_rejects_low_ranks(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    raise RuntimeError("tiling needs a channel axis")


@wrong_call(
    "ctc_loss",
    Cause.DEGENERATE,
    "Ascend/op-plugin 6bebeb45",
    needs=["unbatched"],
    when=lambda call: call.log_probs.ndim == 2,
    kinds=("error",),
    elements=1,
    witness=lambda: {
        "log_probs": torch.zeros(1, 1),
        "targets": torch.zeros(0).long(),
        "input_lengths": torch.tensor(1),
        "target_lengths": torch.tensor(0),
    },
)
def ctc_rejects_unbatched_input(call: Call) -> Tensor:
    raise RuntimeError("log_probs must have a batch axis")


@wrong_output(
    "smooth_l1_loss",
    Cause.DEGENERATE,
    "Ascend/pytorch 6432bc634",
    needs=["empty input", "reduction mean"],
    when=lambda call: call.input.numel() == 0 and call.reduction == "mean",
    elements=1,
    witness=lambda: {"input": torch.zeros(0), "target": torch.zeros(0)},
)
def smooth_l1_mean_of_nothing_is_zero(call: Call, right: Tensor) -> Tensor:
    return torch.zeros_like(right)


@wrong_call(
    "max_unpool2d",
    Cause.DEGENERATE,
    "pytorch/pytorch issue 144836",
    needs=["empty input"],
    when=lambda call: call.input.numel() == 0,
    kinds=("error",),
    elements=1,
    witness=lambda: {
        "input": torch.zeros(0, 1, 1, 1),
        "indices": torch.zeros(0, 1, 1, 1).long(),
        "kernel_size": 1,
    },
)
def unpool_launches_on_empty_input(call: Call) -> Tensor:
    raise RuntimeError("the scatter was launched with no elements")


@wrong_call(
    "smooth_l1_loss",
    Cause.PROMOTION,
    "Ascend/op-plugin f099e1d1",
    needs=["input narrower than target"],
    when=lambda call: call.input.dtype in NARROW and call.target.dtype == torch.float32,
    kinds=("wrong-dtype",),
    elements=1,
    witness=lambda: {
        "input": torch.tensor(1.0).half(),
        "target": torch.tensor(0.0),
        "reduction": "none",
    },
)
def smooth_l1_result_takes_input_dtype(call: Call) -> Tensor:
    return call.run().to(call.input.dtype)


@wrong_call(
    "binary_cross_entropy_with_logits",
    Cause.PROMOTION,
    "Ascend/pytorch b7b7c4b23",
    needs=["weight", "of another dtype"],
    when=lambda call: call.weight is not None and call.weight.dtype != call.input.dtype,
    kinds=("error",),
    elements=1,
    witness=lambda: {
        "input": torch.tensor(0.0),
        "target": torch.tensor(0.0),
        "weight": torch.tensor(1.0).half(),
    },
)
def bce_with_logits_does_not_cast_weight(call: Call) -> Tensor:
    raise RuntimeError("weight and input differ in dtype")


@wrong_call(
    "l1_loss",
    Cause.SECONDARY,
    "Ascend/op-plugin 17536303",
    needs=["the target's gradient"],
    kinds=("missing-gradient",),
    elements=1,
    witness=lambda: {"input": torch.tensor(1.0), "target": torch.tensor(0.0)},
)
def l1_has_no_target_gradient(call: Call) -> Tensor:
    return call.run(target=call.target.detach())


@wrong_gradient(
    "binary_cross_entropy",
    Cause.SECONDARY,
    "Ascend/op-plugin 7d3403fa",
    of="target",
    needs=["the target's gradient"],
    kinds=("error",),
    elements=1,
    witness=lambda: {"input": torch.tensor(0.5), "target": torch.tensor(0.0)},
)
def bce_target_gradient_raises(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    raise NotImplementedError("no derivative for target")


@wrong_call(
    "cross_entropy",
    Cause.MUTATION,
    "linkedin/Liger-Kernel PR 1251",
    needs=["reading the input again"],
    when=lambda call: call.input.requires_grad and call.input.is_contiguous(),
    kinds=("mutated-input",),
    elements=1,
    witness=lambda: {"input": torch.tensor([1.0]), "target": torch.tensor(0)},
)
def cross_entropy_stores_gradient_over_input(call: Call) -> Tensor:
    logits = call.input.data

    def store(gradient: Tensor) -> None:
        logits.copy_(gradient)

    call.input.register_hook(store)
    return call.run()
