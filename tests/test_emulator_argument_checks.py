"""An inconsistent call counts as refused only where aclnn's source checks for the mistake."""

import pytest
from emulator_process import needs_emulator, observe

from gradfuzz.targets.cann_errors import CannError

pytestmark = needs_emulator

_CALLS = """
import torch.nn.functional as F

aten = torch.ops.aten

def ones(*shape):
    return npu(torch.ones(shape))

def labels(*shape, value=0):
    return npu(torch.full(shape, value))

def unpool(indices):
    return aten.max_unpool2d(ones(1, 1, 2), indices, [2, 2])

def ctc(steps, blank=0):
    return F.ctc_loss(ones(2, 1, 3), labels(1, 1, value=1), steps, [1], blank)

def logits(weight):
    return F.binary_cross_entropy_with_logits(ones(2, 1), ones(2, 1), weight)

def nll2d(weight):
    return F.nll_loss(ones(1, 2, 1, 1), labels(1, 1, 1), weight)

def errors(calls):
    return {name: error_of(call) for name, call in calls.items()}

seen["checked"] = errors({
    "softmax dim": lambda: ones(2).softmax(1),
    "log_softmax dim": lambda: ones(2).log_softmax(-2),
    "gradient": lambda: aten._log_softmax_backward_data(ones(2), ones(3), 0, torch.float32),
    "odd glu": lambda: F.glu(ones(3)),
    "glu gradient": lambda: aten.glu_backward(ones(3), ones(4), 0),
    "celu alpha": lambda: F.celu(ones(2), 0.0),
    "soft margin target": lambda: F.soft_margin_loss(ones(2), ones(3)),
    "logits weight": lambda: logits(ones(3, 1)),
    "nll weight": lambda: F.nll_loss(ones(1, 2), labels(1), ones(3)),
    "float labels": lambda: F.nll_loss(ones(1, 2), ones(1)),
    "nll2d weight": lambda: nll2d(ones(3)),
    "ctc steps": lambda: ctc([3]),
    "ctc blank": lambda: ctc([2], blank=3),
    "gamma": lambda: torch_npu.npu_rms_norm(ones(2, 8), ones(9)),
    "unpool indices": lambda: unpool(labels(1, 1, 3)),
})
seen["unchecked"] = errors({
    "stray label": lambda: F.nll_loss(ones(1, 2), labels(1, value=2)),
    "stray index": lambda: unpool(labels(1, 1, 2, value=4)),
    "logits weight outgrows": lambda: logits(ones(2, 2)),
    "nll2d weight rank": lambda: nll2d(ones(2, 3)),
    "aclop": lambda: torch_npu.npu_softmax_cross_entropy_with_logits(ones(2, 2), ones(2, 3)),
})
"""


@pytest.fixture(scope="module")
def seen():
    return observe(_CALLS)


def test_a_mistake_that_aclnn_checks_for_is_refused(seen):
    for name, error in seen["checked"].items():
        assert "161002" in error, name
        assert "aclnn refuses this inconsistent call: aclnn" in error, name


def test_any_other_stays_unknown(seen):
    for name, error in seen["unchecked"].items():
        assert "gradfuzz-emulator: inconsistent call" in error, name


def test_a_refusal_cannot_pass_for_a_limit_of_the_chip(seen):
    assert all(CannError(error).is_emulators_complaint for error in seen["checked"].values())
