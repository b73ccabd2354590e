"""The rehearsal: CANN's steps give the values worked out by hand, and compilations wait once."""

import math
from pathlib import Path

import pytest
from emulator_process import needs_emulator, observe

pytestmark = needs_emulator

_REHEARSAL = Path(__file__).parents[1] / "benchmarks" / "rehearsal.py"


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    return observe(f"""
        import os, runpy, time
        import torch.nn.functional as F

        waits = []
        time.sleep = waits.append
        cache = {str(tmp_path_factory.mktemp("compiled"))!r}
        os.environ.update(REHEARSAL_SHAPE="3", ACL_OP_COMPILER_CACHE_DIR=cache)
        rehearsal = runpy.run_path({str(_REHEARSAL)!r})

        def waits_of(call):
            waits.clear()
            call()
            return list(waits)

        seen["start"] = list(waits)
        small, large = npu(torch.ones(2, 3), 29), npu(torch.ones(2, 4), 29)
        seen["waits"] = [waits_of(x.relu) for x in (small, small, large, npu([1.0]))]
        first, second = (rehearsal["Compiler"](0.2, 0) for _ in range(2))
        seen["shared"] = [waits_of(lambda: each.compile("X", [])) for each in (first, second)]

        def gradient(function, x):
            function(x.requires_grad_()).sum().backward()
            return x.grad.tolist()

        one = npu([1.0])
        seen["glu"] = F.glu(npu([1000.0, -20.0], dtype=torch.float16)).item()
        seen["glu backward"] = gradient(F.glu, npu([1.0, 4.0], dtype=torch.bfloat16))[1]
        seen["selu"] = F.selu(npu([-1e-20])).item()
        seen["soft margin"] = F.soft_margin_loss(npu([60.0]), one).item()
        seen["soft margin backward"] = gradient(lambda x: F.soft_margin_loss(x, one), npu([-100.0]))
        seen["bce"] = F.binary_cross_entropy(npu([1e-9]), npu([0.0])).item()
        logits = npu([[2.0**23 - 1, 2.0**23 - 1]])
        seen["cross entropy"] = torch_npu.npu_cross_entropy_loss(logits, npu([0]))[0].item()

        weight, nothing = npu([0.5]), npu(torch.ones(0))
        # The allocator hands this block out again, for the weight's gradient.
        torch.full_like(weight, 7)
        seen["prelu"] = torch.ops.aten._prelu_kernel_backward(nothing, nothing, weight)[1].item()
        """)


def test_waits_come_once_for_each_kernel_and_shape(seen):
    assert seen["start"] == [15]
    assert seen["waits"] == [[0.2, 3], [], [3], []]
    assert seen["shared"] == [[0.2], []]


def test_steps_round_as_cann_does(seen):
    assert seen["glu"] == seen["selu"] == seen["soft margin"] == seen["bce"] == 0
    assert seen["glu backward"] == pytest.approx(0.019165, abs=1e-6)
    assert math.isnan(seen["soft margin backward"][0])
    assert seen["cross entropy"] == 0.5


def test_an_empty_prelu_leaves_the_weights_gradient_unwritten(seen):
    assert seen["prelu"] == 7
