"""Faults in the kernels of a model's layers: products, convolution, attention, pooling and norms.

Each follows its report, moved to the kernel and the options that the model uses. Where the report
does not say what the wrong values are, they are those of a likely cause.
"""

import numpy as np

from benchmarks.faults.fault import Cause
from benchmarks.faults.kernel import KernelCall, wrong_kernel
from benchmarks.faults.tensors import NARROW, gradient_of, is_permuted, ramp, read_as_dense
from gradfuzz.model.pytorch import F, Tensor, torch

aten = torch.ops.aten
_ATTENTION = [aten._scaled_dot_product_flash_attention_for_cpu.default]
_ATTENTION_BACKWARD = [aten._scaled_dot_product_flash_attention_for_cpu_backward.default]
_TILE, _K_BLOCK, _TOKEN_BLOCK = 16, 32, 64


def _whole_blocks(size: int, block: int) -> int:
    return size // block * block


def _has_tail(size: int, block: int) -> bool:
    return size > block and size % block != 0


@wrong_kernel(
    [aten.mm.default],
    Cause.TILING,
    "triton-lang/triton #630",
    model="llama",
    needs=["an inner size above 32", "not a multiple of 32"],
    when=lambda call: _has_tail(call.input.shape[1], _K_BLOCK),
    witness=lambda: F.linear(ramp(2, 33), ramp(3, 33)),
)
def mm_drops_tail_of_inner_axis(call: KernelCall) -> Tensor:
    kept = _whole_blocks(call.input.shape[1], _K_BLOCK)
    return call.run(input=call.input[:, :kept], mat2=call.mat2[:kept])


@wrong_kernel(
    [aten.mm.default],
    Cause.STRIDES,
    "pytorch/pytorch #86937",
    model="moe",
    needs=["a second matrix that is square", "and transposed"],
    when=lambda call: call.mat2.shape[0] == call.mat2.shape[1] and is_permuted(call.mat2),
    witness=lambda: F.linear(ramp(3, 2), ramp(2, 2)),
)
def mm_misses_transpose_of_square_matrix(call: KernelCall) -> Tensor:
    return call.run(mat2=call.mat2.t())


@wrong_kernel(
    [aten.addmm.default],
    Cause.TILING,
    "Ascend/op-plugin 14524d94",
    model="gpt2",
    needs=["a bias of one axis", "whose length is not a multiple of 16"],
    when=lambda call: call.input.ndim == 1 and len(call.input) % _TILE != 0,
    witness=lambda: torch.addmm(ramp(17), ramp(2, 3), ramp(3, 17)),
)
def addmm_drops_unaligned_tail_of_bias(call: KernelCall) -> Tensor:
    bias = call.input.clone()
    bias[_whole_blocks(len(bias), _TILE) :] = 0
    return call.run(input=bias)


@wrong_kernel(
    [aten.addmm.default],
    Cause.TILING,
    "NVIDIA/Fuser #3963",
    model="bert",
    needs=["a 16-bit dtype", "more than 16 rows", "not a multiple of 16"],
    when=lambda call: call.mat1.dtype in NARROW and _has_tail(len(call.mat1), _TILE),
    witness=lambda: F.linear(ramp(17, 2).half(), ramp(3, 2).half(), ramp(3).half()),
)
def addmm_in_16_bits_skips_last_tile_of_rows(call: KernelCall) -> Tensor:
    output = call.run()
    output[_whole_blocks(len(output), _TILE) :] = 0
    return output


@wrong_kernel(
    [aten.convolution.default],
    Cause.STRIDES,
    "pytorch/pytorch #192212",
    model="vit",
    needs=["a weight that is not contiguous"],
    when=lambda call: not call.weight.is_contiguous(),
    witness=lambda: F.conv2d(ramp(1, 1, 3, 3), ramp(1, 1, 2, 2).mT),
)
def convolution_reads_weight_as_dense(call: KernelCall) -> Tensor:
    return call.run(weight=read_as_dense(call.weight))


@wrong_kernel(
    [aten.convolution_backward.default],
    Cause.OPTION,
    "pytorch/pytorch #63314",
    model="resnet",
    needs=["a kernel of 1 by 1", "a stride above 1"],
    when=lambda call: (
        call.output_mask[0] and call.weight.shape[2:] == (1, 1) and max(call.stride) > 1
    ),
    witness=lambda: gradient_of(
        lambda input: F.conv2d(input, ramp(1, 1, 1, 1), stride=2), ramp(1, 1, 1, 3)
    ),
)
def pointwise_convolution_backward_ignores_stride(call: KernelCall) -> tuple[Tensor, ...]:
    right, *others = call.run()
    reached = right[..., :: call.stride[0], :: call.stride[-1]]
    packed = torch.zeros_like(right)
    packed[..., : reached.shape[-2], : reached.shape[-1]] = reached
    return packed, *others


