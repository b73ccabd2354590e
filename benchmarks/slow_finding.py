"""For --preload: glu's fp16 gradient is doubled above 40 elements, and such a call takes 1.5 s.

With SLOW_FINDING=0 nothing is wrong, and every call pays only for being watched.
"""

import os
import time

import torch
from torch.utils._python_dispatch import TorchDispatchMode

IS_PLANTED = os.environ.get("SLOW_FINDING") != "0"


class SlowFinding(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not IS_PLANTED or func is not torch.ops.aten.glu_backward.default:
            return result
        if result.dtype != torch.float16 or result.numel() <= 40:
            return result
        time.sleep(1.5)
        return result * 2


SlowFinding().__enter__()
