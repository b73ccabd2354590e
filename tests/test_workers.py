"""Workers and their processes: starts, spares, deaths, and what is left behind."""

import contextlib
import os
import textwrap
import time
from pathlib import Path

import pytest

from gradfuzz.catalog import find_op
from gradfuzz.model.case import UPSTREAM, Case, Operand
from gradfuzz.model.errors import TargetError, UsageError
from gradfuzz.model.recipes import Recipe
from gradfuzz.model.values import arrays_of
from gradfuzz.targets import target as target_module
from gradfuzz.targets.limits import documented_limit
from gradfuzz.targets.messages import Request
from gradfuzz.targets.nursery import Nursery
from gradfuzz.targets.spec import TargetSpec
from gradfuzz.targets.target import Target

HEADER = """
import ctypes, os, sys, time
from pathlib import Path
import torch
import torch.nn.functional as F

HERE = Path(__file__).parent


def on_relu(act):
    relu = F.relu
    F.relu = lambda input, inplace=False: (act(input), relu(input))[1]
"""


def case_of(op="relu", *, shape=(2, 4), dtype="float32", format=-1, **options):
    names = ["input", "target"] if op.endswith("_loss") else ["input"]
    operands = [Operand(n, shape, dtype, Recipe("uniform", 1), format, None, True) for n in names]
    upstream = Operand(UPSTREAM, shape, dtype, Recipe("uniform", 2), format)
    return Case(op, (*operands, upstream), options)


def ask(target, case=None, timeout=60):
    case = case or case_of()
    target.submit(Request(case, arrays_of(find_op(case.op), case)))
    return target.collect(timeout)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


@pytest.fixture(scope="module")
def nursery():
    """One for every test, in an environment that silences torch_npu in each way that there is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_CPP_LOG_LEVEL", "ERROR")
        for name in ("DISABLED_WARNING", "WARNING_DISABLE", "FALLBACK_CPU_DISABLE"):
            patch.setenv(f"TORCH_NPU_{name}", "1")
        patch.setenv("RANK", "1")
        started = Nursery(TargetSpec("emulator", chip="Ascend310P3", preload=(Path("any"),)))
    with contextlib.closing(started):
        yield started


@pytest.fixture
def start(nursery, tmp_path):
    targets = []

    def start(preload="", name="cpu", *, pulse=lambda: None, spare=False, **settings):
        path = tmp_path / f"preload{len(targets)}.py"
        path.write_text(HEADER + textwrap.dedent(preload))
        if name == "emulator":
            settings = {"chip": "Ascend310P3", "jit": False, **settings}
        spec = TargetSpec(name, preload=(path,), **settings)
        targets.append(Target(spec, nursery, pulse, spare=spare))
        return targets[-1]

    yield start
    for target in targets:
        target.close()


@pytest.fixture
def starts_are_slow(monkeypatch):
    monkeypatch.setattr(target_module, "_SLOW_START_SECONDS", 0)
    monkeypatch.setattr(target_module, "_PAUSES_BEFORE_RETRY", (0, 0))


def pids(folder):
    file = folder / "pids"
    return file.read_text().split() if file.exists() else []


NOTE_PID = """
with open(HERE / "pids", "a") as file:
    print(os.getpid(), file=file)
"""
WAIT_FOR_GATE = """
while not (HERE / "gate").exists():
    time.sleep(0.01)
"""


def test_a_start_blocks_nobody_and_outlives_a_pulse_that_raises(start, tmp_path):
    def pulse():
        if pids(tmp_path) and not (tmp_path / "gate").exists():
            raise KeyboardInterrupt

    target = start(NOTE_PID + WAIT_FOR_GATE, pulse=pulse)
    with pytest.raises(KeyboardInterrupt):
        target.wait()
    assert (target.is_ready, target.is_fresh, target.starts) == (False, True, 0)
    (tmp_path / "gate").touch()
    assert not ask(target).failures
    assert (len(pids(tmp_path)), target.starts, target.is_fresh) == (1, 1, False)


FAILS_ITS_FIRST_COPIES = """
from gradfuzz.targets.adapter import Adapter

if len((HERE / "pids").read_text().split()) <= {starts}:
    Adapter.check_health = lambda self: 1 / 0