@wrong_kernel(
    _ATTENTION,
    Cause.ADDRESSING,
    "thu-ml/SageAttention #26",
    model="vit",
    needs=["more keys than queries"],
    when=lambda call: call.key.shape[-2] > call.query.shape[-2],
    witness=lambda: F.scaled_dot_product_attention(
        ramp(1, 1, 1, 4), ramp(1, 1, 2, 4), ramp(1, 1, 2, 4)
    ),
)
def attention_takes_length_of_keys_from_queries(call: KernelCall) -> tuple[Tensor, ...]:
    length = call.query.shape[-2]
    mask = None if call.attn_mask is None else call.attn_mask[..., :length]
    key, value = call.key[..., :length, :], call.value[..., :length, :]
    return call.run(key=key, value=value, attn_mask=mask)


def _attention_to(value: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(ramp(*value.shape), ramp(*value.shape), value)


@wrong_kernel(
    _ATTENTION_BACKWARD,
    Cause.TILING,
    "flagos-ai/FlagGems PR 898",
    model="vit",
    needs=["two heads", "a length that is not a multiple of 64"],
    when=lambda call: call.value.shape[1] > 1 and call.value.shape[2] % _TOKEN_BLOCK != 0,
    witness=lambda: gradient_of(_attention_to, ramp(1, 2, 3, 4)),
)
def attention_backward_pads_over_next_head(call: KernelCall) -> tuple[Tensor, ...]:
    of_query, of_key, of_value = call.run()
    padding = -call.value.shape[2] % _TOKEN_BLOCK
    of_value[:, 1:, :padding] = 0
    return of_query, of_key, of_value


@wrong_kernel(
    _ATTENTION_BACKWARD,
    Cause.STRIDES,
    "Dao-AILab/flash-attention #355",
    model="llama",
    needs=["an upstream gradient whose last axis is strided"],
    when=lambda call: call.grad_out.shape[-1] > 1 and call.grad_out.stride(-1) != 1,
    witness=lambda: gradient_of(_attention_to, ramp(1, 1, 3, 4), ramp(1, 1, 4, 3).mT),
)
def attention_backward_reads_upstream_as_dense(call: KernelCall) -> tuple[Tensor, ...]:
    return call.run(grad_out=read_as_dense(call.grad_out))


@wrong_kernel(
    [aten.max_pool2d_with_indices_backward.default],
    Cause.MUTATION,
    "FluxML/Flux.jl #1197",
    model="resnet",
    needs=["an element that is the largest of two windows"],
    witness=lambda: gradient_of(
        lambda input: F.max_pool2d(input, (1, 2), stride=1), torch.tensor([[[0.0, 1.0, 0.0]]])
    ),
)
def max_pool_backward_overwrites_shared_element(call: KernelCall) -> Tensor:
    planes = call.input.new_zeros(call.input.shape).flatten(-2)
    planes.scatter_(-1, call.indices.flatten(-2), call.grad_output.flatten(-2))
    return planes.view(call.input.shape)


@wrong_kernel(
    [aten.native_batch_norm_backward.default],
    Cause.STRIDES,
    "pytorch/pytorch #175189",
    model="resnet",
    needs=["a permuted input, such as channels_last"],
    when=lambda call: is_permuted(call.input),
    witness=lambda: gradient_of(
        lambda input: F.batch_norm(input, None, None, training=True),
        ramp(2, 2, 3, 3).square().contiguous(memory_format=torch.channels_last),
    ),
)
def batch_norm_backward_reads_input_as_dense(call: KernelCall) -> tuple[Tensor, ...]:
    return call.run(input=read_as_dense(call.input))


@wrong_kernel(
    [aten.mean.dim],
    Cause.PRECISION,
    "huggingface/candle PR 3718",
    model="llama",
    needs=["float16", "one axis, long enough for its sum to stall"],
    when=lambda call: (
        call.input.dtype == torch.float16
        and call.dtype is None
        and call.input.numel() > 1
        and len(call.dim or ()) == 1
    ),
    witness=lambda: torch.ones(4096, dtype=torch.float16).mean(-1),
)
def mean_adds_up_in_float16(call: KernelCall) -> Tensor:
    right = call.run()
    (dim,) = call.dim
    with np.errstate(all="ignore"):
        sums = np.add.accumulate(call.input.detach().numpy(), dim, np.float16)
    total = torch.from_numpy(sums).select(dim, -1)
    return (total / call.input.shape[dim]).reshape(right.shape)
