"""The loss family, apart from CTC."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from hypothesis import strategies as st

from gradfuzz.model.dtypes import Array
from gradfuzz.model.op import Arguments, define
from gradfuzz.model.pytorch import F, Tensor, torch
from gradfuzz.strategies import TensorSpec, labels, shapes, tensor
from gradfuzz.strategies.axes import draw_broadcastable
from gradfuzz.strategies.shapes import Shape, wanted
from gradfuzz.strategies.specs import holds
from gradfuzz.strategies.tables import below, weighted

REDUCTIONS = st.sampled_from(["none", "mean", "sum"])
_SOMETIMES = weighted({False: 3, True: 1})
# With one class most losses are zero, which proves little.
_FEWEST_CLASSES = weighted({1: 1, 2: 6})
_LEAST_RANK = weighted({0: 1, 1: 2})
_MARGINS = weighted({1.0: 6, 2.0: 4, 0.5: 2, 3.3: 3, 10.0: 4, 0.0: 1, -0.5: 1})
_WIDTHS = [1.0, 0.5, 2.0, 0.1, 1e-3, 3.7, 1000.0]
_LABEL_DTYPES = weighted({"int64": 5, "uint8": 1})
# The documented limit of npu_cross_entropy_loss.
_MOST_NPU_ROWS = 200_000
_SMOOTHING = weighted({0.0: 6, 0.5: 1, 0.1: 3, 1.0: 1})


def _weights(draw: st.DrawFn, shape: Shape, *, differentiable: bool = False) -> TensorSpec | None:
    return tensor(shape, low=0.0, differentiable=differentiable) if draw(st.booleans()) else None


def _broadcast_pair(draw: st.DrawFn) -> tuple[Shape, Shape]:
    shape = draw(shapes())
    other = draw_broadcastable(draw, shape)
    return (other, shape) if other != shape and draw(_SOMETIMES) else (shape, other)


@st.composite
def _distance(draw: st.DrawFn, /, weighs: bool = False, **widths: list[float]) -> Arguments:
    options = {name: draw(st.sampled_from(values)) for name, values in widths.items()}
    reduction, has_weight = draw(REDUCTIONS), weighs and draw(_SOMETIMES)
    shape, target_shape = _broadcast_pair(draw)
    # PyTorch takes only a weight of the input's shape.
    weight = tensor(shape, low=0.0) if has_weight else None
    tensors = {"input": tensor(shape), "target": tensor(target_shape), "weight": weight}
    return {**tensors, "reduction": reduction, **options}


@st.composite
def _binary_cross_entropy(draw: st.DrawFn) -> Arguments:
    reduction, shape = draw(REDUCTIONS), draw(shapes())
    return {
        "input": tensor(shape, low=0.0, high=1.0),
        "target": tensor(shape, low=0.0, high=1.0),
        "weight": _weights(draw, draw_broadcastable(draw, shape)),
        "reduction": reduction,
    }


@st.composite
def _binary_cross_entropy_with_logits(draw: st.DrawFn) -> Arguments:
    reduction, shape = draw(REDUCTIONS), draw(shapes())
    return {
        "input": tensor(shape),
        "target": tensor(shape, low=0.0, high=1.0),
        "weight": _weights(draw, draw_broadcastable(draw, shape)),
        "pos_weight": _weights(draw, draw_broadcastable(draw, shape)),
        "reduction": reduction,
    }


@st.composite
def _kl_div(draw: st.DrawFn) -> Arguments:
    reduction = draw(st.sampled_from(["none", "mean", "sum", "batchmean"]))
    log_target = draw(st.booleans())
    shape, target_shape = _broadcast_pair(draw)
    target = tensor(target_shape, high=2.0) if log_target else tensor(target_shape, low=0.0)
    tensors = {"input": tensor(shape), "target": target}
    return {**tensors, "reduction": reduction, "log_target": log_target}


@st.composite
def _soft_margin(draw: st.DrawFn) -> Arguments:
    reduction, shape = draw(REDUCTIONS), draw(shapes())
    target = tensor(shape, choices=[1.0, -1.0], differentiable=False)
    return {"input": tensor(shape), "target": target, "reduction": reduction}


def _draw_fewest_classes(draw: st.DrawFn) -> int:
    fewest = draw(_FEWEST_CLASSES)
    return fewest if wanted.get().shape is None else 1


def _scores(draw: st.DrawFn) -> tuple[Shape, Shape, int]:
    """The shape of scores with at least one class, that of their labels, and the class count."""
    fewest, sizes = _draw_fewest_classes(draw), list(draw(shapes(min_rank=1)))
    class_axis = min(1, len(sizes) - 1)
    sizes[class_axis] = classes = max(sizes[class_axis], fewest)
    return tuple(sizes), (*sizes[:class_axis], *sizes[class_axis + 1 :]), classes


def _ignore_indices(classes: int) -> list[int]:
    # The last is outside int32, and is class 0 if it is cut to 32 bits.
    return [-100, -100, -100, 0, classes - 1, classes // 2, classes, classes + 1, -1, 255, 2**32]


@st.composite
def _class_indices(draw: st.DrawFn) -> Arguments:
    reduction, choice = draw(REDUCTIONS), draw(below(len(_ignore_indices(1))))
    label_dtype, wish = draw(_LABEL_DTYPES), wanted.get()
    shape, label_shape, classes = _scores(draw)
    if label_dtype == "uint8" and len(shape) <= 2 and wish.shape is None and not wish.above:
        # The shape suits the labels, which then reach the end of their range.
        classes = min(classes, 2**8)
        shape = (*label_shape, classes)
    ignore_index = _ignore_indices(classes)[choice]
    # The CPU takes uint8 labels, but not for images.
    if len(shape) > 2 or not holds(label_dtype, classes - 1):
        label_dtype = "int64"
    ignored = [ignore_index] if holds(label_dtype, ignore_index) else []
    return {
        "input": tensor(shape),
        "target": labels(label_shape, classes=classes, also=ignored, dtype=label_dtype),
        "weight": _weights(draw, (classes,)),
        "ignore_index": ignore_index,
        "reduction": reduction,
    }


_CLASS_INDICES = _class_indices()


def _smooths_uint8_labels(arguments: Arguments) -> bool:
    """Whether PyTorch's label smoothing, which is also the reference, is right for them."""
    # It gathers weights, which takes int64. It also wraps ignore_index to 8 bits, so that it
    # ignores a class that the rest of the loss counts.
    ignore_index = arguments["ignore_index"]
    wraps = not holds("uint8", ignore_index) and ignore_index % 2**8 <= arguments["target"].high
    return not arguments["weight"] and not wraps


