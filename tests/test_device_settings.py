"""The task queue, internal formats and a second stream: covered, explained, stored and scripted."""

import json
import os
from collections import Counter
from dataclasses import replace
from itertools import islice
from pathlib import Path
from random import Random

import pytest
from building import ASCEND

from gradfuzz.engine.dealing import dealt
from gradfuzz.model.device_settings import BASELINE, DeviceSettings
from gradfuzz.model.errors import UsageError
from gradfuzz.store.casefile import CaseFile
from gradfuzz.targets.ascend_setup import share_cores

RUN = "run --target emulator --ops relu --cases 24 --max-elements 16 --properties gradients"
A2 = replace(ASCEND, internal_formats_are_optional=True)

# The queue's thread is the proof that the queue is on, whatever the variables say.
IS_QUEUED = (
    "any(open(f'/proc/self/task/{t}/comm').read() == 'acl_thread\\n' "
    "for t in os.listdir('/proc/self/task'))"
)
# Each is a condition, the finding's needs, its words, and a line of its script.
FAULTS = {
    "queue": (
        IS_QUEUED,
        {"task_queue": [1, 2]},
        "task queue level 1 or task queue level 2 (passes with blocking launch)",
        'os.environ["ASCEND_LAUNCH_BLOCKING"] = "0"',
    ),
    "level 2": (
        "os.environ.get('TASK_QUEUE_ENABLE') == '2'",
        {"task_queue": [2]},
        "task queue level 2 (passes with blocking launch, task queue level 1)",
        'os.environ["TASK_QUEUE_ENABLE"] = "2"',
    ),
    "blocking": (
        "os.environ['ASCEND_LAUNCH_BLOCKING'] == '1'",
        {"task_queue": [0]},
        "blocking launch (passes with task queue level 1, task queue level 2)",
        'os.environ["ASCEND_LAUNCH_BLOCKING"] = "1"',
    ),
    "formats off": (
        "torch.npu.torch_npu._C._npu_getOption('ALLOW_INTERNAL_FORMAT') == b'disable'",
        {"internal_formats": [False]},
        "internal formats off (passes with internal formats on)",
        "torch.npu.config.allow_internal_format = False",
    ),
    "stream": (
        "torch.npu.current_stream() != torch.npu.default_stream()",
        {"second_stream": [True]},
        "a second stream (passes with the default stream)",
        "torch.npu.set_stream(torch.npu.Stream())",
    ),
}


def plant_wrong_gradient(here, condition):
    here.plant(f"""
        if func is aten.threshold_backward.default and {condition}:
            return run() + 1
    """)


def write_case(here, **settings):
    operands = [
        {"name": "input", "shape": [1], "dtype": "float32", "values": [1], "requires_grad": True},
        {"name": "grad", "shape": [1], "dtype": "float32", "values": [1]},
    ]
    case = {"format": 2, "op": "relu", "settings": settings, "operands": operands}
    here.write("case.json", json.dumps(case))


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_that_needs_a_setting_is_found_shrunk_and_explained(here, name):
    condition, needs, words, script_line = FAULTS[name]
    plant_wrong_gradient(here, condition)
    done = here.gradfuzz(f"{RUN} --preload fault.py")
    (finding,) = done.new
    assert (finding["confirmed"], finding["flaky"], finding["shrunk"]) == (True, False, True)
    assert finding["symptom"]["needs"]["settings"] == needs
    assert words in finding["report"]
    assert script_line in (here.folder / "findings" / finding["script"]).read_text()
    # The case keeps no setting that it does not need.
    case = here.folder / "findings" / finding["case"]
    assert CaseFile.read(case).settings.changed.keys() <= needs.keys()
    replayed = here.gradfuzz(f"replay {case} --target emulator --preload fault.py --out again")
    assert "still fails" in replayed.output


def test_a_script_shows_a_fault_that_needs_the_queue_and_a_stream(here):
    plant_wrong_gradient(here, f"{FAULTS['stream'][0]} and {IS_QUEUED}")
    write_case(here, task_queue=2, second_stream=True)
    (finding,) = here.gradfuzz("replay case.json --target emulator --preload fault.py").new
    # This waits for the queue while it holds the GIL, which the emulator's kernels need.
    waits = (
        "for _ in range(50):\n    torch.ones(2, device='npu').relu()\n    torch.npu.empty_cache()"
    )
    script = here.folder / "findings" / finding["script"]
    script.write_text(script.read_text().replace("\nmain()", f"\n{waits}\nmain()"))
    assert "input.grad[0] is 2.0" in here.python("-m", "gradfuzz", "emulate", script).output


def test_a_launch_that_fails_only_in_the_queue_is_put_down_to_its_own_case(here):
    here.plant("""
        if func is aten.threshold_backward.default and os.environ["ASCEND_LAUNCH_BLOCKING"] != "1":
            ones = torch.ones(2).to("npu")
            aten.mse_loss_backward(ones.half(), ones, ones, 0)
    """)
    done = here.gradfuzz(f"{RUN.replace('relu', 'relu,silu')} --formats 0 --preload fault.py")
    (finding,) = done.new
    assert (finding["op"], finding["kind"], finding["result"]) == ("relu", "error", "backward")
    assert finding["symptom"]["needs"]["settings"] == {"task_queue": [1, 2]}
    assert "aclnnMseLossBackward" in finding["report"]
    assert done.op("silu")["settings"]["task queue level 1"] > 0


