"""The host side of Ascend C, on a package that is built here from toy_package/."""

import json
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gradfuzz.emulator.errors import NotEmulated
from gradfuzz.emulator.packages import compiler, stand_ins
from gradfuzz.emulator.packages.package import loading_problems

SOURCES = Path(__file__).parent / "toy_package"
LINES = (SOURCES / "scale.cpp").read_text().splitlines()
FAULT = f"writes_past_tensor at scale.cpp:{1 + [*('the fault' in x for x in LINES)].index(True)}"
OP_FILE = """
    import gradfuzz
    from gradfuzz.strategies import shapes, tensor

    for name, careless in {"careful": False, "careless": True}.items():
        vectors = shapes(min_rank=1, max_rank=1, min_size=1)
        gradfuzz.define(
            name,
            reference=lambda x, careless: x * 2,
            implementation="toy:double",
            arguments=vectors.map(lambda s, c=careless: {"x": tensor(s), "careless": c}),
            dtypes=["float32"],
            formats=[],
        )
"""
RUN = "run --target emulator --op-file ops.py --properties gradients --max-elements 4000"
SCRIPT = """
    import json, torch, toy

    def outcome(op, x):
        try:
            return toy.call(op, x, factor=3.0).cpu().equal(3 * x.cpu())
        except RuntimeError as error:
            return str(error).partition("detail:")[2]

    x = torch.arange(1000.0).npu()
    queued = torch.zeros(2**20).npu()
    outcomes = {op: outcome(op, x) for op in ("Scale", "Cube", "NewApi", "NewTiling")}
    outcomes |= {"matrix": outcome("Scale", x.view(10, 100)), "strided": outcome("Scale", x[::2])}
    outcomes |= {"half": outcome("Scale", x.half()), "empty": outcome("Scale", x[:0])}
    outcomes["after queued work"] = outcome("Scale", (queued + 1).exp()[:1000])
    json.dump(outcomes, open("outcomes.json", "w"))
"""

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="Ascend C needs g++")


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.fixture(scope="module")
def installed(shared):
    put(shared.folder / "toy/__init__.py", (SOURCES / "toy.py").read_text())
    vendor = shared.folder / "toy/vendors/toys"
    tbe = vendor / "op_impl/ai_core/tbe"
    stems = {"Scale": "scale", "Cube": "cube", "NewApi": "new_api", "NewTiling": "scale"}
    tensors = {"input0": {"name": "x"}, "output0": {"name": "y"}}
    tensors = {role: {**tensor, "dtype": "float32"} for role, tensor in tensors.items()}
    config = {op: {**tensors, "opFile": {"value": stem}} for op, stem in stems.items()}
    put(tbe / "config/ascend910b/ops.json", json.dumps(config))
    functions = [{"kernelName": f"Scale_abc_{key}"} for key in (1, 2, 3)]
    put(tbe / "kernel/ascend910b/scale/Scale.json", json.dumps({"kernelList": functions}))
    put(tbe / "kernel/ascend910b/cube/Cube.json", json.dumps({"taskRation": "1:2"}))
    put(tbe / "toys_impl/dynamic/scale.cpp", (SOURCES / "scale.cpp").read_text())
    put(tbe / "toys_impl/dynamic/cube.cpp", "")
    put(tbe / "toys_impl/dynamic/new_api.cpp", '#include "newer_api.h"')

    def link(library, *words):
        put(library, "")
        subprocess.run([*words, "-shared", "-fPIC", "-Wl,-z,now", "-o", library], check=True)

    # It has to name libnnopbase.so as a real one does, and any library of that name will do.
    link(shared.folder / "libnnopbase.so", "gcc", "-Wl,-soname,libnnopbase.so", "-xc", "/dev/null")
    needs = "-Wl,--no-as-needed", shared.folder / "libnnopbase.so"
    link(vendor / "op_api/lib/libcust_opapi.so", "gcc", SOURCES / "op_api.c", *needs)
    options = "-std=c++17", "-D_GLIBCXX_USE_CXX11_ABI=0", f"-I{Path(stand_ins.__file__).parent}"
    link(tbe / "op_tiling/liboptiling.so", "g++", *options, SOURCES / "tiling.cpp")
    shared.write("ops.py", OP_FILE)
    return shared


@pytest.fixture(scope="module")
def emulated(installed):
    done = installed.gradfuzz("emulate", installed.write("calls.py", SCRIPT), TASK_QUEUE_ENABLE="1")
    return done.output, json.loads((installed.folder / "outcomes.json").read_text())


def test_a_script_runs_the_kernel_and_is_told_whose_it_is(emulated):
    output, outcomes = emulated
    assert [outcomes[name] for name in ("Scale", "empty", "after queued work")] == [True] * 3
    assert output.count("the Ascend C kernel Scale of toy ran emulated, not on NPU hardware") == 1


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("Cube", "not emulated: Cube with cube cores"),
        ("NewApi", "not emulated: NewApi with code that g++ refuses: new_api.cpp:1:10"),
        ("NewApi", "newer_api.h"),
        ("NewTiling", "not emulated: NewTiling with a tiling function that needs unheard_of"),
        ("matrix", "EZ1001: the tiling function of Scale fails: x must be a vector"),
        ("strided", "EZ1001: the input x is not contiguous"),
        ("half", "EZ1001: Scale not implemented for DT_FLOAT16"),
    ],
)
def test_a_call_that_cannot_run_says_why(emulated, call, words):
    assert words in emulated[1][call]


