"""Elementwise arithmetic, comparisons and logic, which autograd formulas and composites use.

A single operation is already correctly rounded, so these stay in the operands' precision.
"""

from collections.abc import Callable

import numpy as np

from gradfuzz.emulator.kernels.common import (
    Values,
    joint_shape,
    like,
    log_sigmoid,
    sigmoid,
    sign,
    wide,
    xlogy,
)
from gradfuzz.emulator.registry import aclnn, aclop


def _broadcasting(operation: Callable[[Values, Values], Values]) -> Callable[..., Values]:
    def kernel(x: Values, y: Values) -> Values:
        joint_shape(x, y)
        return operation(x, y)

    return kernel


def _widening(operation: Callable[[Values], Values]) -> Callable[..., Values]:
    return lambda x: operation(wide(x))


def _scaled(x: Values, alpha: Values) -> Values:
    if np.all(alpha == 1):
        return x
    return (wide(x) if np.result_type(x, alpha).kind == "f" else x) * alpha


@aclnn("Add", "tensor tensor scalar out", inplace=True)
@aclnn("Adds", "tensor scalar scalar out", inplace=True)
@aclnn("AddV3", "scalar tensor scalar out")
@aclop("Add")
@aclop("AxpyV2")
def add(x: Values, y: Values, alpha: Values = 1) -> Values:
    joint_shape(x, y)
    return x + _scaled(y, alpha)


@aclnn("Sub", "tensor tensor scalar out", inplace=True)
@aclnn("Subs", "tensor scalar scalar out", inplace=True)
@aclop("Sub")
def subtract(x: Values, y: Values, alpha: Values = 1) -> Values:
    joint_shape(x, y)
    return x - _scaled(y, alpha)


@aclnn("Rsub", "tensor tensor scalar out")
@aclnn("Rsubs", "tensor scalar scalar out")
def subtract_from(x: Values, y: Values, alpha: Values) -> Values:
    return subtract(y, x, alpha)


@aclnn("Mul", "tensor tensor out", inplace=True)
@aclnn("Muls", "tensor scalar out", inplace=True)
@aclop("Mul")
def multiply(x: Values, y: Values) -> Values:
    joint_shape(x, y)
    return x * y


@aclnn("Div", "tensor tensor out", inplace=True)
@aclnn("Divs", "tensor scalar out", inplace=True)
@aclop("RealDiv")
def divide(x: Values, y: Values) -> Values:
    joint_shape(x, y)
    return np.true_divide(x, y)


@aclop("Square")
def square(x: Values) -> Values:
    return x * x


@aclnn("PowTensorScalar", "tensor scalar out", inplace=True)
@aclop("Pow")
def power(x: Values, exponent: Values) -> Values:
    joint_shape(x, exponent)
    return np.power(wide(x), exponent)


@aclnn("Clamp", "tensor scalar scalar out")
@aclnn("ClampMin", "tensor scalar out")
@aclnn("Hardtanh", "tensor scalar scalar out", inplace=True)
@aclop("ClipByValue")
@aclop("ClipByValueV2")
def clamp(x: Values, low: Values, high: Values = None) -> Values:
    joint_shape(x, low, high)
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


@aclnn("ClampMax", "tensor scalar out", inplace=True)
def clamp_max(x: Values, high: float) -> Values:
    return clamp(x, None, high)


@aclnn("Log", "tensor out", inplace=True)
@aclop("Log")
def log(x: Values, *, base: float = -1, scale: float = 1, shift: float = 0) -> Values:
    natural = np.log(wide(x) * scale + shift)
    return natural if base == -1 else natural / np.log(base)


@aclnn("Logit", "tensor double out")
def logit(x: Values, eps: float) -> Values:
    x = wide(x if eps < 0 else clamp(x, eps, 1 - eps))
    return np.log(x / (1 - x))


@aclnn("LogitGrad", "tensor tensor double out")
def logit_backward(x: Values, grad: Values, eps: float) -> Values:
    margin = max(eps, 0)
    inside = (x >= like(margin, x)) & (x <= like(1 - margin, x))
    return np.where(inside, divide(grad, wide(x) * (1 - wide(x))), np.nan if eps < 0 else 0.0)


@aclnn("LogSigmoidForward", "tensor out out")
def log_sigmoid_forward(x: Values) -> tuple[Values, None]:
    """The second output is scratch space that the backward kernel does not need."""
    return log_sigmoid(x), None


