"""Reading msprobe's dump.json."""

import json
import tracemalloc
from math import inf, nan

import numpy as np
import pytest

from gradfuzz import UsageError
from gradfuzz.catalog import find_op
from gradfuzz.model import values as values_module
from gradfuzz.model.values import arrays_of
from gradfuzz.recording import json_stream
from gradfuzz.recording.reading import read_calls
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.validation import check_case


def tensor(shape, low=-1.0, high=2.0, dtype="float32", **more):
    is_float = "float" in dtype
    statistics = {"Max": high, "Min": low, "Mean": None, "Norm": None, "requires_grad": is_float}
    return {"type": "torch.Tensor", "dtype": f"torch.{dtype}", "shape": shape, **statistics, **more}


def fixed(shape, low=0.0, high=1.0, dtype="float32"):
    return tensor(shape, low, high, dtype, requires_grad=False)


def plain(value):
    if isinstance(value, list):
        return [plain(item) for item in value]
    if value is None or isinstance(value, dict):
        return value
    return {"type": type(value).__name__, "value": value}


def entry(output, *args, **kwargs):
    named = {name: plain(value) for name, value in kwargs.items()}
    outputs = output if isinstance(output, list) else [output]
    return {"input_args": plain(list(args)), "input_kwargs": named, "output": outputs}


def text_of(entries):
    return json.dumps({"task": "statistics", "framework": "pytorch", "data": entries}, indent=1)


@pytest.fixture
def read(tmp_path):
    def read(entries):
        (tmp_path / "dump.json").write_text(text_of(entries))
        return read_calls(tmp_path / "dump.json")

    return read


@pytest.fixture
def only(read):
    def only(api, call):
        recording = read({f"{api}.0.forward": call})
        assert not recording.left_out
        (case,) = recording.cases
        check_case(find_op(case.op), case)
        return case, arrays_of(find_op(case.op), case)

    return only


X, HALF, LOSS = tensor([4, 6]), tensor([4, 6], dtype="float16"), tensor([])
LABELS = tensor([4], 0, 5, "int64")
FP32 = {"type": "torch.dtype", "value": "torch.float32"}


@pytest.mark.parametrize(
    ("api", "call", "op", "options"),
    [
        ("Functional.softmax", entry(X, X, -1, _stacklevel=5), "softmax", {"dim": -1}),
        ("Functional.softmax", entry(X, X), "softmax", {"dim": 1}),
        ("Tensor.softmax", entry(X, HALF, 0, FP32), "softmax", {"dim": 0, "dtype": FP32["value"]}),
        ("Aten._softmax", entry(X, X, 1, False), "softmax", {"dim": 1}),
        ("Torch.log_softmax", entry(X, input=X, dim=1), "log_softmax", {"dim": 1}),
        ("Torch._softmax_backward_data", entry(X, X, X, 1, FP32), "softmax_backward", {"dim": 1}),
        ("Tensor.relu_", entry(X, X), "relu", {"inplace": True}),
        ("Torch.relu", entry(X, X), "relu", {"inplace": False}),
        ("Functional.elu_", entry(X, X, 0.5), "elu", {"alpha": 0.5, "inplace": True}),
        ("Functional.gelu", entry(X, X, approximate="tanh"), "gelu", {"approximate": "tanh"}),
        ("Functional.softplus", entry(X, X, 2), "softplus", {"beta": 2, "threshold": 20}),
        ("Functional.logsigmoid", entry(X, X), "logsigmoid", {}),
        ("Functional.prelu", entry(X, X, tensor([6])), "prelu", {}),
        ("Functional.l1_loss", entry(LOSS, X, X, False), "l1_loss", {"reduction": "sum"}),
        ("Functional.mse_loss", entry(X, X, X, reduce=False), "mse_loss", {"reduction": "none"}),
        ("Aten.mse_loss.default", entry(LOSS, X, X, 2), "mse_loss", {"reduction": "sum"}),
        ("NPU.npu_swiglu", entry(tensor([4, 3]), X), "npu_swiglu", {"dim": -1}),
        (
            "NPU.npu_cross_entropy_loss",
            entry([tensor([1]), X, tensor([0]), tensor([0])], X, LABELS),
            "npu_cross_entropy_loss",
            {"reduction": "mean", "ignore_index": -100, "label_smoothing": 0.0},
        ),
        (
            "Torch.layer_norm",
            entry(X, X, [6], None, None, 0.1, True),
            "layer_norm",
            {"normalized_shape": (6,), "eps": 0.1},
        ),
        (
            "Aten.max_unpool2d",
            entry(tensor([1, 5, 4]), tensor([1, 2, 2]), tensor([1, 2, 2], 0, 19, "int64"), [5, 4]),
            "max_unpool2d",
            {"kernel_size": (3, 2), "stride": (2, 2), "padding": (0, 0), "output_size": (5, 4)},
        ),
    ],
)
def test_each_spelling_of_a_call_is_bound_to_its_op(only, api, call, op, options):
    case, _ = only(api, call)
    assert (case.op, case.options) == (op, options)


