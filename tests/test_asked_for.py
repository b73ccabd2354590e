"""Whatever a user names is compared, or named as not compared."""

from dataclasses import replace

import pytest
from fake_target import Card, FakeTarget

from gradfuzz.model.case import Case, Operand
from gradfuzz.reports.gaps import gaps
from gradfuzz.store.casefile import CaseFile

RUN = "run --target cpu --properties gradients --max-elements 64"
# No drawn case holds this value, so only a stored one can show the fault.
WRONG_AT_777 = """
    if func is aten.relu.default and (args[0] == 777).any():
        return run() * 2
"""


def store(path, op="relu", value=777.0):
    operands = (
        Operand("input", (2,), "float32", (value,), requires_grad=True),
        Operand("grad", (2,), "float32", (1.0,)),
    )
    path.parent.mkdir(exist_ok=True)
    path.write_text(CaseFile.of(Case(op, operands, {"inplace": False})).text())
    return path


def test_a_run_replays_the_users_corpus_and_names_what_it_leaves_out(here):
    store(here.folder / "mine/given.json")
    store(here.folder / "mine/other.json", "silu")
    store(here.folder / "corpus/kept.json", value=1.0)
    here.write("corpus/known.toml", "format = 2\n")
    fault = here.plant(WRONG_AT_777)
    done = here.gradfuzz(f"{RUN} --ops relu --cases 3 --corpus mine --preload {fault}")
    replayed = {entry["path"]: entry["status"] for entry in done.summary["replayed"]}
    assert replayed == {"mine/given.json": "fails", "corpus/kept.json": "passes"}
    assert done.status == 1
    assert "not replayed, as its op is not in this run: mine/other.json" in done.output


@pytest.mark.parametrize(
    ("ops", "status", "missing"),
    [
        ("relu,glu,softmax", 3, "glu, softmax"),
        ("relu,family:unpool", 3, "max_unpool1d, max_unpool2d, max_unpool3d"),
        ("family:relu", 0, None),
    ],
)
def test_an_op_that_the_recording_lacks_is_a_gap(tmp_path, ops, status, missing):
    like = store(tmp_path / "call.json")
    options = {"like": like, "cases": 3, "dtypes": "fp32"}
    got, summary = Card().run(tmp_path / "out", ops, **options)
    expected = [f"not compared (--like has no usable call): {missing}"] if missing else []
    assert (got, gaps(summary)) == (status, expected)
    assert summary.cases


def test_dtypes_and_formats_that_the_target_lacks_are_gaps(tmp_path, monkeypatch):
    start = FakeTarget.__init__

    def start_without_bf16(target, *args):
        start(target, *args)
        target.info = replace(target.info, dtypes=("float32", "float16"))

    monkeypatch.setattr(FakeTarget, "__init__", start_without_bf16)
    status, summary = Card().run(tmp_path, "relu", cases=4, dtypes="fp16,bf16", formats="0,29")
    assert status == 0
    assert gaps(summary, brief=True) == [
        "not compared in bf16 (the target lacks it): relu",
        "not compared in format 29 (the target lacks it): relu",
    ]


def test_a_dtype_that_one_op_lacks_is_a_gap_of_that_op(here):
    declaration = """
        import gradfuzz, torch
        from gradfuzz import strategies as gs
        from hypothesis import strategies as st

        arguments = st.just({"input": gs.tensor((3,))})
        gradfuzz.define("mine", reference=torch.relu, arguments=arguments, dtypes=["float32"])
    """
    file = here.write("mine.py", declaration)
    done = here.gradfuzz(f"{RUN} --op-file {file} --ops mine,relu --cases 8 --dtypes fp32,fp16")
    assert "not compared in f16 (the op lacks it): mine\n" in done.output
