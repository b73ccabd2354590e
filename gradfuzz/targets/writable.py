"""Lets an in-place op write to a leaf. Standalone scripts embed this class."""

from typing import Any

from gradfuzz.model.pytorch import Tensor, torch


class Writable(torch.autograd.Function):
    """The same memory, strides and format as its input, but no leaf. A clone would lose strides."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