def test_values_have_the_recorded_range_mean_and_spread(read):
    scores = tensor([100, 100], -7.0, 30.0, Mean=2.0, Norm=100 * 5**0.5)
    backward = {"input": [tensor([100, 100], 0.25, 0.5)], "output": [scores]}
    entries = {"Torch.relu.0.forward": entry(scores, scores), "Torch.relu.0.backward": backward}
    arrays = arrays_of(find_op("relu"), read(entries).cases[0])
    assert [(a.min(), a.max()) for a in arrays.values()] == [(-7, 30), (0.25, 0.5)]
    assert (arrays["input"].mean(), arrays["input"].std()) == pytest.approx((2, 1), abs=0.1)


@pytest.mark.parametrize("mask", [-inf, -1e9])
def test_a_mask_covers_some_of_each_row(only, mask):
    _, arrays = only("Torch.softmax", entry(tensor([99, 3]), tensor([99, 3], mask, Mean=mask), 1))
    masked = arrays["input"] == mask
    assert masked.any()
    assert not masked.all(1).any()
    assert np.abs(arrays["input"][~masked]).max() == 2


def test_the_ignore_index_is_not_the_least_label(only):
    call = entry(LOSS, tensor([99, 6]), tensor([99], -100, 4, "int64"))
    assert set(only("Functional.cross_entropy", call)[1]["target"]) == {-100, 0, 1, 2, 3, 4}


def test_without_statistics_values_are_those_that_the_op_takes(only):
    unknown = tensor([9, 9], None, None)
    _, arrays = only("Functional.binary_cross_entropy", entry(LOSS, unknown, unknown))
    assert (arrays["input"].min(), arrays["input"].max()) == (0, 1)
    _, arrays = only("Functional.soft_margin_loss", entry(LOSS, unknown, fixed([9, 9], -1, 1)))
    assert set(arrays["target"].ravel()) == {-1, 1}


def test_a_nan_is_kept_to_a_few_places(only):
    _, arrays = only("Torch.relu", entry(X, tensor([4, 6], nan, nan)))
    assert 1 <= np.isnan(arrays["input"]).sum() <= 4


@pytest.mark.parametrize(
    ("targets", "lengths"),
    [
        (tensor([3, 4], -1, 4, "int64"), tensor([3], 1, 4, "int64")),
        (tensor([7], 1, 4, "int32"), tensor([3], 1, 4, "int64")),
        (tensor([7], 1, 4, "int64"), [1, 2, 4]),
    ],
)
def test_ctc_lengths_fit_their_labels(only, targets, lengths):
    call = entry(LOSS, tensor([9, 3, 5], -4, 0), targets, [9, 9, 8], lengths)
    assert only("Functional.ctc_loss", call)[1]["input_lengths"].tolist() == [9, 9, 8]


