"""The command line and pytest, in one process and across workers."""

import shutil
import socket
import subprocess
import sys

import pytest

from gradfuzz import UsageError
from gradfuzz.catalog import select_ops, select_properties
from gradfuzz.model.property import PROPERTIES as DECLARED_PROPERTIES
from gradfuzz.run.seats import Seat
from gradfuzz.run.settings import Settings
from gradfuzz.store.corpus import SHIPPED

PROPERTIES = "--pyargs gradfuzz.properties --fuzz-max-elements 300"
BAD_CARD = """
    if func is aten.glu_backward.default:
        open(f"card-{args[0].device.index}", "w").close()
        if args[0].device.index == int(os.environ.get("BAD_CARD", 0)):
            return run() * 2
"""


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"cases": "0"}, "--cases '0'"),
        ({"time": "1h30"}, "--time '1h30'"),
        ({"timeout": "-1"}, "--timeout '-1'"),
        ({"cases": "5", "time": "5"}, "cannot be combined"),
        ({"preload": ["nowhere.py"]}, "--preload nowhere.py: no such file"),
        ({"imprecise": "maybe"}, "warn or fail"),
        ({"workers": "9" * 20}, "--workers '9+'"),
        ({"dtypes": "fp17"}, "fp17"),
        ({"shape": ["3x"]}, "3x"),
    ],
)
def test_a_bad_option_is_named(given, cause):
    with pytest.raises(UsageError, match=cause):
        Settings.parse(given)


def test_times_and_families_are_understood():
    assert [Settings.parse({"time": t}).seconds for t in ("8h", "1h30m", "90", "0.5m")] == [
        28800,
        5400,
        90,
        30,
    ]
    assert [op.name for op in select_ops("family:unpool, glu,glu")][2:] == ["max_unpool3d", "glu"]
    assert [len(Seat(worker, 3).part_of(range(10))) for worker in range(3)] == [4, 3, 3]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("run --ops gluu", "did you mean 'glu'"),
        ("run --target tpu9", "unknown target"),
        ("replay bad.json", "bad.json"),
    ],
)
def test_bad_usage_is_status_2(here, command, cause):
    here.write("bad.json", "{")
    done = here.gradfuzz(command)
    assert done.status == 2
    assert cause in done.output


def test_ops_lists_every_op_with_what_it_varies(here):
    output = here.gradfuzz("ops").output
    assert all(f"  {op.name}\n" in output for op in select_ops(None))
    assert "reduction=mean|none|sum" in output


def test_a_seed_repeats_a_run(here):
    def outcome(done):
        return done.summary["seeds"], {**done.op("cross_entropy"), "seconds": 0}

    run = "run --target cpu --ops cross_entropy --cases 40 --max-elements 999"
    # Hypothesis reads CI as it is imported, and then derandomizes.
    in_ci = ["-m", "gradfuzz", *run.split()]
    first = outcome(here.python(*in_ci, "--seed=5", CI="true"))
    assert first[0] == [5]
    assert outcome(here.gradfuzz(f"{run} --seed 5")) == first
    assert outcome(here.gradfuzz(f"{run} --seed 6"))[1] != first[1]


def test_the_order_of_properties_is_not_the_order_of_importing():
    before = select_properties(None)
    DECLARED_PROPERTIES["autocast"] = DECLARED_PROPERTIES.pop("autocast")
    assert select_properties(None) == before


def test_without_a_seed_even_ci_gets_a_fresh_one(monkeypatch):
    monkeypatch.setenv("CI", "true")
    monkeypatch.setattr("secrets.randbelow", lambda limit: 271828)
    assert Settings.parse({}).seed == 271828


def test_other_suites_pay_nothing(here):
    here.write(
        "test_other.py",
        """
        import os, sys

        def test_other():
            assert not {"torch", "numpy", "pydantic", "gradfuzz.settings"} & set(sys.modules)
            assert "TORCH_DEVICE_BACKEND_AUTOLOAD" not in os.environ
    """,
    )
    done = here.python("-m", "pytest")
    assert (done.status, "1 passed" in done.output) == (0, True)
    assert not (here.folder / "findings").exists()
    assert " torch\n" not in here.python("-X", "importtime", "-m", "gradfuzz", "--help").output


def test_pytest_replays_and_generates(here):
    command = (
        f"-m pytest {PROPERTIES} --hypothesis-profile=npu --fuzz-ops mse_loss,prelu --fuzz-cases 40"
        " --fuzz-seed 1 --hypothesis-show-statistics"
    )
    done = here.python(*command.split())
    assert done.status == 0, done.output
    assert "xfailed" in done.output
    assert "format: 29" in done.output.partition("gradfuzz statistics")[2]
    assert all(op["properties"]["backward_twice"]["passed"] for op in done.summary["ops"])
    assert "aclop" in done.output
    assert "not NPU hardware" in done.output.splitlines()[-1]


