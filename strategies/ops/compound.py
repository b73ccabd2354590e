"""The compound family: a norm, an activation or a loss that torch_npu joins to the next step.

CANN's own test cases reach these kernels, and PyTorch has no function to hold them against. Each
reference has the parameters of torch_npu's function, so that a model's call of it fits too.
"""

from math import prod
from typing import Any

from hypothesis import strategies as st

from gradfuzz.model.dtypes import FLOATS
from gradfuzz.model.op import Arguments, Function, define
from gradfuzz.model.pytorch import F, Tensor, torch
from gradfuzz.strategies import TensorSpec, dims, labels, shapes, tensor
from gradfuzz.strategies.ops.norm import EPSILONS, constant, widened
from gradfuzz.strategies.shapes import Shape, halved
from gradfuzz.strategies.tables import one_of

# The limits that CANN documents.
_MOST_GELU_MUL_WIDTH = 1024
_MOST_CHANNELS_IN_A_GROUP = 4000
_LONGEST_WINDOW = 2048


def _declare(
    name: str,
    reference: Function,
    arguments: st.SearchStrategy[Arguments],
    implementation: Function | None = None,
    dtypes: tuple[str, ...] = FLOATS,
    coupled_axes: tuple[int | str, ...] | None = None,
) -> None:
    define(
        name,
        family="compound",
        by_default=False,
        reference=reference,
        implementation=implementation or f"torch_npu:{name}",
        arguments=arguments,
        dtypes=dtypes,
        formats=(),
        coupled_axes=coupled_axes,
    )


def _gelu_mul(input: Tensor, *, approximate: str = "none") -> Tensor:
    gate, value = torch.unflatten(input, -1, (2, -1)).unbind(-2)
    return F.gelu(gate, approximate=approximate) * value


