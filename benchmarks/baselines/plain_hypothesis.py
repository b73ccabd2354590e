"""The Hypothesis test that a competent person writes in an hour, on `hypothesis.extra.numpy`.

It varies shapes (empty and 0-D too), dtypes, options, broadcasting and transposition, and draws
every operand and the upstream gradient with `arrays`.
"""

import contextlib
import time
from dataclasses import dataclass
from typing import Any

import hypothesis
import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from benchmarks.baselines.trial import Score
from benchmarks.faults.call import Call
from gradfuzz.catalog import find_op
from gradfuzz.model.op import Arguments
from gradfuzz.model.pytorch import F, Tensor, torch

EXAMPLES = 3000
# Of processor time, so that a busy machine does not count against the baseline.
SECONDS_PER_OP = 8.0
_MOST_ELEMENTS = 20_000
Shape = tuple[int, ...]


@dataclass
class _Source:
    draw: st.DrawFn
    dtype: torch.dtype
    # Unbounded floats raise many false alarms, so half of the examples keep to a modest range.
    bounded: bool

    def one_of(self, *values: Any) -> Any:
        return self.draw(st.sampled_from(values))

    def shape(self, min_dims: int = 0, max_dims: int = 4, min_side: int = 0) -> Shape:
        max_side = self.one_of(4, 8, 70)
        shapes = hnp.array_shapes(
            min_dims=min_dims, max_dims=max_dims, min_side=min_side, max_side=max_side
        )
        return self.draw(shapes.filter(lambda shape: np.prod(shape) <= _MOST_ELEMENTS))

    def broadcastable(self, shape: Shape) -> Shape:
        kept = shape[self.draw(st.integers(0, len(shape))) :]
        return self.one_of(shape, tuple(self.one_of(size, 1) for size in kept))

    def dim(self, shape: Shape) -> int:
        rank = max(len(shape), 1)
        return self.draw(st.integers(-rank, rank - 1))

    def floats(self, shape: Shape, low: float | None = None, high: float | None = None) -> Tensor:
        if self.bounded and low is None:
            low, high = -100, 100
        elements = st.floats(low, high, width=32)
        tensor = torch.tensor(self.draw(hnp.arrays(np.float32, shape, elements=elements)))
        tensor = tensor.to(self.dtype)
        transposed = len(shape) > 1 and self.one_of(False, False, False, True)
        return tensor.mT.contiguous().mT if transposed else tensor

    def weights(self, shape: Shape) -> Tensor | None:
        return self.floats(shape, 0, 10) if self.one_of(False, True) else None

    def integers(self, shape: Shape, low: int, high: int) -> Tensor:
        elements = st.integers(low, high)
        return torch.tensor(self.draw(hnp.arrays(np.int64, shape, elements=elements)))


def _pointwise_loss(op: str, source: _Source) -> Arguments:
    shape = source.shape(min_dims=int(op == "multilabel_soft_margin_loss"))
    if op in ("l1_loss", "mse_loss", "smooth_l1_loss", "huber_loss"):
        operands = {"target": source.floats(source.broadcastable(shape))}
    elif op == "kl_div":
        operands = {"target": source.floats(source.broadcastable(shape), 0, 1)}
    else:
        operands = {"target": source.floats(shape, 0, 1), "weight": source.weights(shape)}
    options: dict[str, Any] = {}
    if op == "binary_cross_entropy_with_logits":
        options["pos_weight"] = source.weights(shape[-1:])
    elif op == "smooth_l1_loss":
        options["beta"] = source.draw(st.floats(0, 10, width=16))
    elif op == "huber_loss":
        options["delta"] = source.draw(st.floats(0.125, 10, width=16))
    limits = (0, 1) if op == "binary_cross_entropy" else ()
    return {"input": source.floats(shape, *limits), **operands, **options}


def _class_loss(op: str, source: _Source) -> Arguments:
    shape = source.shape(min_dims=1, max_dims=2 if "margin" in op else 4, min_side=1)
    axis = min(1, len(shape) - 1)
    classes, scores = shape[axis], source.floats(shape)
    if op == "multilabel_margin_loss":
        return {"input": scores, "target": source.integers(shape, -1, classes - 1)}
    target = source.integers(shape[:axis] + shape[axis + 1 :], -1, classes - 1)
    arguments = {"input": scores, "target": target.clamp(0), "weight": source.weights((classes,))}
    if op == "multi_margin_loss":
        return {**arguments, "p": source.one_of(1, 2), "margin": source.one_of(1.0, 0.5, 2.0)}
    ignored = source.draw(st.just(-100) | st.integers(-1, classes))
    labelled = {"target": target.masked_fill(target < 0, ignored), "ignore_index": ignored}
    if op == "nll_loss":
        return {**arguments, **labelled}
    targets = {"target": source.floats(shape, 0, 1)} if source.one_of(False, True) else labelled
    return {**arguments, **targets, "label_smoothing": source.one_of(0.0, 0.1, 1.0)}


