"""What each target really compares, and what it says when it cannot."""

import pytest

from gradfuzz.store.known import SHIPPED

SMALL = "--seed 1 --max-elements 300"


def formats_with(op, outcome):
    return {cell["format"] for cell in op["cells"] if cell["outcomes"].get(outcome)}


@pytest.mark.parametrize("target", ["cpu", "decomp", "emulator"])
def test_no_false_alarm_on_any_op(here, target):
    done = here.gradfuzz(f"run --target {target} --cases 25 --seed 1 --max-elements 2048")
    assert (done.status, done.new, done.summary["no_longer_failing"]) == (0, [], [])
    untested = [op["op"] for op in done.summary["ops"] if op["cases"] < 25]
    assert len(untested) == (0 if target == "emulator" else 8)
    gaps = (here.folder / "findings/report.html").read_text().partition("<h2>Gaps")[2]
    assert all(name.startswith("npu_") and name in gaps for name in untested)
    assert "fused kernel was not tested" in done.output


@pytest.mark.parametrize("target", ["decomp", "emulator"])
def test_the_cpus_known_bugs_are_no_news_on_a_target_that_shares_its_code(here, target):
    cases = map(str, sorted(SHIPPED.glob("known/torch-*.json")))
    done = here.gradfuzz(f"replay --target {target}", *cases)
    assert (done.status, done.new) == (0, [])
    assert "torch-prod-16-bit-product" not in done.summary["no_longer_failing"]


def test_decomp_never_pairs_a_16_bit_forward_with_a_backward_that_refuses_it(here):
    done = here.gradfuzz(f"run --target decomp --ops multi_margin_loss --cases 40 {SMALL}")
    cells = done.op("multi_margin_loss")["cells"]
    refused = {cell["dtype"] for cell in cells if "unsupported" in cell["outcomes"]}
    assert (done.status, refused) == (0, {"float16", "bfloat16"})


@pytest.fixture(scope="module")
def obstructed(shared):
    shared.plant("""
        import torch_npu
        if func is aten.glu.default and args[0].dtype == torch.bfloat16:
            raise RuntimeError("call aclnnGlu failed, 161002\\nEZ1001: no DT_BFLOAT16")
        if func is aten.glu.default and args[0].dim() == 3:
            raise RuntimeError("call aclnnGlu failed, 161002\\nEZ1001: [PID: 7] rank")
        if func is aten.elu.default:
            torch.complex(args[0].float(), args[0].float())
        if func is aten.hardtanh.default and not state.get("said"):
            state["said"] = os.write(2, b"'aten::hardtanh' will fall back to run on the CPU.")
    """)
    ops = "glu,selu,relu6,huber_loss,relu"
    return shared.gradfuzz(
        f"run --target emulator --ops {ops} --cases 80 {SMALL} --preload fault.py"
        " --properties gradients"
    )


def test_a_refused_cell_is_counted_and_a_refusal_within_a_cell_is_a_bug(obstructed):
    cells = obstructed.op("glu")["cells"]
    assert {cell["dtype"] for cell in cells if "unsupported" in cell["outcomes"]} == {"bfloat16"}
    (finding,) = obstructed.new
    shape = obstructed.case(finding)["operands"][0]["shape"]
    assert (finding["kind"], len(shape), finding["elements"] <= 2) == ("error", 3, True)
    assert "an empty tensor" not in finding["report"]
    assert "PID" not in finding["report"]


def test_a_missing_kernel_is_named_and_is_no_finding(obstructed):
    assert "the emulator has no aclnnComplex kernel" in obstructed.op("selu")["notes"]
    assert obstructed.op("selu")["outcomes"]["not-emulated"] > 50
    assert "failed" not in obstructed.op("selu")["outcomes"]


@pytest.mark.parametrize("op", ["huber_loss", "relu6"])
def test_a_fallback_that_is_announced_once_never_counts_as_a_pass(obstructed, op):
    assert obstructed.op(op)["outcomes"]["fallback"] > 50
    assert op in obstructed.output.partition("Gaps")[2]
    assert "fallback" not in obstructed.op("relu")["outcomes"]


def test_silently_downgraded_formats_fail_the_run(here):
    here.write("off.py", "import torch\ntorch.npu.config.allow_internal_format = False")
    done = here.gradfuzz(f"run --target emulator --ops relu --cases 80 {SMALL} --preload off.py")
    assert (done.status, done.new) == (3, [])
    assert formats_with(done.op("relu"), "passed") == {0}
    assert formats_with(done.op("relu"), "downgraded") == {3, 4, 29}
    assert "never obtained" in done.output.splitlines()[-1]


def test_a_broken_compiler_is_one_message(here):
    here.plant("""
        if func is aten.relu.default:
            raise RuntimeError("AclSetCompileopt failed, error code is 500001")
    """)
    done = here.gradfuzz("run --target emulator --ops relu,glu --preload fault.py")
    assert (done.status, done.new) == (3, [])
    assert "the CANN installation is broken" in done.output


