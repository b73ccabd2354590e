"""Faults that only a tensor past some tile, buffer or index limit runs into."""

import random
from math import nan

from benchmarks.faults.call import Call
from benchmarks.faults.fault import Cause, wrong_call, wrong_gradient, wrong_output
from benchmarks.faults.tensors import axis_length, is_expanded, read_as_dense
from gradfuzz.model.pytorch import Tensor, torch

# A race does not repeat itself, so this one is left unseeded.
_RACE = random.Random()


@wrong_gradient(
    "glu",
    Cause.TILING,
    "hicann/ops-nn 4763f8e54",
    needs=["halves that end in a partial tile after a full one of 16"],
    when=lambda call: call.input.shape[call.dim] > 32,
    elements=34,
    size_gated=True,
    witness=lambda: {"input": torch.ones(34)},
)
def glu_backward_skips_tile_tail(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    half = right.shape[call.dim] // 2
    right.movedim(call.dim, 0)[half + half // 16 * 16 :] = 0
    return right


@wrong_output(
    "softmax",
    Cause.TILING,
    "hicann/ops-nn 9b0eb33e0",
    needs=["an axis longer than 256 bytes", "a far larger logit past them"],
    when=lambda call: (
        call.input.numel() > 0
        and axis_length(call.input, call.dim) * call.input.element_size() > 256
    ),
    elements=65,
    size_gated=True,
    witness=lambda: {"input": torch.tensor([0.0] * 64 + [89.0]), "dim": 0},
)
def softmax_takes_maximum_of_first_256_bytes(call: Call, right: Tensor) -> Tensor:
    logits = call.input.float()
    head = logits.narrow(call.dim, 0, 256 // call.input.element_size())
    return right.masked_fill((logits - head.amax(call.dim, keepdim=True)).exp().isinf(), nan)


@wrong_output(
    "log_softmax",
    Cause.TILING,
    "intel/torch-xpu-ops issue 4772",
    needs=["an axis of 257, 513 or 1025", "float32"],
    when=lambda call: (
        call.input.dtype == torch.float32 and axis_length(call.input, call.dim) in (257, 513, 1025)
    ),
    elements=257,
    size_gated=True,
    witness=lambda: {"input": torch.zeros(257), "dim": 0},
)
def log_softmax_skips_element_past_power_of_two(call: Call, right: Tensor) -> Tensor:
    right.select(call.dim, -1).zero_()
    return right


@wrong_output(
    "softmin",
    Cause.TILING,
    "pytorch/pytorch issue 147284",
    needs=["an odd axis from 513 to 1021", "two rows"],
    when=lambda call: axis_length(call.input, call.dim) in range(513, 1022, 2),
    elements=1026,
    size_gated=True,
    witness=lambda: {"input": torch.eye(2, 513), "dim": 1},
)
def softmin_misaligns_rows_of_odd_width(call: Call, right: Tensor) -> Tensor:
    rows = right.movedim(call.dim, -1)
    flat = rows.reshape(-1, rows.shape[-1]).clone()
    flat[1::2] = flat[1::2].roll(1, -1)
    return flat.reshape(rows.shape).movedim(-1, call.dim)


@wrong_output(
    "softmax_backward",
    Cause.TILING,
    "hicann/ops-nn ec486e93b",
    needs=["an axis longer than 16,384"],
    when=lambda call: axis_length(call.output, call.dim) > 16384,
    elements=16385,
    size_gated=True,
    witness=lambda: {"grad_output": torch.ones(16385), "output": torch.ones(16385), "dim": 0},
)
def softmax_backward_sums_first_16384(call: Call, right: Tensor) -> Tensor:
    grad, output = call.grad_output.float(), call.output.float()
    return output * (grad - (grad * output).narrow(call.dim, 0, 16384).sum(call.dim, keepdim=True))


@wrong_gradient(
    "nll_loss",
    Cause.INDEX_WIDTH,
    "intel/torch-xpu-ops issue 4723",
    needs=["more than 65,536 rows"],
    when=lambda call: call.input.ndim > 1 and len(call.input) > 65536,
    elements=65537,
    size_gated=True,
    witness=lambda: {"input": torch.zeros(65537, 1), "target": torch.zeros(65537).long()},
)
def nll_backward_counts_rows_in_16_bits(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    right[65536:] = 0
    return right


@wrong_gradient(
    "max_unpool2d",
    Cause.INDEX_WIDTH,
    "deepspeedai/DeepSpeed PR 8591",
    needs=["an index above 65,535"],
    elements=65537,
    size_gated=True,
    witness=lambda: {
        "input": torch.zeros(1, 1, 1),
        "indices": torch.tensor([[[65536]]]),
        "kernel_size": (1, 65537),
        "grad": torch.arange(65537.0).reshape(1, 1, -1),
    },
)
def unpool_backward_cuts_indices_to_16_bits(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    indices = call.indices.flatten(-2) % 65536
    return upstream.flatten(-2).gather(-1, indices).reshape(right.shape)


@wrong_call(
    "add_relu",
    Cause.MUTATION,
    "Ascend/DrivingSDK, npu_add_relu",
    needs=["2,000,000 elements"],
    when=lambda call: call.x.numel() >= 2_000_000 and not is_expanded(call.x),
    kinds=("mutated-input",),
    elements=2_000_000,
    size_gated=True,
    witness=lambda: {
        "x": torch.zeros(2_000_000),
        "y": torch.ones(2_000_000),
        "through_fused": False,
    },
)
def add_relu_overwrites_large_x(call: Call) -> Tensor:
    output = call.run()
    call.x.data.copy_(output.detach())
    return output


@wrong_output(
    "add_relu",
    Cause.MUTATION,
    "Ascend/DrivingSDK 85ec25ce",
    needs=["more than 4,096 elements", "losing a race, one time in two"],
    when=lambda call: call.x.numel() > 4096 and _RACE.random() < 0.5,
    elements=4097,
    size_gated=True,
    witness=lambda: {"x": torch.arange(4097.0), "y": torch.zeros(4097), "through_fused": False},
)
def add_relu_sometimes_stores_stale_round(call: Call, right: Tensor) -> Tensor:
    flat = right.flatten()
    return torch.cat([flat[:4096], flat[:-4096]]).reshape(right.shape)


@wrong_gradient(
    "elu",
    Cause.TILING,
    "hicann/ops-nn 7e4321478",
    needs=["more than 2^21 elements"],
    when=lambda call: call.input.numel() > 2**21,
    elements=2**21 + 1,
    size_gated=True,
    witness=lambda: {"input": torch.ones(2**21 + 1)},
)
def elu_backward_skips_last_element_when_large(
    call: Call, upstream: Tensor, right: Tensor
) -> Tensor:
    right.view(-1)[-1] = 0
    return right


@wrong_gradient(
    "rrelu",
    Cause.STRIDES,
    "flagos-ai/Torch-FL issue 171",
    needs=["more than 2^21 elements", "strided input"],
    when=lambda call: call.input.numel() > 2**21 and not call.input.is_contiguous(),
    elements=2**21 + 1,
    size_gated=True,
    witness=lambda: {"input": torch.tensor(1.0).expand(2**21 + 1)},
)
def rrelu_backward_ignores_strides_when_large(
    call: Call, upstream: Tensor, right: Tensor
) -> Tensor:
    return call.gradient(upstream, input=read_as_dense(call.input))
