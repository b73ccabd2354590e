"""Ops on point clouds, and hypot."""

from hypothesis import strategies as st

from gradfuzz.model.op import Arguments
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.strategies.axes import broadcastable_shapes
from gradfuzz.strategies.ops.driving.declaring import (
    ANY,
    FEW,
    declare,
    draw_many,
    draw_sizes,
    indices,
    require,
    require_filled,
)
from gradfuzz.strategies.shapes import halved, shapes
from gradfuzz.strategies.specs import labels, tensor
from gradfuzz.strategies.tables import below, weighted

_MOST_GROUPED_CHANNELS = 1024
# Of a point's neighbours and weight matrices, multiplied.
_MOST_SCORES = 5000
_BROADCASTS = weighted({False: 2, True: 1})


def _hypot(x: Tensor, y: Tensor) -> Tensor:
    return torch.hypot(x, y)


def driving_hypot(x: Tensor, y: Tensor) -> object:
    import mx_driving

    return mx_driving.hypot(x, y)


@st.composite
def _hypot_arguments(draw: st.DrawFn) -> Arguments:
    shape = draw(shapes())
    other = draw(broadcastable_shapes(shape)) if draw(_BROADCASTS) else shape
    first, second = (other, shape) if draw(below(2)) else (shape, other)
    return {"x": tensor(first), "y": tensor(second)}


declare(driving_hypot, _hypot, _hypot_arguments(), coupled_axes=())


def _group_points(features: Tensor, index: Tensor) -> Tensor:
    require_filled(features, index)
    batch, channels, _ = features.shape
    require(index.dim() == 3 and len(index) == batch, "groups for each sample")
    require(channels <= _MOST_GROUPED_CHANNELS, f"at most {_MOST_GROUPED_CHANNELS} channels")
    picks = index.long().reshape(batch, 1, -1).expand(-1, channels, -1)
    return features.gather(2, picks).reshape(batch, channels, *index.shape[1:])


def driving_group_points(features: Tensor, index: Tensor) -> object:
    import mx_driving

    return mx_driving.group_points(features, index)


@st.composite
def _group_points_arguments(draw: st.DrawFn) -> Arguments:
    batch, channels, points = draw_sizes(draw, ANY, _MOST_GROUPED_CHANNELS, ANY, scale=4)
    members = draw(FEW)
    groups = draw_many(draw, each=batch * channels * members)
    return {
        "features": tensor((batch, channels, points)),
        "index": indices((batch, groups, members), points),
    }


declare(driving_group_points, _group_points, _group_points_arguments())


def _assign_score_withk(scores: Tensor, points: Tensor, centers: Tensor, knn: Tensor) -> Tensor:
    """The first of a point's neighbours is its centre."""
    require_filled(scores, points)
    batch, samples, neighbours, matrices = scores.shape
    require(knn.shape == scores.shape[:3], "an index for each neighbour")
    require(points.shape == centers.shape and points.dim() == 4, "centres shaped like the points")
    require((batch, matrices) == points.shape[::2], "features for each sample and matrix")
    require(
        max(samples, neighbours) <= points.shape[1], "no more samples or neighbours than points"
    )
    require(neighbours * matrices <= _MOST_SCORES, f"at most {_MOST_SCORES} scores per point")
    sample = torch.arange(batch)[:, None, None]
    weights = scores[..., None]
    # Kernels weigh both terms before they subtract, as well as after.
    terms = weights * points[sample, knn] - weights * centers[sample, knn[..., :1]]
    return terms.sum(3).permute(0, 3, 1, 2)


def driving_assign_score_withk(
    scores: Tensor, points: Tensor, centers: Tensor, knn: Tensor
) -> object:
    import mx_driving

    return mx_driving.assign_score_withk(scores, points, centers, knn, "sum")


@st.composite
def _assign_score_arguments(draw: st.DrawFn) -> Arguments:
    batch, samples, neighbours, matrices = draw_sizes(draw, ANY, ANY, 128, _MOST_SCORES, scale=16)
    matrices = halved(matrices, _MOST_SCORES // neighbours)
    points = max(samples, neighbours) + draw(FEW) - 1
    width = draw_many(draw, each=batch * points * neighbours * matrices)
    features = tensor((batch, points, matrices, width))
    return {
        "scores": tensor((batch, samples, neighbours, matrices)),
        "points": features,
        "centers": features,
        "knn": labels((batch, samples, neighbours), classes=points),
    }


declare(driving_assign_score_withk, _assign_score_withk, _assign_score_arguments())