def test_a_run_reports_the_keys_that_it_reached_and_missed(installed):
    done = installed.gradfuzz(f"{RUN} --ops careful --cases 20")
    (kernel,) = done.op("careful")["kernels"]
    assert (done.status, sorted(kernel["reached"]), kernel["keys"]) == (0, ["1", "2"], [1, 2, 3])
    words = " ".join(done.output.split())
    assert "kernels of toy, emulated and not run on NPU hardware: Scale (tiling keys 1, 2)" in words
    assert "tiling keys not reached: Scale 3" in words


def test_a_fault_is_a_shrunk_finding_that_a_known_issue_can_name(installed):
    done = installed.gradfuzz(f"{RUN} --ops careless --cases 20")
    (finding,) = done.new
    assert (done.status, finding["elements"]) == (1, 65)
    tiling = "core 1 of 2; tiling key 2; careless=True factor=2 share.each=64 share.tail=1"
    assert re.search(rf"{FAULT}: .* \(Scale of toy, emulated\) \[{tiling}\]", finding["report"])
    entry = f'id = "tail"\nreason = "r"\nops = ["careless"]\nkinds = ["error"]\nerror = "{FAULT}"'
    installed.write("known.toml", f"format = 2\n[[issue]]\n{entry}\nown_op = true")
    options = "--target emulator --op-file ops.py --known known.toml --out findings"
    again = installed.gradfuzz(f"replay findings/{finding['case']} {options}")
    assert (again.status, again.summary["findings"][0]["issue"]) == (0, "tail")


def test_a_result_from_unwritten_memory_names_its_line_unless_it_is_dropped(installed):
    ops = """
        import gradfuzz
        from hypothesis.strategies import just

        def zeros(x):
            import toy

            return toy.call("Scale", x.contiguous(), factor=0.0)

        x = just({"x": gradfuzz.strategies.tensor([3], finite=True, differentiable=False)})
        for name, kernel in {"zeros": zeros, "drops": lambda x: zeros(x).fill_(0)}.items():
            gradfuzz.define(
                name,
                reference=lambda x: x * 0,
                implementation=kernel,
                arguments=x,
                dtypes=["float32"],
                formats=[],
            )
    """
    options = f"--op-file {installed.write('zeros.py', ops)} --properties gradients --cases 3"
    (finding,) = installed.gradfuzz(f"run --target emulator {options}").new
    line = 1 + [*("Muls" in line for line in LINES)].index(True)
    suspect = rf"is nan, .* suspect: reads_unwritten at scale.cpp:{line}: .* \[core 0 of 1; tiling"
    assert finding["op"] == "zeros"
    assert re.search(suspect, finding["report"])


def replayed_with(installed, compiler, options=""):
    operands = [{"name": n, "shape": [1], "dtype": "float32", "values": [1]} for n in ("x", "grad")]
    operands[0]["requires_grad"] = True
    case = {"format": 2, "op": "careful", "options": {"careless": False}, "operands": operands}
    installed.write("case.json", json.dumps(case))
    installed.write("cxx.py", f"import os; os.environ['CXX'] = {str(compiler)!r}")
    files = "case.json --op-file ops.py --preload cxx.py"
    return installed.gradfuzz(f"replay {files} --target emulator --out findings {options}")


def test_without_a_compiler_nothing_passes(installed):
    done = replayed_with(installed, "no-such-compiler")
    assert (done.status, done.op("careful")["outcomes"]) == (3, {"not-emulated": 1})
    assert done.output.count("no C++ compiler") == 1


def test_a_slow_compiler_makes_no_hang(installed):
    """It fails in the end, so that the test need not wait for g++ too."""
    slow = put(installed.folder / "slow", "#!/bin/sh\nsleep 4\nfalse")
    slow.chmod(0o755)
    done = replayed_with(installed, slow, "--timeout 3")
    assert (done.new, done.op("careful")["outcomes"]) == ([], {"not-emulated": 1})


def test_a_library_that_needs_more_of_cann_is_named_with_what_it_lacks(tmp_path, monkeypatch):
    library = put(tmp_path / "newer/op_api/lib/libcust_opapi.so", "")
    source = put(tmp_path / "api.c", "int NnopbaseNew(void); int f(void) { return NnopbaseNew(); }")
    subprocess.run(["gcc", "-shared", "-fPIC", "-Wl,-z,now", "-o", library, source], check=True)
    monkeypatch.setenv("ASCEND_CUSTOM_OPP_PATH", f"{tmp_path / 'newer'}:{tmp_path / 'absent'}:")
    assert list(loading_problems()) == [
        "the aclnn library of vendor newer does not load: undefined symbol: NnopbaseNew"
    ]


@pytest.fixture
def counting(tmp_path, monkeypatch):
    """An empty cache, and a compiler that logs each of its runs."""
    script = put(tmp_path / "counting", '#!/bin/sh\necho >>"$0.log"\nexec g++ "$@"')
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))
    monkeypatch.setattr(compiler, "_root", lambda: tmp_path)
    return lambda: len(script.with_suffix(".log").read_text())


def test_workers_that_want_one_library_compile_it_once(counting):
    with ThreadPoolExecutor(4) as pool:
        libraries = set(pool.map(lambda _: compiler.library_of("int one;", []), range(4)))
    assert (len(libraries), counting()) == (1, 1)


def test_an_edit_to_an_included_file_is_compiled(counting, tmp_path):
    header = put(tmp_path / "it's a folder/header.h", "int one;")
    source = f'#include "{header}"'
    first = compiler.library_of(source, [])
    assert (compiler.library_of(source, []), counting()) == (first, 1)
    header.write_text("int two = Undeclared();")
    with pytest.raises(NotEmulated, match=r"header\.h:1:11: error: 'Undeclared'"):
        compiler.library_of(source, [])
