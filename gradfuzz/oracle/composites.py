"""Aten ops without a fitting decomposition, written as the kernels that they consist of.

Each step here is a tracked op, so its result may be rounded to the storage dtype.
"""

from collections.abc import Callable
from typing import Any

from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.oracle.layers import LAYERS


def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """For some strides, `linear` stores the product before it adds the bias."""
    product = a @ b if alpha == 1 else a @ b * alpha
    return product.add(bias, alpha=beta) if beta else product


def _scatter_number(x: Tensor, dim: int, index: Tensor, value: float, **options: Any) -> Tensor:
    return x.scatter(dim, index, x.new_full(index.shape, value), **options)


def _scatter_reducing(x: Tensor, dim: int, index: Tensor, source: Tensor, *, reduce: str) -> Tensor:
    if reduce == "add":
        return x.scatter_add(dim, index, source)
    return x.scatter_reduce(dim, index, source, "prod")


def _glu_jvp(result: Tensor, x: Tensor, tangent: Tensor, dim: int) -> Tensor:
    opening = x.chunk(2, dim)[1].sigmoid()
    value_tangent, gate_tangent = tangent.chunk(2, dim)
    return value_tangent * opening + result * (gate_tangent - opening * gate_tangent)


def _glu_backward_jvp(
    result: Tensor, grad: Tensor, x: Tensor, grad_tangent: Tensor, tangent: Tensor, dim: int
) -> Tensor:
    (value, gate), (value_tangent, gate_tangent) = x.chunk(2, dim), tangent.chunk(2, dim)
    opening, value_grad = gate.sigmoid(), result.chunk(2, dim)[0]
    opened, closing = value * opening, gate_tangent - gate_tangent * opening
    first = grad_tangent * opening + value_grad * closing
    rest = value_tangent - value_tangent * opening - opened * closing
    return torch.cat([first, first * (value - opened) + value_grad * rest], dim)


COMPOSITES: dict[str, Callable[..., Any]] = {
    "addmm": _addmm,
    "scatter.value": _scatter_number,
    "scatter.value_reduce": _scatter_number,
    "scatter.reduce": _scatter_reducing,
    "glu_jvp": _glu_jvp,
    "glu_backward_jvp": _glu_backward_jvp,
    **LAYERS,
}
