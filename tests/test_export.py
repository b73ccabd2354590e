"""`gradfuzz export`: an issue and a test that stand alone, and that tell the truth."""

import importlib
import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from building import case_of
from conftest import Workspace
from emulator_process import needs_emulator
from markdown_it import MarkdownIt

from gradfuzz.catalog import find_op
from gradfuzz.commands.evidence import NoFailureError, evidence_of
from gradfuzz.commands.export import export, texts_of, write_new
from gradfuzz.engine.check import Checker
from gradfuzz.engine.schedule import Clock
from gradfuzz.engine.workers import Workers
from gradfuzz.model.case import Strides
from gradfuzz.model.errors import UsageError
from gradfuzz.model.failure import Failure
from gradfuzz.model.op import DECLARED
from gradfuzz.reports.issue import Evidence
from gradfuzz.reports.local_paths import without_paths
from gradfuzz.run.local import launcher
from gradfuzz.store.casefile import CaseFile, Recorded
from gradfuzz.targets.messages import Request
from gradfuzz.targets.spec import TargetInfo, TargetSpec

HERE = Path(__file__).parent
PAIR = {"input": [1.0, -2.0], "grad": [1.0, 1.0]}
IN_PLACE = case_of("leaky_relu", options={"inplace": True}, **PAIR)
FILLED = "it was filled wrongly"
# With what each one's test says while the fault is in.
PLANTED = {
    "error": (case_of("mish", **PAIR), "no kernel in"),
    "around_a_view": (
        IN_PLACE.with_operand("input", strides=Strides((0,), (2,), (0,))),
        "input was modified",
    ),
    "missing": (
        case_of("mse_loss", input=[1.0], target=[3.0], grad=1.0),
        "target.grad is missing",
    ),
    "third_output": (
        case_of("npu_add_rms_norm", x1=[1.0], x2=[2.0], gamma=[1.0], grad=[1.0])
        .with_operand("x1", requires_grad=False)
        .with_operand("x2", requires_grad=False)
        .with_operand("gamma", requires_grad=False),
        "output2[0] is 4.0, expected 3.0",
    ),
    "buffer": (
        replace(
            case_of("hardsigmoid", **PAIR),
            property_name="out_variants",
            extras={"buffer": "dense", "public": False},
        ),
        FILLED,
    ),
}
RUN_ALL = """
    import glob, json, os, runpy, unittest

    def complaints(path):
        defined = runpy.run_path(path)
        (test,) = (defined[name] for name in defined.keys() - {"TestCase"} if "Test" in name)
        result = unittest.defaultTestLoader.loadTestsFromTestCase(test).run(unittest.TestResult())
        assert result.testsRun == 1
        return [text for _, text in result.errors + result.failures]

    with_the_fault = {path: complaints(path) for path in glob.glob("test_*.py")}
    os.environ["MENDED"] = "1"
    print(json.dumps({path: [found, complaints(path)] for path, found in with_the_fault.items()}))
"""


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """One emulator exports them all, since starting it takes longer than the rest."""
    here = Workspace(tmp_path_factory.mktemp("my own folder"))
    here.fault = Path(shutil.copy(HERE / "planted_exports.py", here.folder))
    files = {name: CaseFile.of(case) for name, (case, _) in PLANTED.items()}
    recorded = Recorded(kind="violation", result="buffer", message=FILLED, target="emulator")
    files["buffer"].finding = recorded
    files["format1"] = CaseFile.read(HERE / "format1/glu-b4ee90ad.json")
    clock, spec = Clock(), TargetSpec("emulator", preload=(here.fault,))
    with launcher(clock) as launch:
        workers = Workers(spec, launch, clock, timeout=300)
        here.examine = lambda file: evidence_of(file, Checker(workers, []))
        for name, file in files.items():
            write_new(here.folder, texts_of(here.examine(file), name))
        yield here


