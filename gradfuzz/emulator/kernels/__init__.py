"""The kernels, one module per family. Importing a module registers its kernels."""

from gradfuzz.emulator.kernels import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    channel_norms,
    class_losses,
    compound,
    convolution,
    ctc,
    elementwise,
    experts,
    gated,
    indexing,
    matmul,
    movement,
    norms,
    optimizers,
    pointwise_losses,
    pooling,
    predicted,
    random,
    recurrent,
    reductions,
    resampling,
    residual_norm,
    rotary,
    smooth,
    softmax,
    sorting,
    sync_batch_norm,
)
from gradfuzz.emulator.registry import ACLNN, ACLOP

__all__ = ["ACLNN", "ACLOP"]