@st.composite
def _cross_entropy(draw: st.DrawFn) -> Arguments:
    probabilities, smoothing = draw(_SOMETIMES), draw(_SMOOTHING)
    arguments = {**draw(_CLASS_INDICES), "label_smoothing": smoothing}
    if smoothing and not _smooths_uint8_labels(arguments):
        arguments["target"] = replace(arguments["target"], dtype="int64")
    if probabilities:
        arguments["target"] = tensor(arguments["input"].shape, low=0.0, high=1.0)
        arguments["ignore_index"] = -100
        if arguments["weight"]:
            arguments["weight"] = replace(arguments["weight"], differentiable=True)
    return arguments


def _rows_of_scores(draw: st.DrawFn, *, min_rank: int = 0, min_size: int = 0) -> tuple[Shape, int]:
    fewest = _draw_fewest_classes(draw)
    shape = draw(shapes(min_rank=min_rank, max_rank=2, min_size=min_size))
    classes = max(shape[-1], fewest) if shape else 1
    return (*shape[:-1], classes) if shape else (), classes


@st.composite
def _multi_margin(draw: st.DrawFn) -> Arguments:
    reduction, power = draw(REDUCTIONS), draw(st.sampled_from([1, 2]))
    margin = draw(_MARGINS)
    shape, classes = _rows_of_scores(draw, min_rank=draw(_LEAST_RANK))
    return {
        "input": tensor(shape),
        "target": labels(shape[:-1], classes=classes),
        "weight": _weights(draw, (classes,)),
        "p": power,
        "margin": margin,
        "reduction": reduction,
    }


@st.composite
def _multilabel_margin(draw: st.DrawFn) -> Arguments:
    reduction = draw(REDUCTIONS)
    shape, classes = _rows_of_scores(draw, min_rank=draw(_LEAST_RANK))
    target = labels(shape, classes=classes, also=[-1])
    return {"input": tensor(shape), "target": target, "reduction": reduction}