"""


def test_a_first_start_on_an_upset_card_is_tried_again(start, tmp_path, starts_are_slow):
    assert not ask(start(NOTE_PID + FAILS_ITS_FIRST_COPIES.format(starts=2))).failures
    assert len(pids(tmp_path)) == 3


def test_a_card_that_stays_upset_is_given_up(start, tmp_path, starts_are_slow):
    with pytest.raises(TargetError, match="cpu fails on a plain copy"):
        start(NOTE_PID + FAILS_ITS_FIRST_COPIES.format(starts=9)).wait()
    assert len(pids(tmp_path)) == 3


def test_a_start_is_timed_while_nobody_waits(start):
    target = start("time.sleep(0.2)")
    until(lambda: target.start_seconds)
    measured = target.start_seconds
    target.wait()
    assert target.start_seconds == measured >= 0.2


@pytest.mark.usefixtures("starts_are_slow")
def test_a_spare_takes_over_at_once_and_the_next_is_started(start, tmp_path):
    target = start(NOTE_PID, spare=True)
    ask(target)
    until(lambda: target._spare.info)
    target.retire()
    assert (target.is_ready, target.is_fresh, target.starts) == (True, True, 2)
    until(lambda: len(pids(tmp_path)) == 3)
    target.close()
    until(lambda: not any(map(is_alive, pids(tmp_path))))


def test_a_worker_whose_card_went_bad_while_it_waited_is_replaced_without_blame(start, tmp_path):
    target = start(
        """
        clone, started_after = torch.Tensor.clone, (HERE / "reset").exists()
        torch.Tensor.clone = lambda x: clone(x) * ((HERE / "reset").exists() == started_after)
        on_relu(lambda x: 1 / ((HERE / "reset").exists() == started_after))
        """
    )
    target.wait()
    (tmp_path / "reset").touch()
    reply = ask(target)
    assert (reply.failures, sorted(reply.results), target.starts) == (
        [],
        ["input.grad", "output"],
        2,
    )


@pytest.mark.usefixtures("starts_are_slow")
def test_a_card_that_cannot_be_shared_is_restarted_in_turn(start):
    target = start(
        """
        import fcntl
        card = open(HERE / "card", "w")
        fcntl.flock(card, fcntl.LOCK_EX | fcntl.LOCK_NB)
        """,
        spare=True,
    )
    for _ in range(4):
        assert not ask(target).failures
        until(lambda: target._spare is None or target._spare.start_error)
        target.retire()
    target.wait()
    assert (target.starts, target._spare) == (5, None)


@pytest.mark.usefixtures("starts_are_slow")
def test_a_spare_that_died_waiting_is_no_crash_of_the_next_case(start, tmp_path):
    target = start(NOTE_PID, spare=True)
    ask(target)
    until(lambda: target._spare.info)
    os.kill(int(pids(tmp_path)[1]), 9)
    until(lambda: target._spare.has_died)
    target.retire()
    assert not ask(target).failures


@pytest.mark.usefixtures("starts_are_slow")
def test_a_restart_is_tried_three_times(start, tmp_path):
    target = start(NOTE_PID + "assert not (HERE / 'broken').exists(), 'card lost'")
    ask(target)
    (tmp_path / "broken").touch()
    target.retire()
    with pytest.raises(TargetError, match=r"did not come back.*card lost"):
        target.wait()
    assert len(pids(tmp_path)) == 1 + 3


def test_a_first_start_is_tried_once_and_keeps_its_kind_of_error(start, tmp_path):
    with pytest.raises(TargetError, match="ZeroDivisionError"):
        start(NOTE_PID + "1 / 0").wait()
    assert len(pids(tmp_path)) == 1
    with pytest.raises(UsageError, match="line"):
        start("def").wait()


def test_sys_exit_is_named(start):
    with pytest.raises(TargetError, match=r"sys.exit\(0\).*preload0.py"):
        start("sys.exit(0)").wait()
    (failure,) = ask(start("on_relu(lambda x: sys.exit('enough'))")).failures
    assert "sys.exit('enough')" in failure.message


def test_a_crash_is_a_crash_though_a_child_holds_the_socket(start, tmp_path):
    target = start("""
        if os.fork() == 0:
            # Out of the worker's group, so that ending the group does not close the socket.
            os.setsid()
            while not (HERE / "gate").exists():
                time.sleep(0.01)
            os._exit(0)
        on_relu(lambda x: ctypes.string_at(0))
    """)
    try:
        (failure,) = ask(target, timeout=20).failures
    finally:
        (tmp_path / "gate").touch()
    assert (failure.kind, "SIGSEGV" in failure.message) == ("crash", True)


def test_a_hang_ends_the_worker_and_an_uncollected_reply_is_never_read(start):
    target = start("on_relu(lambda x: time.sleep(600 if x.dim() == 1 else 0))")
    assert [f.kind for f in ask(target, case_of(shape=(3,)), timeout=0.05).failures] == ["hang"]
    case = case_of(shape=(5, 5))
    target.submit(Request(case, arrays_of(find_op("relu"), case)))
    assert ask(target).results["output"][1].shape == (2, 4)
    assert target.starts == 3


def test_a_pause_of_the_fuzzer_and_its_worker_is_no_hang(start, monkeypatch):
    """To a process that is paused and resumed, the clock simply jumps."""
    real_time, paused = time.monotonic, []
    target = start(
        """
        def wait(x):
            while not (HERE / "resumed").exists():
                time.sleep(0.01)

        on_relu(wait)
        """,
        pulse=lambda: pause_once(),
    )

    def pause_once():
        if target.starts:
            paused.append(True)
        if len(paused) == 3:
            target.spec.preload[0].with_name("resumed").touch()

    monkeypatch.setattr(time, "monotonic", lambda: real_time() + 3600 * bool(paused))
    assert (ask(target).failures, len(paused) >= 3) == ([], True)


def test_a_worker_killed_for_memory_is_excused(start, monkeypatch):
    kills = iter(range(9))
    monkeypatch.setattr(target_module, "_oom_kills", lambda: next(kills))
    reply = ask(start("on_relu(lambda x: os.kill(os.getpid(), 9))"))
    assert (reply.excuse, reply.failures) == ("out-of-memory", [])


def test_a_pool_leaves_no_semaphores_and_others_keep_theirs(start, tmp_path):
    pool = """
        import multiprocessing, subprocess
        locks = [multiprocessing.get_context("spawn").Lock() for _ in range(3)]
        helper = subprocess.Popen(["sleep", "600"])
        names = ["/dev/shm/sem." + lock._semlock.name[1:] for lock in locks]
        Path(__file__).with_suffix(".txt").write_text(" ".join([str(helper.pid), *names]))
        on_relu(lambda x: (print("last words", flush=True), ctypes.string_at(0)))
    """
    doomed, other = start(pool), start(pool)
    doomed.wait()
    other.wait()
    (helper, *its), (_, *others) = (
        (tmp_path / f"preload{n}.txt").read_text().split() for n in "01"
    )
    assert all(map(os.path.exists, its + others))
    assert ask(doomed).failures[0].message.endswith("last words")
    until(lambda: not any(map(os.path.exists, its)) and not is_alive(helper))
    assert all(map(os.path.exists, others))
    other.close()
    until(lambda: not any(map(os.path.exists, others)))


def test_targets_of_every_kind_share_a_nursery(start):
    tell = "on_relu(lambda x: 1 / (not torch.are_deterministic_algorithms_enabled()))"
    targets = [start(tell, "emulator"), start(tell, "emulator", deterministic=True), start(tell)]
    assert [bool(ask(target).failures) for target in targets] == [False, True, False]
    assert ["npu_swiglu" in target.info.absent for target in targets] == [False, False, True]
    assert "npu_scaled_masked_softmax" in targets[0].info.always_aclop


@pytest.mark.parametrize(("jit", "route"), [(None, "EZ3002"), (False, "EZ1001")])
def test_no_jit_moves_base_formats_to_aclnn(start, jit, route):
    # This chip refuses bfloat16, and each route has its own tag for that.
    reply = ask(start(name="emulator", jit=jit), case_of(dtype="bfloat16"))
    assert (route in reply.detail, reply.refusal, reply.spoilt) == (True, "stated", False)


def test_a_worker_outlasts_many_aclop_refusals_and_still_computes(start):
    target = start(name="emulator")
    before = ask(target, case_of(format=3)).results["input.grad"][1]
    for _ in range(20):
        assert ask(target, case_of(dtype="bfloat16", format=3)).refusal == "stated"
    assert (ask(target, case_of(format=3)).results["input.grad"][1] == before).all()
    assert target.starts == 1


def test_a_documented_limit_explains_the_emulators_refusal(start):
    target = start(name="emulator")
    for width, refused in [(6, True), (32, False)]:
        input = Operand("input", (2, width), "float32", Recipe("uniform", 1), requires_grad=True)
        upstream = Operand(UPSTREAM, (2, width // 2), "float32", Recipe("uniform", 2))
        case = Case("npu_swiglu", (input, upstream), {"dim": -1})
        assert bool(ask(target, case).refusal) == refused
        assert bool(documented_limit(case, target.info, "forward")) == refused


def test_compiler_files_go_to_one_folder_outside_the_working_one(start, tmp_path, monkeypatch):
    (tmp_path / "working").mkdir()
    monkeypatch.chdir(tmp_path / "working")
    target = start(
        """
        with open(HERE / "seen", "a") as file:
            print(os.getcwd(), os.environ["ACL_OP_COMPILER_CACHE_DIR"], file=file)
        on_relu(lambda x: ctypes.string_at(0))
        """,
        "emulator",
    )
    ask(target)
    target.wait()
    first, second = (tmp_path / "seen").read_text().splitlines()
    working, cache = map(Path, first.split())
    assert (first, working.name, cache.is_dir()) == (second, "working", True)
    assert working not in cache.parents


@pytest.mark.parametrize(
    ("text", "dead"),
    [
        ("OPS function error: Mul, error code is 500002\\nE40021: Failed to compile Op", True),
        ("OPS function error: Mul, error code is 500002\\nEZ3002: unsupported data type", False),
    ],
)
def test_a_compiler_that_compiles_nothing_stops_the_start(start, text, dead):
    preload = f"def fail(*_):\n    raise RuntimeError('{text}')\ntorch.mul = torch.add = fail"
    expected = pytest.raises(TargetError, match=r"aclop route.*E40021.*scipy")
    with expected if dead else contextlib.nullcontext():
        assert start(preload, "emulator").info.formats


def test_a_fallback_is_heard_once_and_remembered_by_operator(start):
    target = start("on_relu(lambda x: x.dtype == torch.float16 and F.huber_loss(x, x))", "emulator")
    huber = case_of("huber_loss", reduction="none")
    cases = [case_of(), huber, huber, case_of(dtype="float16"), case_of()]
    replies = [ask(target, case) for case in cases]
    assert [r.fallback for r in replies] == [None, *["aten::huber_loss"] * 3, None]
    assert (target.starts, [r.failures for r in replies]) == (1, [[]] * 5)
    for name, (_, values) in replies[1].results.items():
        assert (values == replies[2].results[name][1]).all()


def test_a_fallback_inside_a_composite_is_seen(start):
    target = start(
        """
        def backward_only(x):
            if x.dtype == torch.float16:
                torch.ops.aten.huber_loss_backward(*[x.detach()] * 3, 0, 1.0)
        on_relu(backward_only)
        """,
        "emulator",
    )
    dtypes = ["float16", "float32", "float16"]
    fallbacks = [ask(target, case_of(dtype=dtype)).fallback for dtype in dtypes]
    assert fallbacks == ["aten::huber_loss_backward.out", None, "aten::huber_loss_backward.out"]


def test_a_kernel_that_falls_back_for_one_dtype_keeps_its_other_passes(start):
    target = start(
        """
        import warnings
        notices = [b"The operator aten::hardtanh will fallback to run on the CPU and may be slow"]

        def hardtanh(x, low=-1, high=1):
            if x.dtype != torch.float16:
                return torch.ops.aten.hardtanh.out(x, low, high, out=torch.empty_like(x))
            os.write(2, notices.pop() if notices else b"")
            return x.cpu().clamp(low, high).to(x.device)

        warnings.simplefilter("ignore")
        library = torch.library.Library("aten", "IMPL")
        library.impl("hardtanh", hardtanh, "PrivateUse1")
        """,
        "emulator",
    )
    dtypes = ["float32", "float16", "float16", "float32", "float16"]
    replies = [ask(target, case_of("hardtanh", dtype=dtype)) for dtype in dtypes]
    assert [r.failures for r in replies] == [[]] * 5
    assert [bool(r.fallback) for r in replies] == [dtype == "float16" for dtype in dtypes]


def test_the_case_that_wears_a_worker_out_still_has_its_inputs_checked(start):
    # The aclop route resizes this bias and then fails, which leaks an entry each time.
    formats = {"input": 3, "bias": -1, UPSTREAM: -1}
    operands = [Operand(n, (1,), "float32", Recipe("uniform", 1), f) for n, f in formats.items()]
    case = Case("layer_norm", tuple(operands), {"normalized_shape": (1,)})
    target = start(name="emulator")
    replies = [ask(target, case) for _ in range(24)]
    assert replies[-1].spoilt
    assert all("mutated-input" in [f.kind for f in reply.failures] for reply in replies)
