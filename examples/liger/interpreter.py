"""For --preload: runs Liger's kernels on the CPU, under Triton's interpreter."""

import importlib
import os

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

# Too late to set it here: torch may have imported Triton already.
if os.environ.get("TRITON_INTERPRET") != "1":
    raise RuntimeError("export TRITON_INTERPRET=1 first")

convert_others = interpreter._implicit_cvt


def convert(argument: object) -> object:
    """A compiled kernel gets a float argument as an fp32 scalar. The interpreter leaves it a Python
    float, and the SwiGLU kernel's `gate_multiplier.to(...)` then raises."""
    if not isinstance(argument, float):
        return convert_others(argument)
    handle = interpreter.TensorHandle(np.array([argument], np.float32), tl.float32)
    return tl.tensor(handle, tl.float32)


interpreter._implicit_cvt = convert

# This takes seconds, which would otherwise count against the first case's timeout.
importlib.import_module("liger_kernel.transformers.functional")
