"""Functions that the reference takes whole, before PyTorch breaks them into kernels.

PyTorch picks their kernels by device, shape and strides. The CPU's pick for the reference says
nothing of the target's, so it must not decide the bound.

A `TorchFunctionMode` would also see them inside another function. But it changes what some
functions compute: under one, `l1_loss` loses its weight.
"""

from functools import wraps
from typing import Any

from gradfuzz.model.op import Function
from gradfuzz.model.pytorch import F, Tensor, torch
from gradfuzz.oracle import noise
from gradfuzz.oracle.attention import attention

_WRITTEN_OUT: dict[int, Function] = {
    id(F.scaled_dot_product_attention): attention,
    id(Tensor.uniform_): noise.uniform_,
    id(Tensor.normal_): noise.normal_,
    id(torch.rand_like): noise.rand_like,
    id(torch.randn_like): noise.randn_like,
}


def written_out(reference: Function) -> Function:
    """What is tracked in place of `reference`, which for most is that function itself."""
    # An undeclared op's reference only passes the arguments on to its `function`.
    function = getattr(reference, "function", reference)
    if function is torch.lstm:
        return _cell_by_cell(reference)
    return _WRITTEN_OUT.get(id(function), reference)


def _cell_by_cell(lstm: Function) -> Function:
    """With oneDNN, a whole layer is one kernel, into which the bound cannot see."""

    @wraps(lstm)
    def without_onednn(*args: Any, **kwargs: Any) -> Any:
        onednn: Any = torch.backends.mkldnn
        was_enabled, onednn.enabled = onednn.enabled, False
        try:
            return lstm(*args, **kwargs)
        finally:
            onednn.enabled = was_enabled

    return without_onednn
