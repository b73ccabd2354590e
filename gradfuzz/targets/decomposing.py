"""A dispatch mode that runs PyTorch's decompositions in place of its kernels.

Standalone scripts embed this class, so it uses nothing but torch.
"""

from typing import Any

from gradfuzz.model.pytorch import torch


class Decomposing(torch.utils._python_dispatch.TorchDispatchMode):  # type: ignore[no-untyped-call]
    active = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.active and torch.is_inference_mode_enabled():
            # Composite ops, such as log_softmax, now arrive whole. Their kernels must come by too.
            with self:
                result = func.decompose(*args, **(kwargs or {}))
            if result is not NotImplemented:
                return result
        decomposition = torch._decomp.decomposition_table.get(func) if self.active else None
        if decomposition is not None and not self._stays_whole(func, args):
            result = decomposition(*args, **(kwargs or {}))
            if result is not NotImplemented:
                return result
        return func(*args, **(kwargs or {}))

    @staticmethod
    def _stays_whole(func: Any, args: Any) -> bool:
        # Views and allocations have no arithmetic, and theirs lose the link to the base tensor.
        if func.is_view or "empty" in func.name():
            return True
        # Autograd pairs these with a backward kernel that has no 16-bit version. PyTorch never
        # lets that pair meet, so the forward kernel gets to refuse.
        paired = ("aten::multi_margin_loss", "aten::multilabel_margin_loss_forward")
        return func.name() in paired and args[0].dtype.itemsize == 2
