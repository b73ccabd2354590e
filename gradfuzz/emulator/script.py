"""Runs a Python script written for an NPU on the emulator."""

import contextlib
import importlib
import os
import runpy
import sys
from collections.abc import Iterable

from gradfuzz.emulator.errors import EmulatorError
from gradfuzz.emulator.packages.launches import Launch, Watcher, watch
from gradfuzz.emulator.startup import CHIPS, start
from gradfuzz.emulator.task_queue import prepare_task_queue

# Kept alive: a torch.library registration ends with its object.
_preloaded: list[object] = []


class _Announcer(Watcher):
    """Says whose Ascend C kernel runs, and what it is warned of, each once."""

    def __init__(self) -> None:
        self._said: set[object] = set()

    def launched(self, launch: Launch) -> None:
        whose = f"{launch.kernel} of {launch.package}"
        self._say_once(whose, f"the Ascend C kernel {whose} ran emulated, not on NPU hardware")
        for warning in launch.warnings:
            self._say_once((warning.kind, warning.place), f"warning: {warning}")
        for suspicion in launch.suspicions:
            self._say_once(suspicion.partition(": ")[0], f"poisoned output: {suspicion}")

    def _say_once(self, subject: object, text: str) -> None:
        if subject not in self._said:
            self._said.add(subject)
            print(f"gradfuzz: {text}", file=sys.stderr)


def run_script(
    script: str, args: list[str], *, chip: str = CHIPS[0], preload: Iterable[str] = ()
) -> None:
    """Behave like `python SCRIPT ARG...`; a non-zero exit status is raised as SystemExit."""
    if not os.path.isfile(script) or not os.access(script, os.R_OK):
        raise EmulatorError(f"cannot read the script {script}")
    start(chip=chip)
    watch(_Announcer())
    # Stands in for autoload: the script gets torch.npu from `import torch` alone.
    importlib.import_module("torch")
    # The import prints a notice about ASCEND_HOME_PATH, which is no part of the script's output.
    with contextlib.redirect_stdout(sys.stderr):
        prepare_task_queue(importlib.import_module("torch_npu"))
    _preloaded.extend(runpy.run_path(path, run_name="gradfuzz_preload") for path in preload)
    run_as_main(script, *args)


def run_as_main(script: str, *args: str) -> None:
    sys.argv = [script, *args]
    directory = os.path.dirname(os.path.realpath(script))
    if getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, directory)
    else:
        sys.path[0] = directory
    try:
        runpy.run_path(script, run_name="__main__")
    except Exception as error:
        # Report from the script's first frame on, as the interpreter would.
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        raise SystemExit(1) from None
