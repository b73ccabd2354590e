"""Small facts about tensors that several faults need."""

from math import prod

from gradfuzz.model.op import Function
from gradfuzz.model.pytorch import Tensor, torch

NARROW = (torch.float16, torch.bfloat16)
PRIVATE = NC1HWC0, FRACTAL_Z, FRACTAL_NZ = 3, 4, 29


def format_of(tensor: Tensor) -> int:
    return int(torch.ops.npu.get_npu_format(tensor))


def axis_length(tensor: Tensor, dim: int) -> int:
    return tensor.shape[dim] if tensor.ndim else 1


def is_expanded(tensor: Tensor) -> bool:
    return 0 in _strides_that_matter(tensor)


def is_permuted(tensor: Tensor) -> bool:
    strides = [stride for stride in _strides_that_matter(tensor) if stride]
    return strides != sorted(strides, reverse=True)


def _strides_that_matter(tensor: Tensor) -> list[int]:
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [stride for size, stride in pairs if size > 1 and tensor.numel()]


def read_as_dense(tensor: Tensor) -> Tensor:
    """What a kernel that ignores strides reads. Past the end of the storage it finds zeros."""
    stored = tensor.untyped_storage().nbytes() // tensor.element_size() - tensor.storage_offset()
    count = max(0, min(stored, tensor.numel()))
    dense = tensor.new_zeros(tensor.numel())
    dense[:count] = tensor.as_strided((count,), (1,))
    return dense.reshape(tensor.shape)


def ramp(*shape: int) -> Tensor:
    """Values that all differ, from just above 0 to 1."""
    count = prod(shape)
    return torch.arange(1.0, count + 1).reshape(shape) / count


def gradient_of(function: Function, leaf: Tensor, upstream: Tensor | None = None) -> Tensor:
    output = function(leaf.requires_grad_())
    upstream = ramp(*output.shape) if upstream is None else upstream
    return torch.autograd.grad(output, leaf, upstream)[0]
