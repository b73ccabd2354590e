"""Runs code in a fresh interpreter, since torch_npu must never load into the pytest process."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from gradfuzz import emulator

_REASON = emulator.unavailable_reason()
needs_emulator = pytest.mark.skipif(_REASON is not None, reason=str(_REASON))

_DEVICE_PRELUDE = """
from gradfuzz import emulator
emulator.start(chip={chip!r}, devices=2)

import json
import torch
import torch_npu

torch.set_num_threads(1)
torch.npu.config.allow_internal_format = True
seen = {{}}

def npu(values, storage_format=None, dtype=None):
    tensor = torch.as_tensor(values, dtype=dtype).to("npu")
    return tensor if storage_format is None else torch_npu.npu_format_cast(tensor, storage_format)

def error_of(call):
    try:
        call()
    except RuntimeError as error:
        return str(error)
    return ""
"""


def spawn(code, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0", **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    stdout, stderr = process.communicate(timeout=180)
    assert process.returncode == 0, stderr
    return stdout.strip()


def observe(code, chip=emulator.CHIPS[0]):
    """Run `code` on the emulator and return what it put in the dict `seen`."""
    program = _DEVICE_PRELUDE.format(chip=chip) + textwrap.dedent(code)
    output = output_of(spawn(program + "\nprint(json.dumps(seen))"))
    return json.loads(output.splitlines()[-1])
