"""What the adapters make of errors, CANN's limits, and doctor's forecast. No worker is started."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from gradfuzz.commands import doctor
from gradfuzz.model.case import UPSTREAM, Case, Operand
from gradfuzz.model.errors import TargetError
from gradfuzz.model.pytorch import torch
from gradfuzz.targets import ascend, ascend_setup
from gradfuzz.targets.adapter import Adapter
from gradfuzz.targets.decomposing import Decomposing
from gradfuzz.targets.fallbacks import Fallbacks
from gradfuzz.targets.limits import documented_limit
from gradfuzz.targets.messages import Reply
from gradfuzz.targets.spec import TargetInfo, TargetSpec

ACLOP = "Run:OpParamMaker.cpp:1 OPS function error: {}, error code is 500002"


@pytest.fixture
def adapter(monkeypatch, tmp_path):
    statistics = {"allocated_bytes": {"all": {"current": 512}}}
    npu = SimpleNamespace(memory_stats_as_nested_dict={0: statistics}.get)
    monkeypatch.setattr(ascend, "import_torch_npu", lambda *_: SimpleNamespace(npu=npu))
    monkeypatch.setattr(ascend, "redirect_files", lambda _: None)
    return ascend.AscendAdapter(TargetSpec("npu"), tmp_path)


def classified(adapter, error):
    reply = Reply()
    adapter.classify(RuntimeError(error) if isinstance(error, str) else error, reply)
    return reply


@pytest.mark.parametrize(
    ("text", "refusal", "excuse", "spoilt"),
    [
        ("call aclnnGlu failed, error code is 161002", "implied", None, False),
        ("call aclnnGlu failed, detail:EZ1001", "implied", None, False),
        ("failed, error code is 561002\nEZ9999: Inner Error!", "implied", None, False),
        ("error code is 161002\nEZ1001: self not implemented for DT_BF16", "stated", None, False),
        (ACLOP.format("Relu") + "\nEZ3002: Optype [Relu]", "stated", None, False),
        ("error code is 500002\nSolution: see if it is not supported", "implied", None, False),
        ("unsupport cast from FRACTAL_NZ", "stated", None, False),
        ("Current operator do not support internal format", "stated", None, False),
        ("aclnnGlu or aclnnGluGetWorkspaceSize not in libopapi.so", "stated", None, False),
        ("error code is 507035\nEZ9999: the instruction is not supported", None, None, True),
        ("error code is 107019\nEZ1001: timeout", None, None, True),
        ("The Inner error is reported as above", None, None, True),
        ("malloc failed, error code is 207001", None, "out-of-memory", True),
        ("NPU out of memory. Tried to allocate", None, "out-of-memory", False),
        ("'aten::huber_loss' is not supported: CPU fallback is disabled", None, "fallback", False),
        ("error code is 500002\ngradfuzz-emulator: inconsistent call", None, None, False),
        ("Dimension out of range", None, None, False),
    ],
)
def test_ascend_errors(adapter, text, refusal, excuse, spoilt):
    reply = classified(adapter, text)
    assert (reply.refusal, reply.excuse, reply.spoilt) == (refusal, excuse, spoilt)


@pytest.mark.parametrize(
    ("error", "refusal"),
    [
        (NotImplementedError(), "stated"),
        ("\"glu\" not implemented for 'Half'", "stated"),
        ("nll_loss2d does not have a deterministic implementation", "stated"),
        ("binary_cross_entropy and BCELoss are unsafe to autocast", "stated"),
        (TypeError("unsupported operand type(s) for +: 'NoneType' and 'int'"), None),
        ("index 3 is out of bounds", None),
    ],
)
def test_refusals_that_any_backend_can_state(adapter, tmp_path, error, refusal):
    assert classified(Adapter(TargetSpec("cpu"), tmp_path), error).refusal == refusal
    assert classified(adapter, error).refusal == refusal


@pytest.mark.parametrize(("kernel", "entries_each"), [("Relu", 1), ("Identity", 2)])
def test_a_worker_is_replaced_before_torch_npus_stack_of_32_grows(adapter, kernel, entries_each):
    worn_out = []
    for _ in range(32):
        classified(adapter, ACLOP.format(kernel))
        worn_out.append(adapter.is_worn_out())
    assert 20 <= (worn_out.index(True) + 1) * entries_each <= 28


def test_a_compiler_that_cannot_start_ends_the_run(adapter):
    with pytest.raises(TargetError, match="installation is broken"):
        classified(adapter, "AclSetCompileopt failed, error code is 500001")


@pytest.mark.parametrize(
    ("text", "described"),
    [
        (
            "Run:build/CMakeFiles/torch_npu.dir/compiler_depend.ts:218 failed\n[Error]: stock\n"
            "E40021: [PID: 7] 2025-01-02-03:04:05.678.901 Failed to compile Op [Relu].\nmore",
            "Run: failed E40021: Failed to compile Op [Relu].",
        ),
        (
            "failed\nE89999: Inner Error!\nE89999: [PID: 7] bad axis[FUNC:Infer][LINE:9]",
            "failed E89999: Inner Error! E89999: bad axis",
        ),
        (
            "failed, detail:EZ9999: Inner Error!\n TraceBack (most recent call last):\n no tiling",
            "failed, detail:EZ9999: Inner Error! no tiling",
        ),
        ("bad byte \udcff\nboilerplate", "bad byte \\udcff"),
    ],
)
def test_error_text_keeps_its_cause_and_nothing_that_varies(adapter, text, described):
    assert adapter.describe(RuntimeError(text)) == f"RuntimeError: {described}"


def test_memory_in_use(adapter, tmp_path):
    assert adapter.memory_in_use() == 512
    assert Adapter(TargetSpec("cpu"), tmp_path).memory_in_use() is None


def test_the_users_own_cache_folder_is_kept(monkeypatch, tmp_path):
    environment = {"ASCEND_CACHE_PATH": "/theirs"}
    monkeypatch.setattr(ascend_setup.os, "environ", environment)
    monkeypatch.setattr(ascend_setup, "tempfile", SimpleNamespace())
    ascend_setup.redirect_files(tmp_path)
    assert environment["ASCEND_CACHE_PATH"] == "/theirs"
    assert "ACL_OP_COMPILER_CACHE_DIR" not in environment
    assert environment["ASCEND_WORK_PATH"].startswith(str(tmp_path))


@pytest.mark.parametrize(
    ("notice", "operator"),
    [
        ("The operator 'mine::op' will fall back to run on the CPU.", "mine::op"),
        (
            "kernel [mine.out] is not supported. Now this kernel is running on CPU.",
            "aten::mine.out",
        ),
        ("Now this operator will fallback to run on the CPU", "an operator"),
    ],
)
def test_a_fallback_that_cannot_be_watched_holds_for_its_op(notice, operator):
    fallbacks = Fallbacks()
    cases = [("glu", f"other text\n{notice}\n"), ("relu", ""), ("glu", "")]
    assert [fallbacks.after_case(*case) for case in cases] == [operator, None, operator]


A2 = TargetInfo("npu", True, chip="Ascend910B3")
INFERENCE = replace(A2, chip="Ascend310P3")


def call(op, *operands, **options):
    return Case(op, operands, options)


def operand(name, *shape, dtype="float32", format=-1):
    return Operand(name, shape, dtype, (1.0,), format)


X, GRAD = operand("input", 2, 32), operand(UPSTREAM, 2, 32)
HALF, NO_ROWS = replace(X, dtype="float16"), operand("input", 0, 32)


@pytest.mark.parametrize(
    ("case", "info", "stage", "words"),
    [
        (call("relu", replace(X, shape=(3,), format=3), GRAD), A2, "cast", "ranks"),
        (call("relu", replace(X, shape=(0, 2), format=3), GRAD), A2, "cast", "empty"),
        (call("relu", replace(X, dtype="int64", format=3), GRAD), A2, "cast", "int64"),
        (call("max_unpool1d", X, operand(UPSTREAM, 2, 31)), A2, "forward", "as many"),
        (call("max_unpool1d", NO_ROWS, operand(UPSTREAM, 0, 31)), A2, "forward", "as many"),
        (call("max_unpool2d", replace(X, dtype="bfloat16"), GRAD), A2, "forward", "bfloat16"),
        (call("mse_loss", X, replace(HALF, name="target"), GRAD), A2, "backward", "one dtype"),
        (call("binary_cross_entropy", X, replace(HALF, name="weight"), GRAD), A2, "forward", "wei"),
        (call("npu_swiglu", HALF, GRAD, dim=1), INFERENCE, "forward", "64 bytes"),
        (call("npu_geglu", X, GRAD, approximate=0), INFERENCE, "backward", "tanh"),
    ],
)
def test_a_case_that_breaks_a_limit(case, info, stage, words):
    assert words in documented_limit(case, info, stage)
    assert documented_limit(case, replace(info, name="cpu"), stage) is None


@pytest.mark.parametrize(
    ("case", "info", "stage"),
    [
        (call("relu", replace(X, format=3), GRAD), A2, "cast"),
        (call("relu", replace(X, shape=(3,), format=3), GRAD), A2, "forward"),
        (call("max_unpool1d", X, GRAD), A2, "forward"),
        (call("max_unpool1d", X, operand(UPSTREAM, 2, 31)), replace(A2, jit=True), "forward"),
        (call("mse_loss", X, replace(HALF, name="target"), GRAD), A2, "forward"),
        (call("npu_swiglu", HALF, GRAD, dim=1), A2, "forward"),
        (call("npu_swiglu", HALF, GRAD, dim=0), INFERENCE, "forward"),
        (call("npu_geglu", X, GRAD, approximate=1), INFERENCE, "backward"),
    ],
)
def test_a_case_within_the_limits(case, info, stage):
    assert documented_limit(case, info, stage) is None


def test_aclnns_limits_hold_for_a_tiled_operand_if_aclnn_is_what_refused():
    case = call("binary_cross_entropy", X, replace(HALF, name="weight", format=3), GRAD)
    assert documented_limit(case, A2, "forward", "EZ3002: op type BinaryCrossEntropy") is None
    assert "weight" in documented_limit(case, A2, "forward", "call aclnnBinaryCrossEntropy failed")


def test_a_backward_kernels_limit_holds_where_a_tangent_calls_it():
    case = call("mse_loss", X, replace(HALF, name="target"), GRAD)
    assert "one dtype" in documented_limit(case, A2, "forward", "call aclnnMseLossBackward failed")
    assert documented_limit(case, A2, "forward", "call aclnnMseLoss failed") is None


def test_doctors_forecast_follows_what_compiling_costs():
    assert "under 23 aclop cases" in doctor._coverage(A2, 150, 3, 3)
    assert "--no-jit" in doctor._coverage(replace(A2, jit=True), 150, 3, 3)
    assert "under 135 mixes" in doctor._coverage(A2, 150, 0.5, 0.001)


def test_doctor_names_a_version_that_is_too_old():
    assert "CANN 8.1.RC1 is too old" in doctor._about_versions({"CANN": "8.1.RC1"})
    assert "too old" not in doctor._about_versions({"CANN": "unknown", "torch": "2.13.0+cpu"})


def test_decomp_decomposes_a_composite_op_under_inference_mode_too():
    x = torch.tensor([1.0, -1.0], dtype=torch.float16)
    by_the_kernel = x.log_softmax(0)
    with Decomposing() as mode:
        mode.active = True
        decomposed = x.log_softmax(0)
        with torch.inference_mode():
            in_inference = x.log_softmax(0)
    assert in_inference.tolist() == decomposed.tolist() != by_the_kernel.tolist()
