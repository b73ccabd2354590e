"""The NumPy kernels, one module per family. Importing a module registers its kernels."""

from gradfuzz.emulator.kernels import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    class_losses,
    ctc,
    gated,
    indexing,
    matmul,
    movement,
    norms,
    pointwise_losses,
    predicted,
    random,
    reductions,
    smooth,
    softmax,
)
from gradfuzz.emulator.registry import ACLNN, ACLOP

__all__ = ["ACLNN", "ACLOP"]
