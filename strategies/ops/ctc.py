"""CTC loss, whose operands constrain each other."""

import numpy as np
from hypothesis import strategies as st

from gradfuzz.model.dtypes import Array
from gradfuzz.model.op import Arguments, define
from gradfuzz.model.pytorch import F
from gradfuzz.strategies import TensorSpec, labels, shapes, tensor
from gradfuzz.strategies.ops.loss import REDUCTIONS
from gradfuzz.strategies.shapes import Shape, wanted
from gradfuzz.strategies.specs import holds
from gradfuzz.strategies.tables import below, weighted

# Time steps run one after another on both sides, so the long axes are the batch and the classes.
_STEPS = weighted({1: 6, 2: 8, 3: 10, 4: 8, 5: 8, 8: 8, 9: 4, 16: 3, 17: 3, 33: 2, 65: 1, 257: 1})
_LABEL_COUNTS = weighted({1: 8, 2: 8, 3: 6, 4: 2, 8: 1, 17: 1, 33: 1})
# In a medium or large case the targets grow too, past a vector and past several.
_MORE_STEPS = weighted({1: 1, 2: 1, 4: 2, 9: 2, 17: 2, 33: 2, 65: 2, 130: 3, 257: 3, 520: 1})
_MORE_LABELS = weighted(
    {1: 1, 2: 1, 8: 1, 17: 1, 32: 1, 33: 1, 64: 1, 65: 2, 128: 1, 129: 2, 257: 2}
)
_LAYOUTS = weighted({"padded": 3, "concatenated": 2, "unbatched": 1})
_TOO_SHORT = weighted({False: 4, True: 1})
_EMPTY_TARGETS = weighted({"none": 8, "some": 3, "all": 1})
# Of the labels, and of the lengths.
_DTYPES = weighted(
    {("int64", "int64"): 12, ("int32", "int32"): 4, ("int32", "int64"): 1, ("int64", "int32"): 1}
    | {(narrow, narrow): 1 for narrow in ("int16", "int8", "uint8")}
)
# Limits on the work: for more than a few steps, and for every step, sample and label.
_FEW_STEPS, _MOST_ROWS, _MOST_PER_SAMPLE, _MOST_STATES = 16, 2**14, 2**22, 2**21


def _lengths(shape: Shape, shortest: int, longest: int, dtype: str) -> TensorSpec:
    dtype = dtype if holds(dtype, longest) else "int64"
    return TensorSpec(shape, dtype, shortest, longest, (), (longest,), True, False)


def _draw_sizes(draw: st.DrawFn, steps: int, count: int) -> tuple[int, int]:
    """The batch and the classes."""
    batch, classes = draw(shapes(min_rank=2, max_rank=2, min_size=1, scale=steps))
    if steps > _FEW_STEPS:
        batch, classes = min(batch, _MOST_ROWS // steps), min(classes, _MOST_PER_SAMPLE // steps)
    return min(batch, _MOST_STATES // (steps * count) + 1), max(classes, 2)


@st.composite
def _arguments(draw: st.DrawFn) -> Arguments:
    given, above = wanted.get().shape, wanted.get().above
    reduction, zero_infinity, layout = draw(REDUCTIONS), draw(st.booleans()), draw(_LAYOUTS)
    blank_at, steps = draw(below(3)), draw(_MORE_STEPS if above else _STEPS)
    count = draw(_MORE_LABELS if above else _LABEL_COUNTS)
    # An input too short for its labels has an infinite loss, which zero_infinity is for.
    too_short, empty_targets = draw(_TOO_SHORT), draw(_EMPTY_TARGETS)
    label_dtype, length_dtype = draw(_DTYPES)
    batch, classes = _draw_sizes(draw, steps, min(count, steps))
    rows: Shape = () if layout == "unbatched" else (batch,)
    if given is not None and len(given) in (2, 3) and 0 not in given and given[-1] > 1:
        steps, rows, classes = given[0], given[1:-1], given[-1]
    count = 0 if empty_targets == "all" else min(count, steps if too_short else (steps + 1) // 2)
    concatenated = layout == "concatenated" and rows
    # Without padding, the lengths must add up to the number of labels.
    fewest = count if concatenated or not rows else min(count, int(empty_targets == "none"))
    shortest_input = 1 if too_short else max(1, min(steps, 2 * count - 1))
    return {
        "log_probs": tensor((steps, *rows, classes), low=-30.0, high=0.0),
        "targets": labels(
            (rows[0] * count,) if concatenated else (*rows, count),
            classes=classes,
            dtype=label_dtype if holds(label_dtype, classes) else "int64",
        ),
        "input_lengths": _lengths(rows, shortest_input, steps, length_dtype),
        "target_lengths": _lengths(rows, fewest, count, length_dtype),
        "blank": [0, classes - 1, classes // 2][blank_at],
        "reduction": reduction,
        "zero_infinity": zero_infinity,
    }


def _valid_operands(arrays: dict[str, Array], options: Arguments) -> Arguments:
    log_probs, targets, blank = arrays["log_probs"], arrays["targets"], options.get("blank", 0)
    totals = np.log(np.exp(log_probs.astype(np.float64)).sum(-1, keepdims=True))
    # Rounded coarsely, so that the last bit of exp and log cannot change a stored case.
    shift = np.where(np.abs(totals) < 2**-10, 0, np.round(totals * 4096) / 4096)
    return {
        "log_probs": log_probs - shift,
        "targets": np.where(targets == blank, (blank + 1) % log_probs.shape[-1], targets),
    }


define(
    "ctc_loss",
    family="loss",
    reference=F.ctc_loss,
    arguments=_arguments(),
    dtypes=["float32"],
    constrain=_valid_operands,
)