def test_pytest_keeps_to_the_usual_ops_and_a_replayed_op_is_owed_no_search(here):
    own = here.folder / "own"
    own.mkdir()
    # On the emulator it falls back to the CPU, so nothing of this op is compared.
    shutil.copy(SHIPPED / "known/npu-det-gradient-transposed.json", own / "own_det.json")
    collected = here.pytest(f"{PROPERTIES} --fuzz-corpus own --collect-only -q").output
    assert "[own_det]" in collected
    assert "[npu-nll-zeroes-weight]" in collected
    assert "[npu-det-gradient-transposed]" not in collected
    chosen = "-k (own_det)or(test_gradients)and(mish)"
    done = here.pytest(f"{PROPERTIES} --fuzz-corpus own --fuzz-cases 9 --fuzz-seed 1 {chosen}")
    assert (done.status, len(done.summary["replayed"])) == (0, 1), done.output


def test_pytest_shows_one_minimal_finding_and_tries_it_first_next_time(here):
    here.plant(BAD_CARD)
    command = f"-m pytest {PROPERTIES} --fuzz-ops glu --fuzz-preload fault.py".split()
    done = here.python(*command, "--fuzz-cases=20", "--hypothesis-seed=7", CI="true")
    assert (done.status, done.summary["seeds"]) == (1, [7])
    assert [(finding["shrunk"], finding["elements"]) for finding in done.new] == [(True, 2)]
    assert done.output.count("gradfuzz replay findings/glu-") == 1
    assert "def test_gradients" not in done.output
    case = f"findings/{done.new[0]['case']}"
    again = here.python(*command, "--fuzz-cases=1", "--lf")
    first = again.summary["replayed"][0]
    assert (again.status, first["path"], first["status"]) == (1, case, "still fails")


def test_pytest_fails_without_its_target(here):
    done = here.pytest(f"{PROPERTIES} --fuzz-target npu --fuzz-ops glu")
    assert (done.status, "1 failed" in done.output) == (3, True)
    assert "set_env.sh" in done.output
    # pytest gives each file in properties/ a line.
    assert len(done.output.splitlines()) < 32


def test_each_worker_gets_a_card_and_reports_back(here):
    here.plant(BAD_CARD)
    done = here.gradfuzz(
        "run --ops glu --cases 21 --max-elements 99 --workers 2 --preload fault.py", BAD_CARD="1"
    )
    assert (done.status, done.summary["cases"]) == (1, 21)
    assert sorted(path.name for path in here.folder.glob("card-*")) == ["card-0", "card-1"]
    (finding,) = done.new
    assert "emulator:1" in finding["replay_options"]
    assert done.case(finding)["op"] == "glu"


def test_pytest_with_workers_prints_a_finding_once(here):
    here.plant(BAD_CARD.replace("== int(os", "!= 9 + int(os"))
    done = here.pytest(f"{PROPERTIES} --fuzz-ops glu --fuzz-cases 20 --fuzz-preload fault.py -n 2")
    assert (done.status, len(done.new), len(list(here.folder.glob("card-*")))) == (1, 1, 2)
    assert done.output.count("gradfuzz replay findings/glu-") == 1


def test_a_remote_worker_needs_none_of_our_files(here, tmp_path_factory):
    remote = tmp_path_factory.mktemp("remote")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        # execnet's own server, on a socket that is already bound to loopback.
        serve = (
            "import socket, sys; from execnet.script import socketserver as s;"
            "from execnet.gateway_base import get_execmodel;"
            "s.execmodel = get_execmodel('thread');"
            "s.startserver(socket.socket(fileno=int(sys.argv[1])), loop=False)"
        )
        command = [sys.executable, "-c", serve, str(listener.fileno())]
        server = subprocess.Popen(
            command, cwd=remote, pass_fds=[listener.fileno()], stdout=subprocess.DEVNULL
        )
        gateway = f"socket=127.0.0.1:{listener.getsockname()[1]}"
    here.plant(BAD_CARD)
    # This path names another file in every process, so the worker cannot share ours.
    preload = "/proc/self/cwd/fault.py"
    try:
        done = here.gradfuzz(
            f"run --ops glu --cases 10 --max-elements 99 --tx {gateway} --preload {preload}"
        )
    finally:
        server.kill()
        server.wait()
    assert (done.status, done.summary["cases"]) == (1, 10), done.output
    assert done.case(done.new[0])["op"] == "glu"
    assert "\n  host     127.0.0.1\n" in done.output
    assert list(remote.rglob("card-0"))
    assert not list(remote.rglob("findings"))