def test_a_card_that_goes_down_during_a_start_is_no_broken_installation(here):
    here.plant("""
        if not os.path.exists("went-down") and "npu_format_cast" in str(func):
            open("went-down", "w").close()
            state["is_down"] = True
        if state.get("is_down"):
            raise RuntimeError("the card was reset")
    """)
    done = here.gradfuzz(f"run --target emulator --ops relu --cases 5 {SMALL} --preload fault.py")
    assert (done.status, (here.folder / "went-down").exists()) == (0, True)


@pytest.mark.parametrize(
    ("target", "environment"), [("npu", {}), ("auto", {"ASCEND_HOME_PATH": "/nowhere"})]
)
def test_an_npu_that_is_not_there_never_falls_back(here, target, environment):
    done = here.gradfuzz(f"run --target {target} --ops relu", **environment)
    assert (done.status, done.summary["cases"], done.summary["target"]["hardware"]) == (3, 0, False)
    assert "set_env.sh" in done.output


def test_auto_says_how_to_get_the_emulator(here):
    done = here.gradfuzz(
        f"run --ops relu --cases 5 {SMALL}", CC="/nowhere", XDG_CACHE_HOME=str(here.folder)
    )
    assert (done.status, done.summary["target"]["name"]) == (0, "decomp")
    assert "C compiler" in done.output


@pytest.mark.parametrize("option", ["--chip Ascend910A", "--chip Ascend310P3", "--jit"])
def test_other_chips_and_jit(here, option):
    ops = "mse_loss,cross_entropy,softmax,glu,elu"
    done = here.gradfuzz(f"run --target emulator {option} --ops {ops} --cases 60 {SMALL}")
    assert (done.status, done.new) == (0, [])
    assert "JIT" in done.summary["target"]["label"]
    assert ("bfloat16" in done.summary["target"]["dtypes"]) == (option == "--jit")
    for op in done.summary["ops"]:
        passed = formats_with(op, "passed")
        # Format 3 suits 4-D logits, where a known issue excuses any answer under an ignore_index.
        if op["op"] == "cross_entropy":
            passed |= formats_with(op, "garbage") & {3}
        assert passed == {0, 3, 4, 29}, op["op"]


def test_the_fused_add_relu_is_used_and_its_overwrite_found(here):
    (here.folder / "mx_driving").mkdir()
    here.write("mx_driving/fused.py", "from mx_driving import npu_add_relu")
    here.write(
        "mx_driving/__init__.py",
        """
        import torch

        def npu_add_relu(x, y):
            result = torch.relu(x + y)
            # copy_ would raise on an expanded x, which is another finding.
            if x.numel() >= 2_000_000 and x.is_contiguous():
                x.data.copy_(result)
            return result
    """,
    )
    plain = "--properties gradients --dtypes fp32 --formats 0"
    done = here.gradfuzz(f"run --target emulator --ops add_relu --cases 4 {plain}")
    hits = [finding["issue"] for finding in done.summary["findings"]]
    assert (done.status, hits) == (0, ["npu-add-relu-overwrites-x"])
    # This stand-in launches no kernel.
    assert "not compared in the fused kernel AddRelu" in done.output
    assert "was not tested" not in done.output


def test_inductor_never_passes_eagerly(here):
    done = here.gradfuzz("run --target inductor --ops relu --cases 2", TORCHDYNAMO_DISABLE="1")
    assert (done.status, done.summary["cases"]) == (3, 0)
    assert "eagerly" in done.output


def test_doctor_says_what_it_obtained(here):
    done = here.gradfuzz("doctor --chip Ascend910A")
    assert done.status == 0
    assert "float16   formats 0, 3, 4, 29 obtained" in done.output
    assert "bfloat16  this chip lacks it" in done.output
    for told in ["--no-jit", "CANN 8.2", "s to start", "in a new shape", "findings/summary.json"]:
        assert told in done.output


def test_a_dead_aclop_route_is_status_3_and_doctor_says_what_to_send(here):
    done = here.gradfuzz("doctor --target emulator", ACL_OP_INIT_MODE="2")
    assert (done.status, "unset ACL_OP_INIT_MODE" in done.output) == (3, True)
    advice = done.output.partition("run `gradfuzz ")[2].partition("`")[0]
    done = here.gradfuzz(advice, ACL_OP_INIT_MODE="2")
    assert (done.status, "ACL_OP_INIT_MODE" in done.summary["errors"][0]) == (3, True)


def test_a_library_that_replaces_a_torch_function_is_what_gets_tested(here):
    here.write(
        "library.py",
        """
        import torch.nn.functional as F

        F.glu = lambda x, dim, glu=F.glu: glu(x, dim) * 2
    """,
    )
    done = here.gradfuzz(f"run --target cpu --ops glu --cases 10 {SMALL} --preload library.py")
    assert [(f["kind"], f["result"]) for f in done.new] == [("wrong-value", "output")]
