"""Faults in the kernels that look up, select and join a model's tensors.

Each follows its report, moved to the kernel and the options that the model uses. Where the report
does not say what the wrong values are, they are those of a likely cause.
"""

from math import inf

from benchmarks.faults.fault import Cause
from benchmarks.faults.kernel import KernelCall, wrong_kernel
from benchmarks.faults.tensors import axis_length, gradient_of, ramp, read_as_dense
from gradfuzz.model.pytorch import F, Tensor, torch

aten = torch.ops.aten
# Up to this many indices, the reported kernel took another path.
_FEW_INDICES = 768


@wrong_kernel(
    [aten.embedding_dense_backward.default],
    Cause.MUTATION,
    "tenstorrent/tt-metal #6232",
    model="llama",
    needs=["a repeated index"],
    when=lambda call: call.indices.numel() > 1,
    witness=lambda: gradient_of(lambda table: F.embedding(torch.tensor([1, 1]), table), ramp(2, 1)),
)
def embedding_backward_keeps_last_of_repeated_index(call: KernelCall) -> Tensor:
    indices = call.indices.flatten()
    last_places = {index: place for place, index in enumerate(indices.tolist())}
    kept = torch.tensor(list(last_places.values()))
    rows = call.grad_output.flatten(0, -2)
    return call.run(grad_output=rows[kept], indices=indices[kept])


@wrong_kernel(
    [aten.embedding_dense_backward.default],
    Cause.OPTION,
    "pytorch/pytorch #28716",
    model="bert",
    needs=["padding_idx among the indices", "more than 768 indices"],
    when=lambda call: call.indices.numel() > _FEW_INDICES,
    witness=lambda: gradient_of(
        lambda table: F.embedding(torch.zeros(769).long(), table, padding_idx=0), ramp(2, 1)
    ),
)
def embedding_backward_of_many_ignores_padding(call: KernelCall) -> Tensor:
    return call.run(padding_idx=-1)


@wrong_kernel(
    [aten._index_put_impl_.default],
    Cause.MUTATION,
    "pytorch/pytorch #1528",
    model="moe",
    needs=["indexing by a tensor", "a repeated index"],
    when=lambda call: call.accumulate,
    witness=lambda: gradient_of(lambda input: input[torch.tensor([0, 0])], ramp(1)),
)
def index_backward_overwrites_repeated_index(call: KernelCall) -> Tensor:
    return call.run(accumulate=False)


@wrong_kernel(
    [aten.index_copy.default, aten.index_copy_.default],
    Cause.ADDRESSING,
    "Ascend/op-plugin 6342817e",
    model="moe",
    needs=["an index for every row", "a permutation that is not its own inverse"],
    when=lambda call: call.input.shape == call.source.shape and call.index.numel() > 1,
    witness=lambda: torch.zeros(3).index_copy_(0, torch.tensor([1, 2, 0]), ramp(3)),
)
def index_copy_indexes_source_in_place_of_result(call: KernelCall) -> Tensor:
    gathered = call.source.index_select(call.dim, call.index)
    return call.run(index=torch.arange(len(call.index)), source=gathered)


@wrong_kernel(
    [aten.scatter_add.default, aten.scatter_add_.default],
    Cause.STRIDES,
    "flagos-ai/FlagGems #6017",
    model="moe",
    needs=["a source that is not contiguous"],
    when=lambda call: not call.src.is_contiguous(),
    witness=lambda: torch.zeros(2).scatter_add_(0, torch.tensor([0, 1]), ramp(4)[::2]),
)
def scatter_add_reads_source_as_dense(call: KernelCall) -> Tensor:
    return call.run(src=read_as_dense(call.src))


@wrong_kernel(
    [aten.topk.default],
    Cause.DEGENERATE,
    "sony/nnabla-ext-cuda PR 485",
    model="moe",
    needs=["k equal to the length of the axis"],
    when=lambda call: call.k == axis_length(call.input, call.dim),
    witness=lambda: ramp(2).topk(2).values,
)
def topk_of_whole_axis_writes_nothing(call: KernelCall) -> tuple[Tensor, Tensor]:
    values, indices = call.run()
    return values.zero_(), indices.zero_()


def _ends_in_length_1(call: KernelCall) -> bool:
    *others, last = call.arguments["tensors"]
    if not (others and last.is_floating_point() and last.numel()):
        return False
    return axis_length(last, call.dim) == 1


@wrong_kernel(
    [aten.cat.default],
    Cause.DEGENERATE,
    "torch-spyre/torch-spyre #1760",
    model="llama",
    needs=["a last tensor of length 1 along the joined axis"],
    when=_ends_in_length_1,
    witness=lambda: torch.cat([ramp(2), ramp(1)]),
)
def cat_skips_last_tensor_of_length_1(call: KernelCall) -> Tensor:
    output = call.run()
    output.select(call.dim, -1).zero_()
    return output


@wrong_kernel(
    [aten.where.self],
    Cause.NON_FINITE,
    "niessner/Opt #43",
    model="t5",
    needs=["Inf or NaN where it is not selected"],
    when=lambda call: call.input.is_floating_point() and call.other.is_floating_point(),
    witness=lambda: torch.where(torch.tensor([False]), torch.tensor([inf]), 1.0),
)
def where_multiplies_by_its_mask(call: KernelCall) -> Tensor:
    unselected = call.run(input=call.other, other=call.input)
    return call.run() + unselected * 0
