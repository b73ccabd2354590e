"""Ops that read feature maps at given coordinates."""

from itertools import accumulate
from math import prod

import numpy as np
from hypothesis import strategies as st

from gradfuzz.model.dtypes import Array
from gradfuzz.model.op import Arguments
from gradfuzz.model.pytorch import F, Tensor, torch
from gradfuzz.strategies.ops.driving.declaring import (
    ANY,
    BLOCK,
    FEW,
    declare,
    draw_many,
    draw_sizes,
    multiple_of,
    require,
    require_filled,
)
from gradfuzz.strategies.shapes import Shape, halved
from gradfuzz.strategies.specs import TensorSpec, tensor
from gradfuzz.strategies.tables import below, one_of, weighted

_MOST_SAMPLED_CHANNELS = 128
_SMALL = weighted({1: 5, 2: 4, 3: 2})


def _grid_sample(input: Tensor, grid: Tensor, padding_mode: str, align_corners: bool) -> Tensor:
    require_filled(input, grid)
    channels = input.shape[1]
    require(channels % 4 == 0, "channels in multiples of 4")
    require(channels <= _MOST_SAMPLED_CHANNELS, f"at most {_MOST_SAMPLED_CHANNELS} channels")
    return F.grid_sample(input, grid, "bilinear", padding_mode, align_corners)


def _grid_sampler3d_v1(input: Tensor, grid: Tensor) -> Tensor:
    return _grid_sample(input, grid, "zeros", True)


def driving_grid_sampler2d_v2(
    input: Tensor, grid: Tensor, padding_mode: str, align_corners: bool
) -> object:
    import mx_driving

    return mx_driving.grid_sampler2d_v2(input, grid, "bilinear", padding_mode, align_corners)


def driving_grid_sampler3d_v1(input: Tensor, grid: Tensor) -> object:
    import mx_driving

    return mx_driving.grid_sampler3d_v1(input, grid, "bilinear", "zeros", True)


@st.composite
def _grid_arguments(draw: st.DrawFn, rank: int) -> Arguments:
    batch, channels, *sides = draw_sizes(draw, 48, _MOST_SAMPLED_CHANNELS, *[ANY] * rank, scale=16)
    channels = multiple_of(4, channels)
    points = [draw(_SMALL) for _ in range(rank - 1)]
    points.append(draw_many(draw, each=batch * channels * prod(points), most_elements=2**15))
    arguments = {
        "input": tensor((batch, channels, *sides), finite=True),
        "grid": tensor((batch, *points, rank), low=-1, high=1),
    }
    if rank == 3:
        return arguments
    padding_mode = draw(one_of(("zeros", "border")))
    return arguments | {"padding_mode": padding_mode, "align_corners": draw(st.booleans())}


declare(driving_grid_sampler2d_v2, _grid_sample, _grid_arguments(2))
declare(driving_grid_sampler3d_v1, _grid_sampler3d_v1, _grid_arguments(3))


def _draw_levels(draw: st.DrawFn, count: int) -> tuple[Shape, Shape]:
    """The heights and the widths of feature maps whose pixels follow each other on one axis."""
    return tuple(draw(FEW) for _ in range(count)), tuple(draw(FEW) for _ in range(count))


def level_starts(heights: Shape, widths: Shape) -> list[int]:
    """Where each map's pixels start, and after those where the last one's end."""
    return [0, *accumulate(height * width for height, width in zip(heights, widths, strict=True))]


def _has_room_for_points(heads: int, levels: int, points: int, width: int) -> bool:
    """The limits of geometric_kernel_attention's backward."""
    samples = heads * levels * multiple_of(BLOCK, points)
    return samples < 256 and samples * width < 16 * 1024


def _geometric_kernel_attention(
    weights: Tensor, value: Tensor, locations: Tensor, heights: Shape, widths: Shape
) -> Tensor:
    """A location is a pixel's column and row. One outside its map means the nearest pixel."""
    require_filled(weights, value)
    batch, _, heads, levels, points = weights.shape
    *starts, keys = level_starts(heights, widths)
    require(value.shape[:-1] == (batch, keys, heads), "a value for each pixel and head")
    require(locations.shape == (*weights.shape, 2) and levels == len(starts), "matching points")
    require(value.shape[3] % BLOCK == 0, f"a width in multiples of {BLOCK}")
    require(_has_room_for_points(heads, levels, points, value.shape[3]), "fewer points")
    height, width, start = (torch.tensor(each)[:, None] for each in (heights, widths, starts))
    column, row = locations.long().clamp(min=0).unbind(-1)
    key = start + row.minimum(height - 1) * width + column.minimum(width - 1)
    sample, head = torch.arange(batch).reshape(-1, 1, 1, 1, 1), torch.arange(heads)[:, None, None]
    return (value[sample, key, head] * weights[..., None]).sum((3, 4)).flatten(2)


