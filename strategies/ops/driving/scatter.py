"""Ops that reduce the elements or rows which share an index."""

from math import prod

import numpy as np
from hypothesis import strategies as st

from gradfuzz.model.dtypes import Array
from gradfuzz.model.op import Arguments
from gradfuzz.model.pytorch import F, Tensor, torch
from gradfuzz.strategies.ops.driving.declaring import (
    ANY,
    BLOCK,
    declare,
    draw_many,
    draw_sizes,
    indices,
    multiple_of,
    require,
    require_filled,
)
from gradfuzz.strategies.shapes import halved, shapes
from gradfuzz.strategies.specs import tensor
from gradfuzz.strategies.tables import below, one_of, weighted

# Lengths of a result's axis that fill a core's buffer, or outgrow it. 0 leaves the usual choice.
_LONG_RESULTS = weighted({0: 12, 16_001: 1, 30_721: 1, 50_000: 1})
_MOST_RESULTS = 2**21
_GRAPH_FEATURES = 8
_MOST_EDGES = 49_999
_MOST_SCORE = 500
_NODES = weighted({1: 3, 2: 4, 3: 3, 9: 4, 41: 4, 300: 3, 5000: 2, 70_000: 1})
_MOST_VOXEL_FEATURES = 2048
_VOXEL_GRID = (2048, 2048, 256)


def _expanded(index: Tensor, src: Tensor) -> Tensor:
    """An index stands for all of src's further axes."""
    require(index.shape == src.shape[: index.dim()], "an index shaped like the first axes of src")
    further = (1,) * (src.dim() - index.dim())
    return index.long().reshape(*index.shape, *further).expand(src.shape)


def _scatter_add(src: Tensor, index: Tensor, dim: int, dim_size: int) -> Tensor:
    require(-index.dim() <= dim < index.dim(), "dim to be an axis of the index")
    dim %= index.dim()
    shape = (*src.shape[:dim], dim_size, *src.shape[dim + 1 :])
    return src.new_zeros(shape).scatter_add(dim, _expanded(index, src), src)


def _scatter_mean(src: Tensor, index: Tensor, dim: int, dim_size: int) -> Tensor:
    counts = _scatter_add(torch.ones_like(src, dtype=torch.int64), index, dim, dim_size)
    return _scatter_add(src, index, dim, dim_size) / counts.clamp(min=1)


def driving_scatter_add(src: Tensor, index: Tensor, dim: int, dim_size: int) -> object:
    import mx_driving

    return mx_driving.scatter_add(src, index, None, dim, dim_size)


def driving_scatter_mean(src: Tensor, index: Tensor, dim: int, dim_size: int) -> object:
    import mx_driving

    return mx_driving.scatter_mean(src, index, None, dim, dim_size)


