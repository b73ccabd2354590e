"""For --preload: runs Liger's kernels on the CPU, under Triton's interpreter."""

import importlib
import runpy
from pathlib import Path

runpy.run_path(str(Path(__file__).resolve().parents[1] / "ascend_kernels" / "interpreter.py"))

# This takes seconds, which would otherwise count against the first case's timeout.
importlib.import_module("liger_kernel.transformers.functional")
