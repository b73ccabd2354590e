"""The GLU family: ops that split an axis in two and gate one half with the other."""

from hypothesis import strategies as st

from gradfuzz.model.op import Arguments, define
from gradfuzz.model.pytorch import F, Tensor, torch
from gradfuzz.strategies import dims, shapes, tensor
from gradfuzz.strategies.shapes import Shape, wanted


@st.composite
def _halves(draw: st.DrawFn, min_size: int, whole_is_first: bool) -> tuple[Shape, Shape, int]:
    given = wanted.get().shape
    half = draw(shapes(min_rank=1, min_size=min_size, scale=2))
    if whole_is_first and half == given and any(size % 2 == 0 for size in half):
        whole = half
        dim = draw(dims(whole))
        # An odd axis cannot be split, so the last even one takes its place.
        dim = max(a for a in range(-len(whole), 0) if whole[a] % 2 == 0) if whole[dim] % 2 else dim
        return whole, _resized(whole, dim, whole[dim] // 2), dim
    dim = draw(dims(half))
    return _resized(half, dim, 2 * half[dim]), half, dim


def _resized(shape: Shape, dim: int, size: int) -> Shape:
    return tuple(size if axis == dim % len(shape) else old for axis, old in enumerate(shape))


_ANY_HALVES, _NON_EMPTY_HALVES = _halves(0, whole_is_first=True), _halves(1, whole_is_first=True)
_HALVES_OF_BACKWARD = _halves(0, whole_is_first=False)


def _gated(halves: tuple[Shape, Shape, int]) -> Arguments:
    whole, _, dim = halves
    return {"input": tensor(whole), "dim": dim}


define(
    "glu", family="glu", reference=F.glu, arguments=_ANY_HALVES.map(_gated), coupled_axes=["dim"]
)


@st.composite
def _backward_operands(draw: st.DrawFn) -> Arguments:
    whole, half, dim = draw(_HALVES_OF_BACKWARD)
    return {"grad_output": tensor(half), "input": tensor(whole), "dim": dim}


def glu_backward(grad_output: Tensor, input: Tensor, dim: int) -> Tensor:
    result: Tensor = torch.ops.aten.glu_backward(grad_output, input, dim)
    return result


define(
    "glu_backward",
    family="glu",
    reference=glu_backward,
    arguments=_backward_operands(),
    coupled_axes=["dim"],
)


def _swiglu(input: Tensor, dim: int) -> Tensor:
    # One kernel, so its steps are worth fp32 and only the result is rounded.
    gate, value = input.to(torch.promote_types(input.dtype, torch.float32)).chunk(2, dim)
    return (F.silu(gate) * value).to(input.dtype)


define(
    "npu_swiglu",
    family="glu",
    reference=_swiglu,
    implementation="torch_npu:npu_swiglu",
    arguments=_NON_EMPTY_HALVES.map(_gated),
    formats=(),
    strided=False,
    coupled_axes=["dim"],
)


@st.composite
def _geglu_arguments(draw: st.DrawFn) -> Arguments:
    options = {"approximate": draw(st.sampled_from([1, 0])), "activate_left": draw(st.booleans())}
    return {**_gated(draw(_NON_EMPTY_HALVES)), **options}


def _geglu(input: Tensor, dim: int, approximate: int, activate_left: bool) -> Tensor:
    left, right = input.chunk(2, dim)
    gate, value = (left, right) if activate_left else (right, left)
    return F.gelu(gate, approximate="tanh" if approximate else "none") * value


def npu_geglu(input: Tensor, dim: int, approximate: int, activate_left: bool) -> Tensor:
    output: Tensor = torch.ops.npu.npu_geglu(input, dim, approximate, activate_left)[0]
    return output


define(
    "npu_geglu",
    family="glu",
    reference=_geglu,
    implementation=npu_geglu,
    arguments=_geglu_arguments(),
    formats=(),
    coupled_axes=["dim"],
)
