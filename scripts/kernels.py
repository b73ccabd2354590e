"""Fuzzes Liger-Kernel's and fla-core's Ascend kernels under Triton's interpreter.

`make kernels` calls it. It builds .venv-kernels, and passes its arguments on to `gradfuzz run`.
"""

import hashlib
import os
import sys
from pathlib import Path

from setup_venv import ROOT, SetupError, cpu_torch, install_cpu_torch, read, run

VENV = ROOT / ".venv-kernels"
PYTHON = VENV / "bin" / "python"
# Written last, so that a set-up that failed half-way is redone.
FINISHED = VENV / "finished"
KERNELS = Path("examples", "ascend_kernels")
BUDGET = ["--time", "5m"]


def install() -> None:
    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    fingerprint = hashlib.sha256(f"{ROOT}\n{project}".encode()).hexdigest()
    if PYTHON.exists() and read(FINISHED) == fingerprint:
        return
    print(f"Installing Triton, Liger-Kernel and fla-core in {VENV.name}", flush=True)
    FINISHED.unlink(missing_ok=True)
    run(sys.executable, "-m", "venv", VENV)
    install_cpu_torch(cpu_torch(project), VENV)
    run(PYTHON, "-m", "pip", "install", "-e", ".[kernels]")
    FINISHED.write_text(fingerprint)


def op_files() -> list[Path]:
    """The files that declare ops. The others beside them are what those import."""
    files = sorted((ROOT / KERNELS).glob("*.py"))
    declaring = (file for file in files if "\ndefine(" in file.read_text(encoding="utf-8"))
    return [KERNELS / file.name for file in declaring]


def properties() -> list[str]:
    """Many of these kernels check no shapes, and an invalid call has them run past their memory."""
    names = [file.stem.removeprefix("test_") for file in (ROOT / "properties").glob("test_*.py")]
    return sorted(set(names) - {"corpus", "rejects_invalid"})


def options(given: list[str]) -> list[str]:
    words = ["--target", "cpu", "--preload", KERNELS / "interpreter.py"]
    # An interpreted case can take many seconds.
    words += ["--timeout", "90", "--out", "findings/kernels"]
    words += ["--properties", ",".join(properties())]
    for file in op_files():
        words += ["--op-file", file]
    for corpus in sorted((ROOT / KERNELS / "corpus").iterdir()):
        # Under --corpus a run would owe each of these slow cases a replay, however short it is.
        words += ["--known", corpus.relative_to(ROOT) / "known.toml"]
    has_budget = any(word.startswith(("--time=", "--cases")) or word == "--time" for word in given)
    return [*map(str, words), *([] if has_budget else BUDGET), *given]


if __name__ == "__main__":
    try:
        install()
    except (SetupError, OSError) as error:
        sys.exit(f"gradfuzz set-up: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    os.chdir(ROOT)
    # Even where Triton-Ascend could compile the kernels, the op files must know.
    os.environ["TRITON_INTERPRET"] = "1"
    os.execv(PYTHON, [str(PYTHON), "-m", "gradfuzz", "run", *options(sys.argv[1:])])
