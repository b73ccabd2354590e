"""The planted faults. Each names the real bug that it is modelled on, if there is one."""

import importlib

from benchmarks.faults.fault import FAULTS, ORIGINAL, TILES, Fault, groups, select
from benchmarks.faults.kernel import KERNEL_FAULTS, KernelFault

__all__ = [
    "FAULTS",
    "KERNEL_FAULTS",
    "ORIGINAL",
    "TILES",
    "Fault",
    "KernelFault",
    "groups",
    "select",
]

# Importing a module declares its faults. This is also their order in the table.
_ORIGINAL = "addressing arithmetic formats kinks options results sizes strides"
_OF_PROPERTIES = "state buffers derivatives casts validation modes"
_OF_INPUTS = "tiles models tilings runs operands labels"
_IN_KERNELS = "layers lookups"
for _module in f"{_ORIGINAL} {_OF_PROPERTIES} {_OF_INPUTS} {_IN_KERNELS}".split():
    importlib.import_module(f"{__name__}.{_module}")
