"""Telling the recorder, which may be on another host, what a loop has found so far."""

import os
import socket
from collections.abc import Callable
from pathlib import Path

from gradfuzz.engine.bench import Shared
from gradfuzz.engine.bugs import Bug
from gradfuzz.engine.search import Search
from gradfuzz.model.case import Case
from gradfuzz.reports.finding import Found, Writer
from gradfuzz.store.summary import FindingSummary, Replayed, TargetSummary
from gradfuzz.store.update import Update
from gradfuzz.targets.spec import TargetSpec


class Reporter:
    def __init__(self, shared: Shared, spec: TargetSpec, emit: Callable[[Update], None]) -> None:
        self._shared, self._spec, self._emit = shared, spec, emit
        self._info = shared.judge.workers.info
        self._writer = Writer(spec, self._info)
        # Without cards, each loop has a process of its own to keep busy.
        self._card = f"{socket.gethostname()} {spec.name if spec.has_cards else os.getpid()}"
        # By bug or issue: what its finding was last written from, and that finding.
        self._written: dict[object, tuple[object, FindingSummary]] = {}

    def announce_target(self) -> None:
        info = self._info
        target = TargetSummary(
            name=info.name,
            hardware=info.hardware and not info.interpreted,
            interpreted=info.interpreted,
            label=info.label,
            chip=info.chip,
            versions=info.versions,
            dtypes=list(info.dtypes),
            formats=list(info.formats),
            jit=info.jit,
            always_aclop=list(info.always_aclop),
        )
        self._emit(Update(target=target, notes=[self._spec.remark] if self._spec.remark else []))

    def replayed(self, entry: Replayed, path: Path, case: Case, *, listed: bool) -> None:
        known = self._shared.known
        issues = known.issues if entry.status == "passes" else []
        issues = [issue for issue in issues if known.is_on_its_route(issue, case)]
        own = [i for i in issues if i.case and i.case.resolve() == path.resolve()]
        mended = [issue.id for issue in own if issue.is_expected_on(self._info)]
        shown = entry if listed else None
        self._emit(Update(replayed=shown, settled=[entry.path], no_longer_failing=mended))

    def report(self, search: Search) -> None:
        op, tally, files = search.op.name, search.tally, dict[str, str]()

        def written(key: object, state: object, found: Found, **counts: object) -> FindingSummary:
            if key not in self._written or self._written[key][0] != state:
                finding, texts = self._writer.write(found)
                self._written[key] = state, finding
                files.update(texts)
            return self._written[key][1].model_copy(update=counts)

        findings = [
            written(
                bug,
                (bug.hit, id(bug.symptom), bug.confirmed, bug.pending, bug.tries, len(bug.needs)),
                _found(bug),
                hits=max(bug.hits, 1),
                confirmed=bug.confirmed,
                warning=self._shared.is_warning(bug.hit.failure),
                after_cases=bug.after_cases,
                after_seconds=bug.after_seconds,
            )
            for bug in self._shared.bugs.of_op(op)
        ]
        for name, (issue, case, failure, request) in tally.known.items():
            found = Found(case, failure, request, issue)
            findings.append(written((op, name), None, found, hits=tally.known_hits[name]))
        summary = tally.snapshot()
        summary.notes += [self._info.caveats[op]] if op in self._info.caveats else []
        casts = [f"a cast was refused: {text}" for text in self._shared.casts.values()]
        settled = search.supply.settled
        update = Update(
            op=summary, findings=findings, files=files, settled=settled, notes=casts[:1]
        )
        spans = self._shared.judge.workers.busy_spans
        update.card, update.busy_spans = self._card, list(spans)
        spans.clear()
        self._emit(update)


def _found(bug: Bug) -> Found:
    remarks = []
    if not bug.confirmed and not bug.needs:
        remarks.append("unconfirmed: its case has not been run again")
    elif bug.confirmed and bug.tries > 1:
        remarks.append("flaky: it does not fail every time")
    if not bug.symptom.shrunk and bug.hit.failure.kind != "leak":
        remarks.append("not fully shrunk")
    return Found(
        bug.hit.case,
        bug.hit.failure,
        bug.hit.request,
        symptom=bug.symptom.model_copy(),
        others=bug.hit.others,
        first=bug.first.failure,
        needs=bug.needs,
        remarks=remarks,
        flaky=bug.tries > 1 and (bug.confirmed or bool(bug.needs)),
        tries=bug.tries,
    )
