"""A model trains on the emulator as it does on the CPU."""

import pytest
from emulator_process import needs_emulator, observe

pytestmark = needs_emulator

_TRAIN = """
import copy
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

torch.npu.config.allow_internal_format = False

class Model(nn.Module):
    '''A little of a vision model, a recurrent one, a transformer and a mixture of experts.'''

    def __init__(self):
        super().__init__()
        self.patches = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(),
            nn.MaxPool2d(2), nn.GroupNorm(2, 8), nn.AdaptiveAvgPool2d(2), nn.Flatten(2),
        )
        self.words = nn.Embedding(11, 8, padding_idx=0)
        self.recurrent = nn.GRU(8, 4, num_layers=2, bidirectional=True, batch_first=True)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
        self.router = nn.Linear(8, 3)
        self.experts = nn.ModuleList(nn.Linear(8, 11) for _ in range(3))

    def forward(self, images, tokens):
        words = self.recurrent(self.words(tokens))[0]
        hidden = self.block(torch.cat([self.patches(images).mT, words], 1))[:, 4:].flatten(0, 1)
        shares, chosen = self.router(hidden).float().softmax(-1).topk(2)
        scores = torch.zeros(len(hidden), 11, device=hidden.device)
        for index, expert in enumerate(self.experts):
            rows, ranks = torch.where(chosen == index)
            scores = scores.index_add(0, rows, expert(hidden[rows]) * shares[rows, ranks, None])
        return F.cross_entropy(scores, tokens.flatten())

torch.manual_seed(0)
model, images, tokens = Model(), torch.randn(2, 3, 8, 8), torch.randint(11, (2, 5))

def losses(device, make_optimizer, autocast):
    trained = copy.deepcopy(model).to(device)
    optimizer = make_optimizer(trained.parameters())
    found = []
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = trained(images.to(device), tokens.to(device))
        loss.backward()
        nn.utils.clip_grad_norm_(trained.parameters(), 0.5, foreach=True)
        optimizer.step()
        found.append(loss.item())
    return found + trained.patches[1].running_var.tolist()

def sgd(weights):
    return torch.optim.SGD(weights, 0.1, momentum=0.9, weight_decay=0.01, foreach=True)

runs = {
    "sgd": (sgd, False),
    "adamw": (lambda weights: torch.optim.AdamW(weights, 0.01, eps=1e-4, foreach=True), False),
    "fused adamw": (lambda weights: torch.optim.AdamW(weights, 0.01, eps=1e-4, fused=True), False),
    "autocast": (sgd, True),
}
for name, run in runs.items():
    seen[name] = [losses(device, *run) for device in ("cpu", "npu")]

lstms = [nn.LSTM(8, 3, layers, bidirectional=layers > 1) for layers in (1, 2)]

def lstm_gradients(device):
    twins = [copy.deepcopy(lstm).to(device) for lstm in lstms]
    for twin in twins:
        output, (hidden, memory) = twin(images[0].to(device))
        (output.square().sum() + (hidden * memory).sum()).backward()
    return torch.cat([w.grad.cpu().flatten() for twin in twins for w in twin.parameters()]).tolist()

seen["lstm"] = [lstm_gradients("cpu"), lstm_gradients("npu")]

ones = npu(torch.ones(4001)).requires_grad_()
dropped = F.dropout(ones, 0.2)
dropped.sum().backward()
seen["dropout"] = [dropped.tolist(), ones.grad.tolist()]

rows = npu([[[[0.0, 0.0], [1.0, 1.0], [2.0, 2.0]]]])
seen["narrow"] = F.interpolate(rows, (2, 1), mode="bilinear", antialias=True).flatten().tolist()

class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        seen.setdefault("watched", []).append(str(function))
        return function(*args, **(kwargs or {}))

x = npu([1.0])
with Watching(), torch.device("npu"):
    x.sin()

from gradfuzz.targets.fallbacks import Fallbacks

fallbacks = Fallbacks()
fallbacks.after_case("copysign", "'aten::copysign.Tensor' will fall back to run on the CPU.")
signed = torch.copysign(x.half(), -2.5)
seen["fallback"] = [signed.tolist(), str(signed.dtype), fallbacks.after_case("copysign", "")]
"""


@pytest.fixture(scope="module")
def seen():
    return observe(_TRAIN)


@pytest.mark.parametrize(
    ("run", "tolerance"),
    [("sgd", 1e-5), ("adamw", 1e-5), ("fused adamw", 1e-5), ("autocast", 1e-2)],
)
def test_losses_and_running_statistics_match_the_cpu(seen, run, tolerance):
    on_cpu, emulated = seen[run]
    assert emulated == pytest.approx(on_cpu, rel=tolerance)
    assert emulated[2] < 0.98 * emulated[0]


def test_an_lstm_has_the_gradients_of_the_cpu_on_both_routes(seen):
    on_cpu, emulated = seen["lstm"]
    assert emulated == pytest.approx(on_cpu, abs=1e-5)


def test_dropout_passes_gradients_through_the_mask_that_it_drew(seen):
    output, gradient = seen["dropout"]
    assert gradient == output
    assert set(output) == {0, 1.25}
    assert output.count(0) / len(output) == pytest.approx(0.2, abs=0.03)


def test_a_dispatch_mode_does_not_see_the_steps_of_a_kernel(seen):
    assert seen["watched"] == ["aten.sin.default"]


def test_a_watched_fallback_still_takes_a_scalar(seen):
    assert seen["fallback"] == [[-1.0], "torch.float16", "aten::copysign.Tensor"]


def test_antialiasing_to_one_column_keeps_the_rows_apart(seen):
    assert seen["narrow"] == pytest.approx([0.375, 1.625])
