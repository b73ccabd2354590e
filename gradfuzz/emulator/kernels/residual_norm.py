"""Layer normalisation of the sum of two tensors."""

from gradfuzz.emulator.errors import NotEmulated
from gradfuzz.emulator.kernels.common import Values, expect_shape, wide
from gradfuzz.emulator.kernels.norms import layer_norm, layer_norm_backward
from gradfuzz.emulator.registry import aclnn, aclop


def _sum(x: Values, residual: Values) -> Values:
    expect_shape(residual, x.shape, "second input")
    return wide(x) + residual


@aclop("AddLayerNorm")
def add_layer_norm(
    x: Values,
    residual: Values,
    gamma: Values,
    beta: Values,
    epsilon: float,
    additional_output: bool,
) -> tuple[Values, ...]:
    total = _sum(x, residual)
    return *layer_norm(
        total, gamma.shape, gamma, beta, epsilon
    ), total if additional_output else None


@aclnn("AddLayerNorm", "tensor tensor tensor tensor tensor double bool out out out out")
def add_layer_norm_aclnn(
    x: Values, residual: Values, gamma: Values, beta: Values, bias: Values, *options: Values
) -> tuple[Values, ...]:
    if bias is not None:
        raise NotEmulated("a bias")
    return add_layer_norm(x, residual, gamma, beta, *options)


@aclnn("AddLayerNormGrad", "tensor tensor tensor tensor tensor tensor tensor out out out")
@aclop("AddLayerNormGrad")
def add_layer_norm_backward(
    grad: Values,
    x: Values,
    residual: Values,
    rstd: Values,
    mean: Values,
    gamma: Values,
    sum_grad: Values,
) -> tuple[Values, ...]:
    expect_shape(sum_grad, x.shape, "gradient of the sum")
    x_grad, *others = layer_norm_backward(grad, _sum(x, residual), gamma.shape, mean, rstd, gamma)
    return x_grad + sum_grad, *others