@st.composite
def _scatter_arguments(draw: st.DrawFn) -> Arguments:
    shape = draw(shapes(min_rank=1, max_rank=4))
    # An index for every element takes other kernels than one for every row.
    index_rank = len(shape) if draw(below(2)) else 1 + draw(below(len(shape)))
    dim = draw(below(2 * index_rank))
    dim -= 2 * index_rank if dim >= index_rank else 0
    lines = max(1, prod(shape) // max(1, shape[dim % index_rank]))
    size = halved(
        draw(_LONG_RESULTS) or draw_many(draw, each=lines), max(1, _MOST_RESULTS // lines)
    )
    return {
        "src": tensor(shape, finite=True),
        "index": indices(shape[:index_rank], size),
        "dim": dim,
        "dim_size": size,
    }


declare(driving_scatter_add, _scatter_add, _scatter_arguments())
declare(driving_scatter_mean, _scatter_mean, _scatter_arguments())


def _largest_rows(rows: Tensor, index: Tensor, size: int) -> Tensor:
    """A place that no row goes to holds 0. One row of a tie gets all the gradient."""
    is_there = index[None, :, None] == torch.arange(size)[:, None, None]
    largest = torch.where(is_there, rows, -torch.inf).max(1).values
    return torch.where(is_there.any(1), largest, 0.0)


def _scatter_max(updates: Tensor, index: Tensor, size: int) -> Tensor:
    require_filled(updates)
    require(updates.dim() == 2 and updates.shape[1] % BLOCK == 0, "rows of whole blocks")
    require(index.shape == updates.shape[:1] and index.max() < size, "an index for each row")
    return _largest_rows(updates, index, size)


def driving_scatter_max(updates: Tensor, index: Tensor, size: int) -> object:
    import mx_driving

    return mx_driving.scatter_max(updates, index, None)[0]


def _reaching_size(arrays: dict[str, Array], options: Arguments) -> dict[str, Array]:
    """The largest index decides how long the result is."""
    index = arrays["index"].copy()
    index[index.argmax()] = options["size"] - 1
    return {"index": index}


@st.composite
def _scatter_max_arguments(draw: st.DrawFn) -> Arguments:
    rows, width = draw_sizes(draw, ANY, ANY, scale=BLOCK)
    width = multiple_of(BLOCK, width)
    size = draw_many(draw, each=rows * width, most_elements=2**19)
    return {"updates": tensor((rows, width)), "index": indices((rows,), size), "size": size}


declare(driving_scatter_max, _scatter_max, _scatter_max_arguments(), constrain=_reaching_size)


def _graph_softmax(src: Tensor, index: Tensor) -> Tensor:
    require(src.shape == (*index.shape, _GRAPH_FEATURES), f"{_GRAPH_FEATURES} features per edge")
    require(1 <= len(index) <= _MOST_EDGES, f"1 to {_MOST_EDGES} edges")
    node = _expanded(torch.unique(index, return_inverse=True)[1], src)
    by_node = torch.zeros_like(src)
    largest = by_node.scatter_reduce(0, node, src.detach(), "amax", include_self=False)
    powers = (src - largest.gather(0, node)).exp()
    return powers / by_node.scatter_add(0, node, powers).gather(0, node)


def driving_graph_softmax(src: Tensor, index: Tensor) -> object:
    import mx_driving

    return mx_driving.graph_softmax(src, index)


@st.composite
def _graph_softmax_arguments(draw: st.DrawFn) -> Arguments:
    edges, _ = draw_sizes(draw, _MOST_EDGES, _GRAPH_FEATURES)
    return {
        "src": tensor((edges, _GRAPH_FEATURES), low=-_MOST_SCORE, high=_MOST_SCORE - 1),
        "index": indices((edges,), draw(_NODES)),
    }


declare(driving_graph_softmax, _graph_softmax, _graph_softmax_arguments())


def _dynamic_scatter(
    feats: Tensor, coors: Tensor, reduce_type: str, voxels: int
) -> tuple[Tensor, Tensor]:
    require_filled(feats)
    require(feats.dim() == 2 and coors.shape == (len(feats), 3), "three coordinates per point")
    require(feats.shape[1] <= _MOST_VOXEL_FEATURES, f"at most {_MOST_VOXEL_FEATURES} features")
    require(voxels <= len(feats), "a point in every voxel")
    # One number for each point, since `unique` takes seconds for many rows.
    steps = torch.tensor([_VOXEL_GRID[0] ** 2, _VOXEL_GRID[0], 1])
    numbers, voxel = torch.unique((coors * steps).sum(1), return_inverse=True)
    places = numbers[:, None] // steps % _VOXEL_GRID[0]
    if reduce_type == "max":
        reduced = _largest_rows(feats, voxel, voxels)
    else:
        reduced = {"sum": _scatter_add, "mean": _scatter_mean}[reduce_type](feats, voxel, 0, voxels)
    # Shapes are learnt from tensors of one value, which fill only one voxel.
    places = F.pad(places, (0, 0, 0, voxels - len(places)))
    # The oracle would take an integer result of the right shape for the indices of the maxima.
    return reduced, places.float()


def driving_dynamic_scatter(feats: Tensor, coors: Tensor, reduce_type: str, voxels: int) -> object:
    import mx_driving

    reduced, places = mx_driving.dynamic_scatter(feats, coors, reduce_type)
    return reduced, places.float()


def _filling_voxels(arrays: dict[str, Array], options: Arguments) -> dict[str, Array]:
    """Puts the points into exactly `voxels` voxels, since that is how long the results are."""
    count = options["voxels"]
    numbers = np.ravel_multi_index(tuple(arrays["coors"].T), _VOXEL_GRID, mode="wrap")
    taken = np.unique(numbers)
    if len(taken) != count:
        spare = np.setdiff1d(np.arange(count), taken)
        places = np.concatenate([np.flip(taken), spare])[:count]
        numbers = places[np.concatenate([np.arange(count), numbers[count:] % count])]
    return {"coors": np.stack(np.unravel_index(numbers, _VOXEL_GRID), 1)}


@st.composite
def _dynamic_scatter_arguments(draw: st.DrawFn) -> Arguments:
    points, width = draw_sizes(draw, ANY, _MOST_VOXEL_FEATURES, scale=4)
    voxels = draw_many(draw, each=points * width, most_elements=2**19)
    return {
        "feats": tensor((points, width)),
        "coors": indices((points, 3), draw(one_of((4, 100, max(_VOXEL_GRID))))),
        "reduce_type": draw(one_of(("sum", "mean", "max"))),
        "voxels": halved(voxels, points),
    }


declare(
    driving_dynamic_scatter,
    _dynamic_scatter,
    _dynamic_scatter_arguments(),
    constrain=_filling_voxels,
)
