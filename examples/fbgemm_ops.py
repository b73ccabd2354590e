"""Four ops of fbgemm-ascend, a package of Ascend C kernels. docs/ascend-c.md says how to run it."""

from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import Tensor

import gradfuzz
from gradfuzz.strategies import shapes, tensor

COUNTS = st.sampled_from([1, 2, 3, 7, 40, 41, 130])


def fbgemm() -> Any:
    """Only a worker has the device that the import needs."""
    import fbgemm_ascend  # noqa: F401

    return torch.ops.fbgemm


def cuts(total: int, parts: int) -> list[int]:
    """The offsets of parts that get ever longer. The first few may be empty."""
    return [total * part**2 // parts**2 for part in range(parts + 1)]


def beside(data: Tensor, numbers: list[int]) -> Tensor:
    return torch.tensor(numbers).to(data.device)


def padded(values: Tensor, rows: int, length: int) -> Tensor:
    parts = [values[start:end][:length] for start, end in pairwise(cuts(len(values), rows))]
    return torch.stack([F.pad(part, (0, 0, 0, length - len(part))) for part in parts])


def jagged_to_padded_dense(values: Tensor, rows: int, length: int) -> Tensor:
    offsets = beside(values, cuts(len(values), rows))
    return fbgemm().jagged_to_padded_dense(values, [offsets], [length], 0.0)


def lengths_in(dense: Tensor, step: int) -> list[int]:
    rows, longest, _ = dense.shape
    return [longest - row * step % (longest + 1) for row in range(rows)]


def jagged(dense: Tensor, step: int) -> Tensor:
    is_kept = torch.arange(dense.shape[1]) < torch.tensor(lengths_in(dense, step))[:, None]
    return dense[is_kept]


def dense_to_jagged(dense: Tensor, step: int) -> Tensor:
    offsets = [0, *accumulate(lengths_in(dense, step))]
    return fbgemm().dense_to_jagged(dense, [beside(dense, offsets)], offsets[-1])[0]


def column_cuts(pooled: Tensor, tables: int) -> list[int]:
    return sorted(set(cuts(pooled.shape[1], tables)))


def tables_reversed(pooled: Tensor, tables: int) -> Tensor:
    parts = [pooled[:, start:end] for start, end in pairwise(column_cuts(pooled, tables))]
    return torch.cat(parts[::-1], 1)


def permute_pooled_embs(pooled: Tensor, tables: int) -> Tensor:
    offsets = column_cuts(pooled, tables)
    order = beside(pooled, list(reversed(range(len(offsets) - 1))))
    afterwards = beside(pooled, [offsets[-1] - offset for offset in reversed(offsets)])
    return fbgemm().permute_pooled_embs(pooled, beside(pooled, offsets), order, afterwards, order)


def segment_sums(values: Tensor, segments: int) -> Tensor:
    return torch.stack([values[a:b].sum() for a, b in pairwise(cuts(len(values), segments))])


def segment_sum_csr(values: Tensor, segments: int) -> Tensor:
    return fbgemm().segment_sum_csr(1, beside(values, cuts(len(values), segments)), values)


def floats(rank: int, *, differentiable: bool = True) -> st.SearchStrategy[Any]:
    sizes = shapes(min_rank=rank, max_rank=rank, min_size=1)
    return sizes.map(lambda shape: tensor(shape, differentiable=differentiable))


for implementation, reference, arguments in [
    (jagged_to_padded_dense, padded, {"values": floats(2), "rows": COUNTS, "length": COUNTS}),
    (dense_to_jagged, jagged, {"dense": floats(3), "step": COUNTS}),
    # The package gives these two no backward.
    (
        permute_pooled_embs,
        tables_reversed,
        {"pooled": floats(2, differentiable=False), "tables": COUNTS},
    ),
    (
        segment_sum_csr,
        segment_sums,
        {"values": floats(1, differentiable=False), "segments": COUNTS},
    ),
]:
    gradfuzz.define(
        f"fbgemm_{implementation.__name__}",
        reference=reference,
        implementation=implementation,
        arguments=st.fixed_dictionaries(arguments),
        formats=[],
    )
