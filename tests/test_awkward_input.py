"""Input that is wrong or merely odd gets the right status, a clear message, and loses nothing."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
OPS = """
    import torch
    from hypothesis import strategies as st

    import gradfuzz
    from gradfuzz import strategies as gs

    def define(name, implementation, shapes=gs.shapes(), reference=lambda x: 2 * x, **more):
        arguments = st.fixed_dictionaries({"x": shapes.map(gs.tensor)})
        gradfuzz.define(name, reference=reference, implementation=implementation,
                        arguments=arguments, dtypes=["float32"], **more)

    def undecodable(x):
        raise RuntimeError("bad byte \\udcff")

    define("only_large", lambda x: 3 * x, st.just((1024, 2049)))
    define("misdeclared", lambda x: x, reference=torch.special.airy_ai)
    define("undecodable", undecodable)
    gradfuzz.define(
        "whole", reference=lambda x, dim=None: x.sum(dim), implementation=torch.sum,
        arguments=st.fixed_dictionaries({"x": gs.shapes().map(gs.tensor), "dim": st.none()}),
        coupled_axes=["dim"], dtypes=["float32"])
    gradfuzz.define(
        "operand_named_output", reference=lambda output: output * output,
        implementation=lambda output: output * output.detach(), dtypes=["float32"],
        arguments=st.fixed_dictionaries({"output": gs.shapes().map(gs.tensor)}))
"""


@pytest.fixture(scope="module")
def mixed(shared):
    shared.write("ops.py", OPS)
    return shared.gradfuzz(
        "run --target cpu --op-file ops.py --cases 4 --seed 1 --properties gradients"
    )


def findings_of(done, op):
    return [finding for finding in done.new if finding["op"] == op]


def test_a_misdeclared_op_leaves_the_others_to_run(mixed):
    (error,) = mixed.summary["errors"]
    assert (mixed.status, "misdeclared" in error, "airy_ai" in error) == (2, True, True)


def test_an_op_with_only_a_large_shape_is_tested(mixed):
    assert [f["elements"] for f in findings_of(mixed, "only_large")] == [1024 * 2049]


def test_text_that_cannot_be_encoded_is_still_reported(mixed):
    (finding,) = findings_of(mixed, "undecodable")
    assert "bad byte" in mixed.case(finding)["finding"]["message"]
    assert "bad byte" in (mixed.folder / "findings/report.html").read_text()


def test_a_coupled_axis_may_be_none(mixed):
    assert mixed.op("whole")["outcomes"]["passed"] > 0
    assert findings_of(mixed, "whole") == []


def test_an_operand_may_be_named_output(mixed, shared):
    (finding,) = findings_of(mixed, "operand_named_output")
    assert "wrong gradient of output" in finding["report"]
    script = f"findings/{finding['script']}"
    assert "AssertionError: output.grad" in shared.python(script).output
    shared.write("ops.py", OPS.replace("output * output.detach()", "output * output"))
    assert shared.python(script).status == 0


def test_an_op_file_that_exits_is_bad_usage(here):
    here.write("ops.py", "import sys\nsys.exit()")
    done = here.gradfuzz("run --target cpu --op-file ops.py")
    assert (done.status, "ops.py, line 2" in done.output) == (2, True)


def test_report_cannot_write_into_a_file(here):
    here.write("taken", "mine")
    done = here.gradfuzz(f"report {ROOT / 'tests/format1'} --out taken")
    assert (done.status in (2, 3), "taken" in done.output) == (True, True)
    assert (here.folder / "taken").read_text() == "mine"


def test_a_closed_pipe_changes_neither_the_status_nor_the_reports(here):
    command = "-m gradfuzz run --target cpu --ops relu --cases 5 --max-elements 50 --seed 1"
    with subprocess.Popen(
        [sys.executable, *command.split()], cwd=here.folder, stdout=subprocess.PIPE
    ) as process:
        process.stdout.close()
    assert (process.returncode, (here.folder / "findings/report.html").exists()) == (0, True)


def test_pytest_does_not_take_the_output_folder_for_a_test_path(here):
    options = ["--collect-only", "-q", "--fuzz-ops", "relu", "--fuzz-out", here.folder]
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *options]
    collected = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert "test_gradients[relu]" in collected
    assert "tests/" not in collected
