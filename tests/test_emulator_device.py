"""The real torch_npu wheel on the emulator. One subprocess per chip gathers the observations."""

import itertools
import math

import numpy as np
import pytest
from emulator_process import needs_emulator, observe

pytestmark = needs_emulator

TILED_SHAPE = (17, 18, 2, 19)

DEFAULT_CHIP_PROGRAM = f"""
import ctypes, dataclasses, math, os
import torch.nn.functional as F
from gradfuzz.emulator import kernels

def gradient(function, x):
    x = x.detach().requires_grad_()
    y = function(x)
    return torch.autograd.grad(y, x, npu(torch.ones(y.shape)))[0].cpu().tolist()

if (child := os.fork()) == 0:
    # As a worker does. Else the autograd threads race to rebuild torch's pool, and may abort.
    torch.set_num_threads(1)
    os._exit(0 if gradient(F.relu, npu([-1.0, 2.0], 3)) == [0, 1] else 1)
seen["forked"] = os.waitpid(child, 0)[1]
seen["identity"] = [torch.npu.get_device_name(1), torch.npu.device_count()]

numbered = torch.arange(1.0, math.prod({TILED_SHAPE}) + 1).reshape({TILED_SHAPE})
for storage_format in (3, 4, 29):
    tiled = npu(numbered, storage_format)
    size = torch_npu.get_storage_size(tiled)
    seen[f"raw {{storage_format}}"] = (ctypes.c_float * size).from_address(tiled.data_ptr())[:]
    seen[f"views {{storage_format}}"] = [
        torch.equal(view(tiled).cpu(), view(numbered))
        for view in (
            lambda x: x,
            lambda x: x.permute(3, 1, 0, 2),
            lambda x: x[:, 1:],
            lambda x: x[..., ::2],
            lambda x: x[:, :, 1],
            lambda x: x[:1].expand(3, -1, -1, -1),
        )
    ]

launched = []
def record(table, name):
    kernel = table[name]
    def function(*args, **kwargs):
        launched.append(name)
        return kernel.function(*args, **kwargs)
    table[name] = dataclasses.replace(kernel, function=function)
for name in ("aclnnRelu", "aclnnThresholdBackward"):
    record(kernels.ACLNN, name)
for name in ("Relu", "ReluGrad"):
    record(kernels.ACLOP, name)
for route, storage_format in (("aclnn", None), ("aclop", 3)):
    seen[route] = [gradient(F.relu, npu([-1.0, 2.0], storage_format)), launched[:]]
    launched.clear()

seen["printed"] = str(npu([1.5, -2.0]))
seen["overflow"] = (npu([6e4], dtype=torch.float16) * 2).item()
seen["bfloat16"] = F.relu(npu([-1.0, 2.0], dtype=torch.bfloat16)).cpu().tolist()
seen["missing aclnn"] = error_of(lambda: torch.complex(npu([1.0]), npu([1.0])))
seen["missing aclop"] = error_of(lambda: torch_npu.npu_sign_bits_pack(npu([1.0] * 8), 1))
seen["stray index"] = error_of(lambda: npu([1.0]).gather(0, npu([5])))
kernels.ACLNN["aclnnNeg"] = dataclasses.replace(kernels.ACLNN["aclnnNeg"], function=lambda x: 1 / 0)
seen["kernel bug"] = error_of(lambda: -npu([1.0]))

torch.npu.set_compile_mode(jit_compile=True)
launched.clear()
seen["jit"] = [F.relu(npu([-1.0, 2.0])).cpu().tolist(), launched[:]]
"""

