"""Turns the current process into one where `import torch_npu` finds the emulator."""

import importlib
import os
import platform
import sys

from gradfuzz.emulator import wheel
from gradfuzz.emulator.chips import CHIP_BY_NAME
from gradfuzz.emulator.errors import EmulatorError
from gradfuzz.emulator.shim import build

CHIPS = tuple(CHIP_BY_NAME)

_MAX_DEVICES = 16
_VARIABLES_TO_SET = {
    # Child processes have no shim loaded, and autoload would break their `import torch`.
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
}
_VARIABLES_TO_UNSET = (
    # Libraries found through these would win over the shim. ASCEND_CUSTOM_OPP_PATH stays, since it
    # leads to custom-op packages, which run on the shim.
    "ASCEND_HOME_PATH",
    "ASCEND_OPP_PATH",
    # These describe real cards and their virtual memory.
    "ASCEND_RT_VISIBLE_DEVICES",
    "PYTORCH_NPU_ALLOC_CONF",
)

_started_as: tuple[str, int] | None = None


def unavailable_reason() -> str | None:
    """Why the emulator cannot start here, with the remedy; None if it can."""
    if platform.system() != "Linux" or platform.libc_ver()[0] != "glibc":
        return "the emulator needs Linux with glibc; run it in a Linux container or virtual machine"
    try:
        return wheel.installation_problem() or build.compiler_problem()
    except EmulatorError as error:
        return str(error)


def start(*, chip: str = CHIPS[0], devices: int = 8) -> None:
    """Pose as `devices` NPUs of type `chip`. Call this before importing torch_npu.

    Repeating the call with the same arguments does nothing. The process may fork afterwards,
    up to its first use of a device.
    """
    global _started_as
    if chip not in CHIPS:
        raise EmulatorError(f"unknown chip {chip!r}; choose from {', '.join(CHIPS)}")
    if not 1 <= devices <= _MAX_DEVICES:
        raise EmulatorError(f"the emulator can pose as 1 to {_MAX_DEVICES} devices, not {devices}")
    if _started_as == (chip, devices):
        return
    if _started_as is not None:
        raise EmulatorError(f"this process already emulates {_started_as[1]} x {_started_as[0]}")
    if "torch_npu" in sys.modules:
        raise EmulatorError("the emulator must start before torch_npu is imported")
    if reason := unavailable_reason():
        raise EmulatorError(reason)

    # Before the kernels import torch, which would otherwise load torch_npu on a host with CANN.
    os.environ.update(_VARIABLES_TO_SET)
    _import_numpy_without_threads()
    from gradfuzz.emulator import launcher

    launcher.install(build.load(launcher.aclnn_signatures()), CHIP_BY_NAME[chip], devices)
    if "TASK_QUEUE_ENABLE" not in os.environ:
        # The task queue reports errors late and then drops launches, so it has to be asked for.
        os.environ.setdefault("ASCEND_LAUNCH_BLOCKING", "1")
    for name in _VARIABLES_TO_UNSET:
        os.environ.pop(name, None)
    _started_as = (chip, devices)


def _import_numpy_without_threads() -> None:
    """OpenBLAS starts a thread pool as it loads; the kernels do not use it and callers fork."""
    name = "OPENBLAS_NUM_THREADS"
    if name in os.environ:
        return
    os.environ[name] = "1"
    try:
        importlib.import_module("numpy")
    finally:
        del os.environ[name]
