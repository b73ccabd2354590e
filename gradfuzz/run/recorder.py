"""Collecting what the loops find: saves each case at once, and keeps the reports up to date."""

import contextlib
import os
import secrets
import threading
import time
from collections.abc import Callable

from gradfuzz.catalog import find_op
from gradfuzz.model import formats
from gradfuzz.model.errors import UsageError
from gradfuzz.reports.changes import Changes, changes_between, lost_cells
from gradfuzz.reports.publish import publish
from gradfuzz.run.busy import BusyTime
from gradfuzz.run.model_calls import NO_TIME
from gradfuzz.run.plan import Plan
from gradfuzz.store.files import write_atomically
from gradfuzz.store.merging import merge_findings, merge_left_out, merge_ops, merge_targets
from gradfuzz.store.retest import still_open
from gradfuzz.store.summary import (
    SUMMARY_FILE,
    FindingSummary,
    LeftOutCalls,
    ModelSummary,
    OpSummary,
    Summary,
    TargetSummary,
    own_file_name,
)
from gradfuzz.store.update import Update

_CHECKPOINT_SECONDS = 60


class Recorder:
    """Updates arrive on other threads too, so every method takes the lock."""

    def __init__(self, plan: Plan, on_update: Callable[[Update], None] = lambda _: None) -> None:
        self._plan = plan
        self._on_update = on_update
        settings = plan.settings
        folder = settings.out
        self.folder = folder
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"--out {folder}: {error.strerror}") from None
        if not os.access(folder, os.W_OK):
            raise UsageError(f"--out {folder}: the folder is not writable")
        self._lock = threading.RLock()
        self._id = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
        name = settings.target.name
        label = f"{name} (not started, so not a hardware result)"
        self._base = Summary(
            target=TargetSummary(name=name, hardware=False, label=label),
            seeds=[settings.seed] if plan.searches else [],
            started=time.time(),
            ending="running",
            notes=plan.notes,
            errors=list(plan.recording.unreadable),
            misused=bool(plan.recording.unreadable),
            # All that is owed counts against the run until it is heard of.
            ops=_ops_asked_for(plan),
            unreached=plan.owed,
        )
        # By worker, since the hosts of one run may have different chips.
        self._targets: dict[int, TargetSummary] = {}
        self._latest: dict[tuple[int, str], Update] = {}
        # By number: why each of a model's calls that has been tried was not compared, or None.
        self._calls: dict[int, str | None] = {}
        self._never_cases = plan.calls_left_out
        self._unsaved: dict[str, str] = {}
        # The files that this run made, and those that the reports on disk name.
        self._made: set[str] = set()
        self._published: set[str] = set()
        self._first_case: float | None = None
        self._last_case = 0.0
        self._busy = BusyTime()
        # An earlier run's green reports must not stand for this one, even if it is killed.
        wait = 0 if (folder / SUMMARY_FILE).exists() else _CHECKPOINT_SECONDS
        self._next_checkpoint = time.monotonic() + wait

    @property
    def elapsed(self) -> float | None:
        """None until a target has started."""
        return None if self._first_case is None else time.monotonic() - self._first_case

    @property
    def errors(self) -> list[str]:
        return self._base.errors

    def absorb(self, update: Update, worker: int = 0) -> None:
        with self._lock:
            now = time.monotonic()
            base = self._base
            if update.target is not None:
                self._targets[worker] = update.target
                self._first_case = self._first_case or now
            if worker in self._targets:
                update = _seen_on(self._targets[worker], update)
            if update.op is not None:
                self._latest[worker, update.op.op] = update.model_copy(update={"files": {}})
                self._last_case = now
                self._busy.note(update.card, update.busy_spans)
            if update.replayed is not None:
                base.replayed.append(update.replayed)
            self._calls |= update.calls
            if update.settled:
                settled = set(update.settled)
                base.unreached = [name for name in base.unreached if name not in settled]
            base.no_longer_failing = sorted({*base.no_longer_failing, *update.no_longer_failing})
            base.notes = list(dict.fromkeys(base.notes + update.notes))
            if update.error and update.error not in base.errors:
                base.errors.append(update.error)
            base.misused |= update.misused
            self._unsaved |= {own_file_name(name): text for name, text in update.files.items()}
            if update.files:
                self._save_files()
                if any(finding.status == "new" for finding in update.findings):
                    self._next_checkpoint = now
            self._on_update(update)

    def summary(self) -> Summary:
        with self._lock:
            base = self._base
            ops = merge_ops([*base.ops, *(part.op for part in self._latest.values() if part.op)])
            targets = list(self._targets.values())
            seconds = round(max(0, self._last_case - (self._first_case or 0)), 3)
            update = {
                "target": merge_targets(targets) if targets else base.target,
                "model": self._model(),
                "cases": sum(op.cases for op in ops),
                "seconds": seconds,
                "busy": self._busy.share_of(seconds),
                "findings": merge_findings(self._findings),
                "finished": time.time(),
                "ops": ops,
            }
            summary = base.model_copy(update=update)
            summary.still_open = still_open(self._plan.inherited, [summary])
            if self._plan.against is not None:
                summary.lost_cells = lost_cells([self._plan.against], [summary])
            return summary

    def changes(self, summary: Summary) -> Changes | None:
        if self._plan.against is None:
            return None
        return changes_between([self._plan.against], [summary], str(self._plan.settings.against))

    def checkpoint(self) -> None:
        """Writes the reports if they are due, so that even a killed run leaves recent ones."""
        if time.monotonic() >= self._next_checkpoint:
            self._next_checkpoint = time.monotonic() + _CHECKPOINT_SECONDS
            self._publish()

    def finish(self, *, interrupted: bool) -> Summary:
        with self._lock:
            self._base.ending = "interrupted" if interrupted else "complete"
            error = self._publish()
            if error is not None:
                cause = error.strerror or error
                self._base.errors.append(f"cannot write to {self.folder}: {cause}")
            summary = self.summary()
            self._remove_files_but(self._published | _files_of(summary.findings))
            return summary

    @property
    def _findings(self) -> list[FindingSummary]:
        return [finding for part in self._latest.values() for finding in part.findings]

    def _model(self) -> ModelSummary | None:
        """A call counts as left out until a worker has said that it was compared."""
        settings = self._plan.settings
        if settings.like is None:
            return None
        ran_out_of_time = settings.seconds and self._base.ending == "complete" and not self.errors
        unheard_of = NO_TIME if ran_out_of_time else "the run did not get to it"
        compared = 0
        left_out = list(self._never_cases)
        for number, call in self._plan.calls.items():
            reason = self._calls.get(number, unheard_of)
            if reason is None:
                compared += call.calls
            else:
                left_out.append(LeftOutCalls(op=call.op, calls=call.calls, reason=reason))
        return ModelSummary(
            calls=compared + sum(entry.calls for entry in left_out),
            compared=compared,
            left_out=merge_left_out(left_out),
            min_coverage=settings.min_coverage,
            written=self._plan.recording.is_written or None,
            named_ops=self._plan.named_ops or None,
        )

    def _publish(self) -> OSError | None:
        with self._lock:
            # A summary must not name a case that is not there.
            error = self._save_files()
            if error is not None:
                return error
            summary = self.summary()
        try:
            publish(summary, self.folder, self._id, self.changes(summary))
        except OSError as failure:
            return failure
        self._published = _files_of(summary.findings)
        return None

    def _save_files(self) -> OSError | None:
        """What cannot be written now is kept, in case the disk has room later."""
        needed = _files_of(self._findings)
        self._unsaved = {name: text for name, text in self._unsaved.items() if name in needed}
        for name in list(self._unsaved):
            is_new = not (self.folder / name).exists()
            try:
                write_atomically(self.folder / name, self._unsaved[name])
            except OSError as error:
                return error
            if is_new:
                self._made.add(name)
            del self._unsaved[name]
        return None

    def _remove_files_but(self, kept: set[str]) -> None:
        """A case is saved when it first fails, and its smaller form then takes its place."""
        for name in self._made - kept:
            with contextlib.suppress(OSError):
                (self.folder / name).unlink()


def _ops_asked_for(plan: Plan) -> list[OpSummary]:
    """As they stand before any case has run."""
    ops = [
        OpSummary(
            op=op,
            family=find_op(op).family,
            named_dtypes=list(plan.settings.dtypes or ()),
            named_formats=[formats.canonical(format) for format in plan.settings.formats or ()],
        )
        for op in plan.searches
    ]
    unrecorded = [
        OpSummary(op=op, family=find_op(op).family, outcomes={"not-recorded": 1})
        for op in plan.unrecorded_ops
    ]
    return ops + unrecorded


def _seen_on(target: TargetSummary, update: Update) -> Update:
    """The update, with its findings and its replay marked with the platform that they ran on."""
    mark = {"platform": target.platform}
    findings = [finding.model_copy(update=mark) for finding in update.findings]
    replayed = update.replayed.model_copy(update=mark) if update.replayed else None
    return update.model_copy(update={"findings": findings, "replayed": replayed})


def _files_of(findings: list[FindingSummary]) -> set[str]:
    return {name for finding in findings for name in (finding.case, finding.script)}
