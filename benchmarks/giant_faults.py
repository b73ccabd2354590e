"""For --preload: kernels whose indices overflow. Each is right up to its limit."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    """A dense tensor's elements in the order in which they are stored."""
    return tensor.data.as_strided((tensor.numel(),), (1,))


def _wrapping(kernel: Callable[..., torch.Tensor], limit: int) -> Callable[..., torch.Tensor]:
    def faulty(input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        output = kernel(input, *args, **kwargs)
        first, *later = _memory(output).split(limit)
        for block in later:
            block.copy_(first[: len(block)])
        return output

    return faulty


def _skipping(kernel: Callable[..., torch.Tensor], limit: int) -> Callable[..., torch.Tensor]:
    def skip_the_tail(gradient: torch.Tensor) -> None:
        _memory(gradient)[limit:] = 0

    def faulty(input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if input.requires_grad:
            input = input.view_as(input)
            input.register_hook(skip_the_tail)  # type: ignore[no-untyped-call]
        return kernel(input, *args, **kwargs)

    return faulty


F.log_softmax = _wrapping(F.log_softmax, 2**24)
F.cross_entropy = _skipping(F.cross_entropy, 2**29)
F.nll_loss = _skipping(F.nll_loss, 2**31)
