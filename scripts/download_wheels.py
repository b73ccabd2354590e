"""Fills wheels/ with all that `make setup` needs on a host that has no network.

It runs on any machine that has one, whatever its own CPU and Python.
"""

import argparse
import ast
import re
import sys

from setup_venv import ROOT, SetupError, download_cpu_torch, required_torch, run

WHEELS = ROOT / "wheels"
# From manylinux2014's to the one that torch's own wheels ask of a host.
GLIBC_MINORS = range(17, 29)
# pip picks conditional dependencies by the Python that runs it, whatever --python-version says.
# pytest and Hypothesis need this one on 3.10.
BACKPORTS = ["exceptiongroup"]
LAST_WITH_NUMPY_1 = "3.12"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--python", required=True, type=python_version, help="the host's Python, such as 3.10"
    )
    parser.add_argument(
        "--cpu", required=True, choices=["aarch64", "x86_64"], help="the host's `uname -m`"
    )
    parser.add_argument(
        "--emulator", action="store_true", help="add torch and torch_npu, for a host with no NPU"
    )
    options = parser.parse_args()

    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    for_host = host_options(options.python, options.cpu)
    download = [sys.executable, "-m", "pip", "download", "--dest", str(WHEELS), *for_host]
    wanted = [*listed(project, "requires"), *listed(project, "dependencies")]
    wanted += [*listed(project, "dev"), *BACKPORTS]
    if options.emulator:
        # The CPU build goes first, so that pip does not take the CUDA build of several GB.
        torch = f"torch=={required_torch(project, '==')}+cpu"
        download_cpu_torch(sys.executable, torch, WHEELS, *for_host)
        run(*download, "--find-links", WHEELS, torch, *wanted, *listed(project, "emulator"))
    else:
        run(*download, *(item for item in wanted if not item.startswith("torch>=")))
    if minor(options.python) <= minor(LAST_WITH_NUMPY_1):
        # Set-up keeps a host that has NumPy 1 on it, and its release may be too old.
        run(*download, "numpy<2")
    print(f"Copy {ROOT} to the host, and there: PIP_NO_INDEX=1 PIP_FIND_LINKS=wheels make setup")


def python_version(text: str) -> str:
    if not re.fullmatch(r"3\.\d+(\.\d+)?", text) or minor(text) < 10:
        raise argparse.ArgumentTypeError(f"{text!r}: give a version from 3.10 on, such as 3.11")
    return text


def minor(version: str) -> int:
    return int(version.split(".")[1])


def host_options(python: str, cpu: str) -> list[str]:
    """pip takes only the platforms that are named, and not the older ones that they imply."""
    systems = [f"manylinux_2_{number}" for number in reversed(GLIBC_MINORS)] + ["manylinux2014"]
    platforms = [f"--platform={system}_{cpu}" for system in systems]
    return ["--only-binary=:all:", f"--python-version={python}", *platforms]


def listed(project: str, key: str) -> list[str]:
    """A list in pyproject.toml. Python 3.10 has no TOML reader, but reads such a list as code."""
    (text,) = re.findall(rf"^{key} = (\[.*?\])$", project, re.MULTILINE | re.DOTALL)
    return list(ast.literal_eval(text))


if __name__ == "__main__":
    try:
        main()
    except (SetupError, OSError) as error:
        sys.exit(f"gradfuzz wheels: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
