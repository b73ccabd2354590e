"""Imports torch, with backend autoload off unless this is a user's process on a host with CANN.

With torch_npu installed and no CANN, a plain `import torch` raises and ruins the process.
"""

from gradfuzz.model.imports import autoload_only_where_safe

with autoload_only_where_safe():
    import torch
    import torch.nn.functional as F
    from torch import Tensor

__all__ = ["F", "Tensor", "torch"]
