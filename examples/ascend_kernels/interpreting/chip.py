"""Gives both libraries the sizes of an Ascend 910B3, from which their grids and tiles follow."""

import importlib
import os
import sys
from collections.abc import Callable

VECTOR_CORES = 40
CUBE_CORES = 20
UNIFIED_BUFFER_BITS = 192 * 1024 * 8


def pose_for_liger() -> None:
    os.environ["ASCEND_UB_CAPACITY_BITS"] = str(UNIFIED_BUFFER_BITS)
    utils = importlib.import_module("liger_kernel.ops.utils")
    _replace("liger_kernel", utils.get_npu_core_count, lambda default=None: VECTOR_CORES)


def pose_for_fla() -> None:
    os.environ["ASCEND_UB_CAPACITY_BITS"] = str(UNIFIED_BUFFER_BITS)
    importlib.import_module("fla.backends").TritonAscendBackend.is_available = classmethod(
        lambda cls: True
    )
    _replace(
        "fla",
        importlib.import_module("fla.utils.hardware").get_multiprocessor_count,
        lambda tensor_idx=0, *, use_aicore=False: CUBE_CORES if use_aicore else VECTOR_CORES,
    )
    _replace(
        "fla",
        importlib.import_module("fla.utils.ascend_ub_manager").get_npu_properties,
        lambda: {"num_vectorcore": VECTOR_CORES, "num_aicore": CUBE_CORES},
    )


def _replace(package: str, old: Callable[..., object], new: Callable[..., object]) -> None:
    """In every module of the package, since they import it by name."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == package and vars(module).get(old.__name__) is old:
            setattr(module, old.__name__, new)
