"""The process in which `gradfuzz record` runs a script: `python -m` this, then a JSON request."""

import atexit
import contextlib
import importlib
import json
import os
import sys
from pathlib import Path

from gradfuzz import emulator
from gradfuzz.emulator.script import run_as_main
from gradfuzz.model.errors import GradfuzzError, TargetError, UsageError
from gradfuzz.targets.spec import is_ascend_host


def main() -> None:
    request = json.loads(sys.argv[1])
    try:
        _start_target(request["target"], request["chip"])
        # Imported late, since the emulator must start before torch does.
        from gradfuzz.catalog import load_op_files
        from gradfuzz.recording.interception import intercepting
        from gradfuzz.recording.journal import Journal
        from gradfuzz.recording.observer import Observer

        load_op_files(map(Path, request["op_files"]))
    except GradfuzzError as error:
        print(f"gradfuzz: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 3)
    # That the journal exists tells the parent that the script was started.
    Path(request["journal"]).touch()
    observer = Observer(Journal(Path(request["journal"])).write)
    atexit.register(observer.close)
    os.register_at_fork(after_in_child=observer.stop)
    with intercepting(observer):
        run_as_main(*request["command"])


def _start_target(kind: str, chip: str | None) -> None:
    """Importing torch_npu stands in for autoload: a script gets `torch.npu` from torch alone."""
    try:
        if kind == "emulator":
            emulator.start(chip=chip or emulator.CHIPS[0])
        # torch_npu may print a notice, which is no part of the script's output.
        with contextlib.redirect_stdout(sys.stderr):
            importlib.import_module("gradfuzz.model.pytorch")
            if kind in ("npu", "emulator"):
                importlib.import_module("torch_npu")
            elif not is_ascend_host():
                _hide_torch_npu()
    except Exception as error:
        raise TargetError(f"{kind} cannot start: {error}. See `gradfuzz doctor`") from None


def _hide_torch_npu() -> None:
    """The wheel is installed for the emulator, and cannot load without CANN.

    Libraries such as transformers import it if they find it, and so does torch in a new process.
    """
    sys.modules["torch_npu"] = None  # type: ignore[assignment]
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"


if __name__ == "__main__":
    main()
