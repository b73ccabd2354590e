"""Faults at one tensor passed as two operands, and at a NaN where the CPU has a firm answer."""

from math import nan

from benchmarks.faults.call import Call
from benchmarks.faults.fault import INVENTED, Cause, wrong_call, wrong_gradient, wrong_output
from gradfuzz.model.pytorch import Tensor, torch


@wrong_call(
    "add_relu",
    Cause.ALIASING,
    INVENTED,
    needs=["x is y"],
    when=lambda call: call.x is call.y,
    elements=1,
    witness=lambda: {**dict.fromkeys("xy", torch.tensor(1.0)), "through_fused": False},
    group="same_tensor",
)
def add_relu_gives_shared_operand_one_gradient(call: Call) -> Tensor:
    return call.run(y=call.y.detach())


@wrong_call(
    "log_softmax_backward",
    Cause.ALIASING,
    INVENTED,
    needs=["grad_output is output"],
    when=lambda call: call.grad_output is call.output,
    elements=1,
    witness=lambda: {**dict.fromkeys(["grad_output", "output"], torch.tensor([1.0])), "dim": 0},
    group="same_tensor",
)
def log_softmax_backward_loads_shared_operand_once(call: Call) -> Tensor:
    # Its one copy on the chip is then exponentiated in place.
    return call.run(grad_output=call.output.exp())


@wrong_call(
    "binary_cross_entropy",
    Cause.ALIASING,
    INVENTED,
    needs=["input is target"],
    when=lambda call: call.input is call.target,
    kinds=("error",),
    elements=1,
    witness=lambda: dict.fromkeys(["input", "target"], torch.tensor(0.5)),
    group="same_tensor",
)
def bce_checks_inputs_for_overlap(call: Call) -> Tensor:
    raise RuntimeError("two operands refer to a single memory location")


@wrong_gradient(
    "relu",
    Cause.NON_FINITE,
    "hicann/ops-nn 3dec8c86e",
    needs=["NaN input"],
    elements=1,
    witness=lambda: {"input": torch.tensor(nan)},
    group="nan",
)
def relu_backward_drops_gradient_at_nan(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    return right.masked_fill(call.input.isnan(), 0)


@wrong_gradient(
    "leaky_relu",
    Cause.NON_FINITE,
    INVENTED,
    needs=["NaN input", "a slope other than 1"],
    elements=1,
    witness=lambda: {"input": torch.tensor(nan)},
    group="nan",
)
def leaky_relu_backward_takes_nan_for_positive(
    call: Call, upstream: Tensor, right: Tensor
) -> Tensor:
    return torch.where(call.input.isnan(), upstream, right)


@wrong_output(
    "threshold",
    Cause.NON_FINITE,
    INVENTED,
    needs=["NaN input"],
    elements=1,
    witness=lambda: {"input": torch.tensor(nan), "threshold": 0.0, "value": 0.0},
    group="nan",
)
def threshold_replaces_nan(call: Call, right: Tensor) -> Tensor:
    return right.masked_fill(call.input.isnan(), call.value)
