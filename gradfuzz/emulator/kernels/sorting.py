"""Kernels that order, rank, search or count values. Ties go as on the CPU."""

from gradfuzz.emulator.registry import Kind
from gradfuzz.emulator.rows import aten, row
from gradfuzz.model.pytorch import Tensor, torch

_ALONG_A_DIM = "tensor int bool out out"
# What the host passes to aclnnUniqueConsecutive in place of a dim.
_NO_DIM = 1000

row("ArgMax", "tensor int bool out", torch.argmax)
row("ArgMin", "tensor int bool out", torch.argmin)
row("MaxDim", _ALONG_A_DIM, torch.max)
row("MinDim", _ALONG_A_DIM, torch.min)
row("Cummax", "tensor int out out", torch.cummax)
row("Cummin", "tensor int out out", torch.cummin)
row("Median", "tensor out", torch.median)
row("MedianDim", _ALONG_A_DIM, torch.median)
row("NanMedian", "tensor out", torch.nanmedian)
row("NanMedianDim", _ALONG_A_DIM, torch.nanmedian)
row("Kthvalue", "tensor int int bool out out", torch.kthvalue)
row("Topk", "tensor int int bool bool out out", torch.topk)
row("TopkV2", "tensor int int bool bool _int out out", torch.topk)
row(
    "Sort",
    "tensor _bool int bool out out",
    lambda x, dim, descending: x.sort(stable=True, dim=dim, descending=descending),
)


def _search(sequence: Tensor, values: Tensor, right: bool, sorter: Tensor | None = None) -> Tensor:
    return torch.searchsorted(sequence, values, right=right, sorter=sorter)


row("SearchSorted", "tensor tensor _bool bool tensor out", _search)
row("SearchSorteds", "tensor scalar _bool bool tensor out", _search, widen=False)
row("Bucketize", "tensor tensor _bool bool out", lambda x, edges, right: _search(edges, x, right))


def _is_in(elements: Tensor, among: Tensor, invert: bool) -> Tensor:
    return torch.isin(elements, among, invert=invert)


row("IsInScalarTensor", "scalar tensor _bool bool out", _is_in, widen=False)
row("IsInTensorScalar", "tensor scalar _bool bool out", _is_in, widen=False)

row("Bincount", "tensor tensor int out", torch.bincount)
row(
    "Histc",
    "tensor int scalar scalar out",
    lambda x, *bins_and_range: torch.histc(x.float(), *bins_and_range),
)

Unique = tuple[Tensor, Tensor | None, Tensor | None]


def _unique(x: Tensor, with_inverse: bool, with_counts: bool = False) -> Unique:
    """Whoever asks for the counts gets the inverse too."""
    values, inverse, counts = aten._unique2(x, True, True, True)
    return values, inverse if with_inverse or with_counts else None, counts if with_counts else None


def _unique_consecutive(x: Tensor, with_inverse: bool, with_counts: bool, dim: int) -> Unique:
    values, inverse, counts = aten.unique_consecutive(
        x, True, True, None if dim == _NO_DIM else dim
    )
    return values, inverse if with_inverse else None, counts if with_counts else None


row(
    "Unique",
    "tensor _bool bool out out",
    lambda x, with_inverse: _unique(x, with_inverse)[:2],
    Kind.MOVE,
    sets_shape=True,
)
row("Unique2", "tensor _bool bool bool out out out", _unique, Kind.MOVE, sets_shape=True)
row(
    "UniqueConsecutive",
    "tensor bool bool int out out out",
    _unique_consecutive,
    Kind.MOVE,
    sets_shape=True,
)
row(
    "UniqueDim",
    "tensor _bool _bool int out out out",
    lambda x, dim: aten.unique_dim(x, dim, True, True, True),
    Kind.MOVE,
    sets_shape=True,
)