def driving_geometric_kernel_attention(
    weights: Tensor, value: Tensor, locations: Tensor, heights: Shape, widths: Shape
) -> object:
    import mx_driving

    sizes = torch.tensor(list(zip(heights, widths, strict=True))).int().to(value.device)
    starts = torch.tensor(level_starts(heights, widths)[:-1]).int().to(value.device)
    return mx_driving.geometric_kernel_attention(value, sizes, starts, locations, weights)


@st.composite
def _geometric_arguments(draw: st.DrawFn) -> Arguments:
    batch, queries, heads, levels, points = draw_sizes(draw, 8, ANY, 7, 4, 120, scale=32)
    points = halved(points, 255 // (heads * levels * BLOCK) * BLOCK)
    samples = heads * levels * multiple_of(BLOCK, points)
    blocks = halved(draw(FEW), (16 * 1024 - 1) // (samples * BLOCK))
    heights, widths = _draw_levels(draw, levels)
    # Its tiling deals queries out in eights, and has no tail to deal with in the sizes of models.
    queries = multiple_of(draw(one_of((1, BLOCK, BLOCK))), queries)
    shape = (batch, queries, heads, levels, points)
    pixels = range(-1, max(*heights, *widths) + 1)
    return {
        "weights": tensor(shape),
        "value": tensor((batch, level_starts(heights, widths)[-1], heads, blocks * BLOCK)),
        "locations": tensor((*shape, 2), choices=pixels, finite=True, differentiable=False),
        "heights": heights,
        "widths": widths,
    }


declare(driving_geometric_kernel_attention, _geometric_kernel_attention, _geometric_arguments())

_GROUPS = 8
# Samples, anchors, points, cameras and scales.
_MOST_AGGREGATED = (128, 2048, 2048, 6, 4)
_AGGREGATED_CHANNELS = (64, 128, 192, 256)


def _deformable_aggregation(
    weights: Tensor, features: Tensor, locations: Tensor, heights: Shape, widths: Shape
) -> Tensor:
    """There is a map for each camera and scale. A location is a share of its width and height."""
    require_filled(weights)
    batch, _, _, cameras, scales, groups = weights.shape
    starts = level_starts(heights, widths)
    require(features.shape[:2] == (batch, starts[-1]), "features for each pixel")
    require(features.shape[2] in _AGGREGATED_CHANNELS and groups == _GROUPS, "8 groups of blocks")
    require(locations.shape == (*weights.shape[:4], 2), "a location for each point and camera")
    require(len(heights) == cameras * scales, "a map for each camera and scale")
    require(all(map(int.__le__, weights.shape, _MOST_AGGREGATED)), f"at most {_MOST_AGGREGATED}")
    terms = []
    for level, size in enumerate(zip(heights, widths, strict=True)):
        camera, scale = divmod(level, scales)
        pixels = torch.unflatten(
            features[:, starts[level] : starts[level + 1]].transpose(1, 2), 2, size
        )
        at = locations[:, :, :, camera]
        samples = F.grid_sample(pixels, 2 * at - 1, align_corners=False).movedim(1, -1)
        by_group = torch.unflatten(samples, -1, (groups, -1))
        weighed = by_group * weights[:, :, :, camera, scale, :, None]
        is_inside = ((at > 0) & (at < 1)).all(-1, keepdim=True)
        terms.append(torch.where(is_inside, weighed.flatten(-2), 0.0))
    return torch.cat(terms, 2).sum(2)


def driving_deformable_aggregation(
    weights: Tensor, features: Tensor, locations: Tensor, heights: Shape, widths: Shape
) -> object:
    import mx_driving

    maps = weights.shape[3:5]
    sizes = torch.tensor(list(zip(heights, widths, strict=True))).int().to(features.device)
    starts = torch.tensor(level_starts(heights, widths)[:-1]).int().to(features.device)
    return mx_driving.deformable_aggregation(
        features, sizes.reshape(*maps, 2), starts.reshape(maps), locations, weights
    )


@st.composite
def _aggregation_arguments(draw: st.DrawFn) -> Arguments:
    *sizes, _ = draw_sizes(draw, 4, *_MOST_AGGREGATED[1:], _GROUPS, scale=256)
    batch, _, _, cameras, scales = sizes
    heights, widths = (
        tuple(halved(side, 24 // (cameras * scales) + 1) for side in sides)
        for sides in _draw_levels(draw, cameras * scales)
    )
    channels = draw(one_of(_AGGREGATED_CHANNELS))
    return {
        # Each corner may be weighed before the four are added, which gives an Inf no one result.
        "weights": tensor((*sizes, _GROUPS), finite=True),
        "features": tensor((batch, level_starts(heights, widths)[-1], channels)),
        "locations": tensor((*sizes[:4], 2), low=0, high=1),
        "heights": heights,
        "widths": widths,
    }


declare(driving_deformable_aggregation, _deformable_aggregation, _aggregation_arguments())


_STEEP = 2.0**40


def _interpolated(maps: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """As in mmcv: up to a pixel past the border is the border, and anything further is 0."""
    height, width = maps.shape[2:]
    grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], -1)
    samples = F.grid_sample(maps, grid, padding_mode="border", align_corners=False)
    # Rounding may put each sample that lies on the limit on either side of it. A steep ramp gives
    # those a bound that covers both, and is a plain step for all the others.
    margins = torch.stack([x + 1, width - x, y + 1, height - y])
    is_near = (1 + margins * _STEEP).clamp(0, 1).prod(0)
    return samples * is_near[:, None]


def _coordinates(shape: Shape, low: float, high: float) -> TensorSpec:
    """In steps of whole quarters of a pixel, from `low` on."""
    step = max(1, (high - low) // 8) / 4
    quarters = (low + step * count for count in range(int((high - low) / step) + 1))
    return tensor(shape, choices=quarters, finite=True, differentiable=False)


# Samples, channels, rows and columns.
_MOST_BORDERED = (128, 8192, 256, 256)
# It keeps every sample off the limit of the map. There, rounding decides between its value and 0,
# and so which of a border's samples is the largest and gets the gradient.
_OFF_LIMIT = 1 / 64
_MOST_BORDER_SAMPLES = 2**16
_POOLED_SIZES = weighted({2: 4, 3: 2, 4: 3, 7: 1, 8: 2, 10: 2, 20: 1})


def _border_align(features: Tensor, boxes: Tensor, pooled_size: int) -> Tensor:
    """The largest value along each border of a box. Each border has a quarter of the channels."""
    require_filled(features)
    batch, channels, height, width = features.shape
    require(channels % 4 == 0, "channels in multiples of 4")
    require(all(map(int.__le__, features.shape, _MOST_BORDERED)), f"at most {_MOST_BORDERED}")
    require(boxes.shape == (batch, height * width, 4), "a box for each pixel")
    left, top, right, bottom = boxes.unbind(2)

    def along(start: Tensor, end: Tensor) -> Tensor:
        # A kernel goes step by step, and gathers rounding errors on its way.
        steps = [(end - start) / pooled_size] * pooled_size
        return torch.stack(list(accumulate(steps, initial=start)), 2)

    borders = [
        (along(left, right), top[..., None]),
        (left[..., None], along(top, bottom)),
        (along(right, left), bottom[..., None]),
        (right[..., None], along(bottom, top)),
    ]
    largest = [
        _interpolated(maps, *torch.broadcast_tensors(x, y)).max(3).values  # type: ignore[no-untyped-call]
        for maps, (x, y) in zip(features.chunk(4, 1), borders, strict=True)
    ]
    return torch.stack(largest, 3)


def driving_border_align(features: Tensor, boxes: Tensor, pooled_size: int) -> object:
    import mx_driving

    return mx_driving.border_align(features, boxes, pooled_size)


@st.composite
def _border_arguments(draw: st.DrawFn) -> Arguments:
    batch, channels, height, width = draw_sizes(draw, *_MOST_BORDERED, scale=512)
    shape = (batch, multiple_of(4, channels), height, width)
    # Among many boxes, some would otherwise always stick out on every side.
    inside, beyond = min(height, width), max(height, width) + 2
    low, high = draw(one_of(((0, inside), (0, inside), (0, beyond), (-1, inside), (-1.5, beyond))))
    return {
        "features": tensor(shape),
        "boxes": _coordinates((batch, height * width, 4), low + _OFF_LIMIT, high - _OFF_LIMIT),
        "pooled_size": max(2, halved(draw(_POOLED_SIZES), 1 + _MOST_BORDER_SAMPLES // prod(shape))),
    }


declare(driving_border_align, _border_align, _border_arguments())

# With a sampling ratio of 0, a bin has a sample for each pixel of its side. We keep to this many.
_MOST_SAMPLES = 3


def _samples_along(side: Tensor, bins: int, ratio: int) -> tuple[Tensor, Tensor, Tensor]:
    """By region, bin and sample: the distance from the centre, whether it is one, and how many."""
    side = side[:, None, None]
    count = torch.full_like(side, ratio) if ratio else (side / bins).ceil()
    sample = torch.arange(ratio or _MOST_SAMPLES)
    place = torch.arange(bins)[:, None] + (sample + 0.5) / count.clamp(min=1)
    return place * (side / bins) - side / 2, (sample < count).expand(-1, bins, -1), count


def _roi_align_rotated(
    features: Tensor,
    rois: Tensor,
    spatial_scale: float,
    sampling_ratio: int,
    pooled_size: Shape,
    aligned: bool,
    clockwise: bool,
) -> Tensor:
    """A region is a sample's number, a centre, a width and a height, and an angle."""
    require_filled(features, rois)
    require(rois.dim() == 2 and rois.shape[1] == 6, "six numbers per region")
    rows, columns = pooled_size
    centre_x, centre_y = (rois[:, 1:3] * spatial_scale - (0.5 if aligned else 0)).T[..., None, None]
    width, height = (rois[:, 3:5] * spatial_scale).clamp(min=0 if aligned else 1).T
    angle = rois[:, 5, None, None] * (-1 if clockwise else 1)
    dy, has_y, count_y = _samples_along(height, rows, sampling_ratio)
    dx, has_x, count_x = _samples_along(width, columns, sampling_ratio)
    dy, dx = dy.flatten(1)[:, :, None], dx.flatten(1)[:, None, :]
    x = dy * angle.sin() + dx * angle.cos() + centre_x
    y = dy * angle.cos() - dx * angle.sin() + centre_y
    samples = _interpolated(features[rois[:, 0].long() % len(features)], x, y)
    is_sample = has_y.flatten(1)[:, None, :, None] & has_x.flatten(1)[:, None, None, :]
    bins = torch.where(is_sample, samples, 0.0)
    bins = bins.reshape(*bins.shape[:2], rows, has_y.shape[2], columns, -1)
    return bins.sum((3, 5)) / (count_y * count_x).clamp(min=1)[:, None]


def driving_roi_align_rotated(
    features: Tensor,
    rois: Tensor,
    spatial_scale: float,
    sampling_ratio: int,
    pooled_size: Shape,
    aligned: bool,
    clockwise: bool,
) -> object:
    import mx_driving

    return mx_driving.roi_align_rotated(
        features, rois, spatial_scale, sampling_ratio, *pooled_size, aligned, clockwise
    )


def _valid_regions(arrays: dict[str, Array], options: Arguments) -> dict[str, Array]:
    rois = arrays["rois"].copy()
    rois[:, 0] = np.floor(rois[:, 0]) % len(arrays["features"])
    longest = _MOST_SAMPLES * np.flip(options["pooled_size"]) / options["spatial_scale"]
    rois[:, 3:5] = np.clip(np.abs(rois[:, 3:5]), 0.25, longest)
    return {"rois": rois}


@st.composite
def _rotated_arguments(draw: st.DrawFn) -> Arguments:
    shape = draw_sizes(draw, 8, ANY, 256, 256, scale=64)
    pooled_size = (draw(_SMALL), draw(FEW))
    per_region = max(prod(shape[1:]), shape[1] * prod(pooled_size) * _MOST_SAMPLES**2)
    return {
        "features": tensor(shape),
        "rois": _coordinates((draw_many(draw, each=per_region), 6), -1.5, max(shape[2:]) + 2),
        "spatial_scale": draw(one_of((1.0, 0.5, 0.25))),
        "sampling_ratio": (1 + draw(below(3))) % 3,
        "pooled_size": pooled_size,
        "aligned": draw(st.booleans()),
        "clockwise": draw(st.booleans()),
    }


declare(
    driving_roi_align_rotated, _roi_align_rotated, _rotated_arguments(), constrain=_valid_regions
)