OLDER_CHIP_PROGRAM = """
import torch.nn.functional as F

seen["name"] = torch.npu.get_device_name(0)
seen["jit"] = not torch.npu.is_jit_compile_false()
seen["overflow"] = (npu([6e4, -6e4], dtype=torch.float16) * 2).cpu().tolist()
seen["narrowed"] = npu([1e6, -1e6]).half().tolist()
seen["undefined"] = (npu([0.0]) / npu([0.0])).item()
logits = npu([[0.0, 0.0]]).requires_grad_()
F.cross_entropy(logits, npu([0]), label_smoothing=0.5).backward()
seen["gradient"] = logits.grad.cpu().tolist()
seen["aclop"] = error_of(lambda: F.relu(npu([1.0], dtype=torch.bfloat16)))
torch.npu.set_compile_mode(jit_compile=False)
seen["aclnn"] = error_of(lambda: F.relu(npu([1.0], dtype=torch.bfloat16)))
"""


@pytest.fixture(scope="module")
def seen():
    return observe(DEFAULT_CHIP_PROGRAM)


def test_poses_as_the_requested_devices(seen):
    assert seen["identity"] == ["Ascend910B3", 2]


def test_works_in_a_process_forked_after_the_import(seen):
    assert seen["forked"] == 0


@pytest.mark.parametrize(
    ("storage_format", "storage_shape", "position"),
    [
        (3, (17, 2, 2, 19, 16), lambda n, c, h, w: (n, c // 16, h, w, c % 16)),
        (
            4,
            (76, 2, 16, 16),
            lambda n, c, h, w: ((c // 16 * 2 + h) * 19 + w, n // 16, n % 16, c % 16),
        ),
        (29, (17, 18, 2, 1, 16, 16), lambda n, c, i, j: (n, c, j // 16, i // 16, i % 16, j % 16)),
    ],
)
def test_device_memory_follows_the_index_map(seen, storage_format, storage_shape, position):
    expected = np.zeros(storage_shape)
    for number, index in enumerate(itertools.product(*map(range, TILED_SHAPE)), start=1):
        expected[position(*index)] = number
    assert np.array_equal(seen[f"raw {storage_format}"], expected.ravel())


@pytest.mark.parametrize("storage_format", [3, 4, 29])
def test_views_of_tiled_tensors_read_back(seen, storage_format):
    assert seen[f"views {storage_format}"] == [True] * 6


def test_base_formats_take_the_aclnn_route(seen):
    assert seen["aclnn"] == [[0, 1], ["aclnnRelu", "aclnnThresholdBackward"]]


def test_private_formats_take_the_aclop_route(seen):
    assert seen["aclop"] == [[0, 1], ["Relu", "ReluGrad"]]


def test_jit_takes_the_aclop_route(seen):
    assert seen["jit"] == [[0, 2], ["Relu"]]


def test_device_tensors_print(seen):
    assert seen["printed"] == "tensor([ 1.5000, -2.0000], device='npu:0')"


def test_the_default_chip_has_infinity_and_bfloat16(seen):
    assert seen["overflow"] == math.inf
    assert seen["bfloat16"] == [0, 2]


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ("missing aclnn", "not emulated: aclnnComplex"),
        ("missing aclop", "not emulated: SignBitsPack"),
        ("stray index", "inconsistent call: aclnnGather: index 5 is out of range"),
        ("kernel bug", "internal error: aclnnNeg: ZeroDivisionError"),
    ],
)
def test_failures_reach_python_tagged(seen, observation, message):
    assert f"gradfuzz-emulator: {message}" in seen[observation]


@pytest.mark.parametrize("chip", ["Ascend910A", "Ascend310P3"])
def test_older_chips_saturate_and_refuse_bfloat16(chip):
    seen = observe(OLDER_CHIP_PROGRAM, chip)
    assert (seen["name"], seen["jit"]) == (chip, True)
    assert (seen["overflow"], seen["undefined"]) == ([65504, -65504], 0)
    assert seen["narrowed"] == [65504, -65504]
    assert seen["gradient"] == [pytest.approx([-0.25, 0.25])]
    assert "EZ3002" in seen["aclop"]
    for text in ("161002", "EZ1001", "not implemented for DT_BFLOAT16"):
        assert text in seen["aclnn"]
