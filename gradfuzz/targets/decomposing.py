"""A dispatch mode that runs PyTorch's decompositions in place of its kernels.

Standalone scripts embed this class, so it uses nothing but torch.
"""

from typing import Any

from gradfuzz.pytorch import torch


class Decomposing(torch.utils._python_dispatch.TorchDispatchMode):  # type: ignore[no-untyped-call]
    active = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        decomposition = torch._decomp.decomposition_table.get(func) if self.active else None
        # Views and allocations have no arithmetic, and theirs lose the link to the base tensor.
        if decomposition is not None and not func.is_view and "empty" not in func.name():
            result = decomposition(*args, **(kwargs or {}))
            if result is not NotImplemented:
                return result
        return func(*args, **(kwargs or {}))
