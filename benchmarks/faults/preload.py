"""For --preload: plants the faults named in PLANTED_FAULTS (comma-separated, one per op)."""

import os
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2]))

from benchmarks.faults import KERNEL_FAULTS, select

for name in filter(None, os.environ["PLANTED_FAULTS"].split(",")):
    for fault in [KERNEL_FAULTS[name]] if name in KERNEL_FAULTS else select([name]):
        fault.plant()
