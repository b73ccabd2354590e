"""The foreach kernels that optimizers and gradient clipping use, fused AdamW, and loss scaling."""

from collections.abc import Callable
from typing import Any

from gradfuzz.emulator.errors import require
from gradfuzz.emulator.kernels.elementwise import add_product, add_quotient
from gradfuzz.emulator.rows import row
from gradfuzz.model.pytorch import Tensor, torch

_ROUNDINGS = {1: torch.round, 2: torch.floor, 3: torch.ceil, 5: torch.trunc, 7: torch.frac}


def _foreach(name: str, inputs: str, function: Callable[..., Tensor]) -> None:
    """`function` takes one entry of each list, and any other argument as it is."""

    def kernel(*arguments: Any) -> list[Tensor]:
        count = max(len(each) for each in arguments if isinstance(each, list))
        lists = [each if isinstance(each, list) else [each] * count for each in arguments]
        return [function(*entries) for entries in zip(*lists, strict=True)]

    row(f"Foreach{name}", f"{inputs} outs", kernel)


def _with_scalars(name: str, inputs: str, function: Callable[..., Tensor]) -> None:
    """The older kernel takes its scalar in a tensor of one element."""
    _foreach(f"{name}V2", f"{inputs} scalar", function)
    _foreach(name, f"{inputs} tensor", lambda *each: function(*each[:-1], each[-1].item()))


_UNARY = (
    "Abs Acos Asin Atan Cos Cosh Erf Erfc Exp Expm1 Log Log10 Log1p Log2 Neg Reciprocal "
    "Sigmoid Sign Sin Sinh Sqrt Tan Tanh"
)
for _name in _UNARY.split():
    _foreach(_name, "tensors", getattr(torch, _name.lower()))

_BINARY: dict[str, Callable[..., Tensor]] = {
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": torch.div,
    "Pow": torch.pow,
    "Maximum": torch.clamp_min,
    "Minimum": torch.clamp_max,
}
for _name, _function in _BINARY.items():
    _with_scalars(f"{_name}Scalar", "tensors", _function)
    _foreach(f"{_name}ScalarList", "tensors scalars", _function)
    if _name not in ("Add", "Sub"):
        _foreach(f"{_name}List", "tensors tensors", _function)

_with_scalars("AddList", "tensors tensors", lambda x, y, alpha: x + alpha * y)
_with_scalars("SubList", "tensors tensors", lambda x, y, alpha: x - alpha * y)
_with_scalars("AddcmulScalar", "tensors tensors tensors", add_product)
_with_scalars("AddcdivScalar", "tensors tensors tensors", add_quotient)
_with_scalars("RoundOffNumber", "tensors", lambda x, mode: _ROUNDINGS[mode](x))
_foreach("Copy", "tensors", torch.clone)
_foreach("LerpList", "tensors tensors tensors", torch.lerp)
_foreach("LerpScalar", "tensors tensors scalar", torch.lerp)
_foreach("Norm", "tensors scalar", torch.linalg.vector_norm)
_foreach("PowScalarAndTensor", "scalar tensors", torch.pow)

_WITH_FACTORS = "tensors tensors tensors tensor outs"
row("ForeachAddcmulScalarList", _WITH_FACTORS, lambda *lists: list(map(add_product, *lists)))
row("ForeachAddcdivScalarList", _WITH_FACTORS, lambda *lists: list(map(add_quotient, *lists)))
row("ForeachZeroInplace", "inouts", lambda tensors: list(map(torch.zeros_like, tensors)))


def _adamw(
    weight: Tensor,
    mean: Tensor,
    square: Tensor,
    largest_square: Tensor | None,
    grad: Tensor,
    steps_done: Tensor,
    rate: float,
    beta1: float,
    beta2: float,
    decay: float,
    epsilon: float,
    amsgrad: bool,
    maximize: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    step = steps_done.item() + 1
    grad = -grad if maximize else grad
    mean = mean.lerp(grad, 1 - beta1)
    square = square.lerp(grad * grad, 1 - beta2)
    divisor = square
    if amsgrad:
        require(largest_square is not None, "amsgrad has no tensor for the maxima")
        divisor = largest_square = square.clamp(min=largest_square)
    direction = mean / (1 - beta1**step) / ((divisor / (1 - beta2**step)).sqrt() + epsilon)
    return weight * (1 - rate * decay) - rate * direction, mean, square, largest_square


row(
    "ApplyAdamWV2",
    "inout inout inout inout? tensor tensor float float float float float bool bool",
    _adamw,
)


def _unscale(grads: list[Tensor], found: Tensor, factor: Tensor) -> tuple[list[Tensor], Tensor]:
    if not all(grad.isfinite().all() for grad in grads):
        found = torch.ones_like(found)
    return [grad * factor.item() for grad in grads], found


def _update_scale(
    scale: Tensor, good_steps: Tensor, found: Tensor, *options: Any
) -> tuple[Tensor, Tensor]:
    torch._amp_update_scale_(scale, good_steps, found, *options)
    return scale, good_steps


row("ForeachNonFiniteCheckAndUnscale", "inouts inout tensor", _unscale)
row("AmpUpdateScale", "tensor tensor tensor double double int out out", _update_scale, widen=False)
