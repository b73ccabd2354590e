"""Ops that add points' features into the cells of a bird's-eye view."""

from math import prod

import numpy as np
from hypothesis import strategies as st

from gradfuzz.model.dtypes import Array
from gradfuzz.model.op import Arguments
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.strategies.ops.driving.declaring import (
    ANY,
    BLOCK,
    FEW,
    declare,
    draw_many,
    draw_sizes,
    indices,
    multiple_of,
    require,
    require_filled,
)
from gradfuzz.strategies.shapes import Shape, halved
from gradfuzz.strategies.specs import labels, tensor
from gradfuzz.strategies.tables import weighted

_MOST_CHANNELS = 1024
_MOST_V3_CHANNELS = 360
_MOST_VOXEL_CHANNELS = 256
_MOST_VOXEL_SAMPLES = 128
_MOST_VOXEL_POINTS = 100_000
_MOST_VOXEL_LAYERS = 10
_SMALL = weighted({1: 5, 2: 4, 3: 2})
_CHANNELS = weighted({1: 2, 3: 2, 8: 4, 9: 3, 16: 2, 33: 2, 64: 2, 65: 2, 80: 3, 257: 1, 1024: 1})


def _draw_view(draw: st.DrawFn, channels: int) -> Shape:
    """Its batch, depth, height and width."""
    first = (draw(_SMALL), draw(_SMALL), draw(FEW))
    return (*first, halved(draw_many(draw, each=prod(first) * channels), 256))


def _summed_into(view: Shape, cells: Tensor, rows: Tensor) -> Tensor:
    """Adds each row to its cell, and puts the channels after the batch."""
    sums = rows.new_zeros(prod(view), rows.shape[1]).index_add(0, cells.long(), rows)
    return sums.reshape(*view, -1).movedim(-1, 1)


def _cells(geom: Tensor, view: Shape) -> Tensor:
    """A point's coordinates are its row, column, depth and sample."""
    batch, depth, height, width = view
    h, w, d, b = (geom % torch.tensor([height, width, depth, batch])).unbind(1)
    return ((b * depth + d) * height + h) * width + w


def _inside_view(arrays: dict[str, Array], options: Arguments) -> dict[str, Array]:
    batch, depth, height, width = options["view"]
    return {"geom": arrays["geom"] % np.array([height, width, depth, batch])}


def _bev_pool(feat: Tensor, geom: Tensor, view: Shape) -> Tensor:
    require_filled(feat)
    require(feat.shape[1] <= _MOST_CHANNELS, f"at most {_MOST_CHANNELS} channels")
    require(geom.shape == (len(feat), 4), "four coordinates per point")
    return _summed_into(view, _cells(geom, view), feat)


def driving_bev_pool(feat: Tensor, geom: Tensor, view: Shape) -> object:
    import mx_driving

    return mx_driving.bev_pool(feat, geom, *view)


@st.composite
def _bev_pool_arguments(draw: st.DrawFn, unit: int, most_channels: int) -> Arguments:
    points, channels = draw_sizes(draw, ANY, most_channels, scale=unit)
    channels = multiple_of(unit, channels)
    view = _draw_view(draw, channels)
    return {
        "feat": tensor((points, channels)),
        "geom": indices((points, 4), max(view)),
        "view": view,
    }


declare(driving_bev_pool, _bev_pool, _bev_pool_arguments(1, _MOST_CHANNELS), constrain=_inside_view)


def _bev_pool_v2(
    depth: Tensor,
    feat: Tensor,
    ranks_depth: Tensor,
    ranks_feat: Tensor,
    ranks_bev: Tensor,
    view: Shape,
) -> Tensor:
    """Each point weighs one pixel's features with one of the depths."""
    require_filled(depth, feat, ranks_bev)
    batch, cameras, _, height, width = depth.shape
    require(feat.shape[:-1] == (batch, cameras, height, width), "features for each pixel")
    require(feat.shape[-1] <= _MOST_CHANNELS, f"at most {_MOST_CHANNELS} channels")
    require(ranks_depth.shape == ranks_feat.shape == ranks_bev.shape, "three ranks per point")
    require(len(ranks_depth) <= depth.numel(), "a depth of its own for each point")
    rows = depth.flatten()[ranks_depth.long(), None] * feat.flatten(0, 3)[ranks_feat.long()]
    return _summed_into(view, ranks_bev, rows)


def _bev_pool_v3(
    feat: Tensor,
    view: Shape,
    depth: Tensor | None = None,
    ranks_depth: Tensor | None = None,
    ranks_feat: Tensor | None = None,
    ranks_bev: Tensor | None = None,
    geom: Tensor | None = None,
) -> Tensor:
    """It takes the place of both the others."""
    channels = feat.shape[-1]
    require(channels % BLOCK == 0, f"channels in multiples of {BLOCK}")
    require(channels <= _MOST_V3_CHANNELS, f"at most {_MOST_V3_CHANNELS} channels")
    if geom is not None:
        return _bev_pool(feat, geom, view)
    if depth is None or ranks_depth is None or ranks_feat is None or ranks_bev is None:
        raise ValueError("mx_driving needs either coordinates, or depths and three ranks")
    return _bev_pool_v2(depth, feat, ranks_depth, ranks_feat, ranks_bev, view)


