"""Functions of one, two or three elements at a time."""

from gradfuzz.emulator.rows import aclop_row, aten, row
from gradfuzz.model.pytorch import F, Tensor, torch

_UNARY = "tensor out"
_BINARY = "tensor tensor out"
_WITH_SCALAR = "tensor scalar out"
_SCALAR_FIRST = "scalar tensor out"
_ROUNDING_MODES = (None, "trunc", "floor")

row("Abs", _UNARY, torch.abs, aclop="Abs", inplace=True)
row("Acos", _UNARY, torch.acos, aclop="Acos", inplace=True)
row("Acosh", _UNARY, torch.acosh, aclop="Acosh", inplace=True)
row("AngleV2", _UNARY, torch.angle)
row("Asin", _UNARY, torch.asin, aclop="Asin", inplace=True)
row("Asinh", _UNARY, torch.asinh, aclop="Asinh", inplace=True)
row("Atan", _UNARY, torch.atan, aclop="Atan", inplace=True)
row("Atanh", _UNARY, torch.atanh, aclop="Atanh", inplace=True)
row("BitwiseNot", _UNARY, torch.bitwise_not, aclop="Invert", inplace=True)
row("Ceil", _UNARY, torch.ceil, aclop="Ceil", inplace=True)
row("Cos", _UNARY, torch.cos, aclop="Cos", inplace=True)
row("Cosh", _UNARY, torch.cosh, aclop="Cosh", inplace=True)
row("Erf", _UNARY, torch.erf, aclop="Erf", inplace=True)
row("Erfc", _UNARY, torch.erfc, aclop="Erfc", inplace=True)
row("Erfinv", _UNARY, torch.erfinv, aclop="Erfinv", inplace=True)
row("Exp", _UNARY, torch.exp, aclop="Exp", inplace=True)
row("Exp2", _UNARY, torch.exp2, inplace=True)
row("Expm1", _UNARY, torch.expm1, aclop="Expm1", inplace=True)
row("Floor", _UNARY, torch.floor, aclop="Floor", inplace=True)
row("Frac", _UNARY, torch.frac, inplace=True)
row("IsFinite", _UNARY, torch.isfinite, aclop="IsFinite")
row("IsNegInf", _UNARY, torch.isneginf)
row("IsPosInf", _UNARY, torch.isposinf)
row("Log10", _UNARY, torch.log10, inplace=True)
row("Log1p", _UNARY, torch.log1p, aclop="Log1p", inplace=True)
row("Log2", _UNARY, torch.log2, inplace=True)
row("LogicalNot", _UNARY, torch.logical_not, aclop="LogicalNot", inplace=True)
row("Neg", _UNARY, torch.neg, aclop="Neg", inplace=True)
row("Reciprocal", _UNARY, torch.reciprocal, aclop="Reciprocal", inplace=True)
row("Round", _UNARY, torch.round, aclop="Round", inplace=True)
row("Rsqrt", _UNARY, torch.rsqrt, aclop="Rsqrt", inplace=True)
row("Sigmoid", _UNARY, torch.sigmoid, aclop="Sigmoid", inplace=True)
row("Sign", _UNARY, torch.sign, aclop="Sign", inplace=True)
row("Signbit", _UNARY, torch.signbit)
row("Sin", _UNARY, torch.sin, aclop="Sin", inplace=True)
row("Sinc", _UNARY, torch.sinc, inplace=True)
row("Sinh", _UNARY, torch.sinh, aclop="Sinh", inplace=True)
row("Sqrt", _UNARY, torch.sqrt, aclop="Sqrt", inplace=True)
row("Tan", _UNARY, torch.tan, aclop="Tan", inplace=True)
row("Tanh", _UNARY, torch.tanh, aclop="Tanh", inplace=True)
row("Trunc", _UNARY, torch.trunc, aclop="Trunc", inplace=True)
aclop_row("Square", torch.square)

row("NanToNum", "tensor float float float out", torch.nan_to_num, inplace=True)
row(
    "RoundDecimals",
    "tensor int out",
    lambda x, decimals: x.round(decimals=decimals),
    widen=False,
    inplace=True,
)
row("Hardshrink", _WITH_SCALAR, F.hardshrink, widen=False)
row("HardshrinkBackward", "tensor tensor scalar out", aten.hardshrink_backward, widen=False)
row("Softshrink", _WITH_SCALAR, F.softshrink, widen=False)
row("SoftshrinkBackward", "tensor tensor scalar out", aten.softshrink_backward, widen=False)
row("SigmoidBackward", _BINARY, aten.sigmoid_backward)
row("TanhBackward", _BINARY, aten.tanh_backward)
aclop_row("SigmoidGrad", lambda y, grad: aten.sigmoid_backward(grad, y))
aclop_row("TanhGrad", lambda y, grad: aten.tanh_backward(grad, y))