@needs_emulator
def test_each_test_fails_with_its_fault_and_passes_without(planted):
    script = planted.write("run_all.py", RUN_ALL)
    done = planted.python("-m", "gradfuzz", "emulate", "--preload", "planted_exports.py", script)
    outcomes = json.loads(done.output.splitlines()[-1])
    says = {name: words for name, (_, words) in PLANTED.items()}
    for name, words in {**says, "format1": "is 0.0, expected 0.73"}.items():
        (with_the_fault,), without = outcomes[f"test_{name}.py"]
        assert words in with_the_fault.strip().rpartition("Error: ")[2]
        assert without == []


@needs_emulator
def test_the_issue_says_what_was_seen_and_where(planted):
    text = (planted.folder / "format1.md").read_text()
    for words in (
        "# glu: wrong gradient of input",
        "**Not seen on NPU hardware.**",
        "- torch_npu: 2.",
        "- Chip: Ascend910B3 (emulated)",
        "not part of the test: planted_exports.py",
        "F.glu(input, dim=-1)",
        "input.grad[0, 0] = 0.731058579 ± ",
        "format 29 on input (passes in 0, 3, 4)",
        "class TestGlu(TestCase):",
    ):
        assert words in text


@needs_emulator
def test_nothing_local_gets_out_and_an_error_stays_text(planted):
    for name in (*PLANTED, "format1"):
        test = (planted.folder / f"test_{name}.py").read_text()
        assert "gradfuzz" not in test
        for text in (test, (planted.folder / f"{name}.md").read_text()):
            assert "own folder" not in text
            assert str(planted.folder.parent) not in text
    page = MarkdownIt().render((planted.folder / "error.md").read_text())
    assert "no kernel in &lt;path&gt;/planted_exports.py ``` &lt;b&gt;" in page
    assert "output = [0.865098, -0.252501]" in page


@needs_emulator
def test_a_case_that_passes_or_fails_differently_is_not_exported(planted):
    with pytest.raises(NoFailureError, match="it passes on emulator"):
        planted.examine(CaseFile.of(case_of("relu", **PAIR)))
    recorded = Recorded(kind="wrong-value", result="output", message="", target="emulator")
    with pytest.raises(NoFailureError, match="fails differently"):
        planted.examine(CaseFile.of(PLANTED["error"][0], finding=recorded))


def test_a_corpus_case_is_exported_from_the_target_that_it_names(tmp_path, capsys):
    case = HERE.parent / "corpus/known/torch-soft-margin-overflows.json"
    export(case, tmp_path, {"target": None, "timeout": "300"})
    assert "fails on cpu (not NPU hardware)" in capsys.readouterr().out
    issue = (tmp_path / "torch_soft_margin_overflows.md").read_text()
    assert "## Likely cause" in issue
    assert "large values" in issue
    test = (tmp_path / "test_torch_soft_margin_overflows.py").read_text()
    assert "(unittest.TestCase)" in test
    assert "torch_npu" not in test


def made_up(target="cpu", failure=None, **fields):
    case, info = case_of("relu", **PAIR), TargetInfo(target, target == "npu")
    failure = failure or Failure("missing-gradient", "input.grad", "it is None")
    evidence = Evidence(
        case, failure, Request(case, {}), TargetSpec(target), info, [], 1, {}, None, None, None
    )
    return replace(evidence, **fields)


@pytest.mark.parametrize(
    ("target", "first_seen_on", "words"),
    [
        ("npu", "emulator", "**Seen on NPU hardware.**"),
        ("emulator", "npu", "**This report is not from NPU hardware,**"),
        ("cuda", "cuda", "**Not seen on NPU hardware.**"),
    ],
)
def test_only_a_card_counts_as_hardware(target, first_seen_on, words):
    assert words in texts_of(made_up(target, first_seen_on=first_seen_on), "a")["a.md"]


def test_an_issue_says_that_a_packages_own_kernel_ran():
    text = texts_of(made_up("emulator", launches=("Scale of toy",)), "a")["a.md"]
    assert "**Not seen on NPU hardware.** The package's own tiling code ran" in text
    assert "Kernel: Scale of toy" in text


