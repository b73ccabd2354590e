"""Kernels that are right in training, and not in evaluation or under the compiler's tracing."""

from benchmarks.faults.call import Call
from benchmarks.faults.fault import INVENTED, Cause, of_property, wrong_call
from gradfuzz.model.pytorch import Tensor, torch

_INFERENCE = of_property("inference")
_META = {"kinds": ("violation",), **of_property("fake_tensors")}


def _is_fake(call: Call) -> bool:
    return isinstance(call.input, torch._subclasses.FakeTensor)


@wrong_call(
    "cross_entropy",
    Cause.STATE,
    "linkedin/Liger-Kernel issue 507",
    needs=["no tensor that needs a gradient"],
    when=lambda call: not any(tensor.requires_grad for tensor in call.tensors.values()),
    elements=2,
    **_INFERENCE,
)
def cross_entropy_is_computed_only_with_its_gradient(call: Call) -> Tensor:
    return torch.zeros_like(call.run())


@wrong_call(
    "layer_norm",
    Cause.OPTION,
    INVENTED,
    needs=["no_grad or inference_mode", "a bias"],
    when=lambda call: not torch.is_grad_enabled(),
    elements=1,
    **_INFERENCE,
)
def layer_norm_without_statistics_drops_bias(call: Call) -> Tensor:
    return call.run(bias=None) if call.bias is not None else call.run()


@wrong_call(
    "softplus",
    Cause.OPTION,
    INVENTED,
    needs=["inference_mode", "beta other than 1"],
    when=lambda call: torch.is_inference_mode_enabled(),
    elements=1,
    **_INFERENCE,
)
def softplus_below_autograd_drops_beta(call: Call) -> Tensor:
    return call.run(beta=1.0)


@wrong_call(
    "rms_norm",
    Cause.PROMOTION,
    "Ascend/op-plugin cdb7a019",
    needs=["fake tensors", "a 16-bit dtype"],
    when=_is_fake,
    elements=1,
    **_META,
)
def rms_norm_meta_is_always_fp32(call: Call) -> Tensor:
    return call.run().float()


@wrong_call(
    "mse_loss",
    Cause.SHAPE,
    INVENTED,
    needs=["fake tensors", "reduction mean or sum"],
    when=lambda call: _is_fake(call) and call.reduction != "none",
    elements=1,
    **_META,
)
def mse_meta_keeps_an_axis(call: Call) -> Tensor:
    return call.run().reshape(1)


@wrong_call(
    "glu",
    Cause.OPTION,
    INVENTED,
    needs=["fake tensors", "a dim other than the last", "an even last axis"],
    when=lambda call: _is_fake(call) and call.input.shape[-1] % 2 == 0,
    elements=4,
    **_META,
)
def glu_meta_halves_last_axis(call: Call) -> Tensor:
    return call.run(dim=-1)
