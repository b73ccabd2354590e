import json
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest

REAL_PYTHON = sys.executable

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
    """An empty folder in which commands run as a user's would."""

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
        done = self.python("-m", "gradfuzz", *command.split(), *args, **environment)
        assert "Traceback" not in done.output, done.output
        return done

    def pytest(self, command, **environment):
        return self.python(
            "-m", "pytest", "-p", "no:cacheprovider", *command.split(), **environment
        )


@pytest.fixture(scope="session", autouse=True)
def _python_is_warm():
    """`sys.executable` becomes the stand-in of warm_python.py, for gradfuzz's workers too."""
    if sys.platform != "linux":
        yield
        return
    program = str(Path(__file__).with_name("warm_python.py"))
    # Not under pytest's folder, whose path can be too long for a socket.
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        address, stand_in = f"{folder}/socket", Path(folder, "python")
        listener.bind(address)
        listener.listen()
        ask = shlex.join([REAL_PYTHON, "-IS", program, "ask", address])
        stand_in.write_text(f'#!/bin/sh\nexec {ask} "$@"\n')
        stand_in.chmod(0o755)
        serve = [REAL_PYTHON, program, "serve", str(listener.fileno()), stand_in]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(serve, pass_fds=[listener.fileno()], **pipes):
            listener.close()
            with mock.patch.object(sys, "executable", str(stand_in)):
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
