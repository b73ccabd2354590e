"""`make setup`, in a copy of the checkout and with a pip that only records what it is asked."""

import json
import os
import platform
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import tomli

from gradfuzz.targets.spec import is_ascend_host

ROOT = Path(__file__).parent.parent
CPU_TORCH = "torch==2.13.0+cpu"
PIP = """
import json, os, pathlib, sys

words = sys.argv[1:]
with open(os.environ["PIP_CALLS"], "a") as calls:
    print(json.dumps(words), file=calls)
if os.environ.get("PIP_FAILS_ON") in words and "--index-url" not in words:
    sys.exit(1)
if "--dest" in words:
    folder = pathlib.Path(words[words.index("--dest") + 1])
    folder.mkdir(exist_ok=True)
    (folder / "torch.whl").touch()
"""

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")
without_npu = pytest.mark.skipif(is_ascend_host(), reason="an Ascend driver cannot be hidden")


class Checkout:
    def __init__(self, folder):
        self.folder, self.root = folder, folder / "a checkout"
        shutil.copytree(ROOT / "scripts", self.root / "scripts")
        (self.root / "gradfuzz").symlink_to(ROOT / "gradfuzz")
        for name in ("Makefile", "pyproject.toml"):
            shutil.copy(ROOT / name, self.root)
        for tool, source in {"pip": PIP, "pytest": "import sys; print(sys.argv[1:])"}.items():
            (folder / "tools" / tool).mkdir(parents=True)
            (folder / "tools" / tool / "__init__.py").touch()
            (folder / "tools" / tool / "__main__.py").write_text(source)
        self.env = {"PATH": os.environ["PATH"], "PYTHONPATH": str(folder / "tools")}

    def make(self, *words, **env):
        log = self.folder / "calls"
        log.write_text("")
        env = {**self.env, "PIP_CALLS": str(log), **env}
        done = subprocess.run(
            ["make", *words], cwd=self.root, env=env, capture_output=True, text=True
        )
        calls = map(json.loads, log.read_text().splitlines())
        # Neither the look for pip nor the look for packages installs anything.
        self.pip = [call for call in calls if call[-1] not in ("--version", "setuptools")]
        return done

    def setup(self, python=sys.executable, **env):
        return self.make("setup", f"PYTHON={python}", **env)

    def ascend_environment(self, **versions):
        """Makes this an Ascend host, and returns the interpreter of a venv with these packages."""
        self.env["ASCEND_HOME_PATH"] = str(self.folder)
        home = self.folder / "host"
        venv.create(home, symlinks=True)
        (packages,) = home.glob("lib/*/site-packages")
        for name, version in versions.items():
            (packages / f"{name}.py").touch()
            info = packages / f"{name}-{version}.dist-info"
            info.mkdir()
            (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        return home / "bin" / "python"

    @property
    def constraints(self):
        return (self.root / ".venv" / "constraints.txt").read_text().split()


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


@without_npu
def test_the_cpu_build_goes_in_first_and_stays(checkout):
    assert checkout.setup().returncode == 0
    download, wheel, project = checkout.pip
    assert download[-1] == CPU_TORCH
    assert wheel[-1].endswith("torch.whl")
    assert project[1] == "-c"
    assert project[-2:] == ["-e", ".[emulator,dev]"]
    assert checkout.constraints == [CPU_TORCH]


@without_npu
def test_pytorchs_index_serves_only_the_wheel_that_pip_cannot_find(checkout):
    assert checkout.setup(PIP_FAILS_ON=CPU_TORCH).returncode == 0
    assert ["--index-url" in call for call in checkout.pip] == [False, True, False, False]
    assert "--no-deps" in checkout.pip[1]


@without_npu
def test_setup_is_redone_only_after_a_failure_or_a_change(checkout):
    failed = checkout.setup(PIP_FAILS_ON="-e")
    assert failed.returncode != 0
    assert "try again" in failed.stderr
    assert checkout.make("setup").returncode == 0
    assert "-e" in checkout.pip[-1]

    assert checkout.make("setup").returncode == 0
    assert checkout.pip == []

    with (checkout.root / "pyproject.toml").open("a") as file:
        file.write("# changed\n")
    assert checkout.make("setup").returncode == 0
    assert "-e" in checkout.pip[-1]


@pytest.mark.parametrize("ascend", [True, pytest.param(False, marks=without_npu)])
def test_with_no_packages_to_be_had_it_stops_at_once_with_the_remedy(checkout, ascend):
    versions = {"torch": "2.6.0", "torch_npu": "2.6.0"}
    python = checkout.ascend_environment(**versions) if ascend else sys.executable
    done = checkout.setup(python, PIP_FAILS_ON="setuptools")
    assert (done.returncode, checkout.pip) == (2, [])
    command = f"download_wheels.py --python 3.{sys.version_info.minor} --cpu {platform.machine()}"
    assert f"{command}{'' if ascend else ' --emulator'}\n" in done.stderr
    assert "PIP_NO_INDEX=1 PIP_FIND_LINKS=wheels make setup" in done.stderr


def download_wheels(checkout, *options):
    log = checkout.folder / "calls"
    script = checkout.root / "scripts/download_wheels.py"
    env = {**checkout.env, "PIP_CALLS": str(log)}
    subprocess.run([sys.executable, script, *options], env=env, check=True)
    return list(map(json.loads, log.read_text().splitlines()))


def test_the_wheels_for_an_ascend_host_are_all_that_it_installs_but_torch(checkout):
    project = tomli.loads((ROOT / "pyproject.toml").read_text())
    needed = {*project["build-system"]["requires"], *project["project"]["dependencies"]}
    needed |= {*project["project"]["optional-dependencies"]["dev"], "exceptiongroup", "numpy<2"}
    calls = download_wheels(checkout, "--python", "3.10", "--cpu", "aarch64")
    assert needed - {word for call in calls for word in call} == {"torch>=2.6"}
    for call in calls:
        assert {"--python-version=3.10", "--platform=manylinux_2_28_aarch64"} <= set(call)


def test_the_wheels_for_the_emulator_have_the_cpu_build(checkout):
    torch, rest = download_wheels(checkout, "--python", "3.13", "--cpu", "x86_64", "--emulator")
    assert (torch[-1], "--no-deps" in torch) == (CPU_TORCH, True)
    assert {CPU_TORCH, "torch-npu==2.13.0", "--find-links"} <= set(rest)


@without_npu
def test_a_venv_made_by_hand_is_used_and_never_removed(checkout):
    venv.create(checkout.root / ".venv", symlinks=True)
    (checkout.root / ".venv" / "mine").touch()
    assert "not built by make" in checkout.setup().stderr
    assert checkout.make("setup").returncode == 0
    assert "-e" in checkout.pip[-1]
    assert (checkout.root / ".venv" / "mine").exists()


def test_an_ascend_host_keeps_the_torch_of_its_own_venv(checkout):
    python = checkout.ascend_environment(torch="2.6.0+cpu", torch_npu="2.6.0.post1", numpy="1.26.4")
    assert checkout.setup(python).returncode == 0
    (install,) = checkout.pip
    assert install[-2:] == ["-e", ".[dev]"]
    assert checkout.constraints == ["torch==2.6.0+cpu", "torch_npu==2.6.0.post1", "numpy<2"]
    where = [
        checkout.root / ".venv/bin/python",
        "-c",
        "import torch_npu; print(torch_npu.__file__)",
    ]
    assert subprocess.check_output(where, text=True).startswith(str(python.parent.parent))
    (shared,) = checkout.root.glob(".venv/lib/*/site-packages/host.pth")
    assert [Path(line).name for line in shared.read_text().splitlines()] == ["site-packages"]


@without_npu
def test_a_build_of_ones_own_is_kept_for_the_emulator(checkout):
    python = checkout.ascend_environment(torch="2.7.1+cpu", torch_npu="2.7.1+gitabc")
    del checkout.env["ASCEND_HOME_PATH"]
    assert "No NPU here: using torch==2.7.1+cpu" in checkout.setup(python).stdout
    assert [call[-1] for call in checkout.pip] == [".[dev]"]
    assert checkout.constraints == ["torch==2.7.1+cpu", "torch_npu==2.7.1+gitabc"]


def test_fuzz_remembers_the_interpreter_and_passes_args(checkout):
    checkout.setup(checkout.ascend_environment(torch="2.10.0", torch_npu="2.10.0"))
    done = checkout.make("fuzz", "ARGS=--fuzz-ops glu")
    assert "['--hypothesis-profile=npu', '--fuzz-ops', 'glu']" in done.stdout
    assert checkout.pip == []


@without_npu
def test_the_emulators_torch_is_dropped_once_cann_appears(checkout):
    checkout.setup()
    (checkout.root / ".venv" / "emulated").touch()
    python = checkout.ascend_environment(torch="2.7.1", torch_npu="2.7.1")
    assert checkout.setup(python).returncode == 0
    assert not (checkout.root / ".venv" / "emulated").exists()


@pytest.mark.parametrize(
    ("versions", "message"),
    [
        ({}, "has no torch and no torch_npu"),
        ({"torch": "2.6.0"}, "has no torch_npu"),
        ({"torch": "2.1.0", "torch_npu": "2.1.0"}, "needs torch and torch_npu 2.6 or newer"),
    ],
)
def test_an_ascend_host_without_a_usable_torch_gets_none_installed(checkout, versions, message):
    done = checkout.setup(checkout.ascend_environment(**versions))
    assert done.returncode != 0
    assert message in done.stderr
    assert not (checkout.root / ".venv").exists()


@pytest.mark.parametrize(
    ("pretence", "message"),
    [
        ("sys.version_info = (3, 9, 18)", "needs Python 3.10 or newer"),
        ("sys.modules['ensurepip'] = None", "cannot make a virtual environment"),
    ],
)
def test_an_unfit_interpreter_is_named_with_the_remedy(checkout, pretence, message):
    python = checkout.ascend_environment(torch="2.6.0", torch_npu="2.6.0")
    (checkout.folder / "tools" / "sitecustomize.py").write_text(f"import sys; {pretence}")
    done = checkout.setup(python)
    assert done.returncode != 0
    assert message in done.stderr
    assert "Traceback" not in done.stderr
