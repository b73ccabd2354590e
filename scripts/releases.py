"""Runs the `npu` profile on the emulator with each of several torch_npu releases.

Ends with a table of which bug stands in which. docs/targets.md says more.
"""

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from release_table import table

ROOT = Path(__file__).resolve().parent.parent
# The folders whose cases each show one bug.
BUG_CASES = (ROOT / "corpus" / "known", ROOT / "corpus" / "releases")
# These would put another environment's packages before a release's own.
FOREIGN_VARIABLES = ("PYTHONPATH", "PYTHONHOME")


@dataclass(frozen=True)
class Release:
    # conda-forge's CPU build of the matching torch.
    torch: str
    # The names under which torch and torch_npu look for pybind11's registry, where they differ.
    registry_names: tuple[str, ...] = ()


RELEASES = {
    # The default build of this torch has another pybind11 altogether. This one differs from
    # the wheel only in the compiler's ABI tag.
    "2.7.1": Release(
        "pytorch=2.7.1=cpu_generic_py311_h3a40505_1",
        tuple(f"__pybind11_internals_v4_gcc_libstdcpp_cxxabi{tag}__" for tag in (1016, 1018)),
    ),
    "2.9.1": Release("pytorch=2.9.1=cpu_generic*"),
    "2.10.0": Release("pytorch=2.10.0=cpu_generic*"),
    "2.13.0": Release("pytorch=2.13.0=cpu_generic*"),
}
PYTHON = "3.11"

# pybind11 builds its registry in the empty slot that it finds under its name. So one slot under
# both names gives both libraries one registry, and torch need not be imported at start-up.
ALIAS = """\
import builtins
import ctypes

allocate, wrap = ctypes.CDLL(None)["calloc"], ctypes.pythonapi["PyCapsule_New"]
allocate.restype, wrap.restype = ctypes.c_void_p, ctypes.py_object
slot = ctypes.c_void_p(allocate(1, ctypes.sizeof(ctypes.c_void_p)))
for name in {names!r}:
    setattr(builtins, name, wrap(slot, None, None))
"""


class NotGreen(Exception):
    pass


def main() -> int:
    arguments = parse_arguments()
    folder, replays, problems = arguments.folder.resolve(), {}, {}
    names = list(dict.fromkeys(arguments.releases or RELEASES))
    for name in names:
        print(f"\n=== torch_npu {name} ===", flush=True)
        prefix, reports = folder / name, folder / "findings" / name
        try:
            build(name, prefix)
            replays[name], status = replay(name, prefix, reports / "replay")
            if not arguments.replay_only:
                fuzz(prefix, reports)
            if status:
                raise NotGreen(f"the replay ended with status {status}")
        except (NotGreen, OSError) as problem:
            problems[name] = str(problem)
    print(f"\n{table(replays)}\n" if replays else "")
    green = "the stored cases are green; not fuzzed" if arguments.replay_only else "green"
    for name in names:
        print(f"torch_npu {name} on the emulator (not NPU hardware): {problems.get(name, green)}")
    return 1 if problems else 0


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "releases", nargs="*", type=release_named, metavar="RELEASE", help=", ".join(RELEASES)
    )
    parser.add_argument(
        "--folder",
        type=Path,
        default=ROOT / ".releases",
        help="where the environments and their reports go (default: .releases)",
    )
    parser.add_argument("--replay-only", action="store_true", help="print the table; do not fuzz")
    return parser.parse_args()


def release_named(text: str) -> str:
    for name in RELEASES:
        if text in (name, name.rpartition(".")[0]):
            return name
    raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(RELEASES)}")


def build(name: str, prefix: Path) -> None:
    """Does nothing if the environment is up to date, and resumes a build that was cut short."""
    release, finished = RELEASES[name], prefix / "finished"
    inputs = [str(ROOT), (ROOT / "pyproject.toml").read_bytes(), release, ALIAS]
    fingerprint = hashlib.sha256(repr(inputs).encode()).hexdigest()
    if finished.is_file() and finished.read_text() == fingerprint:
        return
    if not shutil.which("micromamba"):
        raise NotGreen("not built: micromamba is not on the PATH")
    finished.unlink(missing_ok=True)
    verb = "install" if (prefix / "conda-meta").is_dir() else "create"
    conda = ["micromamba", verb, "-qy", "-p", prefix, "--override-channels", "-c", "conda-forge"]
    step("installing torch", *conda, f"python={PYTHON}", "pip", "pyyaml", release.torch)
    pip = [python_in(prefix), "-m", "pip", "install", "-q"]
    # Under this constraint pip fails rather than replace torch by a CUDA build of several GB.
    constraints = prefix / "constraints.txt"
    constraints.write_text(f"torch=={name}\n")
    step("installing gradfuzz", *pip, "-c", constraints, "-e", ROOT)
    # Some wheels ask for a torch whose version ends in +cpu, which conda-forge's does not.
    step("installing torch_npu", *pip, "--no-deps", f"torch-npu=={name}")
    if release.registry_names:
        packages = prefix / "lib" / f"python{PYTHON}" / "site-packages"
        (packages / "pybind11_alias.py").write_text(ALIAS.format(names=release.registry_names))
        (packages / "pybind11_alias.pth").write_text("import pybind11_alias\n")
    finished.write_text(fingerprint)


def replay(name: str, prefix: Path, out: Path) -> tuple[dict, int]:
    """The summary and the status. Unlike the profile, this runs every case whatever the time."""
    path = out / "summary.json"
    path.unlink(missing_ok=True)
    command = ["-m", "gradfuzz", "replay", *BUG_CASES, "--target", "emulator", "--out", out]
    status = run(python_in(prefix), *command)
    if not path.is_file():
        raise NotGreen(f"the replay ended with status {status}, and wrote no summary")
    summary = json.loads(path.read_text(encoding="utf-8"))
    if summary["errors"] or summary["ending"] != "complete" or summary["unreached"]:
        raise NotGreen(f"the replay did not finish: {'; '.join(summary['errors']) or 'cut short'}")
    if (found := summary["target"]["versions"]["torch_npu"]) != name:
        raise NotGreen(f"{prefix} holds torch_npu {found}; remove it to have it built again")
    return summary, status


def fuzz(prefix: Path, out: Path) -> None:
    options = ["--hypothesis-profile=npu", "--fuzz-target=emulator", f"--fuzz-out={out}"]
    if status := run(python_in(prefix), "-m", "pytest", "-q", *options):
        raise NotGreen(f"the npu profile ended with status {status}; see {out}")


def python_in(prefix: Path) -> Path:
    return prefix / "bin" / "python"


def step(doing: str, *command: str | Path) -> None:
    print(doing, flush=True)
    if run(*command):
        raise NotGreen(f"not built: {doing} failed")


def run(*command: str | Path) -> int:
    return subprocess.run(command, cwd=ROOT, env=clean_environment()).returncode


def clean_environment() -> dict[str, str]:
    variables = {name: text for name, text in os.environ.items() if name not in FOREIGN_VARIABLES}
    return variables | {"PYTHONNOUSERSITE": "1"}


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
