"""`out=` overloads and in-place ops that mishandle the caller's tensor."""

from benchmarks.faults.call import Call
from benchmarks.faults.fault import INVENTED, Cause, of_property, wrong_call, wrong_store
from benchmarks.faults.tensors import PRIVATE, format_of
from gradfuzz.model.pytorch import Tensor, torch

aten = torch.ops.aten
_BLOCK_BYTES = 32
_ND = 2


def _store(buffer: Tensor, right: Tensor) -> None:
    (buffer if buffer.shape == right.shape else buffer.resize_(right.shape)).copy_(right)


@wrong_store(
    "elu",
    aten.elu.out,
    "pytorch/pytorch issue 75923",
    needs=["a strided buffer"],
    elements=2,
)
def elu_fills_strided_buffer_as_dense(buffer: Tensor, right: Tensor) -> None:
    is_strided = not buffer.is_contiguous()
    _store(
        buffer.as_strided(right.shape, right.contiguous().stride()) if is_strided else buffer, right
    )


@wrong_store(
    "glu",
    aten.glu_backward.grad_input,
    "Ascend/pytorch c76c46341",
    needs=["a buffer that has to be resized"],
    elements=2,
)
def glu_backward_does_not_resize_buffer(buffer: Tensor, right: Tensor) -> None:
    if buffer.shape == right.shape:
        buffer.copy_(right)


@wrong_store(
    "huber_loss",
    aten.huber_loss_backward.out,
    "Ascend/op-plugin 4d97a51b",
    needs=["a strided buffer"],
    elements=2,
)
def huber_backward_rebinds_strided_buffer(buffer: Tensor, right: Tensor) -> None:
    _store(buffer.contiguous(), right)


@wrong_store(
    "hardswish",
    aten.hardswish.out,
    INVENTED,
    needs=["a buffer that ends within a block of 32 bytes", "in a larger storage"],
    elements=1,
)
def hardswish_writes_whole_last_block(buffer: Tensor, right: Tensor) -> None:
    _store(buffer, right)
    if buffer.is_contiguous():
        end = buffer.storage_offset() + buffer.numel()
        spare = -buffer.numel() % (_BLOCK_BYTES // buffer.element_size())
        buffer.new_empty(0).set_(buffer.untyped_storage())[end : end + spare] = 0


@wrong_call(
    "relu",
    Cause.FORMAT,
    "Ascend/pytorch 78285a1d9",
    needs=["in place", "a private format"],
    when=lambda call: call.inplace and format_of(call.input) in PRIVATE,
    kinds=("violation",),
    elements=1,
    target="emulator",
    **of_property("out_variants"),
)
def relu_in_place_gives_a_base_format(call: Call) -> Tensor:
    output: Tensor = torch.ops.npu.npu_format_cast(call.run(), _ND)
    return output
