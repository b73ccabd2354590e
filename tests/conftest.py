import contextlib
import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
from hypothesis.internal.conjecture import providers
from hypothesis.internal.constants_ast import Constants
from in_process import catalog_restored, run_module
from nurseries import Nurseries

from gradfuzz.model.pytorch import torch

# Faults are planted as a kernel author's would arrive: below autograd, in the worker alone.
PLANT = """
import ctypes, os, random, time
import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
state = {{}}


def fault(func, args, run):
{body}
    return run()


class Planted(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return fault(func, args, lambda: func(*args, **(kwargs or {{}})))


Planted().__enter__()
"""


@dataclass
class Finished:
    status: int
    output: str
    folder: Path

    @property
    def summary(self):
        return json.loads((self.folder / "findings/summary.json").read_text())

    @property
    def new(self):
        return [finding for finding in self.summary["findings"] if finding["status"] == "new"]

    def case(self, finding):
        return json.loads((self.folder / "findings" / finding["case"]).read_text())

    def op(self, name):
        return next(op for op in self.summary["ops"] if op["op"] == name)


class Workspace:
    """An empty folder in which commands run as a user's would.

    `gradfuzz` and `pytest` run in this process. `python` and `start` start a new one, which takes
    seconds. They are for scripts, for tests of signals, start-up and imports, and for an op file
    that changes anything but the catalog.
    """

    def __init__(self, folder):
        self.folder = folder

    def write(self, name, text):
        (self.folder / name).write_text(textwrap.dedent(text))
        return name

    def plant(self, body, name="fault.py"):
        return self.write(name, PLANT.format(body=textwrap.indent(textwrap.dedent(body), "    ")))

    def start(self, *args, **environment):
        return subprocess.Popen(
            [sys.executable, *args, *self._seed_for(args)],
            cwd=self.folder,
            env={**os.environ, **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def _seed_for(self, args):
        """Every run gets a seed, so that no test draws at random."""
        if any("-seed" in str(word) for word in args):
            return []
        if args[:3] == ("-m", "gradfuzz", "run"):
            return ["--seed=1"]
        return ["--fuzz-seed=1"] if args[:2] == ("-m", "pytest") else []

    def finish(self, process):
        try:
            output, _ = process.communicate(timeout=300)
        finally:
            process.kill()
        return Finished(process.returncode, output, self.folder)

    def python(self, *args, **environment):
        return self.finish(self.start(*args, **environment))

    def gradfuzz(self, command, *args, **environment):
        words = [*command.split(), *args]
        # This command imports torch_npu, which a process cannot undo.
        if words[0] == "emulate":
            done = self.python("-m", "gradfuzz", *words, **environment)
        else:
            done = self._run_module("gradfuzz", words, environment)
        assert "Traceback" not in done.output, done.output
        return done

    def pytest(self, command, **environment):
        words = ["-p", "no:cacheprovider", *command.split()]
        # Hypothesis would keep a profile or a seed for all later tests.
        assert "--hypothesis-" not in command, "use `python('-m', 'pytest', ...)`"
        return self._run_module("pytest", words, environment)

    def _run_module(self, module, words, environment):
        args = [*words, *self._seed_for(("-m", module, *words))]
        status, output = run_module(module, args, self.folder, environment)
        return Finished(status, output, self.folder)


@pytest.fixture(scope="session", autouse=True)
def _nurseries_are_shared():
    """Starting a nursery takes seconds, and forking a worker from one takes milliseconds."""
    with (
        contextlib.closing(Nurseries()) as nurseries,
        mock.patch("gradfuzz.run.local.Nursery", nurseries.nursery_for),
        # Without a head start, a command gets its nursery from `run.local` too.
        mock.patch("gradfuzz.cli._head_start", return_value=contextlib.nullcontext()),
    ):
        yield


@pytest.fixture(scope="session", autouse=True)
def _draws_ignore_what_is_imported():
    """Hypothesis mixes into its draws the constants of every module that is not a library's.

    Even a seeded test would then draw according to which tests ran before it. No setting turns
    this off.
    """
    with mock.patch.object(providers, "_get_local_constants", Constants):
        yield


@pytest.fixture(scope="session", autouse=True)
def _torch_has_one_thread():
    """Its idle threads spin, and take the cores that other test processes and workers need."""
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _catalog_is_restored():
    with catalog_restored():
        yield


@pytest.fixture(autouse=True)
def _environment_is_restored():
    """Scripts and exported tests set variables, and some tests run them in this process."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def here(tmp_path):
    return Workspace(tmp_path)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return Workspace(tmp_path_factory.mktemp("shared"))
