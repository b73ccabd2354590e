"""Builds .venv from the interpreter that runs this, unless it is up to date. `make` calls it."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata, util
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
# Written first: the interpreter and the kind of host that .venv is for. The Makefile reads it too.
ORIGIN = VENV / "origin"
# Written last, so that a set-up that failed half-way is redone.
FINISHED = VENV / "finished"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"


class SetupError(Exception):
    pass


def main() -> None:
    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    ascend = on_ascend_host()
    keep = ascend or has_own_torch_npu(project)
    pins = host_pins(project) if keep else [cpu_torch(project)]
    origin = f"{sys.executable}\n{'ascend' if keep else 'emulator'}\n"
    adopted = Path(sys.prefix).resolve() == VENV.resolve()
    inputs = [str(ROOT), project, pins, Path(__file__).read_bytes()]
    fingerprint = hashlib.sha256(repr(inputs).encode()).hexdigest()
    if (adopted or read(ORIGIN) == origin) and PYTHON.exists() and read(FINISHED) == fingerprint:
        return

    if not adopted:
        create(origin)
    FINISHED.unlink(missing_ok=True)
    if keep:
        host = "Ascend host" if ascend else "No NPU here"
        print(f"{host}: using {' and '.join(pins[:2])} from {sys.executable}", flush=True)
        if not adopted:
            share_host_packages()
    else:
        print(f"No NPU here: installing {pins[0]} and the emulator in .venv", flush=True)
    try:
        install(pins, with_emulator=not keep)
    except SetupError as error:
        raise SetupError(f"{error}.\n{offline_remedy(with_emulator=not keep)}") from None
    FINISHED.write_text(fingerprint)


def install(pins: list[str], *, with_emulator: bool) -> None:
    check_that_pip_finds_packages()
    if with_emulator:
        install_cpu_torch(pins[0])
    constraints = VENV / "constraints.txt"
    constraints.write_text("\n".join(pins) + "\n")
    pip("install", "-c", str(constraints), "-e", ".[emulator,dev]" if with_emulator else ".[dev]")


def check_that_pip_finds_packages() -> None:
    """Every set-up needs the build backend. With no network, pip would retry for minutes."""
    with tempfile.TemporaryDirectory(dir=VENV) as folder:
        download = ("download", "--quiet", "--retries", "1", "--dest", folder, "setuptools")
        if subprocess.run([PYTHON, "-m", "pip", *download], cwd=ROOT).returncode:
            raise SetupError("pip finds no packages, in an index or in a folder of wheels")


def offline_remedy(*, with_emulator: bool) -> str:
    options = f"--python 3.{sys.version_info.minor} --cpu {platform.machine()}"
    if with_emulator:
        options += " --emulator"
    return (
        "If this host has no network, run this in a checkout on a machine that has:\n"
        f"  python3 scripts/download_wheels.py {options}\n"
        f"Copy its wheels/ into {ROOT}, and run:\n"
        "  PIP_NO_INDEX=1 PIP_FIND_LINKS=wheels make setup"
    )


def on_ascend_host() -> bool:
    # The test behind `--target auto`, so the two cannot disagree. It needs nothing installed.
    sys.path.insert(0, str(ROOT))
    try:
        from gradfuzz.targets.spec import is_ascend_host
    finally:
        del sys.path[0]
    return is_ascend_host()


def has_own_torch_npu(project: str) -> bool:
    """Another release or a local build, which the emulator is then to test in place of ours."""
    usable = release(installed("torch")) >= release(required_torch(project, ">="))
    return usable and installed("torch_npu") not in ("", required_torch(project, "=="))


def host_pins(project: str) -> list[str]:
    """Constraints under which pip fails rather than replace what matches the host's CANN."""
    remedy = "Activate the environment that has them, and run: make setup PYTHON=python3"
    versions = {name: installed(name) for name in ("torch", "torch_npu")}
    if missing := [name for name, version in versions.items() if not version]:
        raise SetupError(
            f"this is an Ascend host, but {sys.executable} has no {' and no '.join(missing)}. "
            f"torch and torch_npu must match its CANN, so make never installs them. {remedy}"
        )
    oldest = required_torch(project, ">=")
    if release(versions["torch"]) < release(oldest):
        raise SetupError(
            f"{sys.executable} has torch {versions['torch']}, and gradfuzz needs torch and "
            f"torch_npu {oldest} or newer. {remedy}"
        )
    pins = [f"{name}=={version}" for name, version in versions.items()]
    # What the host built against NumPy 1 does not load with NumPy 2.
    return [*pins, "numpy<2"] if installed("numpy").startswith("1.") else pins


