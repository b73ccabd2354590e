"""The built-in ops, in one or a few modules per family. Importing a module declares its ops."""

from gradfuzz.model.op import declaring_built_ins

with declaring_built_ins():
    from gradfuzz.strategies.ops import ctc, driving, glu, loss, norm, relu, smooth, softmax, unpool

    # isort: split
    from gradfuzz.strategies.ops import compound, fused_attention, fused_experts, fused_layers

    # isort: split
    from gradfuzz.strategies.ops import casting_norms, sync_batch_norm

__all__ = ["ctc", "driving", "glu", "loss", "norm", "relu", "smooth", "softmax", "unpool"]
__all__ += ["compound", "fused_attention", "fused_experts", "fused_layers"]
__all__ += ["casting_norms", "sync_batch_norm"]
