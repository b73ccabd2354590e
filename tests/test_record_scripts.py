"""What `gradfuzz record` makes of scripts that fail, and of calls that are not what they seem."""

import json

import pytest
from hypothesis import strategies as st
from test_dumps import X, entry, tensor
from test_record import recorded, values

import gradfuzz
from gradfuzz import strategies as gs
from gradfuzz.commands import record as record_command
from gradfuzz.model.pytorch import F, torch
from gradfuzz.recording.interception import intercepting
from gradfuzz.recording.journal import Journal
from gradfuzz.recording.observer import Observer
from gradfuzz.recording.reading import read_calls
from gradfuzz.targets.spec import TargetSpec, is_ascend_host


@pytest.fixture
def record(tmp_path, monkeypatch):
    """Records a script that calls those functions and ends so. Returns the folder's ops."""

    def record(functions, status, is_followed_to_its_end=True):
        def run_script(command, target, journal):
            journal.touch()
            observer = Observer(Journal(journal).write)
            with intercepting(observer):
                for function in functions:
                    function(values(4))
            if is_followed_to_its_end:
                observer.close()
            return status

        monkeypatch.setattr(record_command, "_run", run_script)
        assert record_command.record([__file__], tmp_path, TargetSpec("cpu")) == status
        return [case.op for case in read_calls(tmp_path).cases]

    return record


@pytest.mark.parametrize(
    ("functions", "status", "ops"),
    [
        ([], 1, ["relu"]),
        ([], 0, ["relu"]),
        ([F.glu], 139, ["relu", "glu"]),
        ([F.glu], 0, ["glu"]),
    ],
)
def test_only_a_whole_recording_replaces_an_earlier_one(record, capsys, functions, status, ops):
    record([F.relu], 0)
    assert record(functions, status) == ops
    assert ("also keeps its 1 earlier call" in capsys.readouterr().err) == ("relu" in ops)


def test_a_journal_that_lost_its_end_replaces_nothing_and_says_so(record, tmp_path):
    record([F.relu], 0)
    assert record([F.glu], 0, is_followed_to_its_end=False) == ["relu", "glu"]
    assert any("later calls are not recorded" in note for note in read_calls(tmp_path).notes)


def test_a_recording_holds_nothing_of_fresh_memory():
    def work():
        # The allocator hands out again what was just freed.
        secrets = [torch.full((200,), 1234.5) for _ in range(9)]
        del secrets
        return [torch.empty(200).neg() for _ in range(9)]

    (case,) = recorded(work)[0].cases
    assert set(case.inputs[0].values) == {0}


def test_a_view_that_is_overwritten_under_no_grad_does_not_stop_the_script():
    def work():
        embedding = torch.nn.Embedding(4, 2, padding_idx=0)
        with torch.no_grad():
            row = embedding.weight[1].relu_()
        # This returns the view itself, whose `grad_fn` raises.
        row.contiguous()
        return embedding

    recording, embedding = recorded(work)
    assert not embedding.weight[0].any()
    assert [case.op for case in recording.cases][-2:] == ["relu", "contiguous"]


@pytest.mark.skipif(is_ascend_host(), reason="torch_npu can load here")
def test_a_library_that_looks_for_torch_npu_finds_none_under_cpu(here):
    script = """
        import importlib.util, os

        if importlib.util.find_spec("torch_npu"):
            import torch_npu
        print("autoload", os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"])
    """
    done = here.gradfuzz(f"record --target cpu {here.write('train.py', script)}")
    assert (done.status, "autoload 0" in done.output) == (0, True), done.output


def dtypes_of(recording):
    return [operand.dtype for operand in recording.cases[-1].inputs]


def test_under_autocast_mixed_inputs_are_recorded_as_the_kernel_got_them():
    arguments = st.just({"input": gs.tensor((2, 3)), "weight": gs.tensor((3, 3))})
    gradfuzz.define("linear", reference=F.linear, arguments=arguments)

    def work():
        with torch.autocast("cpu", torch.bfloat16):
            F.linear(values(2, 3).bfloat16(), values(3, 3))

    assert dtypes_of(recorded(work)[0]) == ["bfloat16", "bfloat16"]


def test_without_autocast_mixed_inputs_stay_mixed():
    recording, _ = recorded(lambda: F.kl_div(values(3).half(), values(3).abs(), reduction="sum"))
    assert dtypes_of(recording) == ["float16", "float32"]


def test_the_order_of_a_dumps_keys_does_not_matter(tmp_path):
    entries = {"Torch.softmax.0.forward": entry(X, X, 1)}
    # Sorted as text, 10 comes before 2. Calls 2 to 11 tie for the largest value.
    for number in range(12):
        scores = tensor([4, 6], -number / 100, min(number, 2) + 1)
        entries[f"Torch.relu.{number}.forward"] = entry(X, scores)
    for number in (12, 100):
        entries[f"Torch.relu.{number}.forward"] = entry(tensor([number]), tensor([number]))
    for number in range(12):
        entries[f"Torch.relu.{number}.backward"] = {"input": [tensor([4, 6], 7, 7 + number)]}
    recordings = []
    for sort_keys in (False, True):
        (tmp_path / "dump.json").write_text(json.dumps({"data": entries}, sort_keys=sort_keys))
        recordings.append(read_calls(tmp_path))
    assert recordings[0] == recordings[1]
    upstream = recordings[1].cases[0].upstream.values
    assert (upstream.low, upstream.high) == (7, 9)
