"""The planted faults, each modelled on a bug that a real kernel had."""

from benchmarks.faults import (
    addressing,
    arithmetic,
    formats,
    kinks,
    options,
    results,
    sizes,
    strides,
)
from benchmarks.faults.fault import FAULTS, Fault, select

__all__ = [
    "FAULTS",
    "Fault",
    "addressing",
    "arithmetic",
    "formats",
    "kinks",
    "options",
    "results",
    "select",
    "sizes",
    "strides",
]
