"""Aten ops without a fitting decomposition, written as the kernels that they consist of.

Each step here is a tracked op, so its result may be rounded to the storage dtype.
"""

from collections.abc import Callable
from typing import Any

from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.oracle.layers import LAYERS
from gradfuzz.oracle.matrices import MATRICES


def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """For some strides, `linear` stores the product before it adds the bias."""
    product = a @ b if alpha == 1 else a @ b * alpha
    if beta and product.dtype == torch.float32:
        # The running total may start from the bias, which is then rounded with every term. So it
        # gets the error of a mean of that many ones: of an odd number, which is never exact.
        bias = bias * product.new_ones(a.shape[-1] | 1).mean()
    return product.add(bias, alpha=beta) if beta else product


def _addr(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return _addmm(bias, a.unsqueeze(1), b.unsqueeze(0), beta=beta, alpha=alpha)


def _addmv(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """BLAS scales the bias where it is stored, and then adds to it."""
    return _addmm(bias * beta, a, b, beta=bool(beta), alpha=alpha)


def _add_relu(x: Tensor, other: Tensor, *, alpha: float = 1) -> Tensor:
    return x.add(other, alpha=alpha).relu()


def _cross(a: Tensor, b: Tensor, *, dim: int = -1) -> Tensor:
    return a.roll(-1, dim) * b.roll(1, dim) - a.roll(1, dim) * b.roll(-1, dim)


def _addbmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """The CPU adds one product after another to its result."""
    total = (bias * beta if beta else torch.zeros_like(bias)).expand(a.shape[1], b.shape[2])
    for left, right in zip(a, b, strict=True):
        total = _addmm(total, left, right, alpha=alpha)
    return total.clone()


def _copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    source = source.to(x.dtype)
    return source.reshape(source.shape[max(source.dim() - x.dim(), 0) :]).expand(x.shape).clone()


def _as_strided_scatter(x: Tensor, source: Tensor, *layout: Any) -> Tensor:
    result = x.clone()
    result.as_strided(*layout).copy_(source)
    return result


def _index_fill(x: Tensor, dim: int, index: Tensor, value: Tensor | float) -> Tensor:
    """By a mask, since the decomposition would write each repeat of an index."""
    shape = [size if axis == dim % x.dim() else 1 for axis, size in enumerate(x.shape)]
    mask = torch.zeros(shape, dtype=torch.bool)
    mask.view(-1)[index] = True
    return x.masked_fill(mask, value)


def _index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    shape = [-1 if axis == dim % source.dim() else 1 for axis in range(source.dim())]
    places = index.long().reshape(shape).expand(source.shape)
    return x.scatter_reduce(dim, places, source, reduce, include_self=include_self)


def _on_truths(name: str) -> Callable[..., Any]:
    """An op that asks only whether elements are zero."""

    def composite(*args: Any, **kwargs: Any) -> Any:
        truths = [arg != 0 if isinstance(arg, Tensor) else arg for arg in args]
        return getattr(torch.ops.aten, name)(*truths, **kwargs)

    return composite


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
    **{name: _on_truths(name) for name in ("any", "all", "nonzero", "count_nonzero")},
    "addmm": _addmm,
    "baddbmm": _addmm,
    "addr": _addr,
    "addmv": _addmv,
    "addbmm": _addbmm,
    "_add_relu": _add_relu,
    "linalg_cross": _cross,
    "convert_element_type": Tensor.to,
    "copy": _copy,
    "as_strided_scatter": _as_strided_scatter,
    "index_fill": _index_fill,
    "index_reduce": _index_reduce,
    "scatter.value": _scatter_number,
    "scatter.value_reduce": _scatter_number,
    "scatter.reduce": _scatter_reducing,
    "glu_jvp": _glu_jvp,
    "glu_backward_jvp": _glu_backward_jvp,
    **LAYERS,
    **MATRICES,
}
