"""Every report says so when Triton's interpreter ran the kernels."""

from gradfuzz.store.merging import merge_targets
from gradfuzz.store.summary import TargetSummary
from gradfuzz.targets.spec import TargetInfo, TargetSpec
from gradfuzz.targets.worker import _interprets_triton

CAVEAT = "source and tiling, not Ascend"
TURNING_IT_ON = """
    import os
    os.environ["TRITON_INTERPRET"] = "1"
"""
WRONG_OP = """
    import gradfuzz
    from gradfuzz.strategies import shapes, tensor

    arguments = shapes(min_size=1).map(lambda shape: {"x": tensor(shape, low=1, high=2)})
    gradfuzz.define("twice", reference=lambda x: x * 2, implementation=abs, arguments=arguments)
"""


def test_a_preload_that_turns_it_on_marks_every_report(here):
    preload, op_file = here.write("on.py", TURNING_IT_ON), here.write("op.py", WRONG_OP)
    budget = "--properties gradients --cases 1 --seed 0 --max-elements 2"
    done = here.gradfuzz(f"run --target cpu --preload {preload} --op-file {op_file} {budget}")
    assert done.status == 1, done.output
    assert CAVEAT in done.output.splitlines()[-1]
    target = done.summary["target"]
    assert (target["interpreted"], target["hardware"]) == (True, False)
    assert CAVEAT in done.new[0]["report"]
    for name in ("report.html", done.new[0]["script"]):
        assert CAVEAT in (here.folder / "findings" / name).read_text()


def test_on_a_card_it_is_no_hardware_result():
    label = TargetInfo("npu", hardware=True, chip="Ascend910B3", interpreted=True).label
    assert label.startswith("npu (not NPU hardware")
    assert "910B3" not in label


def test_a_merged_report_keeps_the_mark():
    parts = [TargetSummary(name="cpu", hardware=False, interpreted=on) for on in (False, True)]
    assert merge_targets(parts).interpreted


def test_the_variable_means_nothing_to_the_built_in_ops(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert not _interprets_triton(TargetSpec("cpu"))
