"""The faults in undeclared ops are real: each changes a result, and only while it is planted."""

import pytest

from benchmarks.faults import KERNEL_FAULTS
from gradfuzz.model.pytorch import torch

pytestmark = pytest.mark.skipif(
    not hasattr(torch.library, "get_kernel"), reason="planting needs torch.library.get_kernel"
)


@pytest.mark.parametrize("name", KERNEL_FAULTS)
def test_fault_changes_its_witness(name):
    fault = KERNEL_FAULTS[name]
    right = fault.witness()
    library = fault.library()
    try:
        wrong = fault.witness()
    finally:
        del library
    assert (wrong.shape, wrong.dtype) == (right.shape, right.dtype)
    assert not torch.allclose(wrong, right, rtol=0.01, atol=0)
    assert torch.equal(fault.witness(), right)
