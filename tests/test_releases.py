"""Older releases: their corpus, and scripts/releases.py with a micromamba that only pretends."""

import subprocess
import sys
from pathlib import Path

import pytest
from emulator_process import needs_emulator

from gradfuzz.emulator.wheel import TRIED_RELEASES
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.corpus import OLDER_RELEASES, corpus_folders, known_files
from gradfuzz.store.known import KNOWN_FILE, read_known
from gradfuzz.targets.spec import TargetInfo

SCRIPT = Path(__file__).parent.parent / "scripts" / "releases.py"
# Serves as micromamba and, once that has linked it into an environment, as its python.
TOOL = """
import json, os, pathlib, sys

me, words = pathlib.Path(sys.argv[0]), sys.argv[1:]
is_python = me.name == "python"
prefix = me.parent.parent if is_python else pathlib.Path(words[words.index("-p") + 1])
action = words[1] if is_python else "micromamba"
with open(os.environ["CALLS"], "a") as calls:
    print(action, file=calls)
fails = os.environ["FAILS"] == f"{action} {prefix.name}"
if action == "micromamba" and not fails and not prefix.exists():
    for folder in ("bin", "conda-meta", "lib/python3.11/site-packages"):
        (prefix / folder).mkdir(parents=True)
    (prefix / "bin/python").symlink_to(me)
if action == "gradfuzz" and os.environ["FAILS"] != f"summary {prefix.name}":
    bugs = ["always"] + ["old", "npu-log-softmax-out-falls-back@x"] * (prefix.name == "2.7.1")
    summary = {
        "errors": [], "ending": "complete", "unreached": [],
        "target": {"versions": {"torch_npu": prefix.name}},
        "findings": [{"status": "known", "issue": bug} for bug in bugs],
        "replayed": [{"path": "corpus/old.json", "status": "passes"}],
    }
    out = pathlib.Path(words[-1])
    out.mkdir(parents=True, exist_ok=True)
    (out / "summary.json").write_text(json.dumps(summary))
sys.exit(int(fails))
"""


@pytest.fixture
def releases(tmp_path):
    (tmp_path / "micromamba").write_text(f"#!{sys.executable} -S\n{TOOL}")
    (tmp_path / "micromamba").chmod(0o755)

    def releases(*words, fails="", path=tmp_path):
        log = tmp_path / "calls"
        log.write_text("")
        command = [sys.executable, "-S", SCRIPT, "--folder", tmp_path / "envs", *words]
        env = {"PATH": str(path), "CALLS": str(log), "FAILS": fails}
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        done.calls = log.read_text().split()
        return done

    return releases


def test_it_covers_the_tried_releases_and_builds_each_once(releases):
    first, second = releases(), releases("2.10")
    assert (first.returncode, second.returncode) == (0, 0)
    assert first.stdout.endswith(
        "".join(
            f"torch_npu {name} on the emulator (not NPU hardware): green\n"
            for name in TRIED_RELEASES
        )
    )
    assert second.calls == ["gradfuzz", "pytest"]


def test_the_table_has_the_bugs_that_differ_with_outright_ones_apart(releases):
    outright, _, lesser = releases("2.7.1", "2.10.0").stdout.partition("| Lost precision |")
    assert "| `old` | **yes** | no |" in outright
    assert "| `npu-log-softmax-out-falls-back` | **yes** | not run |" in lesser
    assert "stand in each of 2.7.1, 2.10.0: 1\n" in lesser


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ("micromamba", "not built: installing torch failed"),
        ("pip", "not built: installing gradfuzz failed"),
        ("gradfuzz", "the replay ended with status 1"),
        ("summary", "the replay ended with status 0, and wrote no summary"),
        ("pytest", "the npu profile ended with status 1"),
    ],
)
def test_one_release_that_is_not_green_fails_the_command_and_spares_the_rest(releases, step, cause):
    done = releases("2.9.1", "2.10.0", fails=f"{step} 2.9.1")
    failed, other = done.stdout.splitlines()[-2:]
    assert (done.returncode, cause in failed, other.endswith(": green")) == (1, True, True)


def test_bad_usage_is_explained(releases, tmp_path):
    assert "'2.1' is not one of 2.7.1" in releases("2.1").stderr
    done = releases("2.10", path=tmp_path / "empty")
    assert (done.returncode, "micromamba is not on the PATH" in done.stdout) == (1, True)


def test_entries_for_older_releases_are_loaded_and_excuse_nothing_on_the_current_one():
    assert OLDER_RELEASES / KNOWN_FILE in known_files(corpus_folders(()))
    current = TargetInfo("emulator", False, versions={"torch_npu": TRIED_RELEASES[-1]})
    issues = read_known([OLDER_RELEASES / KNOWN_FILE])
    assert issues
    for issue in issues:
        last_seen = TargetInfo("npu", True, versions=issue.until)
        assert issue.applies_to(last_seen)
        assert issue.applies_to(current) == (issue.until == current.versions)
        assert CaseFile.read(issue.case).op in issue.ops


@needs_emulator
def test_their_cases_leave_a_run_on_the_current_release_green_and_quiet(here):
    done = here.gradfuzz("replay --target emulator", str(OLDER_RELEASES))
    assert (done.status, done.summary["notes"], done.summary["no_longer_failing"]) == (0, [], [])
    # This one is met through a tiled buffer, in a call that is right without it.
    assert "npu-nll-zeroes-weight" in [finding["issue"] for finding in done.summary["findings"]]
