"""fla's public functions, held to its Ascend kernels. Only the worker imports this."""

from functools import partial
from importlib import import_module

from fla.modules import activations
from fla.modules.fused_cross_entropy import ops as cross_entropy
from fla.modules.fused_kl_div import ops as kl_div
from fla.modules.fused_linear_cross_entropy import ops as linear_cross_entropy
from fla.modules.grpo import ops as grpo
from fla.modules.norm import fused_norm_gate, layernorm
from fla.modules.norm import l2norm as l2
from fla.ops import attnres
from fla.ops.gated_delta_rule import gate as gdn_gate
from fla.ops.kda import gate as kda_gate
from triton.runtime.jit import KernelInterface

_launcher = KernelInterface.__getitem__


def _ascend_launcher(kernel, grid):
    """fla falls back to a generic kernel without a word, which would pass for an Ascend result."""
    function = kernel
    while isinstance(function, KernelInterface):
        function = function.fn
    module = function.__module__
    if module.startswith("fla.") and "triton_ascend" not in module.split("."):
        raise RuntimeError(
            f"fla chose its generic kernel {module}.{function.__name__}. Run on an NPU or with "
            "the interpreter's preload, and leave FLA_DISABLE_BACKEND_DISPATCH unset"
        )
    return _launcher(kernel, grid)


KernelInterface.__getitem__ = _ascend_launcher

sigmoid = activations.sigmoid
logsigmoid = activations.logsigmoid
swish = activations.swish
# On an NPU the attribute fla.ops.common.gate is another module, the Ascend one.
fused_beta_sigmoid = import_module("fla.ops.common.gate").fused_beta_sigmoid
fused_gdn_gate = gdn_gate.fused_gdn_gate
fused_kda_gate = kda_gate.fused_kda_gate

# A case leaves out a tensor that it lacks, where fla wants to be given None.
swiglu = activations.swiglu
swiglu_linear = partial(activations.swiglu_linear, bias=None)
powglu = activations.powglu
powglu_linear = partial(activations.powglu_linear, bias=None)

_NO_AFFINE = {"weight": None, "bias": None}
_NO_AFFINE_OR_BIAS = {"norm_weight": None, "norm_bias": None, "linear_bias": None}
l2norm = l2.l2norm
layer_norm = partial(layernorm.layer_norm, **_NO_AFFINE)
rms_norm = partial(layernorm.rms_norm, **_NO_AFFINE)
group_norm = partial(layernorm.group_norm, **_NO_AFFINE)
layer_norm_linear = partial(layernorm.layer_norm_linear, **_NO_AFFINE_OR_BIAS)
layer_norm_gated = partial(fused_norm_gate.layer_norm_gated, **_NO_AFFINE)
rms_norm_gated = partial(fused_norm_gate.rms_norm_gated, **_NO_AFFINE)
layer_norm_gated_linear = partial(fused_norm_gate.layer_norm_gated_linear, **_NO_AFFINE_OR_BIAS)
rms_norm_gated_linear = partial(fused_norm_gate.rms_norm_gated_linear, **_NO_AFFINE_OR_BIAS)
fused_attnres = attnres.fused_attnres

cross_entropy_loss = cross_entropy.cross_entropy_loss
cross_entropy_loss_inplace = partial(cross_entropy_loss, inplace_backward=True)
fused_linear_cross_entropy_loss = linear_cross_entropy.fused_linear_cross_entropy_loss
fused_kl_div_loss = kl_div.fused_kl_div_loss
fused_grpo_loss = grpo.fused_grpo_loss
fused_grpo_loss_inplace = partial(fused_grpo_loss, inplace=True)
