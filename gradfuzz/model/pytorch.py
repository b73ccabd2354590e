"""Imports torch with backend autoload off, and leaves the environment as it was.

With torch_npu installed and no CANN, a plain `import torch` raises and ruins the process.
"""

import os

_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
_before = os.environ.get(_AUTOLOAD)
os.environ[_AUTOLOAD] = "0"
try:
    import torch
    import torch.nn.functional as F
    from torch import Tensor
finally:
    if _before is None:
        del os.environ[_AUTOLOAD]
    else:
        os.environ[_AUTOLOAD] = _before

__all__ = ["F", "Tensor", "torch"]