@st.composite
def _gelu_mul_arguments(draw: st.DrawFn) -> Arguments:
    approximate = draw(one_of(("none", "tanh")))
    *rows, half = draw(shapes(min_rank=2, min_size=1, scale=2))
    width = 2 * halved(half, _MOST_GELU_MUL_WIDTH // 2)
    return {"input": constant((*rows, width)), "approximate": approximate}


_declare("npu_gelu_mul", _gelu_mul, _gelu_mul_arguments(), coupled_axes=(-1,))


def _in_groups(output: Tensor, dim: int, group_index: Tensor | None) -> Tensor:
    """With zeros in the rows after the last group, which the kernel leaves unwritten."""
    if group_index is None:
        return output
    rows = output.reshape(prod(output.shape[:dim]), -1)
    is_left_over = torch.arange(len(rows), device=group_index.device) >= group_index.sum()
    return rows.masked_fill(is_left_over[:, None], 0).view(output.shape)


def _clipped_swiglu(
    x: Tensor,
    *,
    group_index: Tensor | None = None,
    dim: int = -1,
    alpha: float = 1.702,
    limit: float = 7.0,
    bias: float = 1.0,
    interleaved: bool = True,
) -> Tensor:
    """The kernel joins `dim` with the axes after it, and splits that."""
    shape = list(torch.unflatten(x, dim, (2, -1)).select(dim % x.dim(), 0).shape)
    rows = widened(x).flatten(dim)
    gate, value = (rows[..., ::2], rows[..., 1::2]) if interleaved else rows.chunk(2, -1)
    gate = gate.clamp(max=limit)
    output = gate * torch.sigmoid(alpha * gate) * (value.clamp(-limit, limit) + bias)
    return _in_groups(output.to(x.dtype).reshape(shape), dim, group_index)


def npu_clipped_swiglu(
    x: Tensor, *, group_index: Tensor | None = None, dim: int = -1, **options: float
) -> Tensor:
    output = torch.ops.npu.npu_clipped_swiglu(x, group_index=group_index, dim=dim, **options)
    return _in_groups(output, dim, group_index)


@st.composite
def _clipped_swiglu_arguments(draw: st.DrawFn) -> Arguments:
    options = {
        "alpha": draw(one_of((1.702, 1.0, 3.0))),
        "limit": draw(one_of((7.0, 0.5))),
        "bias": draw(one_of((1.0, 0.0, 2.5))),
        "interleaved": draw(st.booleans()),
    }
    groups = draw(one_of((0, 1, 3)))
    shape = list(draw(shapes(min_rank=1, min_size=1, scale=2)))
    dim = draw(dims(tuple(shape)))
    shape[dim] *= 2
    most_rows = max(prod(shape[:dim]) // max(groups, 1), 1)
    group_index = labels((groups,), classes=most_rows + 1) if groups else None
    return {"x": constant(tuple(shape)), "group_index": group_index, "dim": dim, **options}


_declare("npu_clipped_swiglu", _clipped_swiglu, _clipped_swiglu_arguments(), npu_clipped_swiglu)


def _gemma_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    x = widened(input)
    rstd = torch.rsqrt((x * x).mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + epsilon)
    scale = (1 + gamma).expand(input.shape)
    return (x * rstd * scale).to(input.dtype), rstd


@st.composite
def _gemma_arguments(draw: st.DrawFn) -> Arguments:
    epsilon, shape = draw(EPSILONS), draw(shapes(min_rank=1, min_size=1))
    return {"input": constant(shape), "gamma": constant(shape[-1:]), "epsilon": epsilon}


_declare("npu_gemma_rms_norm", _gemma_rms_norm, _gemma_arguments())


def _deep_norm(
    x: Tensor, gx: Tensor, beta: Tensor, gamma: Tensor, alpha: float = 0.3, epsilon: float = 1e-6
) -> Tensor:
    return F.layer_norm(alpha * x + gx.view(x.shape), gamma.shape, gamma, beta, epsilon)


def npu_deep_norm(
    x: Tensor, gx: Tensor, beta: Tensor, gamma: Tensor, alpha: float = 0.3, epsilon: float = 1e-6
) -> Tensor:
    # The mean and the spread come first. The gradients depend on them, and so check them.
    output: Tensor = torch.ops.npu.npu_deep_norm(x, gx, beta, gamma, alpha, epsilon)[2]
    return output


@st.composite
def _deep_norm_arguments(draw: st.DrawFn) -> Arguments:
    options = {"alpha": draw(one_of((0.3, 1.0, 2.5))), "epsilon": draw(EPSILONS)}
    shape = draw(shapes(min_rank=2, min_size=1))
    values, row = tensor(shape, finite=True), tensor(shape[-1:], finite=True)
    return {"x": values, "gx": values, "beta": row, "gamma": row, **options}


_declare("npu_deep_norm", _deep_norm, _deep_norm_arguments(), npu_deep_norm)


@st.composite
def _grouped_channels(draw: st.DrawFn) -> tuple[Shape, int]:
    """A shape, and a number of groups that divides its channels."""
    wanted_groups = draw(one_of((2, 1, 3, 32)))
    batch, channels, *others = draw(shapes(min_rank=2, min_size=1))
    groups = min(wanted_groups, channels)
    channels = groups * halved(channels // groups, _MOST_CHANNELS_IN_A_GROUP)
    return (batch, channels, *others), groups


def _group_norm_silu(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    group: int = 1,
    eps: float = 1e-5,
) -> Tensor:
    # F.group_norm refuses a single value for each group, which the kernel takes.
    return F.silu(torch.group_norm(input, group, weight, bias, eps))


def npu_group_norm_silu(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    group: int = 1,
    eps: float = 1e-5,
) -> Tensor:
    output: Tensor = torch.ops.npu.npu_group_norm_silu(input, weight, bias, group, eps)[0]
    return output


@st.composite
def _group_norm_silu_arguments(draw: st.DrawFn) -> Arguments:
    eps, (shape, groups) = draw(EPSILONS), draw(_grouped_channels())
    affine = constant(shape[1:2])
    return {
        "input": constant(shape),
        "weight": affine,
        "bias": affine,
        "group": groups,
        "eps": eps,
    }


_declare("npu_group_norm_silu", _group_norm_silu, _group_norm_silu_arguments(), npu_group_norm_silu)


class _GroupNormSwish(torch.autograd.Function):
    """The backward kernel normalises again, by statistics rounded to the weight's dtype."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float, scale: float
    ) -> Tensor:
        ctx.sizes = len(input), input.shape[1], prod(input.shape[2:]), groups
        ctx.scale = scale
        input = input.contiguous()
        normal, mean, rstd = torch.ops.aten.native_group_norm(input, weight, bias, *ctx.sizes, eps)
        ctx.save_for_backward(input, weight, bias, mean.to(weight.dtype), rstd.to(weight.dtype))
        output: Tensor = normal * torch.sigmoid(scale * normal)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, bias, mean, rstd = ctx.saved_tensors
        batch, channels, size, groups = ctx.sizes
        standard = (input.reshape(batch, groups, -1) - mean[..., None]) * rstd[..., None]
        normal = standard.reshape(batch, channels, size) * weight[:, None] + bias[:, None]
        scaled = (ctx.scale * normal).reshape(input.shape).to(grad.dtype)
        of_normal = torch.ops.aten.silu_backward(grad, scaled).contiguous()
        gradients = torch.ops.aten.native_group_norm_backward(
            of_normal, input, mean, rstd, weight, *ctx.sizes, [True, True, True]
        )
        return *gradients, None, None, None


def _group_norm_swish(
    input: Tensor,
    num_groups: int,
    weight: Tensor,
    bias: Tensor,
    eps: float = 1e-5,
    swish_scale: float = 1.0,
) -> Tensor:
    output: Tensor = _GroupNormSwish.apply(input, weight, bias, num_groups, eps, swish_scale)  # type: ignore[no-untyped-call]
    return output


def npu_group_norm_swish(
    input: Tensor,
    num_groups: int,
    weight: Tensor,
    bias: Tensor,
    eps: float = 1e-5,
    swish_scale: float = 1.0,
) -> Tensor:
    results = torch.ops.npu.npu_group_norm_swish(input, num_groups, weight, bias, eps, swish_scale)
    output: Tensor = results[0]
    return output


@st.composite
def _group_norm_swish_arguments(draw: st.DrawFn) -> Arguments:
    options = {"eps": draw(EPSILONS), "swish_scale": draw(one_of((1.0, 1.702, 0.5)))}
    shape, groups = draw(_grouped_channels())
    input, affine = tensor(shape, finite=True), tensor(shape[1:2], finite=True)
    return {"input": input, "num_groups": groups, "weight": affine, "bias": affine, **options}


_declare(
    "npu_group_norm_swish", _group_norm_swish, _group_norm_swish_arguments(), npu_group_norm_swish
)


def _window_softmax(
    x: Tensor,
    atten_mask: Tensor | None = None,
    *,
    relative_pos_bias: Tensor,
    scale_value: float = 1.0,
) -> Tensor:
    """Each window has a mask of its own, and each head a bias."""
    heads, *plane = x.shape[-3:]
    mask = x.new_zeros(1, 1, *plane) if atten_mask is None else atten_mask.reshape(-1, 1, *plane)
    by_window = x.reshape(-1, len(mask), heads, *plane)
    scores = scale_value * by_window + mask + relative_pos_bias.reshape(heads, *plane)
    return scores.softmax(-1).reshape(x.shape)


def npu_masked_softmax_with_rel_pos_bias(
    x: Tensor,
    atten_mask: Tensor | None = None,
    *,
    relative_pos_bias: Tensor,
    scale_value: float = 1.0,
) -> Tensor:
    kernel = torch.ops.npu.npu_masked_softmax_with_rel_pos_bias
    output: Tensor = kernel(x, atten_mask, relative_pos_bias, scale_value)
    return output


@st.composite
def _window_softmax_arguments(draw: st.DrawFn) -> Arguments:
    scale, has_mask = draw(one_of((1.0, 0.125, 4.0))), draw(st.booleans())
    *batch, windows, heads, rows, columns = draw(shapes(min_rank=4, max_rank=5, min_size=1))
    plane = rows, halved(columns, _LONGEST_WINDOW)
    return {
        "x": constant((*batch, windows, heads, *plane)),
        "atten_mask": constant((windows, *plane)) if has_mask else None,
        "relative_pos_bias": constant((heads, *plane)),
        "scale_value": scale,
    }


_declare(
    "npu_masked_softmax_with_rel_pos_bias",
    _window_softmax,
    _window_softmax_arguments(),
    npu_masked_softmax_with_rel_pos_bias,
)


def _loss_from_max_and_sum(
    logits_max: Tensor,
    sum_exp_logits: Tensor,
    predicted_logits: Tensor,
    *,
    vocab_parallel_logits: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """The last step of a cross entropy whose vocabulary is spread over cards."""
    loss = sum_exp_logits.log() - predicted_logits.view(logits_max.shape)
    if vocab_parallel_logits is None:
        return (loss,)
    shifted = vocab_parallel_logits.to(logits_max.dtype) - logits_max[:, None]
    return loss, shifted.exp() / sum_exp_logits[:, None]


def npu_fused_cross_entropy_loss_with_max_sum(
    logits_max: Tensor,
    sum_exp_logits: Tensor,
    predicted_logits: Tensor,
    *,
    vocab_parallel_logits: Tensor | None = None,
) -> tuple[Tensor, ...]:
    loss, softmax = torch.ops.npu.npu_fused_cross_entropy_loss_with_max_sum(
        logits_max, sum_exp_logits, predicted_logits, vocab_parallel_logits=vocab_parallel_logits
    )
    return (loss,) if vocab_parallel_logits is None else (loss, softmax)


@st.composite
def _max_and_sum_arguments(draw: st.DrawFn) -> Arguments:
    dtype = draw(one_of(("float32", "float16")))
    shape = draw(shapes(min_rank=2, max_rank=2, min_size=1))

    def per_row(low: float, high: float) -> TensorSpec:
        return tensor(shape[:1], low=low, high=high, differentiable=False)

    return {
        "logits_max": per_row(0, 30),
        "sum_exp_logits": per_row(1, 2**17),
        "predicted_logits": per_row(-30, 0),
        "vocab_parallel_logits": tensor(shape, low=-30, high=30, differentiable=False, dtype=dtype),
    }


_declare(
    "npu_fused_cross_entropy_loss_with_max_sum",
    _loss_from_max_and_sum,
    _max_and_sum_arguments(),
    npu_fused_cross_entropy_loss_with_max_sum,
    dtypes=("float32",),
)