def _short_label_lists(arrays: dict[str, Array], options: Arguments) -> Arguments:
    """The work grows with labels times classes, so long rows end their lists early."""
    target = arrays["target"]
    if target.ndim == 0 or target.size == 0:
        return {}
    most = max(1, min(2**17 // target.size, target.shape[-1] - 1))
    ended = target.copy()
    ended[..., most : most + 1] = -1
    # A case whose every list is empty proves nothing, so the first has a label.
    ended.flat[0] = max(ended.flat[0], 0)
    return {"target": ended}


@st.composite
def _multilabel_soft_margin(draw: st.DrawFn) -> Arguments:
    reduction, shape = draw(REDUCTIONS), draw(shapes(min_rank=1))
    return {
        "input": tensor(shape),
        "target": tensor(shape, low=0.0, high=1.0),
        "weight": _weights(draw, draw_broadcastable(draw, shape), differentiable=True),
        "reduction": reduction,
    }


_STRATEGIES: dict[str, Callable[[], st.SearchStrategy[Arguments]]] = {
    "l1_loss": lambda: _distance(weighs=True),
    "mse_loss": lambda: _distance(weighs=True),
    "smooth_l1_loss": lambda: _distance(beta=[*_WIDTHS, 0.0]),
    "huber_loss": lambda: _distance(weighs=True, delta=_WIDTHS),
    "binary_cross_entropy": _binary_cross_entropy,
    "binary_cross_entropy_with_logits": _binary_cross_entropy_with_logits,
    "kl_div": _kl_div,
    "soft_margin_loss": _soft_margin,
    "nll_loss": _class_indices,
    "cross_entropy": _cross_entropy,
    "multi_margin_loss": _multi_margin,
    "multilabel_margin_loss": _multilabel_margin,
    "multilabel_soft_margin_loss": _multilabel_soft_margin,
}
for _name, _strategy in _STRATEGIES.items():
    define(
        _name,
        family="loss",
        reference=getattr(F, _name),
        arguments=_strategy(),
        mixed_dtypes=True,
        constrain=_short_label_lists if _name == "multilabel_margin_loss" else None,
    )


_NPU_SMOOTHINGS = weighted({0.0: 6, 0.1: 1, 0.75: 1})


@st.composite
def _npu_cross_entropy_arguments(draw: st.DrawFn) -> Arguments:
    reduction, ignored = draw(REDUCTIONS), draw(st.integers(0, 3))
    smoothing = draw(_NPU_SMOOTHINGS)
    (rows, _), classes = _rows_of_scores(draw, min_rank=2, min_size=1)
    rows = min(rows, _MOST_NPU_ROWS)
    # With gradients, the kernel documents no smoothing, and under mean no weight or ignore_index.
    plain = reduction == "mean"
    ignore_index = -100 if plain else [-100, 0, classes - 1, -1][ignored]
    weight = tensor((classes,), low=2**-10, high=1.0, differentiable=False, dtype="float32")
    return {
        "input": tensor((rows, classes), differentiable=not smoothing),
        "target": labels((rows,), classes=classes, also=[] if plain else [ignore_index]),
        "weight": weight if not plain and draw(st.booleans()) else None,
        "reduction": reduction,
        "ignore_index": ignore_index,
        "label_smoothing": smoothing or None,
    }


def _loss_of_all_classes(
    log_probs: Tensor, target: Tensor, weight: Tensor | None, reduction: str, ignore_index: int
) -> Tensor:
    """What label smoothing mixes in: the loss if every class were as likely to be the label."""
    weight = log_probs.new_ones(log_probs.shape[1]) if weight is None else weight
    is_ignored = target == ignore_index
    losses = -(log_probs * weight).mean(1).masked_fill(is_ignored, 0)
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    weights = weight[target.masked_fill(is_ignored, 0)].masked_fill(is_ignored, 0)
    return losses.sum() / weights.sum()


def _npu_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str,
    ignore_index: int,
    label_smoothing: float = 0.0,
) -> Tensor:
    # The kernel keeps log-probabilities in the input's dtype for its backward pass.
    log_probs = F.log_softmax(input, 1).to(torch.promote_types(input.dtype, torch.float32))
    loss = F.nll_loss(log_probs, target, weight, ignore_index=ignore_index, reduction=reduction)
    if label_smoothing:
        spread = _loss_of_all_classes(log_probs, target, weight, reduction, ignore_index)
        loss = (1 - label_smoothing) * loss + label_smoothing * spread
    return loss.reshape(-1).to(input.dtype)


def npu_cross_entropy_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str,
    ignore_index: int,
    label_smoothing: float = 0.0,
) -> Tensor:
    options = reduction, ignore_index, label_smoothing
    loss: Tensor = torch.ops.npu.npu_cross_entropy_loss(input, target, weight, *options)[0]
    return loss


define(
    "npu_cross_entropy_loss",
    family="loss",
    reference=_npu_cross_entropy,
    implementation=npu_cross_entropy_loss,
    arguments=_npu_cross_entropy_arguments(),
    formats=(),
)


@st.composite
def _soft_labels(draw: st.DrawFn) -> Arguments:
    shape, _ = _rows_of_scores(draw, min_rank=2, min_size=1)
    distributions = tensor(shape, low=0.0, high=1.0, differentiable=False)
    return {"input": tensor(shape), "labels": distributions}


def _rows_sum_to_one(arrays: dict[str, Array], options: Arguments) -> Arguments:
    """Shares out 64 sixty-fourths per row, which every dtype holds exactly."""
    totals = np.cumsum(arrays["labels"], axis=1, dtype=np.float64)
    totals[totals[:, -1] == 0] = 1
    return {"labels": np.diff(np.floor(totals / totals[:, -1:] * 64), axis=1, prepend=0) / 64}


class _SoftmaxCrossEntropy(torch.autograd.Function):
    """One kernel gives the loss and, in the input's dtype, the slopes that backward scales."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, labels: Tensor) -> Tensor:
        wide = torch.promote_types(input.dtype, torch.float32)
        log_probs, labels = F.log_softmax(input.to(wide), 1), labels.to(wide)
        ctx.save_for_backward((log_probs.exp() - labels).to(input.dtype))
        return -(labels * log_probs).sum(1).to(input.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * grad[:, None], None


def _softmax_cross_entropy(input: Tensor, labels: Tensor) -> Tensor:
    loss: Tensor = _SoftmaxCrossEntropy.apply(input, labels)  # type: ignore[no-untyped-call]
    return loss


define(
    "npu_softmax_cross_entropy_with_logits",
    family="loss",
    reference=_softmax_cross_entropy,
    implementation="torch_npu:npu_softmax_cross_entropy_with_logits",
    arguments=_soft_labels(),
    constrain=_rows_sum_to_one,
)
