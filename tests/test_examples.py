"""The examples do what their manual says. Liger's is an opt-in install, so it is only loaded."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"
SOFTPLUS = ["--op-file", EXAMPLES / "softplus.py", "--target", "cpu"]
LINEAR = EXAMPLES / "test_linear.py"
# Wrong only for an upstream gradient that was just scaled, which no built-in property makes.
AFTER_SCALING = """
    if func is aten.mul.Tensor and isinstance(args[1], int | float) and args[1] == -2:
        state["scaled"] = run()
        return state["scaled"]
    if func is aten.glu_backward.default and args[0].numel() > 2:
        return run() * 2 if args[0].data_ptr() == state.get("scaled", args[1]).data_ptr() else run()
"""
OP_AND_PROPERTY = """
    from hypothesis import assume
    from hypothesis import strategies as st

    import gradfuzz
    from gradfuzz.strategies import cases, shapes, tensor

    arguments = st.fixed_dictionaries({"x": shapes().map(lambda s: tensor(s, low=-99, high=99))})
    gradfuzz.define("doubled", reference=lambda x: x * 2, arguments=arguments)

    @gradfuzz.for_all(cases, ops=["doubled"], limit=st.sampled_from([5, 5.5]))
    def test_small(case, device, limit):
        assume(case.dtype == "float32")
        output = device.run(case)["output"]
        assert (output < limit).all(), f"it reaches {output.max()}"
"""
READ_CORPUS = """
import sys
from pathlib import Path
from gradfuzz.catalog import all_ops, load_op_files
from gradfuzz.store.known import read_known
from gradfuzz.store.validation import load_case

corpus, *op_files = map(Path, sys.argv[1:])
load_op_files(op_files)
for issue in read_known([corpus / "known.toml"]):
    assert set(issue.ops) <= set(all_ops()), issue.id
    assert issue.case is None or load_case(issue.case).case.op in issue.ops, issue.id
print(sum(op.family == "liger" for op in all_ops().values()))
"""


def python(folder, *words):
    return subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True)


def test_the_softplus_mistake_is_found_and_the_fix_passes(here, tmp_path):
    budget = ["--cases", "200", "--seed", "0", "--max-elements", "1000"]
    budget += ["--properties", "gradients"]
    done = here.gradfuzz("run", *SOFTPLUS, *budget)
    assert done.status == 1, done.output
    summary = json.loads((tmp_path / "findings" / "summary.json").read_text())
    assert summary["cases"] == 400
    (finding,) = summary["findings"]
    assert (finding["op"], finding["kind"]) == ("my_softplus", "wrong-value")
    assert finding["elements"] == 1

    case = json.loads((tmp_path / "findings" / finding["case"]).read_text())
    assert case["finding"]["result"] == "input.grad"
    # Where e^x leaves fp32.
    assert case["operands"][0]["values"][0] > 88.7
    (tmp_path / "fixed.json").write_text(json.dumps(case | {"op": "my_softplus_fixed"}))
    done = here.gradfuzz("replay fixed.json", *SOFTPLUS)
    assert "fixed.json: passes" in done.output


def test_the_hand_written_test_passes(tmp_path):
    done = python(tmp_path, "-m", "pytest", "-p", "no:cacheprovider", EXAMPLES / "test_by_hand.py")
    assert done.returncode == 0, done.stdout
    assert "4 passed" in done.stdout


def test_the_liger_ops_load_without_liger(tmp_path):
    code = "import sys; from pathlib import Path; from gradfuzz import catalog;"
    code += "catalog.load_op_files([Path(sys.argv[1])]); print(*catalog.all_ops())"
    done = python(tmp_path, "-c", code, EXAMPLES / "liger" / "ops.py")
    for name in ("liger_cross_entropy", "liger_softmax", "liger_swiglu"):
        assert name in done.stdout, done.stderr


def test_ligers_ascend_ops_and_their_corpus_load_without_liger(tmp_path):
    kernels = EXAMPLES / "ascend_kernels"
    done = python(tmp_path, "-c", READ_CORPUS, kernels / "corpus/liger", *kernels.glob("liger_*"))
    assert done.stdout.split() == ["18"], done.stderr


def test_the_linear_property_is_short_and_holds_of_the_built_in_ops(here):
    assert len(LINEAR.read_text().splitlines()) < 15
    options = "--target cpu --properties linear --cases 8 --seed 0 --max-elements 200"
    done = here.gradfuzz(f"run {options} --op-file {LINEAR} --ops family:glu,family:softmax,elu")
    assert done.status == 0, done.output
    assert done.op("glu")["properties"]["linear"]["passed"]
    assert re.search(r"(?m)^op .* linear$", done.output)


def test_a_property_of_ones_own_gets_the_whole_tool(here):
    fault = here.plant(AFTER_SCALING)
    options = f"--fuzz-target cpu --fuzz-preload {fault} --fuzz-seed 0 --fuzz-max-elements 200"
    done = here.pytest(f"{LINEAR} --fuzz-ops glu --fuzz-cases 30 {options}")
    assert done.status == 1, done.output
    (finding,) = done.new
    assert (finding["property"], finding["shrunk"]) == ("linear", True)
    assert finding["elements"] <= 8
    assert "  needs " in finding["report"]
    assert "AssertionError: input.grad" in here.python(f"findings/{finding['script']}").output

    case = f"findings/{finding['case']}"
    _, *replay_options = shlex.split(re.search(r"replay +gradfuzz replay (.*)", done.output)[1])
    assert here.gradfuzz(f"replay {case}", *replay_options).status == 1
    assert here.gradfuzz(f"keep {case} --known planted").status == 0
    done = here.gradfuzz(f"replay {case}", *replay_options)
    assert (done.status, "1 known issue" in done.output) == (0, True), done.output


def test_a_plain_assert_beside_an_op_of_ones_own(here):
    name = here.write("test_mine.py", OP_AND_PROPERTY)
    options = "--fuzz-target cpu --fuzz-cases 30 --fuzz-seed 0 --fuzz-max-elements 200"
    done = here.pytest(f"{name} {options}")
    assert done.status == 1, done.output
    (finding,) = done.new
    assert (finding["op"], finding["property"], finding["elements"]) == ("doubled", "small", 1)
    assert "it reaches" in finding["report"]
    assert not re.search("any dtype|0x", finding["report"])
    # The script replays the case, where pytest has not rewritten the assert.
    assert ": still fails" in here.python(f"findings/{finding['script']}").output

    assert here.gradfuzz(f"keep findings/{finding['case']} --known planted").status == 0
    done = here.pytest(f"{name} --fuzz-op-file {name} {options}")
    assert done.status == 0, done.output
