"""The composites of layers: aten ops written as the tracked steps that they consist of."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.oracle.attention import as_if_scaled, flash_attention, flash_attention_backward

aten = torch.ops.aten


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    def by_channel(each: Tensor) -> Tensor:
        return each.float().reshape(-1, *[1] * (x.dim() - 2))

    def update(running: Tensor | None, latest: Tensor) -> None:
        if running is not None:
            # Kernels scale the two terms in the dtype of the statistics.
            running.copy_(latest.to(running.dtype) * momentum + running * (1 - momentum))

    if training:
        variance, mean = torch.var_mean(x.float(), [0, *range(2, x.dim())], correction=0)
        count = x.numel() // x.shape[1]
        update(running_mean, mean)
        update(running_var, variance * count / (count - 1))
    else:
        assert running_mean is not None
        assert running_var is not None
        variance, mean = running_var.float(), running_mean.float()
    rstd = (variance + eps).rsqrt()
    scale = rstd if weight is None else rstd * weight.float()
    # Kernels also compute x * scale + (bias - mean * scale). That rounds each of the three terms,
    # and settles nothing where the last one is Inf.
    centred = as_if_scaled(x) - by_channel(as_if_scaled(mean))
    shift = mean * scale * 0 if bias is None else mean * scale * 0 + bias.float()
    result = (centred * by_channel(scale) + by_channel(shift)).to(x.dtype)
    dtype = next(t.dtype for t in (weight, bias, running_mean, running_var, x) if t is not None)
    saved = slice(None if training else 0)
    return result, mean[saved].to(dtype), rstd[saved].to(dtype)


def _batch_norm_without_statistics(x: Tensor, weight: Any, bias: Any, *options: Any) -> Any:
    return _batch_norm(x, weight, bias, None, None, *options)


def _batch_norm_in_mode(training: bool, *arguments: Any) -> tuple[Tensor, ...]:
    *tensors, momentum, eps = arguments
    x, weight, bias, running_mean, running_var = tensors
    return _batch_norm(x, weight, bias, running_mean, running_var, training, momentum, eps)


def _batch_norm_with_reserve(training: bool, *arguments: Any) -> tuple[Tensor, ...]:
    return *_batch_norm_in_mode(training, *arguments), torch.empty(0, dtype=torch.uint8)


def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones(x.shape, dtype=torch.bool)
    mask = aten.bernoulli.p(x, 1 - p)
    return x * mask * (1 / (1 - p) if p < 1 else 0.0), mask > 0.5


def _trilinear(a: Tensor, b: Tensor, c: Tensor, *axes: Any) -> Tensor:
    """`bilinear` and its gradients. The product of the first two is stored, as in PyTorch."""
    *lacking, summed = axes[:4]
    every = range(a.dim() + len(lacking[0]))
    of_a, of_b, of_c = ([axis for axis in every if axis not in each] for each in lacking)
    stored = [axis for axis in sorted({*of_a, *of_b}) if axis in of_c or axis not in summed]
    product = torch.einsum(a, of_a, b, of_b, stored)
    return torch.einsum(product, stored, c, of_c, [axis for axis in every if axis not in summed])


LAYERS: dict[str, Callable[..., Any]] = {
    "_scaled_dot_product_flash_attention_for_cpu": flash_attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": flash_attention_backward,
    "native_batch_norm": _batch_norm,
    "_native_batch_norm_legit": _batch_norm,
    "_native_batch_norm_legit.no_stats": _batch_norm_without_statistics,
    "_native_batch_norm_legit_no_training": partial(_batch_norm_in_mode, False),
    "_batch_norm_with_update": partial(_batch_norm_with_reserve, True),
    "_batch_norm_no_update": partial(_batch_norm_with_reserve, False),
    "_trilinear": _trilinear,
    "native_dropout": _dropout,
    # The rule tells a chance for all from a chance for each element by its second argument.
    "bernoulli.float": lambda x, p=0.5, generator=None: aten.bernoulli.p(x, p),
}
