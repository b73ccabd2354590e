"""Labels, indices and rows that lead to the wrong place."""

from benchmarks.faults.call import Call
from benchmarks.faults.fault import Cause, wrong_gradient, wrong_output
from gradfuzz.model.pytorch import Tensor, torch


@wrong_gradient(
    "nll_loss",
    Cause.ADDRESSING,
    "Ascend/op-plugin 14727b5a",
    needs=["4-D input", "ignore_index at or above the class count", "a last axis longer than that"],
    when=lambda call: (
        call.input.ndim == 4 and call.input.shape[1] <= call.ignore_index < call.input.shape[-1]
    ),
    elements=2,
    witness=lambda: {
        "input": torch.zeros(1, 1, 1, 2),
        "target": torch.tensor([[[0, 0]]]),
        "ignore_index": 1,
    },
)
def nll_2d_bounds_ignore_index_by_last_axis(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    right[:, call.ignore_index % right.shape[1]] = 0
    return right


@wrong_gradient(
    "nll_loss",
    Cause.ADDRESSING,
    "flagos-ai/FlagGems issue 5025",
    needs=["2-D input", "an ignored label", "whose offset is another row's label"],
    when=lambda call: call.input.ndim == 2,
    elements=2,
    witness=lambda: {"input": torch.zeros(2, 1), "target": torch.tensor([1, 0]), "ignore_index": 1},
)
def nll_backward_writes_for_ignored_labels(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    ignored_rows = (call.target == call.ignore_index).nonzero().flatten()
    offsets = ignored_rows * right.shape[1] + call.ignore_index
    right.view(-1)[offsets[(offsets >= 0) & (offsets < right.numel())]] = 0
    return right


@wrong_gradient(
    "ctc_loss",
    Cause.ADDRESSING,
    "hicann/ops-nn 602d07fd3",
    of="log_probs",
    needs=["a batch", "a short input before another"],
    when=lambda call: call.log_probs.ndim == 3,
    elements=4,
    witness=lambda: {
        "log_probs": torch.zeros(1, 2, 2).log_softmax(2),
        "targets": torch.tensor([[1], [1]]),
        "input_lengths": torch.tensor([0, 1]),
        "target_lengths": torch.tensor([0, 1]),
    },
)
def ctc_backward_stops_at_first_short_input(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    ended = torch.arange(len(right))[:, None] >= torch.as_tensor(call.input_lengths)
    return right.masked_fill((ended.cumsum(1) > 0)[..., None], 0)


@wrong_gradient(
    "max_unpool3d",
    Cause.ADDRESSING,
    "Ascend/pytorch c6d5d9965",
    needs=["uneven upstream gradient"],
    elements=2,
    witness=lambda: {
        "input": torch.zeros(1, 1, 1, 1),
        "indices": torch.tensor([[[[0]]]]),
        "kernel_size": (1, 1, 2),
        "grad": torch.tensor([[[[0.0, 1.0]]]]),
    },
)
def unpool_gathers_from_next_place(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    return call.gradient(upstream.flatten(-3).roll(-1, -1).reshape(upstream.shape))


@wrong_output(
    "max_unpool1d",
    Cause.ADDRESSING,
    "pytorch/pytorch issue 80827",
    needs=["duplicate indices"],
    elements=2,
    witness=lambda: {
        "input": torch.ones(1, 2),
        "indices": torch.tensor([[0, 0]]),
        "kernel_size": 2,
        "stride": 1,
        "padding": 1,
    },
)
def unpool_adds_up_duplicates(call: Call, right: Tensor) -> Tensor:
    return torch.zeros_like(right).scatter_add(-1, call.indices, call.input.to(right.dtype))


@wrong_gradient(
    "npu_swiglu",
    Cause.ADDRESSING,
    "ByteDance-Seed/Triton-distributed issue 180",
    needs=["two rows"],
    when=lambda call: call.input.numel() > call.input.shape[call.dim],
    elements=4,
    target="emulator",
)
def swiglu_backward_writes_every_row_to_the_first(
    call: Call, upstream: Tensor, right: Tensor
) -> Tensor:
    rows = right.movedim(call.dim, -1)
    stored = torch.zeros_like(rows)
    stored[(0,) * (rows.ndim - 1)] = rows[(-1,) * (rows.ndim - 1)]
    return stored.movedim(-1, call.dim).contiguous()
