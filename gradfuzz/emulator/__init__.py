"""A CANN emulator on which the unmodified torch_npu wheel runs without an NPU.

Dispatch, autograd formulas, formats and views are the wheel's own; kernel arithmetic is NumPy.
Importing this package imports neither torch, torch_npu nor NumPy.
"""

from gradfuzz.emulator.errors import EmulatorError
from gradfuzz.emulator.script import run_script
from gradfuzz.emulator.startup import CHIPS, start, unavailable_reason
from gradfuzz.emulator.task_queue import prepare_task_queue
from gradfuzz.emulator.wheel import untried_remark

__all__ = [
    "CHIPS",
    "EmulatorError",
    "prepare_task_queue",
    "run_script",
    "start",
    "unavailable_reason",
    "untried_remark",
]