def _ctc_loss(op: str, source: _Source) -> Arguments:
    steps, batch, classes = source.shape(min_dims=3, max_dims=3, min_side=1)
    count, rows = source.one_of(1, 2, 5), source.one_of((batch,), ())
    return {
        "log_probs": source.floats((steps, *rows, classes + 1), -10, 10).float().log_softmax(-1),
        "targets": source.integers((*rows, count), 1, classes),
        "input_lengths": source.integers(rows, 1, steps),
        "target_lengths": source.integers(rows, 1, count),
        "zero_infinity": source.one_of(False, True),
    }


def _along_a_dim(op: str, source: _Source) -> Arguments:
    shape = source.shape(min_dims=int(op == "glu"))
    dim = source.dim(shape)
    if op.endswith("_backward"):
        return {"grad_output": source.floats(shape), "output": source.floats(shape), "dim": dim}
    if op == "glu":
        shape = tuple(size * (1 + (axis == dim % len(shape))) for axis, size in enumerate(shape))
    return {"input": source.floats(shape), "dim": dim}


def _activation(op: str, source: _Source) -> Arguments:
    shape = source.shape()
    input = source.floats(shape)
    low, high = sorted(source.draw(st.floats(-10, 10, width=16)) for _ in range(2))
    if op == "add_relu":
        return {"x": input, "y": source.floats(shape), "through_fused": False}
    if op == "threshold_backward":
        smaller = source.floats(source.broadcastable(shape))
        return {"grad_output": input, "input": smaller, "threshold": low}
    if op == "prelu":
        return {"input": input, "weight": source.floats(source.one_of((1,), shape[1:2]))}
    options: dict[str, Arguments] = {
        "leaky_relu": {"negative_slope": low},
        "rrelu": {"lower": min(abs(low), abs(high)), "upper": max(abs(low), abs(high))},
        "threshold": {"threshold": low, "value": high},
        "hardtanh": {"min_val": low, "max_val": high},
        "elu": {"alpha": high},
        "celu": {"alpha": high or 1.0},
    }
    return {"input": input, **options.get(op, {})}


def _unpool(op: str, source: _Source) -> Arguments:
    rank = int(op[-2])
    kernel, stride = source.one_of(1, 2, 3), source.one_of(1, 2, 3)
    shape = source.shape(min_dims=rank + 1, max_dims=rank + 2, min_side=1)
    size = tuple(max(side, kernel) for side in shape[-rank:])
    image = source.floats(shape[:-rank] + size)
    pooled, indices = getattr(F, f"max_pool{rank}d")(image, kernel, stride, return_indices=True)
    window = {"kernel_size": kernel, "stride": stride, "output_size": size}
    return {"input": pooled, "indices": indices, **window}


def _arguments(op: str, source: _Source) -> Arguments:
    family = find_op(op).family
    if family != "loss":
        return {"relu": _activation, "unpool": _unpool}.get(family, _along_a_dim)(op, source)
    by_class = op in ("nll_loss", "cross_entropy", "multi_margin_loss", "multilabel_margin_loss")
    operands = _ctc_loss if op == "ctc_loss" else _class_loss if by_class else _pointwise_loss
    return {**operands(op, source), "reduction": source.one_of("none", "mean", "sum")}


@st.composite
def _examples(draw: st.DrawFn, op: str) -> tuple[Arguments, Tensor]:
    dtype = draw(st.sampled_from([torch.float32, torch.float16, torch.bfloat16]))
    # The CPU has no 16-bit kernel for these.
    dtype = torch.float32 if op in ("multi_margin_loss", "multilabel_margin_loss") else dtype
    source = _Source(draw, dtype, draw(st.booleans()))
    arguments = _arguments(op, source)
    output = Call(op, find_op(op).reference, arguments).run()
    return arguments, source.floats(tuple(output.shape), -10, 10)


class _Finished(BaseException):
    """Not an Exception, which Hypothesis would take for a failure."""


def run(score: Score, seed: int) -> None:
    """Stops at `EXAMPLES`, at `SECONDS_PER_OP`, or once every fault of the op is found."""
    deadline = time.process_time() + SECONDS_PER_OP

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=EXAMPLES,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(_examples(score.op))
    def test(example: tuple[Arguments, Tensor]) -> None:
        score.attempt(*example)
        if len(score.found) == len(score.faults) or time.process_time() > deadline:
            raise _Finished

    with contextlib.suppress(_Finished):
        test()
