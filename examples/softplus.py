"""A softplus of one's own, with a mistake in its backward pass, and the fix. For --op-file."""

from typing import Any

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import Tensor

import gradfuzz
from gradfuzz.strategies import shapes, tensor


class Softplus(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        wide = x.float()
        return (wide.clamp(min=0) + torch.log1p(torch.exp(-wide.abs()))).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        # The mistake: the textbook derivative of log(1 + e^x) is inf / inf once e^x overflows.
        exp = torch.exp(x.float())
        return (grad * (exp / (1 + exp))).to(x.dtype)


class FixedSoftplus(Softplus):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return (grad * torch.sigmoid(x.float())).to(x.dtype)


for name, function in {"my_softplus": Softplus, "my_softplus_fixed": FixedSoftplus}.items():
    gradfuzz.define(
        name,
        reference=F.softplus,
        implementation=function.apply,
        arguments=st.fixed_dictionaries({"input": shapes().map(tensor)}),
    )
