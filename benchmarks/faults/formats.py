"""Faults in Ascend's private storage formats, which only an NPU tensor can have."""

from benchmarks.faults.call import Call
from benchmarks.faults.fault import Cause, wrong_call, wrong_output
from benchmarks.faults.tensors import FRACTAL_NZ, FRACTAL_Z, NC1HWC0, PRIVATE, format_of
from gradfuzz.model.pytorch import F, Tensor, torch


@wrong_call(
    "softmax_backward",
    Cause.FORMAT,
    "Ascend/pytorch d03a26c95",
    needs=["saved output in format 3", "gradient in another"],
    when=lambda call: format_of(call.output) == NC1HWC0 != format_of(call.grad_output),
    kinds=("error",),
    elements=1,
    target="emulator",
)
def softmax_backward_rejects_format_3_output(call: Call) -> Tensor:
    raise RuntimeError("the saved output cannot be cast in place")


@wrong_output(
    "nll_loss",
    Cause.FORMAT,
    "Ascend/pytorch 1dbace382",
    needs=["4-D input", "format 4"],
    when=lambda call: call.input.ndim == 4 and format_of(call.input) == FRACTAL_Z,
    elements=4,
    target="emulator",
)
def nll_2d_reads_format_4_in_stored_order(call: Call, right: Tensor) -> Tensor:
    # FRACTAL_Z puts H and W outside N and C, which shows once both pairs hold two elements.
    return call.run(input=call.input.permute(2, 3, 0, 1).reshape(call.input.shape))


@wrong_output(
    "softmax",
    Cause.FORMAT,
    "Ascend/pytorch 4c28fae7f",
    needs=["format 29", "softmax along the last axis"],
    when=lambda call: format_of(call.input) == FRACTAL_NZ and call.dim in (-1, call.input.ndim - 1),
    elements=1,
    target="emulator",
)
def softmax_includes_format_29_padding(call: Call, right: Tensor) -> Tensor:
    width = right.shape[-1]
    return call.run(input=F.pad(call.input, (0, -width % 16)))[..., :width]


@wrong_call(
    "mse_loss",
    Cause.FORMAT,
    "Ascend/pytorch e698adf37",
    needs=["a private format", "reduction mean or sum"],
    when=lambda call: format_of(call.input) in PRIVATE and call.reduction != "none",
    kinds=("error",),
    elements=1,
    target="emulator",
)
def mse_scalar_result_inherits_format(call: Call) -> Tensor:
    raise RuntimeError("a scalar cannot have a tiled format")


@wrong_output(
    "add_relu",
    Cause.FORMAT,
    "Ascend/pytorch d03a26c95",
    needs=["y in format 4", "x in another"],
    when=lambda call: format_of(call.y) == FRACTAL_Z != format_of(call.x),
    elements=1,
    target="emulator",
)
def add_relu_reads_format_4_padding(call: Call, right: Tensor) -> Tensor:
    return call.run(y=torch.zeros_like(call.y))
