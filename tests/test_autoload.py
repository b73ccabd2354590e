"""Where CANN is set up, a user's process still gets `torch.npu`, and the fuzzer's does not."""

import os

import pytest

# Stands in for torch, which takes seconds to import. It ends the process with what it saw.
TORCH = """
import os

print("autoload", os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1"), flush=True)
os._exit(0)
"""
IMPORT = ("-c", "import gradfuzz.strategies")


@pytest.mark.parametrize(
    ("command", "cann", "autoload"),
    [
        (IMPORT, "/cann", "1"),
        (IMPORT, "", "0"),
        (("-m", "gradfuzz", "ops"), "/cann", "0"),
        (("-m", "pytest", "-s", "--pyargs", "gradfuzz.properties"), "/cann", "0"),
    ],
)
def test_who_has_torch_load_torch_npu(here, monkeypatch, command, cann, autoload):
    monkeypatch.delenv("TORCH_DEVICE_BACKEND_AUTOLOAD", raising=False)
    here.write("torch.py", TORCH)
    path = os.pathsep.join([str(here.folder), os.environ.get("PYTHONPATH", "")])
    done = here.python(*command, ASCEND_HOME_PATH=cann, PYTHONPATH=path)
    assert done.output == f"autoload {autoload}\n"
