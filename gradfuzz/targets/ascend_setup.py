"""The environment that torch_npu and CANN run in, and importing torch_npu into it."""

import importlib
import os
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from gradfuzz import emulator
from gradfuzz.model.device_settings import DeviceSettings
from gradfuzz.model.errors import TargetError
from gradfuzz.model.pytorch import torch
from gradfuzz.targets.spec import EMULATED_CARDS, TargetSpec, visible_cards

SET_ENV = "source CANN's set_env.sh (usually /usr/local/Ascend/ascend-toolkit/set_env.sh)"
MEND = (
    "Install CANN's kernel package for this chip, and its Python dependencies (decorator, attrs, "
    f"scipy, psutil) in this environment, and {SET_ENV}"
)
NO_CARD = "Without a card, use --target emulator"

_VARIABLES_TO_UNSET = (
    # The compact form of an error has no code.
    "TORCH_NPU_COMPACT_ERROR_OUTPUT",
    # Each of these silences the notice of a CPU fallback.
    "RANK",
    "TORCH_NPU_DISABLED_WARNING",
    "TORCH_NPU_WARNING_DISABLE",
    # This turns a fallback into an error, in newer wheels only. Unset, every wheel acts alike.
    "TORCH_NPU_FALLBACK_CPU_DISABLE",
)
# A process pool puts a socket in the temporary folder, and a socket's path has about 100 bytes.
_LONGEST_TEMPORARY_PATH = 60
# The size of the compiler's pool when nothing sets it.
_MOST_COMPILERS = 8


def redirect_files(shared: Path) -> None:
    """Keeps CANN's kernel_meta/ and the like out of the working folder, unless the user chose.

    All the workers of a run have the same `shared`, so that nothing is compiled twice.
    """
    names = ["ASCEND_WORK_PATH"]
    if not os.environ.get("ASCEND_CACHE_PATH"):
        # Either would override the user's ASCEND_CACHE_PATH.
        names += ["ASCEND_CACHE_PATH", "ACL_OP_COMPILER_CACHE_DIR"]
    try:
        shared.mkdir(mode=0o700, exist_ok=True)
        for name in names:
            if not os.environ.get(name):
                folder = shared / name.lower()
                folder.mkdir(mode=0o700, exist_ok=True)
                os.environ[name] = str(folder)
    except OSError as error:
        raise TargetError(
            f"CANN's compiler needs a folder, and {shared} cannot be made: {error.strerror}. "
            "Set TMPDIR to one that can be written"
        ) from None
    # The cache folder is ignored unless the mode is given too.
    os.environ.setdefault("ACL_OP_COMPILER_CACHE_MODE", "enable")
    if len(os.fsencode(shared)) <= _LONGEST_TEMPORARY_PATH:
        # A killed pool cannot remove its own temporary files.
        tempfile.tempdir = str(shared)


def share_cores(host_workers: int) -> None:
    """Each worker starts a pool of compilers, and so gets only its part of the cores."""
    if not os.environ.get("TE_PARALLEL_COMPILER"):
        cores = len(os.sched_getaffinity(0)) // host_workers
        os.environ["TE_PARALLEL_COMPILER"] = str(max(1, min(cores, _MOST_COMPILERS)))


def choose_launch(spec: TargetSpec) -> None:
    """torch_npu reads the variables once, when the device is first used at the latest."""
    os.environ.update(DeviceSettings(task_queue=spec.task_queue).launch_environment)


@cache
def import_torch_npu(kind: str, chip: str | None) -> Any:
    for name in _VARIABLES_TO_UNSET:
        os.environ.pop(name, None)
    if kind == "emulator":
        try:
            cards = visible_cards() or EMULATED_CARDS
            emulator.start(chip=chip or emulator.CHIPS[0], devices=cards)
        except emulator.EmulatorError as error:
            raise TargetError(f"the emulator cannot start: {error}") from None
    try:
        torch_npu = importlib.import_module("torch_npu")
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200]
        if isinstance(error, ModuleNotFoundError) and error.name == "torch_npu":
            remedy = f"Install the torch_npu that matches torch {torch.__version__} and your CANN"
        elif "shared object" in cause:
            remedy = f"CANN is missing or not on the library path: {SET_ENV}"
        else:
            remedy = "Check that torch (the CPU build), torch_npu and CANN are matching versions"
        raise TargetError(f"torch_npu cannot be imported: {cause}. {remedy}. {NO_CARD}") from None
    if kind == "emulator":
        emulator.prepare_task_queue(torch_npu)
    return torch_npu
