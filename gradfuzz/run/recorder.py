"""Collecting what sessions find: saves each case at once, and keeps the reports up to date."""

import os
import secrets
import threading
import time
from pathlib import Path

from gradfuzz.model.errors import UsageError
from gradfuzz.reports.publish import publish
from gradfuzz.store.files import write_atomically
from gradfuzz.store.summary import Summary, TargetSummary, merge_findings, merge_ops, merge_targets
from gradfuzz.store.update import Update

_CHECKPOINT_SECONDS = 60


class Recorder:
    """Updates arrive on xdist's threads, so every method takes the lock."""

    def __init__(self, folder: Path, target_name: str, seeds: list[int]) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"--out {folder}: {error.strerror}") from None
        if not os.access(folder, os.W_OK):
            raise UsageError(f"--out {folder}: the folder is not writable")
        self.folder = folder
        self._lock = threading.RLock()
        self._id = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
        unstarted = TargetSummary(
            name=target_name,
            hardware=False,
            label=f"{target_name} (not started, so not a hardware result)",
        )
        self._base = Summary(target=unstarted, seeds=seeds, started=time.time(), ending="running")
        self._targets: list[TargetSummary] = []
        self._parts: dict[tuple[int, str], Update] = {}
        self._unsaved: dict[str, str] = {}
        self._first_case: float | None = None
        self._last_case = 0.0
        self._next_checkpoint = time.monotonic() + _CHECKPOINT_SECONDS

    @property
    def elapsed(self) -> float | None:
        """None until a target has started."""
        return None if self._first_case is None else time.monotonic() - self._first_case

    def absorb(self, update: Update, worker: int = 0) -> None:
        with self._lock:
            now, base = time.monotonic(), self._base
            if update.target is not None:
                self._targets.append(update.target)
                self._first_case = self._first_case or now
            if update.op is not None:
                self._parts[worker, update.part] = update.model_copy(update={"files": {}})
                self._last_case = now
            base.replayed += [update.replayed] if update.replayed else []
            base.no_longer_failing = sorted({*base.no_longer_failing, *update.no_longer_failing})
            base.notes = list(dict.fromkeys(base.notes + update.notes))
            base.errors += (
                [update.error] if update.error and update.error not in base.errors else []
            )
            base.misused |= update.misused
            # A name from another host is never allowed to be a path.
            self._unsaved |= {Path(name).name: text for name, text in update.files.items()}
            if update.files:
                self._save_files()
                if any(finding.status == "new" for finding in update.findings):
                    self._next_checkpoint = now

    def summary(self) -> Summary:
        with self._lock:
            ops = merge_ops(part.op for part in self._parts.values() if part.op)
            update = {
                "target": merge_targets(self._targets) if self._targets else self._base.target,
                "cases": sum(op.cases for op in ops),
                "seconds": round(
                    max(0, self._last_case - (self._first_case or self._last_case)), 3
                ),
                "findings": merge_findings(
                    f for part in self._parts.values() for f in part.findings
                ),
                "finished": time.time(),
                "ops": ops,
            }
            return self._base.model_copy(update=update)

    def checkpoint(self) -> None:
        """Writes the reports if they are due, so that even a killed run leaves recent ones."""
        if time.monotonic() >= self._next_checkpoint:
            self._next_checkpoint = time.monotonic() + _CHECKPOINT_SECONDS
            self._publish()

    def finish(self, *, interrupted: bool) -> Summary:
        with self._lock:
            self._base.ending = "interrupted" if interrupted else "complete"
            if error := self._publish():
                self._base.errors.append(
                    f"cannot write to {self.folder}: {error.strerror or error}"
                )
            return self.summary()

    def _publish(self) -> OSError | None:
        with self._lock:
            # A summary must not name a case that is not there.
            if error := self._save_files():
                return error
            summary = self.summary()
        try:
            publish(summary, self.folder, self._id)
        except OSError as failure:
            return failure
        return None

    def _save_files(self) -> OSError | None:
        """What cannot be written now is kept, in case the disk has room later."""
        for name in list(self._unsaved):
            try:
                write_atomically(self.folder / name, self._unsaved[name])
            except OSError as error:
                return error
            del self._unsaved[name]
        return None
