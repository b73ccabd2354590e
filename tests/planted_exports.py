"""For --preload: one fault for each kind of failure, each in an op of its own."""

import os

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


def fault(func, args, kwargs):
    result = func(*args, **kwargs)
    if func is aten.glu_backward.default and torch.ops.npu.get_npu_format(args[1]) == 29:
        return result * 0
    if func is aten.mish.default:
        raise RuntimeError(f"no kernel in {__file__} ``` <b>\n# or anywhere")
    if func is aten.leaky_relu_.default and not result.is_contiguous():
        result.as_strided((1,), (1,), 1).fill_(9)
    if func is aten.hardsigmoid.out:
        result.mul_(2)
    if func is torch.ops.npu.npu_add_rms_norm.default:
        return result[0], result[1], result[2] + 1
    return result


class Planted(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is aten.hardsigmoid_backward.grad_input:
            raise RuntimeError("another bug, which is never mended")
        if os.environ.get("MENDED"):
            return func(*args, **(kwargs or {}))
        return fault(func, args, kwargs or {})


def mse_loss(input, target, right=F.mse_loss, **options):
    return right(input, target if os.environ.get("MENDED") else target.detach(), **options)


F.mse_loss = mse_loss
Planted().__enter__()
