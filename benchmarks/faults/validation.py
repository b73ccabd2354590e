"""Kernels that return something for a call that PyTorch refuses."""

from benchmarks.faults.call import Call
from benchmarks.faults.fault import INVENTED, Cause, of_property, wrong_call
from gradfuzz.model.pytorch import Tensor

_ACCEPTS = {"kinds": ("accepts-invalid",), **of_property("rejects_invalid")}


@wrong_call(
    "nll_loss",
    Cause.VALIDATION,
    "pytorch/pytorch issue 191567",
    needs=["a negative label"],
    when=lambda call: bool((call.target < 0).any()),
    elements=1,
    **_ACCEPTS,
)
def nll_ignores_every_negative_label(call: Call) -> Tensor:
    return call.run(target=call.target.masked_fill(call.target < 0, call.ignore_index))


@wrong_call(
    "smooth_l1_loss",
    Cause.VALIDATION,
    "pytorch/pytorch issue 194501",
    needs=["negative beta"],
    when=lambda call: call.beta < 0,
    elements=1,
    **_ACCEPTS,
)
def smooth_l1_takes_negative_beta(call: Call) -> Tensor:
    return call.run(beta=0.0)


@wrong_call(
    "binary_cross_entropy",
    Cause.VALIDATION,
    "pytorch/pytorch issue 193757",
    needs=["a target outside [0, 1]"],
    when=lambda call: bool(((call.target < 0) | (call.target > 1)).any()),
    elements=1,
    **_ACCEPTS,
)
def bce_takes_any_target(call: Call) -> Tensor:
    return call.run(target=call.target.clamp(0, 1))


@wrong_call(
    "softmax", Cause.VALIDATION, INVENTED, needs=["a dim out of range"], elements=1, **_ACCEPTS
)
def softmax_wraps_dim_around(call: Call) -> Tensor:
    return call.run(dim=call.dim % max(call.input.ndim, 1))


@wrong_call(
    "glu",
    Cause.VALIDATION,
    INVENTED,
    needs=["an odd axis"],
    when=lambda call: call.input.size(call.dim) % 2 == 1,
    elements=2,
    **_ACCEPTS,
)
def glu_rounds_odd_axis_down(call: Call) -> Tensor:
    return call.run(input=call.input.narrow(call.dim, 0, call.input.size(call.dim) - 1))
