"""CTC loss, whose operands constrain each other."""

import numpy as np
from hypothesis import strategies as st

from gradfuzz.model.dtypes import Array
from gradfuzz.model.op import Arguments, define
from gradfuzz.model.pytorch import F
from gradfuzz.strategies import TensorSpec, labels, shapes, tensor
from gradfuzz.strategies.ops.loss import REDUCTIONS
from gradfuzz.strategies.shapes import weighted

# Time steps run one after another on both sides, so the long axes are the batch and the classes.
_STEPS = weighted({1: 6, 2: 8, 3: 10, 4: 8, 5: 8, 8: 8, 9: 4, 16: 3, 17: 3, 33: 2, 65: 1, 257: 1})
_LABEL_COUNTS = weighted({1: 8, 2: 8, 3: 6, 4: 2, 8: 1, 17: 1, 33: 1})
_LAYOUTS = weighted({"padded": 3, "concatenated": 2, "unbatched": 1})
_TOO_SHORT = weighted({False: 5, True: 1})


def _lengths(shape: tuple[int, ...], shortest: int, longest: int) -> TensorSpec:
    return TensorSpec(shape, "int64", shortest, longest, (), (longest,), True, False)


@st.composite
def _arguments(draw: st.DrawFn) -> Arguments:
    reduction, zero_infinity, layout = draw(REDUCTIONS), draw(st.booleans()), draw(_LAYOUTS)
    blank_at, steps, count = draw(st.integers(0, 2)), draw(_STEPS), draw(_LABEL_COUNTS)
    # An input too short for its labels has an infinite loss, which zero_infinity is for.
    too_short = draw(_TOO_SHORT)
    count = min(count, steps if too_short else (steps + 1) // 2)
    batch, classes = draw(shapes(min_rank=2, max_rank=2, min_size=1, scale=steps))
    if steps > 16:
        batch, classes = min(batch, 2**14 // steps), min(classes, 2**22 // steps)
    batch = min(batch, 2**21 // (steps * count) + 1)
    classes = max(classes, 2)
    rows = () if layout == "unbatched" else (batch,)
    concatenated = layout == "concatenated"
    return {
        "log_probs": tensor((steps, *rows, classes), low=-30.0, high=0.0),
        "targets": labels((batch * count,) if concatenated else (*rows, count), classes=classes),
        "input_lengths": _lengths(rows, 1 if too_short else min(steps, 2 * count - 1), steps),
        # Without padding, the lengths must add up to the number of labels.
        "target_lengths": _lengths(rows, 1 if layout == "padded" else count, count),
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
