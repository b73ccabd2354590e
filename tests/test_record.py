"""`gradfuzz record`: in this process, but for what needs a script of its own."""

import sys

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gradfuzz import UsageError
from gradfuzz.catalog import find_op
from gradfuzz.model.pytorch import F, torch
from gradfuzz.model.values import arrays_of
from gradfuzz.recording.folder import prepare_folder, write_recording
from gradfuzz.recording.interception import intercepting
from gradfuzz.recording.journal import recording_of
from gradfuzz.recording.observer import Observer
from gradfuzz.recording.reading import read_calls
from gradfuzz.recording.tensors import strides_like
from gradfuzz.store.corpus import case_paths
from gradfuzz.store.validation import load_case


def recorded(work):
    events = []
    observer = Observer(events.append)
    with intercepting(observer):
        result = work()
    observer.close()
    return recording_of(events), result


def values(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize(
    ("function", "op", "options"),
    [
        (lambda x: F.glu(x, 0), "glu", {"dim": 0}),
        (torch.relu, "relu", {"inplace": False}),
        (lambda x: x.clone().relu_(), "relu", {"inplace": True}),
        (lambda x: x.softmax(1, torch.half), "softmax", {"dim": 1, "dtype": "torch.float16"}),
        (torch.nn.LogSoftmax(-1), "log_softmax", {"dim": -1}),
        (torch.nn.GELU("tanh"), "gelu", {"approximate": "tanh"}),
        (torch.nn.LogSigmoid(), "logsigmoid", {}),
        (torch.nn.PReLU(), "prelu", {}),
        (torch.nn.RMSNorm(6), "rms_norm", {"normalized_shape": (6,)}),
        (torch.nn.Threshold(1, 2), "threshold", {"threshold": 1, "value": 2, "inplace": False}),
        (lambda x: torch.ops.aten.glu(x), "glu", {"dim": -1}),
        (lambda x: torch.ops.aten._softmax.default(x, 0, False), "softmax", {"dim": 0}),
    ],
)
def test_each_spelling_is_recorded_with_its_exact_values(function, op, options):
    x = values(4, 6).requires_grad_()
    recording, _ = recorded(lambda: (function(x) * 3).sum().backward())
    (case,) = [case for case in recording.cases if case.op == op]
    assert case.options == options
    assert case.inputs[0].values == tuple(x.flatten().tolist())
    assert case.inputs[0].requires_grad
    assert set(case.upstream.values) == {3}
    assert {"mul", "sum"} <= {case.op for case in recording.cases}


def test_a_large_tensor_keeps_its_range_its_mask_and_its_strides():
    scores = (values(64, 50) * 10).masked_fill(values(64, 50) > 1, -torch.inf).requires_grad_()
    _, case, *_ = recorded(lambda: scores.T.log_softmax(1).sum().backward())[0].cases
    array, finite = arrays_of(find_op(case.op), case)["input"], scores[scores.isfinite()]
    assert (array[array > -torch.inf].min(), array.max()) == (finite.min(), finite.max())
    assert (array == -torch.inf).mean() == pytest.approx(0.16, abs=0.03)
    assert [o.stride_kinds for o in case.operands] == [("permuted",), ("expanded",)]


@st.composite
def views(draw):
    view = torch.empty([2 * size for size in draw(st.lists(st.integers(1, 4), max_size=4))])
    cuts = st.sampled_from([slice(None), slice(1, None), slice(-1), slice(None, None, 2)])
    view = view[tuple(draw(cuts) for _ in view.shape)]
    view = view.permute(draw(st.permutations(range(view.ndim))))
    return view.expand(
        [draw(st.sampled_from([1, 3])) if size == 1 else size for size in view.shape]
    )


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@example(torch.empty(3, 8).chunk(2, 1)[0])
@given(views())
def test_the_strides_of_a_view_are_rebuilt_exactly(view):
    shape = tuple(view.shape)
    rebuilt = torch.empty(shape)
    if strides := strides_like(shape, view.stride(), view.storage_offset()):
        storage = torch.empty(strides.storage_shape(shape))
        rebuilt = storage.permute(strides.permutation)[strides.window].expand(shape)
    long = [axis for axis, size in enumerate(shape) if size > 1]
    assert [rebuilt.stride(axis) for axis in long] == [view.stride(axis) for axis in long]
    assert rebuilt.storage_offset() or not view.storage_offset()


def test_one_tensor_passed_twice_is_recorded_so():
    x = values(3)
    (case,) = recorded(lambda: F.mse_loss(x, x))[0].cases
    assert [operand.same_as for operand in case.inputs] == [None, "input"]


def test_values_that_grow_during_training_are_seen():
    (case,) = recorded(lambda: [F.relu(torch.tensor([n + 1.0])) for n in range(70)])[0].cases
    assert case.inputs[0].values == (64,)


def attention():
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    padding = torch.arange(5) >= torch.tensor([[5], [2]])
    with torch.no_grad():
        return torch.nn.TransformerEncoder(layer, 1).eval()(values(2, 5, 8), None, padding)


def randomness():
    torch.manual_seed(0)
    return F.rrelu(values(9), training=True) + F.dropout(F.relu(values(9)))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize(
    "work",
    [
        lambda: F.l1_loss(values(5), values(5) * 2, weight=values(5).abs()),
        attention,
        randomness,
        lambda: torch.vmap(torch.func.grad(F.silu))(values(4)),
        lambda: torch.relu(values(3, 3).to_sparse()).to_dense(),
    ],
)
def test_recording_changes_no_result(work):
    recording, (result, _) = recorded(lambda: (work(), F.glu(values(2))))
    assert torch.equal(result, work())
    assert recording.cases[-1].op == "glu"


def test_a_function_in_plain_python_is_seen_once_its_module_is_imported(tmp_path, monkeypatch):
    (tmp_path / "mx_driving.py").write_text("def npu_add_relu(x, y): return (x + y).clamp(0)")
    monkeypatch.syspath_prepend(tmp_path)
    recording, _ = recorded(lambda: __import__("mx_driving").npu_add_relu(values(3), values(3)))
    del sys.modules["mx_driving"]
    assert [case.op for case in recording.cases] == ["add_relu"]


def test_a_recording_is_a_folder_of_cases_and_replaces_only_its_own(tmp_path):
    prepare_folder(tmp_path)
    write_recording(recorded(lambda: F.relu(values(3)))[0], tmp_path, "first")
    (tmp_path / "notes.txt").write_text("mine")
    prepare_folder(tmp_path)
    x = values(50, 50).requires_grad_()
    second, _ = recorded(lambda: F.glu(F.elu(x)).backward(values(50, 25)))
    write_recording(second, tmp_path, "second")
    assert read_calls(tmp_path) == second
    assert [load_case(path).op for path in case_paths([tmp_path])] == ["elu", "glu"]
    assert read_calls(case_paths([tmp_path])[0]).cases == second.cases[:1]
    (tmp_path / "recording.index").unlink()
    with pytest.raises(UsageError, match="holds other files"):
        prepare_folder(tmp_path)


SCRIPT = """
    import os, sys
    import torch, torch_npu

    torch.npu.config.allow_internal_format = True
    x = torch_npu.npu_format_cast(torch.ones(2, 32).half().npu(), 29).requires_grad_()
    torch.relu(x).sum().backward()
    torch_npu.npu_swiglu(torch.ones(2, 4).npu())
    print(sys.argv[1:], __name__, flush=True)
    os.abort()
"""


def test_a_script_on_the_emulator_is_saved_even_if_it_crashes(here):
    here.write("train.py", SCRIPT)
    done = here.gradfuzz("record --target emulator train.py --out 3")
    assert done.status == 134
    assert "['--out', '3'] __main__" in done.output
    cases = {case.op: case for case in read_calls(here.folder / "recording").cases}
    assert (cases["relu"].inputs[0].format, "npu_swiglu" in cases) == (29, True)
