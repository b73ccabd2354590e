"""For --preload: plants the faults named in PLANTED_FAULTS (comma-separated, one per op)."""

import os
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2]))

from benchmarks.faults import select

for fault in select(filter(None, os.environ["PLANTED_FAULTS"].split(","))):
    fault.plant()
