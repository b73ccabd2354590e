"""Matrix products, on the aclnn route. CANN's option for lower precision is ignored."""

import numpy as np

from gradfuzz.emulator.errors import InconsistentCall
from gradfuzz.emulator.kernels.common import Values, expand, wide
from gradfuzz.emulator.registry import aclnn

_PRODUCT = "tensor tensor out byte"
_BIASED_PRODUCT = "tensor tensor tensor scalar scalar out byte"


@aclnn("BatchMatMul", _PRODUCT)
@aclnn("Dot", "tensor tensor out")
@aclnn("Matmul", _PRODUCT)
@aclnn("Mm", _PRODUCT)
@aclnn("Mv", _PRODUCT)
def matmul(left: Values, right: Values, _precision: int = 0) -> Values:
    try:
        return np.matmul(wide(left), wide(right))
    except ValueError:
        raise InconsistentCall(f"cannot multiply shapes {left.shape} and {right.shape}") from None


@aclnn("Addmm", _BIASED_PRODUCT)
@aclnn("Baddbmm", _BIASED_PRODUCT)
@aclnn("InplaceAddmm", "inout tensor tensor scalar scalar byte")
def biased_matmul(
    bias: Values, left: Values, right: Values, beta: float, alpha: float, _precision: int
) -> Values:
    product = alpha * matmul(left, right)
    # As in PyTorch, a beta of 0 hides NaN in the bias.
    return product + beta * expand(wide(bias), product.shape) if beta else product
