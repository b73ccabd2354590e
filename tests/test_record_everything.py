"""`record` sees every call that takes and returns a float tensor, and changes none of them."""

import copy
import json
import threading
from collections import Counter

import pytest
from test_dumps import X, entry, tensor, text_of
from test_record import recorded, values
from torch.utils.checkpoint import checkpoint

from gradfuzz.model.pytorch import F, torch
from gradfuzz.recording import observer
from gradfuzz.recording.folder import write_recording
from gradfuzz.recording.reading import read_calls

nn = torch.nn


def counts(recording):
    by_op = Counter()
    for call in recording.distinct:
        by_op[call.op] += call.calls
    return by_op


def modules_of(recording, op):
    return sum((Counter(call.modules) for call in recording.distinct if call.op == op), Counter())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return nn.Tanh()(x)


def test_equal_calls_are_one_case_that_knows_its_modules_and_its_count(tmp_path):
    model, x = Block(), values(3, 4).requires_grad_()
    recording, _ = recorded(lambda: [model(x) for _ in range(1500)])
    assert [(call.op, call.modules) for call in recording.distinct] == [
        ("linear", {"layers.0": 1500, "layers.1": 1500}),
        ("add", {"Block": 3000}),
        ("tanh", {"Block.Tanh": 1500}),
    ]
    write_recording(recording, tmp_path, "")
    assert read_calls(tmp_path) == recording


def test_a_call_counts_only_if_it_takes_and_returns_a_float_tensor():
    x, labels = values(3), torch.arange(3)
    work = [x.argmax, x.size, x.isnan, labels.neg, labels.float, x.__repr__, x.double, x.neg]
    recording, _ = recorded(lambda: [call() for call in work] + [x.double().exp()])
    assert (counts(recording), recording.calls) == ({"neg": 1}, 4)


def test_a_python_function_of_one_call_keeps_its_name_and_one_of_several_is_opened():
    x, labels = values(1, 4, 4).requires_grad_(), torch.arange(3)
    table = values(3, 2)

    def work():
        for _ in range(2):
            F.embedding(labels, table)
            F.max_pool2d(x, 2)
            F.normalize(x)

    whole = {"embedding": 2, "max_pool2d": 2}
    assert counts(recorded(work)[0]) == {
        **whole,
        "norm": 2,
        "clamp_min": 2,
        "expand_as": 2,
        "div": 2,
    }


@pytest.mark.parametrize("is_training", [True, False])
def test_the_calls_inside_attention_are_seen_and_its_result_is_the_same(is_training):
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True))
    model.train(is_training)
    x = values(2, 5, 8)
    with torch.set_grad_enabled(is_training):
        recording, result = recorded(lambda: model(x))
        assert torch.equal(result, model(x))
    assert not recording.left_out
    assert modules_of(recording, "scaled_dot_product_attention") == {"Sequential.0.self_attn": 1}
    assert counts(recording)["linear"] == 4


def test_a_layer_with_the_scripts_own_code_runs_once_and_keeps_its_fast_path():
    class Counting(nn.TransformerEncoderLayer):
        def forward(self, x):
            runs.append(1)
            return super().forward(x)

    runs, layer, x = [], Counting(8, 2, 16, batch_first=True).eval(), values(2, 5, 8)
    with torch.no_grad():
        recording, result = recorded(lambda: layer(x))
        assert (len(runs), recording.calls) == (1, 1)
        assert torch.equal(result, layer(x))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.pow(3)

    @staticmethod
    def backward(context, grad):
        return 3 * context.saved_tensors[0].square() * grad


@pytest.mark.parametrize("is_reentrant", [True, False])
def test_custom_functions_and_checkpoints_are_seen_in_the_backward_pass(is_reentrant):
    def work():
        x = leaf.detach().requires_grad_()
        y = checkpoint(lambda x: Cube.apply(x.sin()).exp(), x, use_reentrant=is_reentrant)
        y.backward(upstream)
        return x.grad

    leaf, upstream = values(3), values(3)
    recording, grad = recorded(work)
    assert torch.equal(grad, work())
    assert (counts(recording)["sin"], counts(recording)["pow"]) == (2, 2)
    assert modules_of(recording, "square") == {"CubeBackward": 1}


