"""Kernels agree with CPU PyTorch, through first and second derivatives and forward mode."""

import pytest
from emulator_process import needs_emulator, observe

pytestmark = needs_emulator

_COMPARE = """
import copy
from functools import partial
import torch.nn.functional as F
from torch.autograd import forward_ad

torch.manual_seed(0)

def gap(wanted, given):
    pairs = zip(wanted, given, strict=True)
    return torch.stack([(a - b.cpu()).abs().max() for a, b in pairs]).max().item()

def first(function, x, **options):
    y = function(x.requires_grad_())
    return y, *torch.autograd.grad((y * y).sum(), x, **options)

def second(function, x):
    return torch.autograd.grad(first(function, x, create_graph=True)[1].square().sum(), x)

def tangent(function, x):
    with forward_ad.dual_level():
        return [forward_ad.unpack_dual(function(forward_ad.make_dual(x, x * x))).tangent]

def on(x, values):
    return values.to(x.device)

x, row, labels = torch.randn(3, 20) * 2, torch.randn(20), torch.tensor([0, 19, 7])
calls = {
    "gelu": partial(F.gelu, approximate="tanh"),
    "softplus": partial(F.softplus, beta=0.5, threshold=1),
    "softmax": partial(F.softmax, dim=1),
    "cross_entropy": lambda x: F.cross_entropy(x, on(x, labels)),
    "rms_norm": lambda x: F.rms_norm(x, (20,), on(x, row), 0.1),
    "layer_norm": lambda x: F.layer_norm(x, (20,), on(x, row), on(x, row), 1e-12),
    **{f.__name__: f for f in (F.silu, F.mish, F.logsigmoid, F.hardswish, F.hardsigmoid)},
}
for name, function in calls.items():
    for mode in (first, second, tangent):
        # PyTorch has no second derivative for hardsigmoid.
        if (name, mode) == ("hardsigmoid", second):
            continue
        wanted = mode(function, x.clone())
        scale = max(1, *(value.abs().max().item() for value in wanted))
        # On the aclop route, torch_npu's layer_norm is right only in its first derivative.
        for format in (None,) if name == "layer_norm" and mode != first else (None, 29):
            given = mode(function, npu(x, format))
            seen[f"{name} {mode.__name__} {format}"] = gap(wanted, given) / scale

def rms(x):
    return F.rms_norm(x, (20,), row, 0.1)

fused = first(lambda x: torch_npu.npu_rms_norm(x, npu(row), 0.1)[0], npu(x))
seen["npu_rms_norm"] = gap(first(rms, x.clone()), fused)
wanted = rms(x + 1), ((x + 1).square().mean(1, keepdim=True) + 0.1).rsqrt(), x + 1
given = torch_npu.npu_add_rms_norm(npu(x), npu(x * 0 + 1), npu(row), 0.1)
seen["npu_add_rms_norm"] = gap(wanted, given)
wanted = first(lambda x: x * torch.sigmoid(1.702 * x), x.clone())
seen["npu_fast_gelu"] = gap(wanted, first(torch_npu.npu_fast_gelu, npu(x)))

def trained(model, tokens):
    optimizer = torch.optim.Adam(model.parameters(), 0.01, foreach=False)
    for _ in range(2):
        optimizer.zero_grad()
        scores = model(tokens)
        scores = (scores @ scores.mT).softmax(-1) @ scores
        F.cross_entropy(scores.flatten(0, 1), tokens.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=False)
        optimizer.step()
    return [scores, *model.parameters()]

nn, tokens = torch.nn, torch.tensor([[0, 1, 4], [2, 2, 3]])
model = nn.Sequential(nn.Embedding(5, 8, 0), nn.LayerNorm(8), nn.SiLU(), nn.Linear(8, 5))
twin = copy.deepcopy(model).npu()
seen["model"] = gap(trained(model, tokens), trained(twin, npu(tokens)))
seen["mask"] = gap([x[x > 0], x[:, labels]], [npu(x)[npu(x) > 0], npu(x)[:, npu(labels)]])
seen = {"gaps": seen}

def draws():
    torch.manual_seed(1)
    shape = {"size": (4000,), "device": "npu"}
    return torch.randn(**shape), torch.rand(**shape), torch.randint(2, 5, **shape).float()

seen["moments"] = [[d.cpu().mean().item(), d.cpu().var().item()] for d in draws()]
seen["repeats"] = [torch.equal(a, b) for a, b in zip(draws(), draws())]
seen["differs"] = not torch.equal(*(torch.rand(9, device="npu") for _ in range(2)))

seen["invalid"] = [
    error_of(call)
    for call in (
        lambda: F.glu(npu(torch.ones(3))),
        lambda: npu(x).softmax(2),
        lambda: F.mse_loss(npu(x, 29), npu(torch.ones(3, 7))),
        lambda: torch_npu.npu_rms_norm(npu(x), npu(torch.ones(7))),
        lambda: F.nll_loss(npu(x), npu(labels + 1)),
    )
]
"""


@pytest.fixture(scope="module")
def seen():
    return observe(_COMPARE)


def test_results_agree_with_the_cpu(seen):
    assert seen["gaps"]
    assert {name: gap for name, gap in seen["gaps"].items() if not gap < 2e-5} == {}


def test_random_fills_follow_the_seed_and_their_distribution(seen):
    expected = [[0, 1], [1 / 2, 1 / 12], [3, 2 / 3]]
    assert seen["moments"] == [pytest.approx(pair, abs=0.06) for pair in expected]
    assert seen["repeats"] == [True] * 3
    assert seen["differs"]


def test_invalid_calls_raise_ordinary_errors(seen):
    for error in seen["invalid"]:
        assert error
        assert "internal error" not in error
