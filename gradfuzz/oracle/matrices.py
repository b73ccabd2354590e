"""Ops on matrices and on their rows, written as the kernels that they consist of."""

from collections.abc import Callable
from itertools import pairwise
from math import inf, prod
from typing import Any

from gradfuzz.model.pytorch import Tensor, torch

# All the differences between two sets of rows are held at once.
_MOST_DIFFERENCES = 2**23


def _triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    solution = torch.linalg.solve_triangular(
        a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unitriangular
    )
    return solution, a.expand(*solution.shape[:-2], *a.shape[-2:]).clone()


def _cholesky(a: Tensor, upper: bool = False) -> Any:
    return torch.linalg.cholesky(a, upper=upper)


def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Any:
    lower = factor.mT if upper else factor
    halfway = torch.linalg.solve_triangular(lower, b, upper=False)
    return torch.linalg.solve_triangular(lower.mT, halfway, upper=True)


def _cholesky_inverse(factor: Tensor, upper: bool = False) -> Any:
    identity = torch.ones(factor.shape[:-1], dtype=factor.dtype).diag_embed()
    inverse = torch.linalg.solve_triangular(factor.mT if upper else factor, identity, upper=False)
    return inverse.mT @ inverse


def _lu_unpack(
    factors: Tensor, pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    zeros = torch.zeros(factors.shape, dtype=factors.dtype)
    order, ones, nothing = torch.lu_unpack(zeros, pivots, unpack_data, unpack_pivots)
    if not unpack_data:
        return order, ones, nothing
    count = min(factors.shape[-2:])
    lower = torch.where(ones == 1, ones, factors[..., :count].tril())
    return order, lower, factors[..., :count, :].triu()


def _lu(a: Tensor, *, pivot: bool = True) -> Any:
    factors, pivots, _ = torch.linalg.lu_factor_ex(a, pivot=pivot)
    return _lu_unpack(factors, pivots)


def _differences(a: Tensor, b: Tensor) -> Tensor:
    a, b = a.unsqueeze(-2), b.unsqueeze(-3)
    _refuse_too_many(prod(torch.broadcast_shapes(a.shape, b.shape)))  # type: ignore[no-untyped-call]
    return a - b


def _refuse_too_many(differences: int) -> None:
    if differences > _MOST_DIFFERENCES:
        raise NotImplementedError("the bound cannot follow the distances between so many rows")


def _norm_slopes(grad: Tensor, differences: Tensor, p: float, norms: Tensor) -> Tensor:
    """The gradient of each difference. It is 0 where the norm has a kink."""
    grad, norms, sizes = grad.unsqueeze(-1), norms.unsqueeze(-1), differences.abs()
    signed = differences.sign() * grad
    if p == 0:
        return torch.zeros_like(signed)
    if p == 1 or (p == inf and sizes.shape[-1] < 2):
        return signed
    if p == inf:
        # Against the second largest, so that only a real tie is in doubt.
        first, second = sizes.topk(2).values.split(1, -1)  # type: ignore[no-untyped-call]
        return torch.where(sizes >= torch.where(sizes == first, second, first), signed, 0)
    if p < 2:
        slopes = torch.where(sizes == 0, 0, signed * sizes ** (p - 1))
    else:
        slopes = differences * sizes ** (p - 2) * grad
    return torch.where(norms == 0, 0, slopes / norms ** (p - 1))


def _cdist(a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> Any:
    return _norms(_differences(a, b), p)


def _norms(differences: Tensor, p: float) -> Any:
    if not differences.numel():
        return differences.sum(-1)
    return torch.linalg.vector_norm(differences, p, -1)


def _cdist_backward(grad: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Tensor:
    return _norm_slopes(grad, _differences(a, b), p, distances).sum(-2)


def _pairs(x: Tensor) -> Tensor:
    _refuse_too_many(len(x) * x.numel() // 2)
    return torch.triu_indices(len(x), len(x), 1)


def _pdist(x: Tensor, p: float = 2) -> Any:
    first, second = _pairs(x)
    return _norms(x[first] - x[second], p)


def _pdist_backward(grad: Tensor, x: Tensor, p: float, distances: Tensor) -> Tensor:
    first, second = _pairs(x)
    slopes = _norm_slopes(grad, x[first] - x[second], p, distances)
    return torch.zeros_like(x).index_add(0, first, slopes).index_add(0, second, -slopes)


def _grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: None = None, out_dtype: Any = None
) -> Tensor:
    """`offs` has the end of each group, along the axis that a factor of rank 2 has them on."""
    if offs is None:
        return a @ b
    groups = [slice(*ends) for ends in pairwise([0, *offs.tolist()])]
    length = a.shape[0] if b.dim() == 3 else b.shape[1] if a.dim() == 3 else a.shape[1]
    if not groups or groups[-1].stop != length or any(g.start > g.stop for g in groups):
        raise NotImplementedError("its groups overlap, or leave a part of the result unwritten")
    if b.dim() == 3:
        return torch.cat([a[group] @ b[place] for place, group in enumerate(groups)])
    if a.dim() == 3:
        return torch.cat([a[place] @ b[:, group] for place, group in enumerate(groups)], 1)
    return torch.stack([a[:, group] @ b[group] for group in groups])


MATRICES: dict[str, Callable[..., Any]] = {
    "_grouped_mm": _grouped_mm,
    "triangular_solve": _triangular_solve,
    "cholesky": _cholesky,
    "cholesky_solve": _cholesky_solve,
    "cholesky_inverse": _cholesky_inverse,
    "lu_unpack": _lu_unpack,
    "linalg_lu": _lu,
    "_cdist_forward": _cdist,
    "_cdist_backward": _cdist_backward,
    "_pdist_forward": _pdist,
    "_pdist_backward": _pdist_backward,
}
