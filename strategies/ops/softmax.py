"""The softmax family."""

from hypothesis import strategies as st

from gradfuzz.model.op import Arguments, define
from gradfuzz.model.pytorch import F, Tensor, torch
from gradfuzz.strategies import dims, labels, shapes, tensor
from gradfuzz.strategies.shapes import Shape, wanted
from gradfuzz.strategies.tables import weighted

_RESULT_DTYPES = weighted({None: 8, torch.float32: 1})


@st.composite
def _along_a_dim(draw: st.DrawFn) -> Arguments:
    shape = draw(shapes())
    return {"input": tensor(shape), "dim": draw(dims(shape)), "dtype": draw(_RESULT_DTYPES)}


for _name in ("softmax", "log_softmax", "softmin"):
    define(
        _name,
        family="softmax",
        reference=getattr(F, _name),
        arguments=_along_a_dim(),
        coupled_axes=["dim"],
    )


@st.composite
def _backward_operands(draw: st.DrawFn) -> Arguments:
    shape = draw(shapes())
    return {"grad_output": tensor(shape), "output": tensor(shape), "dim": draw(dims(shape))}


def softmax_backward(grad_output: Tensor, output: Tensor, dim: int) -> Tensor:
    return torch._softmax_backward_data(grad_output, output, dim, output.dtype)


def log_softmax_backward(grad_output: Tensor, output: Tensor, dim: int) -> Tensor:
    return torch._log_softmax_backward_data(grad_output, output, dim, output.dtype)


for _kernel in (softmax_backward, log_softmax_backward):
    define(
        _kernel.__name__,
        family="softmax",
        reference=_kernel,
        arguments=_backward_operands(),
        coupled_axes=["dim"],
    )

_ALIGNMENT, _LONGEST = 32, 4096
_ATTENTION_SIZES = weighted({32: 24, 64: 8, 96: 3, 128: 3, 288: 1, 1056: 1, 2080: 1, 4096: 1})
_BATCH_SIZES = weighted({1: 6, 2: 3, 3: 2, 17: 1})


def _is_documented(shape: Shape) -> bool:
    """The kernel takes 4-D input whose last two sizes are multiples of 32, up to 4096."""
    aligned = all(size % _ALIGNMENT == 0 and size <= _LONGEST for size in shape[2:])
    return len(shape) == 4 and aligned and 0 not in shape


@st.composite
def _attention_scores(draw: st.DrawFn) -> Arguments:
    batch, heads = draw(_BATCH_SIZES), draw(_BATCH_SIZES)
    rows, columns = draw(_ATTENTION_SIZES), draw(_ATTENTION_SIZES)
    wish = wanted.get()
    batch = max(batch, wish.above // (heads * rows * columns) + 1)
    while batch * heads * rows * columns > wish.most_elements and max(rows, columns) > _ALIGNMENT:
        rows, columns = (
            max(_ALIGNMENT, s // (2 * _ALIGNMENT) * _ALIGNMENT) for s in (rows, columns)
        )
    if batch * heads * rows * columns > wish.most_elements:
        batch = heads = 1
    if wish.shape is not None and _is_documented(wish.shape):
        batch, heads, rows, columns = wish.shape
    mask = (batch if draw(st.booleans()) else 1, heads if draw(st.booleans()) else 1, rows, columns)
    return {
        "x": tensor((batch, heads, rows, columns)),
        "mask": labels(mask, classes=2, dtype="bool"),
        "scale": draw(st.sampled_from([1.0, 0.5, 0.125, 0.0883, 2.0, -1.0])),
    }


def _scaled_masked_softmax(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    return torch.softmax((x * scale).masked_fill(mask, -10000.0), -1)


define(
    "npu_scaled_masked_softmax",
    family="softmax",
    reference=_scaled_masked_softmax,
    implementation="torch_npu:npu_scaled_masked_softmax",
    arguments=_attention_scores(),
    formats=[29],
    coupled_axes=[-1],
)
