"""The built-in ops, one module per family. Importing a module declares its ops."""

from gradfuzz.model.op import declaring_built_ins

with declaring_built_ins():
    from gradfuzz.strategies.ops import ctc, glu, loss, norm, relu, smooth, softmax, unpool

__all__ = ["ctc", "glu", "loss", "norm", "relu", "smooth", "softmax", "unpool"]
