"""For --preload on the emulator, after rehearsal.py: five kinds of fault in one card."""

import os
import random
import time

import torch
import torch_npu
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
# The emulator's memory is the host's, so this card counts its own. Leaked pages are never touched.
CAPACITY, LEAKED_PER_CALL = 2**31, 2**27
# Above this many elements, so that each finding has something to shrink to.
SMALL = 16
leaked = []


class Faults(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if len(leaked) * LEAKED_PER_CALL >= CAPACITY:
            raise torch.OutOfMemoryError("NPU out of memory")
        result = func(*args, **(kwargs or {}))
        if func is aten.glu_backward.default and int(torch_npu.get_npu_format(args[1])) == 29:
            return result * 2
        if func is aten.leaky_relu_backward.default and args[0].numel() > SMALL:
            os.abort()
        if func is aten.mse_loss_backward.default and args[1].numel() > SMALL:
            time.sleep(3600)
        if func is aten.silu_backward.default:
            leaked.append(torch.empty(LEAKED_PER_CALL, dtype=torch.uint8, device=result.device))
        if func is aten.gelu_backward.default and random.random() < 1 / 3:
            return result + 1
        return result


Faults().__enter__()
