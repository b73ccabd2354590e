"""For --preload: runs Triton kernels written for Ascend on the CPU, under Triton's interpreter.

That tests their source, masks and tiling, but not Ascend's compiler, buffers or arithmetic.
"""

import importlib.util
import runpy
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE))

from interpreting import arithmetic, chip, dialect, launching, memory  # noqa: E402

launching.interpret_every_kernel()
arithmetic.install()
dialect.install()
memory.install()
chip.pose_for_liger()
if importlib.util.find_spec("fla"):
    chip.pose_for_fla()
    if (HERE / "fla_interpreter.py").exists():
        runpy.run_path(str(HERE / "fla_interpreter.py"))
