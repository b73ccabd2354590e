"""Second derivatives and JVPs that are wrong, though the gradient is right."""

from collections.abc import Callable

from benchmarks.faults.call import Call
from benchmarks.faults.fault import INVENTED, Cause, of_property, wrong_call
from gradfuzz.model.pytorch import Tensor, torch

forward_ad = torch.autograd.forward_ad
Change = Callable[[Tensor], Tensor]


def _run_with(call: Call, first: Change = lambda g: g, second: Change = lambda g: g) -> Tensor:
    """Changes the gradient that is to be differentiated, or what that gives for the input."""
    operand, graphs = call.input.view_as(call.input), []

    def change(gradient: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            graphs.append(gradient.shape)
            return first(gradient)
        return second(gradient) if graphs else gradient

    operand.register_hook(change)
    return call.run(input=operand)


def _has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


@wrong_call(
    "binary_cross_entropy",
    Cause.SECONDARY,
    "pytorch/pytorch issue 59477",
    needs=["a second derivative", "reduction sum"],
    when=lambda call: call.input.requires_grad and call.reduction == "sum",
    kinds=("error",),
    elements=1,
    **of_property("second_derivative"),
)
def bce_double_backward_fails_under_sum(call: Call) -> Tensor:
    def fail(gradient: Tensor) -> Tensor:
        raise RuntimeError("a scalar upstream gradient does not match the input")

    return _run_with(call, second=fail)


@wrong_call(
    "mish",
    Cause.SECONDARY,
    INVENTED,
    needs=["a second derivative"],
    when=lambda call: call.input.requires_grad and not call.inplace,
    kinds=("missing-gradient", "wrong-value"),
    elements=1,
    **of_property("second_derivative"),
)
def mish_backward_is_cut_off_from_autograd(call: Call) -> Tensor:
    return _run_with(call, first=Tensor.detach)


@wrong_call(
    "softplus",
    Cause.OPTION,
    INVENTED,
    needs=["a second derivative", "beta other than 1"],
    when=lambda call: call.input.requires_grad and call.beta != 1,
    elements=1,
    **of_property("second_derivative"),
)
def softplus_double_backward_drops_beta(call: Call) -> Tensor:
    return _run_with(call, second=lambda gradient: gradient / call.beta)


@wrong_call(
    "multilabel_soft_margin_loss",
    Cause.SECONDARY,
    "pytorch/functorch issue 776",
    needs=["a tangent"],
    when=lambda call: _has_tangent(call.input),
    kinds=("error",),
    elements=1,
    **of_property("forward_mode"),
)
def multilabel_soft_margin_jvp_raises(call: Call) -> Tensor:
    raise RuntimeError("a scratch buffer does not have the shape of the tangent")


@wrong_call(
    "smooth_l1_loss",
    Cause.PROMOTION,
    "pytorch/pytorch PR 192910",
    needs=["a tangent", "a target of another dtype"],
    when=lambda call: _has_tangent(call.input) and call.target.dtype != call.input.dtype,
    kinds=("error",),
    elements=1,
    **of_property("forward_mode"),
)
def smooth_l1_jvp_allocates_in_target_dtype(call: Call) -> Tensor:
    raise RuntimeError("the tangent's buffer has the target's dtype")


@wrong_call(
    "mse_loss",
    Cause.SECONDARY,
    INVENTED,
    needs=["tangents of both input and target"],
    when=lambda call: _has_tangent(call.input) and _has_tangent(call.target),
    elements=1,
    **of_property("forward_mode"),
)
def mse_jvp_drops_target_tangent(call: Call) -> Tensor:
    return call.run(target=forward_ad.unpack_dual(call.target).primal)


@wrong_call(
    "elu",
    Cause.OPTION,
    INVENTED,
    needs=["a tangent", "alpha other than 1", "negative input"],
    when=lambda call: _has_tangent(call.input) and not call.inplace and call.alpha != 1,
    elements=1,
    **of_property("forward_mode"),
)
def elu_jvp_assumes_alpha_1(call: Call) -> Tensor:
    output = forward_ad.unpack_dual(call.run()).primal
    dual: Tensor = forward_ad.make_dual(output, forward_ad.unpack_dual(call.run(alpha=1.0)).tangent)
    return dual