def test_a_model_on_another_thread_is_seen():
    model, x = Block(), values(3, 4)
    thread = threading.Thread(target=model, args=[x])
    recording, _ = recorded(lambda: (thread.start(), thread.join()))
    assert counts(recording) == {"linear": 2, "add": 2, "tanh": 1}


@pytest.mark.parametrize(("foreach", "op"), [(False, "add_"), (True, "_foreach_add_")])
def test_an_optimizers_step_is_seen_and_takes_the_same_step(foreach, op):
    def step(model):
        for parameter in model.parameters():
            parameter.grad = parameter.detach() + 1
        torch.optim.SGD(model.parameters(), lr=0.1, foreach=foreach).step()

    model = Block()
    twin = copy.deepcopy(model)
    recording, _ = recorded(lambda: step(model))
    step(twin)
    assert all(map(torch.equal, model.parameters(), twin.parameters()))
    assert modules_of(recording, op) == {"SGD.step": 1 if foreach else 4}
    assert not any(o.requires_grad for c in recording.cases if c.op == op for o in c.inputs)


@pytest.mark.parametrize(
    ("function", "dtypes"),
    [
        (F.linear, ["bfloat16", "bfloat16"]),
        (torch.Tensor.__matmul__, ["bfloat16", "bfloat16"]),
        (F.mse_loss, ["float32", "float32"]),
        (torch.add, ["bfloat16", "float32"]),
        (torch.Tensor.type_as, ["bfloat16", "float32"]),
    ],
)
def test_under_autocast_a_case_has_the_dtypes_that_the_kernel_got(function, dtypes):
    a, b = values(300, 300).bfloat16(), values(300, 300)
    with torch.autocast("cpu", torch.bfloat16):
        (case,) = recorded(lambda: function(a, b))[0].cases
    assert [operand.dtype for operand in case.inputs] == dtypes


@pytest.mark.parametrize("index", [[0, 2], (0, 2), (..., None, slice(torch.tensor(1), 3))])
def test_an_index_keeps_its_meaning(index):
    x = values(3, 4)
    (case,) = recorded(lambda: x[index])[0].cases
    assert case.upstream.shape == x[index].shape


def test_a_long_script_is_read_seldom_and_gives_few_cases(monkeypatch):
    reads, read = [], observer.seen_call
    monkeypatch.setattr(observer, "seen_call", lambda *call: reads.append(1) or read(*call))
    data = values(3000, 2)
    recording, _ = recorded(lambda: [data[step : step + 2] * (0.999**step) for step in range(2000)])
    assert counts(recording) == {"__getitem__": 2000, "mul": 2000}
    assert len(recording.distinct) < 25
    assert len(reads) < 70


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_code_that_cannot_be_seen_is_counted_as_left_out():
    model, x = torch.jit.trace(nn.ReLU(), values(3)), values(3)
    (left_out,) = recorded(lambda: model(x))[0].left_out
    assert (left_out.op, left_out.calls) == ("TorchScript", 1)


def test_a_dump_has_counts_and_modules_too(tmp_path):
    rows = {"type": "slice", "value": [1, 3, None]}
    dots = {"type": "ellipsis", "value": "..."}
    entries = {
        "Tensor.__add__.0.forward": entry(X, X, X),
        "Tensor.__add__.1.forward": entry(X, X, X),
        "Tensor.__getitem__.0.forward": entry(tensor([2, 6]), X, [rows, dots]),
        "Tensor.__setitem__.0.forward": entry(None, X, rows, 0.5),
        "Torch.argmax.0.forward": entry(tensor([], 0, 3, "int64"), X),
    }
    parents = {
        "Tensor.__add__.0.forward": "Module.layers.0.mlp.Mlp.forward.0",
        "Tensor.__add__.1.forward": ["Module.layers.1.mlp.Mlp.forward.0", 0],
        "Tensor.__getitem__.0.forward": None,
    }
    (tmp_path / "dump.json").write_text(text_of(entries))
    (tmp_path / "construct.json").write_text(json.dumps(parents))
    recording = read_calls(tmp_path)
    assert (counts(recording), recording.calls) == (
        {"add": 2, "__getitem__": 1, "__setitem__": 1},
        4,
    )
    assert modules_of(recording, "add") == {"layers.0.mlp": 1, "layers.1.mlp": 1}
