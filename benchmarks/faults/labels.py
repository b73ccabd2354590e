"""Faults at labels that are not int64, and at CTC targets with no label at all."""

from benchmarks.faults.call import Call
from benchmarks.faults.fault import INVENTED, Cause, wrong_call, wrong_gradient, wrong_output
from gradfuzz.model.op import Arguments
from gradfuzz.model.pytorch import Tensor, torch


def _has_empty_target(call: Call) -> bool:
    return bool((torch.as_tensor(call.target_lengths) == 0).any())


def _ctc(steps: int, classes: int, targets: Tensor) -> Arguments:
    return {
        "log_probs": torch.zeros(steps, 1, classes).log_softmax(2),
        "targets": targets[None],
        "input_lengths": torch.tensor([steps]),
        "target_lengths": torch.tensor([len(targets)]),
    }


@wrong_call(
    "nll_loss",
    Cause.PROMOTION,
    "pytorch/pytorch issue 45540",
    needs=["uint8 labels", "1-D input"],
    when=lambda call: call.target.dtype == torch.uint8 and call.input.ndim == 1,
    kinds=("error",),
    elements=1,
    witness=lambda: {"input": torch.zeros(1), "target": torch.tensor(0).byte()},
    group="label_dtypes",
)
def nll_takes_uint8_labels_only_in_a_batch(call: Call) -> Tensor:
    raise RuntimeError("expected labels of type Long but found Byte")


@wrong_gradient(
    "cross_entropy",
    Cause.PROMOTION,
    INVENTED,
    needs=["uint8 labels", "a label above 127"],
    when=lambda call: call.target.dtype == torch.uint8,
    elements=129,
    size_gated=True,
    witness=lambda: {"input": torch.zeros(129), "target": torch.tensor(128).byte()},
    group="label_dtypes",
)
def cross_entropy_backward_reads_uint8_labels_as_signed(
    call: Call, upstream: Tensor, right: Tensor
) -> Tensor:
    # A negative label is taken to be ignored.
    return right.masked_fill((call.target.to(torch.int8) < 0)[..., None], 0)


@wrong_output(
    "ctc_loss",
    Cause.PROMOTION,
    INVENTED,
    needs=["int32 labels", "two that differ"],
    when=lambda call: call.targets.dtype == torch.int32,
    elements=6,
    witness=lambda: _ctc(2, 3, torch.tensor([1, 2]).int()),
    group="label_dtypes",
)
def ctc_steps_through_int32_labels_by_8_bytes(call: Call, right: Tensor) -> Tensor:
    labels = call.targets.flatten()
    places = torch.arange(len(labels)) * 2 % max(len(labels), 1)
    return call.run(targets=labels[places].reshape(call.targets.shape))


@wrong_call(
    "ctc_loss",
    Cause.DEGENERATE,
    "hicann/ops-nn 06393c8ef",
    needs=["no sample with a label"],
    when=lambda call: not torch.as_tensor(call.target_lengths).any(),
    kinds=("error",),
    elements=1,
    witness=lambda: _ctc(1, 1, torch.zeros(0).long()),
    group="empty_targets",
)
def ctc_reads_first_label_of_empty_targets(call: Call) -> Tensor:
    raise RuntimeError("the kernel read past the end of the labels")


@wrong_output(
    "ctc_loss",
    Cause.DEGENERATE,
    INVENTED,
    needs=["reduction mean", "an empty target"],
    when=lambda call: call.reduction == "mean" and _has_empty_target(call),
    elements=1,
    witness=lambda: _ctc(1, 1, torch.zeros(0).long()),
    group="empty_targets",
)
def ctc_mean_divides_by_empty_length(call: Call, right: Tensor) -> Tensor:
    return (call.run(reduction="none") / call.target_lengths).mean()


@wrong_gradient(
    "ctc_loss",
    Cause.DEGENERATE,
    INVENTED,
    of="log_probs",
    needs=["an empty target"],
    when=_has_empty_target,
    elements=2,
    witness=lambda: _ctc(1, 2, torch.zeros(0).long()),
    group="empty_targets",
)
def ctc_backward_skips_samples_without_labels(
    call: Call, upstream: Tensor, right: Tensor
) -> Tensor:
    return right.masked_fill((call.target_lengths == 0)[..., None], 0)
