"""For --preload with --target emulator: a card's waiting times, and CANN's order of steps.

| Variable         | Default | Meaning                                                        |
|------------------|---------|----------------------------------------------------------------|
| REHEARSAL_START  | 15      | Seconds to start a worker                                      |
| REHEARSAL_KERNEL | 0.2     | Seconds to compile an aclop kernel for new dtypes or formats   |
| REHEARSAL_SHAPE  | 0       | Seconds to compile it for new shapes too; the worst case is 3  |
| REHEARSAL_STEPS  | 1       | 1 for CANN's steps, 0 for the emulator's own formulas          |

The times are assumptions. The steps were read in CANN's open sources, and serve both routes here.
Some are the Ascend950's. Each step is correctly rounded, in fp32 unless it is `stored`.
"""

import hashlib
import math
import os
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

if "gradfuzz.emulator.launcher" not in sys.modules:
    raise RuntimeError("the rehearsal needs --target emulator")

from gradfuzz.emulator import dtypes, launcher
from gradfuzz.emulator.kernels import (
    ACLNN,
    ACLOP,
    activations,
    class_losses,
    gated,
    pointwise_losses,
)
from gradfuzz.emulator.kernels.common import divisor, expect_shape, reduce_loss, sigmoid, wide
from gradfuzz.emulator.operands import Operand


def seconds(variable, default):
    text = os.environ.get(variable, default)
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError(f"{variable} must be a number of seconds, not {text!r}")
    return value


class Compiler:
    """Waits the first time it sees a kernel. Workers share what CANN's cache folder holds."""

    def __init__(self, kernel_seconds, shape_seconds):
        self.kernel_seconds, self.shape_seconds = kernel_seconds, shape_seconds
        self.compiled = set()

    def compile(self, name, operands):
        kernel = (name, *((operand.dtype_code, operand.format) for operand in operands))
        self.wait_once(kernel, self.kernel_seconds)
        self.wait_once((kernel, *(operand.shape for operand in operands)), self.shape_seconds)

    def wait_once(self, key, duration):
        if not duration or key in self.compiled:
            return
        self.compiled.add(key)
        folder = os.environ.get("ACL_OP_COMPILER_CACHE_DIR")
        if not folder:
            time.sleep(duration)
            return
        entry = Path(folder, "rehearsal", hashlib.sha256(repr(key).encode()).hexdigest())
        if not entry.exists():
            time.sleep(duration)
            entry.parent.mkdir(parents=True, exist_ok=True)
            entry.touch()


def add_compilation(compiler):
    launch = launcher.Launcher.launch_aclop

    def compile_and_launch(self, name, inputs, outputs, attributes):
        compiler.compile(name, [x for x in (*inputs, *outputs) if isinstance(x, Operand)])
        launch(self, name, inputs, outputs, attributes)

    launcher.Launcher.launch_aclop = compile_and_launch


# CANN's steps. Each takes the emulator kernel's arguments, then the dtype of its result.
# Values are held in float64, so a step is exact enough until it is rounded.


def single(values):
    """One step, rounded to float32."""
    return wide(np.asarray(values).astype(np.float32))


def stored(dtype, values):
    """One step, rounded to `dtype`."""
    return wide(dtypes.decode(dtypes.encode(np.atleast_1d(values), dtype), dtype))


def glu(x, dim, dtype):
    value, gate = gated.halves(x, dim)
    return value * stored(dtype, sigmoid(gate))


def glu_backward(grad, x, dim, dtype):
    step = single if dtype is dtypes.FLOAT16 else partial(stored, dtype)
    value, gate = gated.halves(x, dim)
    expect_shape(grad, value.shape, "gradient")
    opened = step(sigmoid(gate))
    value_grad = step(grad * opened)
    closed_value = step(value - step(value * opened))
    return np.concatenate([value_grad, step(closed_value * value_grad)], dim)


def elu(x, alpha, scale, input_scale, dtype):
    x = wide(x)
    below = single(single(np.exp(single(x * single(input_scale)))) - 1)
    return single(np.where(x > 0, x, single(below * single(alpha))) * single(scale))


def selu(x, dtype):
    return elu(x, activations.SELU_ALPHA, activations.SELU_SCALE, 1, dtype)


def soft_margin(x, target, reduction, dtype):
    x, target = pointwise_losses.pair(x, target)
    margin = single(x * target)
    tail = single(np.log(single(1 + single(np.exp(-np.abs(margin))))))
    return reduce_loss(single(np.maximum(-margin, 0) + tail), reduction)


def soft_margin_backward(grad, x, target, reduction, dtype):
    x, target = pointwise_losses.pair(x, target)
    odds = single(np.exp(-single(x * target)))
    slopes = single(-target * single(odds / single(1 + odds)))
    return single(slopes * single(wide(grad) / divisor(x.shape, reduction)))


def soft_margin_backward_aclop(x, target, grad, reduction, dtype):
    return soft_margin_backward(grad, x, target, reduction, dtype)


def bce(x, target, weight, reduction, dtype):
    x, target = pointwise_losses.pair(x, target)

    def term(probability, share):
        log = np.maximum(single(np.log(probability)), pointwise_losses.SMALLEST_LOG)
        return single(share * log)

    losses = -single(term(x, target) + term(single(1 - x), single(1 - target)))
    return reduce_loss(single(pointwise_losses.weighted(losses, weight)), reduction)


def log_probabilities(x, axis):
    x = wide(x)
    peak = x.max(axis, keepdims=True, initial=-np.inf)
    total = single(single(np.exp(single(x - peak))).sum(axis, keepdims=True))
    return single(x - single(peak + single(np.log(total))))


def cross_entropy(*arguments, dtype):
    return class_losses.cross_entropy(*arguments, normalize=log_probabilities)


STEPS = {
    glu: ("aclnnGlu", "GLU"),
    glu_backward: ("aclnnGluBackward", "GLUGrad"),
    elu: ("aclnnElu", "aclnnInplaceElu", "Elu"),
    selu: ("Selu",),
    soft_margin: ("aclnnSoftMarginLoss", "SoftMarginLoss"),
    soft_margin_backward: ("aclnnSoftMarginLossBackward",),
    soft_margin_backward_aclop: ("SoftMarginLossGrad",),
    bce: ("aclnnBinaryCrossEntropy", "BinaryCrossEntropy"),
    cross_entropy: ("aclnnCrossEntropyLoss",),
}


def add_steps():
    for steps, names in STEPS.items():
        for name in names:
            table = ACLNN if name in ACLNN else ACLOP
            table[name] = replace(table[name], function=steps, takes_dtype=True)


def rehearse():
    steps = os.environ.get("REHEARSAL_STEPS", "1")
    if steps not in ("0", "1"):
        raise ValueError(f"REHEARSAL_STEPS must be 0 or 1, not {steps!r}")
    if steps == "1":
        add_steps()
    add_compilation(Compiler(seconds("REHEARSAL_KERNEL", "0.2"), seconds("REHEARSAL_SHAPE", "0")))
    time.sleep(seconds("REHEARSAL_START", "15"))


rehearse()
