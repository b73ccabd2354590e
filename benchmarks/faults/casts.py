"""Casts that go wrong: those that autocast makes, and a kernel's own last rounding."""

from benchmarks.faults.call import Call
from benchmarks.faults.fault import (
    INVENTED,
    Cause,
    of_property,
    wrong_call,
    wrong_gradient,
    wrong_output,
)
from gradfuzz.model.failure import NUMERIC
from gradfuzz.model.pytorch import Tensor, torch

# A lean is a matter of statistics, so its minimum is the fewest elements that the oracle judges.
_FEWEST_TO_LEAN = 256


def _under_autocast() -> bool:
    return torch.is_autocast_enabled("cpu")


def _truncated(exact: Tensor, dtype: torch.dtype) -> Tensor:
    nearest = exact.to(dtype)
    went_up = nearest.isfinite() & (nearest.float().abs() > exact.abs())
    return torch.where(went_up, nearest.nextafter(torch.zeros_like(nearest)), nearest)


@wrong_call(
    "prelu",
    Cause.PROMOTION,
    "pytorch/pytorch issue 95365",
    needs=["autocast", "16-bit input", "a float32 weight"],
    when=lambda call: _under_autocast() and call.weight.dtype != call.input.dtype,
    kinds=("error",),
    elements=1,
    **of_property("autocast"),
)
def prelu_has_no_autocast_rule(call: Call) -> Tensor:
    raise RuntimeError("input and weight differ in dtype")


@wrong_call(
    "softmax",
    Cause.PRECISION,
    INVENTED,
    needs=["autocast", "float32 input"],
    when=lambda call: _under_autocast() and call.input.dtype == torch.float32,
    kinds=NUMERIC,
    elements=2,
    **of_property("autocast"),
)
def softmax_widens_only_its_result_under_autocast(call: Call) -> Tensor:
    return call.run(input=call.input.to(torch.get_autocast_dtype("cpu")), dtype=None).float()


@wrong_call(
    "layer_norm",
    Cause.SECONDARY,
    INVENTED,
    needs=["autocast", "16-bit input", "the gradient of a float32 weight"],
    when=lambda call: (
        _under_autocast() and call.weight is not None and call.weight.dtype != call.input.dtype
    ),
    kinds=("missing-gradient",),
    elements=1,
    **of_property("autocast"),
)
def layer_norm_casts_weight_outside_autograd(call: Call) -> Tensor:
    return call.run(weight=call.weight.detach())


@wrong_call(
    "binary_cross_entropy_with_logits",
    Cause.OPTION,
    INVENTED,
    needs=["autocast", "pos_weight"],
    when=lambda call: _under_autocast() and call.pos_weight is not None,
    elements=1,
    **of_property("autocast"),
)
def bce_with_logits_autocast_wrapper_drops_pos_weight(call: Call) -> Tensor:
    return call.run(pos_weight=None)


@wrong_output(
    "silu",
    Cause.PRECISION,
    INVENTED,
    needs=["bfloat16", "many distinct elements"],
    when=lambda call: call.input.dtype == torch.bfloat16,
    kinds=("biased",),
    elements=_FEWEST_TO_LEAN,
    **of_property("unbiased"),
)
def silu_truncates_to_bfloat16(call: Call, right: Tensor) -> Tensor:
    return _truncated(call.run(input=call.input.float()), right.dtype)


@wrong_gradient(
    "gelu",
    Cause.PRECISION,
    INVENTED,
    needs=["float16", "many distinct elements"],
    when=lambda call: call.input.dtype == torch.float16,
    kinds=("biased",),
    elements=_FEWEST_TO_LEAN,
    **of_property("unbiased"),
)
def gelu_backward_truncates_to_float16(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    return _truncated(call.gradient(upstream.float(), input=call.input.float()), right.dtype)


@wrong_gradient(
    "selu",
    Cause.FORMULA,
    INVENTED,
    needs=["bfloat16", "many distinct elements"],
    when=lambda call: call.input.dtype == torch.bfloat16,
    kinds=("biased",),
    elements=_FEWEST_TO_LEAN,
    **of_property("unbiased"),
)
def selu_backward_mistypes_scale_in_bfloat16(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    return call.gradient(upstream.float(), input=call.input.float()) * (1.057 / 1.0507)


@wrong_output(
    "mish",
    Cause.PRECISION,
    INVENTED,
    needs=["bfloat16", "many distinct elements"],
    when=lambda call: call.input.dtype == torch.bfloat16,
    kinds=("biased",),
    elements=_FEWEST_TO_LEAN,
    **of_property("unbiased"),
)
def mish_rounds_away_from_zero(call: Call, right: Tensor) -> Tensor:
    exact = call.run(input=call.input.float())
    cut = _truncated(exact, right.dtype)
    return torch.where(cut.float().abs() < exact.abs(), cut.nextafter(cut * 2), cut)


@wrong_gradient(
    "softmax",
    Cause.PRECISION,
    INVENTED,
    needs=["bfloat16", "many distinct elements"],
    when=lambda call: call.input.dtype == torch.bfloat16 and call.dtype is None,
    kinds=("biased",),
    elements=_FEWEST_TO_LEAN,
    **of_property("unbiased"),
)
def softmax_backward_takes_rough_reciprocal(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    # It works the probabilities out again, with an estimate of 1 / sum that is 0.6% high.
    return call.gradient(upstream.float(), input=call.input.float()) * 1.006