OP_FILE = """
import functools
import torch

SLOPE = 2
LIBRARY = "/opt/somebody/kernels.so"
SCALED = functools.partial(torch.mul, other=2)

def scaled(x):
    return x * SLOPE

class Kernel(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: scaled(x))
    backward = staticmethod(lambda ctx, grad: None)

def loads_a_library(input):
    torch.ops.load_library(LIBRARY)

def uses_an_object(input):
    return SCALED(input)

def uses_the_fuzzer(input):
    import gradfuzz
"""


@pytest.fixture
def export_as(here, monkeypatch):
    """The test of a made-up failure, with that expression as the op's implementation."""
    source = here.folder / here.write("my_kernels.py", OP_FILE)
    monkeypatch.syspath_prepend(here.folder)
    module = importlib.import_module("my_kernels")

    def exported(expression):
        function = eval(expression, vars(module))
        op = replace(find_op("relu"), implementation=function, source=source, built_in=False)
        monkeypatch.setitem(DECLARED, "relu", op)
        return texts_of(made_up(), "a")["test_a.py"]

    yield exported
    del sys.modules["my_kernels"]


def test_a_users_op_is_copied_or_imported(export_as):
    copied = {"__name__": "exported"}
    exec(export_as("Kernel.apply"), copied)
    with pytest.raises(AssertionError, match=r"input\.grad is missing"):
        copied["TestRelu"]().test_relu_missing_gradient_of_input()
    assert "my_kernels" not in export_as("Kernel.apply")
    assert "import their.library\n" in export_as("'their.library:relu'")
    assert "result = torch.relu(input)" in export_as("torch.relu")


def test_an_imported_op_gets_its_tensors_by_name_when_one_is_left_out(here, monkeypatch):
    here.write(
        "their_norms.py", "def norm(input, weight=None, bias=None):\n    return input + bias"
    )
    monkeypatch.syspath_prepend(here.folder)
    op = replace(find_op("relu"), implementation="their_norms:norm", built_in=False)
    monkeypatch.setitem(DECLARED, "relu", op)
    case = case_of("relu", input=[1.0], bias=[2.0], grad=[1.0])
    failure = Failure("error", "forward", "TypeError")
    evidence = replace(made_up(failure=failure), case=case, request=Request(case, {}))
    exported = {"__name__": "exported"}
    exec(texts_of(evidence, "a")["test_a.py"], exported)
    exported["TestRelu"]().test_relu_error_in_forward()
    assert exported["kernel_of_input_bias"](1, 2) == 3


@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        ("lambda input: input", "not defined at the top level"),
        ("uses_an_object", "an object that cannot be copied"),
        ("loads_a_library", "a path of this machine"),
        ("uses_the_fuzzer", "imports gradfuzz"),
    ],
)
def test_an_op_that_cannot_stand_alone_is_refused(export_as, expression, reason):
    with pytest.raises(UsageError, match=reason):
        export_as(expression)


def test_a_users_own_assert_is_refused():
    with pytest.raises(UsageError, match="only gradfuzz can run"):
        texts_of(made_up(failure=Failure("violation", "assert", "assert x")), "a")


def test_nothing_is_written_over_or_beside_a_file_that_differs(tmp_path):
    write_new(tmp_path, {"a.md": "draft"})
    write_new(tmp_path, {"a.md": "draft"})
    with pytest.raises(UsageError, match="exists and differs"):
        write_new(tmp_path, {"test_a.py": "", "a.md": "another"})
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("a.md", "draft")]
    assert list(texts_of(made_up(), "../$(a) `b`")) == ["a_b.md", "test_a_b.py"]


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("cannot open '/home/ann/my_op/libk.so.1': no", "cannot open '<path>/libk.so.1': no"),
        ("in /home/ann", "in <path>"),
        ("at /data/a b/ops.py:12, /data/a b/x/k.cpp", "at <path>/ops.py:12, <path>/k.cpp"),
        ("~ann/k, ../k/k.bin and file:///srv/k", "<path>, <path> and <path>"),
        ("LIB=/a/b:/c/d", "LIB=<path>:<path>"),
        ("and/or 1/2/3 (a)/b/c x / y https://example.org/a/b", None),
    ],
)
def test_paths_go_and_other_slashes_stay(text, left):
    assert without_paths(text, [Path("/data/a b/ops.py")]) == (left or text)
