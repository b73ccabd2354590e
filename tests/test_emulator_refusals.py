"""The emulator refuses what aclnn refuses, and takes the nearest call that aclnn takes."""

import pytest
from emulator_process import needs_emulator, observe

pytestmark = needs_emulator

_CALLS = """
import torch.nn.functional as F

torch.npu.set_compile_mode(jit_compile=False)

def ones(*shape, dtype=torch.float32):
    return npu(torch.ones(shape, dtype=dtype)).requires_grad_()

def unpool(size, dtype=torch.float32):
    x = ones(1, *[1] * (len(size) - 1), 2, dtype=dtype)
    indices = npu(torch.zeros(x.shape, dtype=torch.int64))
    if len(size) == 2:
        return torch.ops.aten.max_unpool2d(x, indices, size)
    return torch.ops.aten.max_unpool3d(x, indices, size, [1] * 3, [0] * 3)

def ctc(labels):
    return F.ctc_loss(ones(2, 1, 2), npu(torch.ones(labels, dtype=torch.int64)), [2], [1])

half = torch.float16
for name, call in {
    "unpool": lambda: unpool([1, 2]),
    "small 2d": lambda: unpool([1, 1]),
    "small 3d": lambda: unpool([1, 1, 1]),
    "bf16 unpool": lambda: unpool([1, 2], torch.bfloat16),
    "mse": lambda: F.mse_loss(ones(2), ones(2)),
    "mixed mse": lambda: F.mse_loss(ones(2), ones(2, dtype=half)),
    "bce": lambda: F.binary_cross_entropy(ones(2), ones(2).detach(), ones(2).detach()),
    "mixed bce": lambda: F.binary_cross_entropy(ones(2), ones(2), ones(2, dtype=half).detach()),
    "ctc": lambda: ctc(1),
    "spare label": lambda: ctc(2),
    "rms": lambda: torch_npu.npu_rms_norm(ones(2, 8), ones(8))[0],
    "short rms": lambda: torch_npu.npu_rms_norm(ones(2, 7), ones(7))[0],
    "swiglu": lambda: torch_npu.npu_swiglu(ones(2, 16), 0),
    "short swiglu": lambda: torch_npu.npu_swiglu(ones(2, 16), -1),
    "geglu": lambda: torch_npu.npu_geglu(ones(2, 2), -1, 1)[0],
    "erf geglu": lambda: torch_npu.npu_geglu(ones(2, 2), -1, 0)[0],
}.items():
    seen[name] = error_of(lambda: call().sum().backward())
"""
_EVERYWHERE = {
    "small 2d": "are of size 1 x 1, should greater than or equal to self of size 1 x 2",
    "small 3d": "are of size 1 x 1 x 1, should be greater than or equal to self of size 1 x 1 x 2",
    "bf16 unpool": "not implemented for DT_BFLOAT16",
    "mixed mse": "Expected both tensors to have same dtype",
    "mixed bce": "expected dtype is DT_FLOAT16 but found DT_FLOAT",
    "spare label": "Target's shape expect [1]",
}
_ON_THE_310P = {
    "short swiglu": "Non-64B aligned",
    "erf geglu": "only support 1(Tanh)",
    "short rms": "at least 32 bytes",
}


@pytest.mark.parametrize(
    ("chip", "reasons"), [("Ascend910B3", _EVERYWHERE), ("Ascend310P3", _EVERYWHERE | _ON_THE_310P)]
)
def test_refusals_come_in_canns_words(chip, reasons):
    errors = {name: error for name, error in observe(_CALLS, chip).items() if error}
    assert errors.keys() == reasons.keys(), errors
    for name, reason in reasons.items():
        assert all(text in errors[name] for text in ("161002", "EZ1001", reason)), errors[name]
