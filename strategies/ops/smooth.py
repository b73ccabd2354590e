"""The smooth members of the relu family, and their piecewise stand-ins."""

from collections.abc import Callable

from hypothesis import strategies as st

from gradfuzz.model.op import Arguments, define
from gradfuzz.model.pytorch import F, Tensor, torch
from gradfuzz.strategies import shapes, tensor
from gradfuzz.strategies.shapes import weighted

_IN_PLACE = weighted({False: 3, True: 1})
_BETAS = weighted({1.0: 4, 2.0: 1, 0.5: 1, 0.1: 1, 1.7: 1, 10.0: 1, -1.0: 1})
# Low thresholds make the step to the linear part large enough to see.
_THRESHOLDS = weighted({20.0: 4, 1.0: 1, 0.0: 1, 0.3: 1, 5.0: 1, -1.0: 1, 50.0: 1})
_HARD_KINKS = (-3.0, 3.0)
_FAST_GELU_SCALE = 1.702


def _elementwise(
    kinks: tuple[float, ...] = (), **options: st.SearchStrategy[object]
) -> st.SearchStrategy[Arguments]:
    values = shapes().map(lambda shape: tensor(shape, kinks=kinks))
    # Options first, so that they stay put while the shape shrinks.
    return st.tuples(st.fixed_dictionaries(options), values).map(
        lambda drawn: {"input": drawn[1], **drawn[0]}
    )


@st.composite
def _softplus_arguments(draw: st.DrawFn) -> Arguments:
    beta, threshold = draw(_BETAS), draw(_THRESHOLDS)
    values = tensor(draw(shapes()), kinks=[threshold / beta])
    return {"input": values, "beta": beta, "threshold": threshold}


_ARGUMENTS: dict[str, Callable[[], st.SearchStrategy[Arguments]]] = {
    "gelu": lambda: _elementwise(approximate=st.sampled_from(["none", "tanh"])),
    "silu": lambda: _elementwise(inplace=_IN_PLACE),
    "softplus": _softplus_arguments,
    "mish": lambda: _elementwise(inplace=_IN_PLACE),
    "logsigmoid": _elementwise,
    "hardswish": lambda: _elementwise(_HARD_KINKS, inplace=_IN_PLACE),
    "hardsigmoid": lambda: _elementwise(_HARD_KINKS, inplace=_IN_PLACE),
}

for _name, _arguments in _ARGUMENTS.items():
    define(
        _name, family="relu", reference=getattr(F, _name), arguments=_arguments(), coupled_axes=()
    )


def _fast_gelu(input: Tensor) -> Tensor:
    # One kernel, so its steps are worth fp32 and only the result is rounded.
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    return (x * torch.sigmoid(_FAST_GELU_SCALE * x)).to(input.dtype)


define(
    "npu_fast_gelu",
    family="relu",
    reference=_fast_gelu,
    implementation="torch_npu:npu_fast_gelu",
    arguments=_elementwise(),
    formats=(),
    coupled_axes=(),
)
