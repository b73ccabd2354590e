"""Matrix products and factorisations. CANN's option for lower precision, a byte, is ignored."""

import math

from gradfuzz.emulator.rows import aclop_row, aten, row
from gradfuzz.model.pytorch import Tensor, torch

_PRODUCT = "tensor tensor out _byte"
_BIASED_PRODUCT = "tensor tensor tensor scalar scalar out _byte"
_QR_MODES = ("reduced", "complete", "r")


def _biased(bias: Tensor, product: Tensor, beta: float, alpha: float) -> Tensor:
    # As in PyTorch, a beta of 0 hides NaN in the bias.
    return alpha * product + beta * bias.expand_as(product) if beta else alpha * product


def _add_product(bias: Tensor, left: Tensor, right: Tensor, beta: float, alpha: float) -> Tensor:
    return _biased(bias, left @ right, beta, alpha)


row("BatchMatMul", _PRODUCT, torch.matmul)
row("Dot", "tensor tensor out", torch.dot, aclop="Dot")
row("Matmul", _PRODUCT, torch.matmul)
row("Mm", _PRODUCT, torch.matmul)
row("Mv", _PRODUCT, torch.mv)
row("Addmm", _BIASED_PRODUCT, _add_product, inplace=True)
row("Baddbmm", _BIASED_PRODUCT, _add_product, inplace=True)
row(
    "Addbmm",
    _BIASED_PRODUCT,
    lambda bias, left, right, beta, alpha: _biased(bias, left.bmm(right).sum(0), beta, alpha),
    inplace=True,
)
row(
    "Addmv",
    _BIASED_PRODUCT,
    lambda bias, matrix, vector, alpha, beta: _biased(bias, matrix.mv(vector), beta, alpha),
)
row(
    "Addr",
    "tensor tensor tensor scalar scalar out",
    lambda bias, left, right, beta, alpha: _biased(bias, left.outer(right), beta, alpha),
    inplace=True,
)
row("LinalgCross", "tensor tensor int out", lambda x, y, dim: torch.linalg.cross(x, y, dim=dim))
row("Trace", "tensor out", torch.trace, aclop="Trace")


def _product_aclop(left: Tensor, right: Tensor, bias: Tensor | None = None, **flags: int) -> Tensor:
    """Each kernel has its own name for the flags that transpose an operand."""
    left = left.mT if flags.get("transpose_x1") or flags.get("adj_x1") else left
    right = right.mT if flags.get("transpose_x2") or flags.get("adj_x2") else right
    return left @ right if bias is None else left @ right + bias


aclop_row("MatMul", _product_aclop)
aclop_row("MatMulV2", _product_aclop)
aclop_row("BatchMatMul", _product_aclop)


def _order(order: float) -> float:
    return math.inf if order == -1 else order


row(
    "Cdist",
    "tensor tensor float _int out",
    lambda x, y, order: torch.cdist(x, y, order, "donot_use_mm_for_euclid_dist"),
)
row(
    "CdistBackward",
    "tensor tensor tensor tensor float out",
    lambda grad, x, y, distances, order: aten._cdist_backward(grad, x, y, _order(order), distances),
)
row("Pdist", "tensor float out", aten._pdist_forward)

row("Inverse", "tensor out", lambda x: torch.linalg.inv_ex(x).inverse)
row("LinalgCholesky", "tensor bool out", lambda x, upper: torch.linalg.cholesky(x, upper=upper))
row("LinalgQr", "tensor int out out", lambda x, mode: torch.linalg.qr(x, _QR_MODES[mode]))
row("Slogdet", "tensor out out", torch.linalg.slogdet)
row("TriangularSolve", "tensor tensor bool bool bool out out", aten.triangular_solve)


def _svd(x: Tensor, full: bool, with_vectors: bool) -> tuple[Tensor, Tensor | None, Tensor | None]:
    left, values, right = torch.linalg.svd(x, full)
    return (values, left, right.mT) if with_vectors else (values, None, None)


row("Svd", "tensor bool bool out out out", _svd)
