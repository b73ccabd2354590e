"""For --preload: plants the faults named in PLANTED_FAULTS (comma-separated, one per op).

It swaps each op's implementation in the worker, so nothing else that the worker runs is touched.
A torch mode would not do: a dispatch mode never sees composite ops such as l1_loss, and under a
function mode PyTorch drops l1_loss's weight.
"""

import os
import sys
from dataclasses import replace
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2]))

from benchmarks.faults import select
from gradfuzz.catalog import all_ops
from gradfuzz.model.calling import resolve

for fault in select(os.environ["PLANTED_FAULTS"].split(",")):
    op = all_ops()[fault.op]
    all_ops()[fault.op] = replace(op, implementation=fault.planted_in(resolve(op.implementation)))