@aclnn("LogSigmoidBackward", "tensor tensor tensor out")
@aclop("LogSigmoidGrad")
def log_sigmoid_backward(grad: Values, x: Values, _buffer: Values = None) -> Values:
    return multiply(grad, sigmoid(-x))


@aclnn("SigmoidBackward", "tensor tensor out")
def sigmoid_backward(grad: Values, y: Values) -> Values:
    return multiply(grad, (1 - wide(y)) * y)


@aclnn("TanhBackward", "tensor tensor out")
def tanh_backward(grad: Values, y: Values) -> Values:
    return multiply(grad, 1 - wide(y) * y)


aclop("SigmoidGrad")(lambda y, grad: sigmoid_backward(grad, y))
aclop("TanhGrad")(lambda y, grad: tanh_backward(grad, y))


@aclnn("Addcmul", "tensor tensor tensor scalar out", inplace=True)
@aclop("Addcmul")
def add_product(x: Values, left: Values, right: Values, factor: Values) -> Values:
    return add(x, multiply(wide(left), right), factor)


@aclnn("Addcdiv", "tensor tensor tensor scalar out", inplace=True)
def add_quotient(x: Values, left: Values, right: Values, factor: Values) -> Values:
    return add(x, divide(wide(left), right), factor)


@aclnn("Lerps", "tensor tensor scalar out", inplace=True)
def interpolate(start: Values, end: Values, weight: float) -> Values:
    return add(start, subtract(wide(end), start), weight)


def _comparison(operation: np.ufunc) -> Callable[..., Values]:
    return lambda x, scalar: operation(x, like(scalar, x))


# aclnn name, aclop name, operation
_UNARY: tuple[tuple[str, str, Callable[..., Values]], ...] = (
    ("Abs", "Abs", np.abs),
    ("BitwiseNot", "Invert", np.invert),
    ("Ceil", "Ceil", np.ceil),
    ("Cosh", "Cosh", _widening(np.cosh)),
    ("Exp", "Exp", _widening(np.exp)),
    ("IsFinite", "IsFinite", np.isfinite),
    ("Log1p", "Log1p", _widening(np.log1p)),
    ("LogicalNot", "LogicalNot", np.logical_not),
    ("Neg", "Neg", np.negative),
    ("Reciprocal", "Reciprocal", _widening(np.reciprocal)),
    ("Rsqrt", "Rsqrt", _widening(lambda x: 1 / np.sqrt(x))),
    ("Sigmoid", "Sigmoid", sigmoid),
    ("Sign", "Sign", sign),
    ("Sinh", "Sinh", _widening(np.sinh)),
    ("Sqrt", "Sqrt", _widening(np.sqrt)),
    ("Tanh", "Tanh", _widening(np.tanh)),
)
_BINARY: tuple[tuple[str, str, Callable[..., Values]], ...] = (
    ("BitwiseAndTensor", "BitwiseAnd", np.bitwise_and),
    ("BitwiseOrTensor", "BitwiseOr", np.bitwise_or),
    ("LogicalAnd", "LogicalAnd", np.logical_and),
    ("LogicalOr", "LogicalOr", np.logical_or),
    ("Maximum", "Maximum", np.maximum),
    ("Minimum", "Minimum", np.minimum),
    ("XLogYTensor", "Xlogy", xlogy),
)
_COMPARISONS: tuple[tuple[str, str, np.ufunc], ...] = (
    ("Eq", "Equal", np.equal),
    ("Ge", "GreaterEqual", np.greater_equal),
    ("Gt", "Greater", np.greater),
    ("Le", "LessEqual", np.less_equal),
    ("Lt", "Less", np.less),
    ("Ne", "NotEqual", np.not_equal),
)


def _register_tables() -> None:
    aclop("LogSigmoid")(log_sigmoid)
    for aclnn_name, aclop_name, operation in _UNARY:
        aclnn(aclnn_name, "tensor out", inplace=True)(operation)
        aclop(aclop_name)(operation)
    for aclnn_name, aclop_name, operation in _BINARY:
        aclnn(aclnn_name, "tensor tensor out", inplace=True)(_broadcasting(operation))
        aclop(aclop_name)(_broadcasting(operation))
    for prefix, aclop_name, compare in _COMPARISONS:
        aclnn(f"{prefix}Tensor", "tensor tensor out", inplace=True)(_broadcasting(compare))
        aclnn(f"{prefix}Scalar", "tensor scalar out", inplace=True)(_comparison(compare))
        aclop(aclop_name)(_broadcasting(compare))


_register_tables()
