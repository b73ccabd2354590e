"""Each way in which a device or a night can go wrong, injected for real."""

import contextlib
import json
import signal
import time
from pathlib import Path

import pytest

from gradfuzz.store.casefile import CaseFile

RUN = "run --target cpu --seed 1 --max-elements 200 --properties gradients --preload fault.py"
FAULTS = """
    if state.get("poisoned"):
        raise RuntimeError("device lost, error code is 507035")
    if args and isinstance(args[0], torch.Tensor) and args[0].numel() > 16:
        if func is aten.glu_backward.default:
            ctypes.string_at(0)
        if func is aten.leaky_relu_backward.default:
            time.sleep(3600)
        if func is aten.elu_backward.default:
            state["poisoned"] = True
            raise RuntimeError("device lost, error code is 507035")
        if func is aten.hardtanh_backward.default:
            # Counted over all workers, so that each goes on where the last left off.
            with open("calls", "a") as calls:
                calls.write(".")
            if random.Random(os.path.getsize("calls")).random() < 1 / 3:
                return run() + 1
        if func is aten._softmax_backward_data.default:
            raise torch.OutOfMemoryError("NPU out of memory")
"""
WRONG_RELU = """
    if func is aten.threshold_backward.default:
        open(f"worker-{os.getpid()}-{os.getppid()}", "w").close()
        return run() * 2
"""


@pytest.fixture(scope="module")
def night(shared):
    shared.plant(FAULTS)
    return shared.gradfuzz(
        f"{RUN} --ops glu,leaky_relu,selu,relu6,softmax,relu --cases 60 --timeout 2"
    )


@pytest.mark.parametrize(
    ("op", "kind", "flaky", "elements"),
    [
        ("glu", "crash", False, 34),
        ("leaky_relu", "hang", False, 17),
        ("selu", "error", False, 17),
        ("softmax", "error", False, 17),
        ("relu6", "wrong-value", True, 17),
    ],
)
def test_a_fault_is_reported_once_with_a_minimal_case(night, op, kind, flaky, elements):
    (finding,) = (finding for finding in night.new if finding["op"] == op)
    assert (finding["kind"], finding["flaky"]) == (kind, flaky)
    assert elements <= finding["elements"] <= 2 * elements
    assert night.op(op)["outcomes"]["passed"] > 5


def test_the_run_goes_on_and_blames_no_other_op(night):
    assert (night.status, len(night.new)) == (1, 5)
    assert night.op("relu")["cases"] >= 60
    assert "SIGSEGV" in night.output


def test_silent_poison_is_traced_to_the_case_that_caused_it(here):
    here.plant("""
        if func is aten.threshold_backward.default:
            result = run() + 1 if state.get("poisoned") else run()
            state["poisoned"] = state.get("poisoned") or args[0].numel() > 100
            return result
    """)
    done = here.gradfuzz(f"{RUN} --ops relu --cases 100")
    assert [(100 < f["elements"] <= 200, f["flaky"]) for f in done.new] == [(True, True)]


def test_a_device_that_will_not_come_back_ends_the_run(here):
    here.plant("""
        if os.path.exists("dead"):
            raise RuntimeError("device lost")
        if func is aten.glu_backward.default and args[0].numel() > 16:
            open("dead", "w").close()
            os.abort()
    """)
    done = here.gradfuzz(f"{RUN} --ops relu,glu,elu --cases 50")
    assert done.status == 3
    assert "did not come back" in done.summary["errors"][0]
    assert done.op("relu")["cases"] == 50
    assert (here.folder / "findings/report.html").exists()


def test_a_stale_cache_is_stored_with_the_call_that_filled_it(here):
    here.plant("""
        if func is aten.softplus.default:
            options = state.setdefault((args[0].shape, args[0].dtype), args[1:])
            return func(args[0], *options)
    """)
    done = here.gradfuzz(f"{RUN} --ops softplus --cases 60 --properties gradients,repeatable")
    finding = next(finding for finding in done.new if finding["property"] == "repeatable")
    replay = f"replay findings/{finding['case']} --target cpu --preload fault.py"
    assert "still fails" in here.gradfuzz(replay).output


def running(here):
    """The worker and its parent, for each worker that has run a case."""
    pids = {int(pid) for path in here.folder.glob("worker-*") for pid in path.name.split("-")[1:]}
    assert pids
    alive = []
    for pid in pids:
        stat = Path(f"/proc/{pid}/stat")
        # The process may end at any moment, also between opening this file and reading it.
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            alive += [pid] if stat.read_text().split()[2] != "Z" else []
    return alive


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.parametrize(
    ("number", "workers"), [(signal.SIGINT, 1), (signal.SIGHUP, 1), (signal.SIGTERM, 2)]
)
def test_a_signal_writes_the_reports_and_invents_nothing(here, number, workers):
    here.plant("""
        if func is aten.threshold_backward.default:
            open(f"worker-{os.getpid()}-{os.getppid()}", "w").close()
            state["calls"] = state.get("calls", 0) + 1
            if state["calls"] > 20:
                open("stuck", "w").close()
                time.sleep(3600)
    """)
    # Under nohup the run would inherit the order to ignore SIGHUP, and rightly obey it.
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    process = here.start(
        "-m", "gradfuzz", *f"{RUN} --ops relu --time 1h --timeout 1h --workers {workers}".split()
    )
    signal.signal(signal.SIGHUP, before)
    wait_until((here.folder / "stuck").exists)
    process.send_signal(number)
    done = here.finish(process)
    assert (done.status, done.summary["ending"], done.summary["findings"]) == (0, "interrupted", [])
    assert done.summary["cases"] >= 20
    wait_until(lambda: not running(here))


def test_after_sigkill_findings_are_whole_and_no_worker_is_left(here):
    here.plant(WRONG_RELU)
    process = here.start("-m", "gradfuzz", *f"{RUN} --ops relu --time 1h".split())
    wait_until((here.folder / "findings/report.html").exists)
    process.kill()
    done = here.finish(process)
    assert done.summary["ending"] == "running"
    assert CaseFile.read(here.folder / "findings" / done.new[0]["case"]).op == "relu"
    wait_until(lambda: not running(here))


def test_a_full_disk_leaves_no_torn_file(here):
    here.plant(WRONG_RELU)
    # A limit on file size fails a write half-way, as a full disk does.
    limited = (
        "import resource; from gradfuzz.cli import main;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)); main()"
    )
    done = here.python("-B", "-c", limited, *f"{RUN} --ops relu --cases 20".split())
    assert done.status == 3
    assert "cannot write to findings: File too large" in done.output
    assert "relu: wrong gradient of input" in done.output
    (case,) = (p for p in (here.folder / "findings").rglob("*") if p.is_file() and p.stat().st_size)
    assert CaseFile.read(case).finding.kind == "wrong-value"


def test_two_runs_share_a_folder(here):
    here.plant("""
        if func in (aten.threshold_backward.default, aten.elu_backward.default):
            open(f"began-{func}", "w").close()
            while sum(name.startswith("began-") for name in os.listdir()) < 2:
                time.sleep(0.05)
            return run() * 2
    """)
    runs = [
        here.start("-m", "gradfuzz", *f"{RUN} --ops {op} --cases 20 --timeout 100".split())
        for op in ("relu", "selu")
    ]
    done = [here.finish(process) for process in runs][-1]
    assert sorted(finding["op"] for finding in done.new) == ["relu", "selu"]
    assert all(done.case(finding)["op"] == finding["op"] for finding in done.new)
    assert len([json.loads(p.read_text()) for p in here.folder.glob("findings/runs/*.json")]) == 2