def test_an_error_that_comes_late_still_matches_a_known_issue_by_its_own_words(here):
    here.plant("""
        if func is aten.threshold_backward.default:
            ones = torch.ones(2).to("npu")
            aten.mse_loss_backward(ones.half(), ones, ones, 0)
    """)
    entry = """
        format = 2
        [[issue]]
        id = "planted"
        reason = "The words below are only in the error of a blocking launch."
        ops = ["relu"]
        kinds = ["error"]
        error = "error code is 161002"
        targets = ["emulator"]
    """
    here.write("known.toml", entry)
    write_case(here, task_queue=1)
    done = here.gradfuzz("replay case.json --target emulator --preload fault.py --known known.toml")
    assert (done.status, "known issue" in done.output) == (0, True)


def test_a_known_issue_that_needs_a_setting_excuses_nothing_in_another(here):
    plant_wrong_gradient(here, FAULTS["stream"][0])
    (finding,) = here.gradfuzz(f"{RUN} --preload fault.py").new
    here.gradfuzz(f"keep findings/{finding['case']} --corpus mine --known", "planted")
    plant_wrong_gradient(here, "True")
    replay = "replay case.json --target emulator --preload fault.py --known mine/known.toml"
    write_case(here, second_stream=True)
    assert here.gradfuzz(f"{replay} --out second").status == 0
    write_case(here)
    assert here.gradfuzz(f"{replay} --out default").status == 1


def test_the_variable_that_picks_other_kernels_is_recorded_and_set_by_scripts(here):
    name = "TORCH_NPU_USE_COMPATIBLE_IMPL"
    plant_wrong_gradient(here, f"os.environ.get({name!r})")
    write_case(here)
    done = here.gradfuzz("replay case.json --target emulator --preload fault.py", **{name: "1"})
    (finding,) = done.new
    assert done.summary["target"]["options"][name] == "1"
    assert finding["platform"]["compatible_impl"]
    script = (here.folder / "findings" / finding["script"]).read_text()
    assert f'os.environ["{name}"] = "1"' in script


def test_a_healthy_run_covers_every_setting_and_records_its_options(here):
    done = here.gradfuzz(RUN)
    assert done.status == 0
    covered = [
        "a second stream",
        "internal formats off",
        "task queue level 1",
        "task queue level 2",
    ]
    assert sorted(done.op("relu")["settings"]) == covered
    assert done.summary["target"]["options"] == {"ALLOW_CONV_HF32": "disable"}


@pytest.mark.parametrize(
    ("environment", "levels"),
    [
        ({}, {0: 9, 1: 2, 2: 1}),
        ({"TASK_QUEUE_ENABLE": "2"}, {0: 9, 2: 3}),
        ({"TASK_QUEUE_ENABLE": "0"}, {0: 12}),
        ({"ASCEND_LAUNCH_BLOCKING": "1", "TASK_QUEUE_ENABLE": "2"}, {0: 12}),
    ],
)
def test_the_queue_is_used_as_the_environment_says(environment, levels):
    os.environ.update(environment)
    assert Counter(each.task_queue for each in islice(dealt(A2, Random(0)), 12)) == levels


def test_a_chip_that_has_internal_formats_on_by_default_keeps_them_on():
    assert all(each.internal_formats for each in islice(dealt(ASCEND, Random(0)), 12))


def test_workers_share_the_cores_unless_the_user_has_sized_the_pool(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(96))
    for workers, expected in [(32, "3"), (1, "8"), (200, "1")]:
        os.environ.pop("TE_PARALLEL_COMPILER", None)
        share_cores(workers)
        assert os.environ["TE_PARALLEL_COMPILER"] == expected
    os.environ["TE_PARALLEL_COMPILER"] = "16"
    share_cores(32)
    assert os.environ["TE_PARALLEL_COMPILER"] == "16"


def test_only_a_case_with_settings_gets_another_name():
    old = CaseFile.read(Path(__file__).parent / "format2" / "findings" / "relu-dba1f743.json")
    # Users' summaries hold this digest of it, from before there were settings.
    assert (old.case.settings, old.digest) == (BASELINE, "6f085d28626ba9bd68fd6813deebb03d")
    queued = CaseFile.as_it_is(old.case.with_settings(DeviceSettings(task_queue=1)))
    assert queued.digest != old.digest


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"task_queue": 3}, "0, 1 or 2"),
        ({"stream": True}, "stream"),
        ({"internal_formats": False}, "needs internal_formats"),
    ],
)
def test_settings_that_cannot_be_had_are_refused(tmp_path, settings, words):
    data = json.loads((Path(__file__).parent / "format1" / "glu-b4ee90ad.json").read_text())
    (tmp_path / "case.json").write_text(json.dumps(data | {"settings": settings}))
    with pytest.raises(UsageError, match=words):
        CaseFile.read(tmp_path / "case.json")


@pytest.mark.parametrize(("cases", "is_a_gap"), [(2, True), (60, False)])
def test_a_setting_that_an_op_was_never_compared_in_is_a_gap(here, cases, is_a_gap):
    done = here.gradfuzz(f"{RUN} --cases {cases} --seed 1")
    assert done.status == 0
    assert ("not compared in every setting (not reached: " in done.output) == is_a_gap


def test_a_queue_that_stops_without_an_error_is_a_finding_though_the_results_are_right(here):
    here.plant("""
        if func is aten.threshold_backward.default and os.environ["ASCEND_LAUNCH_BLOCKING"] != "1":
            right = run()
            torch.npu.synchronize()
            ones = torch.ones(2).to("npu")
            try:
                aten.mse_loss_backward(ones.half(), ones, ones, 0)
                torch.npu.synchronize()
            except RuntimeError:
                return right
    """)
    write_case(here, task_queue=1)
    done = here.gradfuzz("replay case.json --target emulator --preload fault.py")
    assert done.status == 1
    assert "the task queue stopped" in done.output
    # A replay deals no settings, and so misses none.
    assert "every setting" not in done.output
