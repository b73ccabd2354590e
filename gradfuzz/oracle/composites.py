"""Aten ops that PyTorch has no decomposition for, written as the kernels that they consist of.

Each step here is a tracked op, so its result may be rounded to the storage dtype.
"""

from collections.abc import Callable
from typing import Any

from gradfuzz.model.pytorch import Tensor, torch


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
    "glu_jvp": _glu_jvp,
    "glu_backward_jvp": _glu_backward_jvp,
}