row("Atan2", _BINARY, torch.atan2, aclop="Atan2", inplace=True)
row("Gcd", _BINARY, torch.gcd)
row("LogAddExp", _BINARY, torch.logaddexp)
row("LogAddExp2", _BINARY, torch.logaddexp2)
row("Maximum", _BINARY, torch.maximum, aclop="Maximum")
row("Minimum", _BINARY, torch.minimum, aclop="Minimum")
row("XLogYTensor", _BINARY, torch.xlogy, aclop="Xlogy", inplace=True)
row("XLogYScalarOther", _WITH_SCALAR, torch.xlogy, inplace=True)
row("XLogYScalarSelf", _SCALAR_FIRST, torch.xlogy)


def add_product(x: Tensor, left: Tensor, right: Tensor, factor: Tensor | float) -> Tensor:
    """Unlike PyTorch's addcmul, this takes a tensor as its factor too."""
    return x + factor * left * right


def add_quotient(x: Tensor, left: Tensor, right: Tensor, factor: Tensor | float) -> Tensor:
    return x + factor * left / right


row("Addcmul", "tensor tensor tensor scalar out", add_product, aclop="Addcmul", inplace=True)
row("Addcdiv", "tensor tensor tensor scalar out", add_quotient, aclop="Addcdiv", inplace=True)
row("Lerp", "tensor tensor tensor out", torch.lerp, aclop="Lerp", inplace=True)
row("Lerps", "tensor tensor scalar out", torch.lerp, inplace=True)


def _divide(x: Tensor, y: Tensor | float, mode: int) -> Tensor:
    return torch.div(x, y, rounding_mode=_ROUNDING_MODES[mode])


row("DivMod", "tensor tensor int32 out", _divide, widen=False, inplace=True)
row("DivMods", "tensor scalar int32 out", _divide, widen=False, inplace=True)
row("FloorDivide", _BINARY, torch.floor_divide, aclop="FloorDiv", inplace=True)
row("FloorDivides", _WITH_SCALAR, torch.floor_divide, widen=False, inplace=True)
row("FmodTensor", _BINARY, torch.fmod, inplace=True)
row("FmodScalar", _WITH_SCALAR, torch.fmod, widen=False, inplace=True)
row("RemainderTensorTensor", _BINARY, torch.remainder, aclop="FloorMod", inplace=True)
row("RemainderTensorScalar", _WITH_SCALAR, torch.remainder, widen=False, inplace=True)
row("RemainderScalarTensor", _SCALAR_FIRST, torch.remainder, widen=False)

row("BitwiseAndTensor", _BINARY, torch.bitwise_and, aclop="BitwiseAnd", inplace=True)
row("BitwiseOrTensor", _BINARY, torch.bitwise_or, aclop="BitwiseOr", inplace=True)
row("BitwiseXorTensor", _BINARY, torch.bitwise_xor, aclop="BitwiseXor", inplace=True)
row("BitwiseAndScalar", _WITH_SCALAR, torch.bitwise_and, inplace=True)
row("BitwiseOrScalar", _WITH_SCALAR, torch.bitwise_or, inplace=True)
row("BitwiseXorScalar", _WITH_SCALAR, torch.bitwise_xor, inplace=True)
row("LeftShift", _BINARY, torch.bitwise_left_shift)
row("LeftShifts", _WITH_SCALAR, torch.bitwise_left_shift)
row("RightShift", _BINARY, torch.bitwise_right_shift)
row("LogicalAnd", _BINARY, torch.logical_and, aclop="LogicalAnd", inplace=True)
row("LogicalOr", _BINARY, torch.logical_or, aclop="LogicalOr", inplace=True)
row("LogicalXor", _BINARY, torch.logical_xor)

row("EqTensor", _BINARY, torch.eq, aclop="Equal", inplace=True)
row("GeTensor", _BINARY, torch.ge, aclop="GreaterEqual", inplace=True)
row("GtTensor", _BINARY, torch.gt, aclop="Greater", inplace=True)
row("LeTensor", _BINARY, torch.le, aclop="LessEqual", inplace=True)
row("LtTensor", _BINARY, torch.lt, aclop="Less", inplace=True)
row("NeTensor", _BINARY, torch.ne, aclop="NotEqual", inplace=True)
row("EqScalar", _WITH_SCALAR, torch.eq, widen=False, inplace=True)
row("GeScalar", _WITH_SCALAR, torch.ge, widen=False, inplace=True)
row("GtScalar", _WITH_SCALAR, torch.gt, widen=False, inplace=True)
row("LeScalar", _WITH_SCALAR, torch.le, widen=False, inplace=True)
row("LtScalar", _WITH_SCALAR, torch.lt, widen=False, inplace=True)
row("NeScalar", _WITH_SCALAR, torch.ne, widen=False, inplace=True)
row("IsClose", "tensor tensor double double bool out", torch.isclose, widen=False)
