"""The relu family: elementwise activations with a kink."""

import importlib.util
import sys
from collections.abc import Callable
from dataclasses import replace

from hypothesis import strategies as st

from gradfuzz.model.op import Arguments, define
from gradfuzz.model.pytorch import F, Tensor, torch
from gradfuzz.strategies import shapes, tensor
from gradfuzz.strategies.axes import draw_broadcastable
from gradfuzz.strategies.tables import weighted

_SOMETIMES = weighted({False: 3, True: 1})
# Several of these have no exact fp16 or bf16 value.
_LEVELS = st.sampled_from([0.0, 1.0, -1.0, 0.5, 0.1, -0.3, 2.0, 6.0, 1e-3, -2.7, 100.1])
_SLOPES = st.sampled_from([0.01, 0.0, 0.5, 1.0, 0.2, 2.0, 7.3, -0.5, -3.0])
_ALPHAS = st.sampled_from([1.0, 0.5, 2.0, 0.1, 1.7, 30.0, -1.0, -0.3])


def _no_options(draw: st.DrawFn) -> Arguments:
    return {"inplace": draw(_SOMETIMES)}


def _signed(name: str, values: st.SearchStrategy[float]) -> Callable[[st.DrawFn], Arguments]:
    def options(draw: st.DrawFn) -> Arguments:
        value = draw(values)
        # In place, the backward pass reads the input's sign from the result.
        return {name: value, "inplace": draw(_SOMETIMES) and value > 0}

    return options


def _rrelu_options(draw: st.DrawFn) -> Arguments:
    training, lower = draw(st.booleans()), draw(st.sampled_from([0.125, 0.5, 0.0, 0.3, 1.0, 2.5]))
    # The device draws its own noise, so in training only a range of one slope is comparable.
    upper = lower if training else lower + draw(st.sampled_from([0.0, 0.25, 0.21, 3.0]))
    inplace = draw(_SOMETIMES) and upper > 0
    return {"lower": lower, "upper": upper, "training": training, "inplace": inplace}


def _threshold_options(draw: st.DrawFn) -> Arguments:
    return {"threshold": draw(_LEVELS), "value": draw(_LEVELS), "inplace": draw(_SOMETIMES)}


def _hardtanh_options(draw: st.DrawFn) -> Arguments:
    low = draw(st.sampled_from([-1.0, 0.0, -2.0, -0.3, 0.1, -2.7, -100.1]))
    width = draw(weighted({2.0: 6, 1.0: 3, 6.0: 3, 0.7: 2, 3.3: 3, 1000.0: 3, 0.0: 1}))
    high = round(max(low, -1.0) + width, 6) if width else low
    return {"min_val": low, "max_val": high, "inplace": draw(_SOMETIMES)}


@st.composite
def _activation(
    draw: st.DrawFn, options: Callable[[st.DrawFn], Arguments], rectifies: bool
) -> Arguments:
    drawn = options(draw)
    values = tensor(draw(shapes()), kinks=[6.0])
    cutoff = drawn.get("threshold", 0.0 if rectifies else None)
    return {"input": replace(values, cutoff=cutoff), **drawn}


for _name, _options in {
    "relu": _no_options,
    "relu6": _no_options,
    "leaky_relu": _signed("negative_slope", _SLOPES),
    "rrelu": _rrelu_options,
    "threshold": _threshold_options,
    "hardtanh": _hardtanh_options,
    "elu": _signed("alpha", _ALPHAS),
    "selu": _no_options,
    "celu": _signed("alpha", _ALPHAS),
}.items():
    define(
        _name,
        family="relu",
        reference=getattr(F, _name),
        arguments=_activation(_options, rectifies=_name in ("relu", "relu6")),
        coupled_axes=(),
    )


@st.composite
def _prelu_arguments(draw: st.DrawFn) -> Arguments:
    shape = draw(shapes())
    channels = shape[1:2] or (1,)
    weight = draw(st.sampled_from([channels, channels, (1,), ()]))
    return {"input": tensor(shape), "weight": tensor(weight)}


define("prelu", family="relu", reference=F.prelu, arguments=_prelu_arguments())


def _add_relu(x: Tensor, y: Tensor, through_fused: bool) -> Tensor:
    return torch.relu(x + y)


def add_relu(x: Tensor, y: Tensor, through_fused: bool) -> Tensor:
    # mx_driving builds its kernel for fp32 and fp16 only.
    has_kernel = x.device.type == "npu" and x.dtype != torch.bfloat16
    if not (has_kernel and ("mx_driving" in sys.modules or importlib.util.find_spec("mx_driving"))):
        return torch.relu(x + y)
    module = importlib.import_module("mx_driving.fused" if through_fused else "mx_driving")
    output: Tensor = module.npu_add_relu(x, y)
    return output


@st.composite
def _add_relu_arguments(draw: st.DrawFn) -> Arguments:
    shape = draw(shapes())
    values = replace(tensor(shape), cutoff=0.0)
    return {"x": values, "y": values, "through_fused": draw(st.booleans())}


define(
    "add_relu",
    family="relu",
    reference=_add_relu,
    implementation=add_relu,
    arguments=_add_relu_arguments(),
    coupled_axes=(),
)


@st.composite
def _threshold_backward_operands(draw: st.DrawFn) -> Arguments:
    threshold, shape = draw(_LEVELS), draw(shapes())
    pair = [shape, draw_broadcastable(draw, shape)]
    grad_shape, input_shape = pair if draw(_SOMETIMES) else pair[::-1]
    values = replace(tensor(input_shape), cutoff=threshold)
    return {"grad_output": tensor(grad_shape), "input": values, "threshold": threshold}


def threshold_backward(grad_output: Tensor, input: Tensor, threshold: float) -> Tensor:
    result: Tensor = torch.ops.aten.threshold_backward(grad_output, input, threshold)
    return result


define(
    "threshold_backward",
    family="relu",
    reference=threshold_backward,
    arguments=_threshold_backward_operands(),
    coupled_axes=(),
)