def driving_bev_pool_v2(
    depth: Tensor,
    feat: Tensor,
    ranks_depth: Tensor,
    ranks_feat: Tensor,
    ranks_bev: Tensor,
    view: Shape,
) -> object:
    import mx_driving

    lengths = torch.unique_consecutive(ranks_bev.cpu(), return_counts=True)[1]
    starts = lengths.cumsum(0) - lengths
    runs = [each.int().to(feat.device) for each in (starts, lengths)]
    shape = [*view, feat.shape[-1]]
    return mx_driving.bev_pool_v2(depth, feat, ranks_depth, ranks_feat, ranks_bev, shape, *runs)


def driving_bev_pool_v3(
    feat: Tensor,
    view: Shape,
    depth: Tensor | None = None,
    ranks_depth: Tensor | None = None,
    ranks_feat: Tensor | None = None,
    ranks_bev: Tensor | None = None,
    geom: Tensor | None = None,
) -> object:
    import mx_driving

    shape = [*view, feat.shape[-1]]
    cells = ranks_bev if geom is None else geom
    return mx_driving.bev_pool_v3(depth, feat, ranks_depth, ranks_feat, cells, shape)


def _as_in_bevdet(arrays: dict[str, Array], options: Arguments) -> dict[str, Array]:
    """Its points are sorted by cell, and no two have the same depth."""
    ranks = arrays["ranks_depth"].copy()
    is_repeat = np.ones(len(ranks), bool)
    is_repeat[np.unique(ranks, return_index=True)[1]] = False
    unused = np.setdiff1d(np.arange(arrays["depth"].size), ranks)
    ranks[is_repeat] = unused[: is_repeat.sum()]
    return {"ranks_depth": ranks, "ranks_bev": np.sort(arrays["ranks_bev"])}


@st.composite
def _ranked_arguments(draw: st.DrawFn, unit: int, most_channels: int) -> Arguments:
    shape = draw_sizes(draw, ANY, ANY, ANY, ANY, ANY, scale=16)
    pixels = (*shape[:2], *shape[3:])
    channels = halved(draw(_CHANNELS), max(1, 2**17 // prod(pixels)))
    channels = min(multiple_of(unit, channels), most_channels)
    view = _draw_view(draw, channels)
    points = min(draw_many(draw, each=channels), prod(shape))
    return {
        "depth": tensor(shape),
        "feat": tensor((*pixels, channels)),
        "ranks_depth": indices((points,), prod(shape)),
        "ranks_feat": indices((points,), prod(pixels)),
        "ranks_bev": indices((points,), prod(view)),
        "view": view,
    }


declare(
    driving_bev_pool_v2,
    _bev_pool_v2,
    _ranked_arguments(1, _MOST_CHANNELS),
    constrain=_as_in_bevdet,
)


def _valid_points(arrays: dict[str, Array], options: Arguments) -> dict[str, Array]:
    return (_inside_view if "geom" in arrays else _as_in_bevdet)(arrays, options)


declare(
    driving_bev_pool_v3,
    _bev_pool_v3,
    _ranked_arguments(BLOCK, _MOST_V3_CHANNELS) | _bev_pool_arguments(BLOCK, _MOST_V3_CHANNELS),
    constrain=_valid_points,
)


def _voxel_pooling_train(features: Tensor, xyz: Tensor, voxel_num: Shape) -> Tensor:
    """Points outside the voxels are dropped, and the voxels of a column share a cell."""
    require_filled(features)
    batch, points, channels = features.shape
    require(xyz.shape == (batch, points, 3), "three coordinates per point")
    require(batch <= _MOST_VOXEL_SAMPLES, f"at most {_MOST_VOXEL_SAMPLES} samples")
    require(points <= _MOST_VOXEL_POINTS, f"at most {_MOST_VOXEL_POINTS} points")
    require(channels <= _MOST_VOXEL_CHANNELS, f"at most {_MOST_VOXEL_CHANNELS} channels")
    width, height, _ = voxel_num
    is_inside = ((xyz >= 0) & (xyz < torch.tensor(voxel_num))).all(2)
    cells = (torch.arange(batch)[:, None] * height + xyz[..., 1]) * width + xyz[..., 0]
    rows = torch.where(is_inside[..., None], features, 0.0)
    return _summed_into((batch, height, width), (cells * is_inside).flatten(), rows.flatten(0, 1))


def driving_voxel_pooling_train(features: Tensor, xyz: Tensor, voxel_num: Shape) -> object:
    import mx_driving

    return mx_driving.npu_voxel_pooling_train(xyz, features, voxel_num)


@st.composite
def _voxel_pooling_arguments(draw: st.DrawFn) -> Arguments:
    shape = draw_sizes(draw, _MOST_VOXEL_SAMPLES, _MOST_VOXEL_POINTS, _MOST_VOXEL_CHANNELS, scale=4)
    # All three coordinates come from one range, so the sides are alike, or few points would land.
    side = halved(draw(FEW), _MOST_VOXEL_LAYERS - 2)
    voxel_num = tuple(side + draw(_SMALL) - 1 for _ in range(3))
    return {
        "features": tensor(shape),
        "xyz": labels((*shape[:2], 3), classes=max(voxel_num), also=[-1], dtype="int32"),
        "voxel_num": voxel_num,
    }


declare(
    driving_voxel_pooling_train,
    _voxel_pooling_train,
    _voxel_pooling_arguments(),
    dtypes=["float32", "float16"],
    fused=True,
)
