"""The examples do what their manual says. Liger's is an opt-in install, so it is only loaded."""

import json
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"
SOFTPLUS = ["--op-file", EXAMPLES / "softplus.py", "--target", "cpu"]


def python(folder, *words):
    return subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True)


def test_the_softplus_mistake_is_found_and_the_fix_passes(tmp_path):
    budget = ["--cases", "200", "--seed", "0", "--max-elements", "1000"]
    done = python(tmp_path, "-m", "gradfuzz", "run", *SOFTPLUS, *budget)
    assert done.returncode == 1, done.stdout + done.stderr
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
    done = python(tmp_path, "-m", "gradfuzz", "replay", "fixed.json", *SOFTPLUS)
    assert "fixed.json: passes" in done.stdout


def test_the_hand_written_test_passes(tmp_path):
    done = python(tmp_path, "-m", "pytest", "-p", "no:cacheprovider", EXAMPLES / "test_by_hand.py")
    assert done.returncode == 0, done.stdout
    assert "4 passed" in done.stdout


def test_the_liger_ops_load_without_liger(tmp_path):
    done = python(tmp_path, "-m", "gradfuzz", "ops", "--op-file", EXAMPLES / "liger" / "ops.py")
    for name in ("liger_cross_entropy", "liger_softmax", "liger_swiglu"):
        assert name in done.stdout, done.stderr
