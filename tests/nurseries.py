"""The nurseries that all tests share, so that no test waits for one to import torch."""

import os
from pathlib import Path

from gradfuzz.targets.nursery import Nursery
from gradfuzz.targets.spec import TargetSpec


class SharedNursery(Nursery):
    def close(self):
        """The next test needs it. `Nurseries.close` ends it."""


class Nurseries:
    """One nursery with torch_npu on the emulator, and one without torch_npu."""

    def __init__(self):
        self._environment = _environment()
        self._shared = {}

    def nursery_for(self, spec):
        # The chip and many variables take effect when a nursery imports torch and torch_npu.
        if spec.chip or _environment() != self._environment:
            return Nursery(spec)
        kind = "emulator" if spec.kind == "emulator" else "cpu"
        if kind not in self._shared:
            # With a preload, it also imports ahead what a planted fault needs.
            self._shared[kind] = SharedNursery(TargetSpec(kind, preload=(Path("any"),)))
        return self._shared[kind]

    def close(self):
        for nursery in self._shared.values():
            Nursery.close(nursery)


def _environment():
    """Without pytest's own variables, which change from test to test."""
    return {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
