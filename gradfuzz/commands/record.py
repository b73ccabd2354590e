"""`gradfuzz record`: run a script, and save the distinct calls that it makes as cases."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gradfuzz.catalog import load_op_files
from gradfuzz.model.errors import UsageError
from gradfuzz.recording.folder import prepare_folder, write_recording
from gradfuzz.recording.journal import Ended, Event, Journal, recording_of
from gradfuzz.recording.recorded import Recording
from gradfuzz.reports.wording import counted
from gradfuzz.targets.spec import ASCEND, TargetSpec

# How a shell reports a process that a signal ended: this plus the signal's number.
_KILLED = 128
_MOST_REASONS = 8


def record(command: list[str], out: Path, target: TargetSpec) -> int:
    """Returns the script's exit status. It runs in a process of its own, which may crash."""
    if not os.path.isfile(command[0]) or not os.access(command[0], os.R_OK):
        raise UsageError(f"{command[0]}: no such file, or it cannot be read")
    if ":" in target.name or target.kind in ("decomp", "inductor"):
        raise UsageError(f"--target {target.name}: choose npu, emulator or cpu, with no index")
    target = target.resolved()
    load_op_files(target.op_files)
    # Under torchrun every process records, each into a folder of its own.
    if (rank := os.environ.get("RANK", "")).isdecimal():
        out /= f"rank{rank}"
    prepare_folder(out)
    _say(f"recording {_where(target)}")
    with tempfile.TemporaryDirectory(prefix="gradfuzz-record-") as scratch:
        journal = Path(scratch, "journal")
        status = _run(command, target, journal)
        if not journal.exists():
            return status
        events = list(Journal(journal).events())
    recording = recording_of(events)
    cut_short = _why_cut_short(status, events)
    if cut_short:
        warning = f"the script {cut_short}, so its later calls are not recorded"
        recording = replace(recording, notes=(*recording.notes, warning))
    note = f"Recorded {_where(target)}, from {Path(command[0]).name}"
    # An earlier recording may have taken hours, so only a whole new one takes its place.
    is_whole = not cut_short and bool(recording.cases)
    kept = write_recording(recording, out, note, replace=is_whole)
    for line in _what_was_recorded(recording):
        _say(line)
    if kept:
        why = cut_short or "made no call to save"
        _say(f"The script {why}, so {out} also keeps its {counted(kept, 'earlier call')}")
    if recording.cases:
        _say(f"Saved in {out}. Next: gradfuzz run --like {shlex.quote(str(out))}")
    return status


def _why_cut_short(status: int, events: list[Event]) -> str | None:
    if status:
        return f"ended with status {status}"
    # As when the disk fills up, or the script leaves by os._exit.
    return None if Ended() in events else "could not be followed to its end"


def _what_was_recorded(recording: Recording) -> list[str]:
    ops = counted(len({call.op for call in recording.distinct}), "op")
    lines = [f"{counted(recording.calls, 'call')}: {len(recording.distinct):,} distinct, of {ops}"]
    shown = recording.left_out[:_MOST_REASONS]
    lines += [f"Left out: {left.op} {left.calls:,}: {left.reason}" for left in shown]
    if rest := recording.left_out[_MOST_REASONS:]:
        lines.append(f"Left out for rarer reasons: {sum(left.calls for left in rest):,}")
    return [*lines, *recording.notes]


def _where(target: TargetSpec) -> str:
    if target.kind == "emulator":
        return "on the emulator (not NPU hardware)"
    return "on the NPU" if target.kind in ASCEND else "without an NPU"


def _say(line: str) -> None:
    """Standard output is the script's."""
    print(f"gradfuzz: {line}", file=sys.stderr, flush=True)


def _run(command: list[str], target: TargetSpec, journal: Path) -> int:
    request = {
        "command": command,
        "target": target.kind,
        "chip": target.chip,
        "op_files": [str(path) for path in target.op_files],
        "journal": str(journal),
    }
    launch = [sys.executable, "-m", "gradfuzz.recording.child", json.dumps(request)]
    with subprocess.Popen(launch, close_fds=False) as child, _signals_passed_to(child):
        status = child.wait()
    return _KILLED - status if status < 0 else status


@contextlib.contextmanager
def _signals_passed_to(child: "subprocess.Popen[bytes]") -> Iterator[None]:
    """This process outlives the script, to save what it did."""

    def pass_on(number: int, frame: object) -> None:
        # Ctrl-C reaches every process of the terminal's foreground group by itself.
        if number != signal.SIGINT or not _in_foreground():
            child.send_signal(number)

    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    before = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _in_foreground() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