def cpu_torch(project: str) -> str:
    if sys.platform != "linux":
        raise SetupError("the emulator needs Linux. Elsewhere, `pip install .` gives --target cpu")
    # Without the suffix, pip would take the CUDA build of several GB.
    return f"torch=={required_torch(project, '==')}+cpu"


def create(origin: str) -> None:
    if not (util.find_spec("venv") and util.find_spec("ensurepip")):
        raise SetupError(
            f"{sys.executable} cannot make a virtual environment. On Debian and Ubuntu, install "
            f"python3.{sys.version_info.minor}-venv; or name another interpreter with PYTHON=..."
        )
    if VENV.exists() and not ORIGIN.exists() and any(VENV.iterdir()):
        raise SetupError(".venv was not built by make: remove it, or leave PYTHON unset to use it")
    if ORIGIN.exists() and (read(ORIGIN) != origin or not PYTHON.exists()):
        shutil.rmtree(VENV)
    VENV.mkdir(exist_ok=True)
    ORIGIN.write_text(origin)
    run(sys.executable, "-m", "venv", "--without-pip", VENV)
    if not succeeds(PYTHON, "-m", "pip", "--version"):
        run(PYTHON, "-m", "ensurepip", "--default-pip")


def share_host_packages() -> None:
    """Unlike --system-site-packages, this also reaches into a parent virtual environment."""
    # Without site, the path is the standard library and PYTHONPATH. pip would hide the first from
    # its builds if it were listed here, and the second must follow whichever CANN is sourced.
    ask = [sys.executable, "-S", "-c", "import sys; print(*sys.path, sep='\\n')"]
    built_in = {os.path.abspath(p) for p in subprocess.check_output(ask, text=True).splitlines()}
    folders = [folder for folder in sys.path[1:] if folder not in built_in]
    packages = VENV / "lib" / f"python3.{sys.version_info.minor}" / "site-packages"
    (packages / "host.pth").write_text("\n".join(folders) + "\n")


def install_cpu_torch(requirement: str, venv: Path = VENV) -> None:
    python = venv / "bin" / "python"
    version = requirement.partition("==")[2]
    check = f"from importlib.metadata import version; assert version('torch') == {version!r}"
    if succeeds(python, "-c", check):
        return
    with tempfile.TemporaryDirectory(dir=venv) as folder:
        download_cpu_torch(python, requirement, Path(folder))
        run(python, "-m", "pip", "install", *Path(folder).glob("*.whl"))


def download_cpu_torch(python: str | Path, requirement: str, folder: Path, *options: str) -> None:
    """The wheel alone, so that its dependencies still come from the user's usual index."""
    download = ("download", "--no-deps", "--dest", folder, *options, requirement)
    if not succeeds(python, "-m", "pip", *download):
        run(python, "-m", "pip", *download, "--index-url", CPU_INDEX)


def required_torch(project: str, operator: str) -> str:
    return re.findall(rf'"torch{operator}([\d.]+)"', project)[0]


def installed(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return ""


def release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def read(path: Path) -> str | None:
    return path.read_text() if path.exists() else None


def pip(*arguments: str) -> None:
    run(PYTHON, "-m", "pip", *arguments)


def run(*command: str | Path) -> None:
    if subprocess.run(command, cwd=ROOT).returncode:
        words = " ".join(map(str, command))
        raise SetupError(f"`{words}` failed. Mend the cause shown above, and try again")


def succeeds(*command: str | Path) -> bool:
    return subprocess.run(command, cwd=ROOT, capture_output=True).returncode == 0


if __name__ == "__main__":
    try:
        main()
    except (SetupError, OSError) as error:
        sys.exit(f"gradfuzz set-up: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