def test_unpool_indices_come_from_pooling(only):
    call = entry(tensor([1, 8]), tensor([1, 4]), tensor([1, 4], 0, 7, "int64"), 2)
    assert (only("Functional.max_unpool1d", call)[1]["indices"] // 2).tolist() == [[0, 1, 2, 3]]


def test_under_autocast_the_kernel_got_the_dtype_of_its_output(only):
    case, _ = only("Functional.cross_entropy", entry(LOSS, HALF, LABELS))
    assert [operand.dtype for operand in case.operands] == ["float32", "int64", "float32"]


def test_like_calls_are_one_case_with_the_largest_values(read):
    entries = {}
    for count, high in enumerate([1.0, 900.0, 3.0]):
        entries[f"Functional.relu.{count}.forward"] = entry(X, tensor([4, 6], high=high))
        entries[f"Functional.relu.{count}.backward"] = {"input": [tensor([4, 6], count, count)]}
    entries["Torch.relu.0.forward"] = entry(X, X)
    entries["Torch.relu.1.forward"] = entry(HALF, HALF)
    first, second = read(entries).cases
    arrays = arrays_of(find_op("relu"), first)
    assert (arrays["input"].max(), arrays["grad"].max(), second.dtype) == (900, 1, "float16")


def test_what_is_left_out_is_counted_with_its_reason(read):
    double = tensor([2], dtype="float64")
    recording = read(
        {
            "Module.net.ReLU.forward.0": entry(X, X),
            "Torch.relu.0.forward": entry(double, double),
            "Functional.rrelu.0.forward": entry(X, X, training=True),
            "Functional.nll_loss.0.forward": entry(LOSS, X, tensor([4], 0, 6, "int64")),
            "Aten.elu.0.forward": entry(X, X, 1.0, 2.0),
            "Distributed.all_reduce.0.forward": entry(X, X, X),
            "Distributed.all_reduce.1.forward": entry(X, X, X),
            "Distributed.all_reduce.1.backward": {},
        }
    )
    assert {left.op: (left.calls, left.reason) for left in recording.left_out} == {
        "Distributed.all_reduce": (2, "no op has this name"),
        "elu": (1, "elu has no argument 'scale'"),
        "relu": (1, "it has a tensor of float64"),
        "rrelu": (1, "rrelu does not take this case: its slopes are random"),
        "nll_loss": (
            1,
            "nll_loss does not take this case: "
            "target holds 6, outside 0 to 5 (input has 6 classes)",
        ),
    }


def test_a_language_models_logits_are_never_built(read, monkeypatch):
    built, expand = [], values_module.expand
    monkeypatch.setattr(values_module, "expand", lambda *a: built.append(a[1]) or expand(*a))
    logits = tensor([4096, 151936], dtype="bfloat16")
    call = entry(tensor([], dtype="bfloat16"), logits, tensor([4096], -100, 151935, "int64"))
    (case,) = read({"Functional.cross_entropy.0.forward": call}).cases
    assert built == [(4096,)]
    assert len(CaseFile.of(case).text()) < 2000


def test_a_folder_of_dumps_is_read_as_one(tmp_path):
    for folder, x in [("step0/rank0", X), ("step0/rank1", X), ("step1/rank0", HALF)]:
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "stack.json").write_text("{}")
        (tmp_path / folder / "dump.json").write_text(text_of({"Torch.relu.0.forward": entry(x, x)}))
    assert [case.dtype for case in read_calls(tmp_path).cases] == ["float32", "float16"]


WHOLE = text_of({"Torch.relu.0.forward": entry(X, tensor([4, 6], -inf, 1.5e-7))})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it is empty"),
        ("Name,Duration\nrelu,3\n", "no JSON object"),
        ('{"format": 1, "findings": []}', 'no "data" object'),
        (WHOLE.replace("pytorch", "mindspore"), "a dump of 'mindspore'"),
        (WHOLE.replace("Torch.relu.0.forward", "Module.act.ReLU.forward.0"), "level L1"),
        (WHOLE.replace('"input_args":', '"input_args"'), "not valid JSON at line 6"),
        (WHOLE.replace("input_args", "inputs"), "needs a list"),
        (text_of({"Torch.relu.0.forward": {"output": [X]}}), r'outputs only.*"data_mode": \["all'),
        (text_of({"Torch.relu.0.backward": {"input": [X]}}), r'passes only.*"data_mode": \["all'),
        (WHOLE.replace("4,", "4.0,"), r"whole numbers, not \[4.0, 6\]"),
        (WHOLE + WHOLE, "more text after"),
    ],
)
def test_a_foreign_file_is_named_with_its_cause(tmp_path, text, cause):
    (tmp_path / "dump.json").write_text(text)
    with pytest.raises(UsageError, match=f"dump.json: .*{cause}"):
        read_calls(tmp_path)


def test_a_dump_that_is_cut_anywhere_says_so(tmp_path):
    for length in range(1, len(WHOLE)):
        (tmp_path / "dump.json").write_text(WHOLE[:length])
        with pytest.raises(UsageError, match="ends early"):
            read_calls(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("chunk", [1, 7, 100])
def test_chunks_and_encodings_change_nothing(tmp_path, monkeypatch, chunk, encoding):
    (tmp_path / "dump.json").write_text(WHOLE)
    expected = read_calls(tmp_path)
    (tmp_path / "dump.json").write_text(WHOLE, encoding, newline="\r\n")
    monkeypatch.setattr(json_stream, "_CHUNK", chunk)
    assert read_calls(tmp_path) == expected


def test_memory_does_not_grow_with_the_dump(tmp_path, monkeypatch):
    (tmp_path / "dump.json").write_text(WHOLE)
    read_calls(tmp_path)
    text = text_of({f"Torch.relu.{count}.forward": entry(X, X) for count in range(2000)})
    (tmp_path / "dump.json").write_text(text)
    monkeypatch.setattr(json_stream, "_CHUNK", 2**12)
    tracemalloc.start()
    assert len(read_calls(tmp_path).cases) == 1
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(text) / 3
