"""One target and the searches on it. The command line, pytest and each xdist worker drive this."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from gradfuzz.catalog import find_op, load_op_files
from gradfuzz.engine.clock import Clock
from gradfuzz.engine.excuses import Excuses
from gradfuzz.engine.findings import Writer, Written
from gradfuzz.engine.judge import Judge
from gradfuzz.engine.replay import load, replay
from gradfuzz.engine.search import Search
from gradfuzz.engine.tally import Tally
from gradfuzz.model.errors import UsageError
from gradfuzz.model.op import Op
from gradfuzz.model.pytorch import torch
from gradfuzz.run.settings import Settings
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.corpus import known_issues
from gradfuzz.store.summary import Finding, OpSummary, Replayed, TargetSummary
from gradfuzz.store.update import Update
from gradfuzz.targets.memory import keep_freed_memory
from gradfuzz.targets.nursery import Nursery
from gradfuzz.targets.spec import TargetSpec
from gradfuzz.targets.target import Target

_CONFIRMATION_SECONDS = 4.0


class Session:
    def __init__(
        self, settings: Settings, clock: Clock, emit: Callable[[Update], None], worker: int = 0
    ) -> None:
        self._settings, self._clock, self._emit, self._worker = settings, clock, emit, worker
        self._nursery: Nursery | None = None
        self._others: dict[str, Target] = {}
        self._searches: dict[str, Search] = {}
        self._current: Search | None = None
        # By what each was written from, so that nothing is written twice.
        self._written: dict[int, tuple[object, Finding]] = {}
        self._cleanup = contextlib.ExitStack()

    def start(
        self, spec: TargetSpec, nursery: Nursery | None = None, *, shown: TargetSpec | None = None
    ) -> None:
        """Starts the target, and then the clock. `shown` has the file names that findings give."""
        self._nursery = nursery or self._cleanup.enter_context(contextlib.closing(Nursery(spec)))
        load_op_files(spec.op_files)
        issues = known_issues(self._settings)
        keep_freed_memory()
        # The worker needs the other core, and small tensors gain nothing from threads.
        self._cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        target = Target(spec, self._nursery, self._clock.pulse)
        self._cleanup.callback(target.close)
        timeout = self._settings.timeout or spec.default_timeout
        self._judge = Judge(target, self._untouched, timeout, self._clock.pulse)
        self._excuses = Excuses(issues, self._judge)
        # The bound is calibrated on CPU arithmetic only, so on a card a near miss is a warning.
        lenient = (self._settings.imprecise or ("warn" if spec.kind == "npu" else "fail")) == "warn"
        shown = replace(spec, preload=shown.preload, op_files=shown.op_files) if shown else spec
        self._writer = Writer(shown, target.info, imprecise_warns=lenient)
        info = target.info
        described = TargetSummary(
            name=info.name,
            hardware=info.hardware,
            label=info.label,
            chip=info.chip,
            versions=info.versions,
            dtypes=list(info.dtypes),
            formats=list(info.formats),
        )
        self._emit(Update(target=described, notes=[spec.remark] if spec.remark else []))
        self._clock.on_tick = lambda: self._report(self._current)
        self._clock.grace = timeout + _CONFIRMATION_SECONDS
        if self._settings.seconds is not None:
            self._clock.end = time.monotonic() + self._settings.seconds

    def close(self) -> None:
        self._cleanup.close()

    def _untouched(self, name: str) -> Target:
        if name not in self._others and self._nursery is not None:
            spec = TargetSpec(name, op_files=self._judge.target.spec.op_files, reference=True)
            self._others[name] = Target(spec, self._nursery, self._clock.pulse)
            self._cleanup.callback(self._others[name].close)
        return self._others[name]

    def _search(self, op: Op) -> Search:
        if op.name not in self._searches:
            seed = f"{self._settings.seed}/{self._worker}/{op.name}"
            cap = self._settings.max_elements
            search = self._searches[op.name] = Search(
                op, self._judge, self._excuses, self._clock, seed, cap
            )
            search.on_finding = lambda: self._report(search)
            if caveat := self._judge.target.info.caveats.get(op.name):
                search.tally.summary.notes.append(caveat)
        return self._searches[op.name]

    @property
    def _patience(self) -> float:
        """The timeout for side checks, which must not spend an op's time on a hang."""
        return max(0.25, self._judge.timeout / 10)

    def survey(self, ops: list[Op]) -> None:
        """Gives every op a few cases before a slow or hanging one can use up a timed run."""
        for op in ops:
            search = self._search(op)
            early = self._clock.remaining > (self._settings.seconds or math.inf) / 2
            if early and not search.exhausted:
                search.survey(self._patience)
            self._report(search)

    def search(
        self, op: Op, *, cases: int | None, later: list[Op]
    ) -> tuple[OpSummary, list[Finding]]:
        """Searches until `op` has had `cases`, or for its share of the time it has with `later`."""
        search = self._current = self._search(op)
        turns = 1 + sum(not self._search(other).exhausted for other in later)
        until = time.monotonic() + self._clock.remaining / turns
        try:
            if not search.resumed and self._clock.remaining > 0:
                search.resumed = True
                self._check_known_issues(search)
            search.run(cases=math.inf if cases is None else cases, until=until)
        finally:
            findings = self._report(search)
            self._current = None
        return search.tally.snapshot(), findings

    def _check_known_issues(self, search: Search) -> None:
        """Runs each known issue's own case, to learn whether it still fails."""
        for issue in self._excuses.issues:
            if issue.case is None or search.op.name not in issue.ops:
                continue
            try:
                file = CaseFile.read(issue.case)
            except UsageError as error:
                search.tally.summary.notes.append(f"known issue {issue.id}: {error}")
                continue
            if file.op == search.op.name and file.case.elements <= (
                self._settings.max_elements or math.inf
            ):
                outcome = replay(issue.case, file, search.bench, timeout=self._patience)
                for failure, excuse in outcome.failures:
                    if excuse is not None and outcome.verdict is not None:
                        search.note_known(excuse, outcome.verdict.case, failure)
                if outcome.entry.status == "passes":
                    self._emit(Update(no_longer_failing=[issue.id]))

    def replay(self, path: Path) -> tuple[Replayed, list[Finding]]:
        file = load(path)
        outcome = replay(path, file, self._search(find_op(file.op)).bench)
        tally, written = Tally(file.op), []
        if caveat := self._judge.target.info.caveats.get(file.op):
            tally.summary.notes.append(caveat)
        if outcome.verdict is not None:
            fresh = any(issue is None for _, issue in outcome.failures)
            tally.count(outcome.verdict, new_failure=fresh)
            recorded = file.finding
            # The first failure of each kind stands for the rest.
            for failure, issue in {
                (f.kind, i and i.id): (f, i) for f, i in outcome.failures[::-1]
            }.values():
                same = recorded if recorded and recorded.kind == failure.kind else None
                needs, flaky = (same.needs, same.flaky) if same else (None, False)
                case = outcome.verdict.case
                written.append(
                    self._writer.of_case(case, failure, issue=issue, needs=needs, flaky=flaky)
                )
        mended = [
            issue.id
            for issue in self._excuses.issues
            if outcome.entry.status == "passes"
            and issue.case
            and issue.case.resolve() == path.resolve()
        ]
        # Two stored cases are two findings, however alike they fail.
        findings = [item.finding.model_copy(update={"signature": ""}) for item in written]
        self._emit(
            Update(
                part=f"replay {path}",
                op=tally.snapshot(),
                findings=findings,
                files={name: text for item in written for name, text in item.files.items()},
                replayed=outcome.entry,
                no_longer_failing=mended,
            )
        )
        return outcome.entry, findings

    def _report(self, search: Search | None) -> list[Finding]:
        if search is None:
            return []
        files: dict[str, str] = {}

        def once(source: object, write: Callable[[], Written], **update: int) -> Finding:
            if id(source) not in self._written:
                written = write()
                files.update(written.files)
                self._written[id(source)] = source, written.finding
            return self._written[id(source)][1].model_copy(update=update)

        writer = self._writer
        findings = [
            once(bug.hit, partial(writer.of_bug, bug), hits=bug.hits) for bug in search.bugs.found
        ]
        for name, entry in search.known.items():
            issue, case, failure = entry
            write = partial(writer.of_case, case, failure, issue=issue)
            findings.append(once(entry, write, hits=search.known_hits[name]))
        summary = search.tally.snapshot()
        summary.unattributed = search.bugs.unattributed
        if summary.unattributed:
            summary.notes.append("the device went bad, and no single case was to blame")
        self._emit(
            Update(part=f"search {search.op.name}", op=summary, findings=findings, files=files)
        )
        return findings
