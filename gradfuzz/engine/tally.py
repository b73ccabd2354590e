"""Counting what became of an op's cases."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace

from gradfuzz.engine.bugs import Bug
from gradfuzz.engine.verdict import Verdict
from gradfuzz.model import formats
from gradfuzz.model.case import GRADIENTS, Case, is_output
from gradfuzz.model.failure import Failure
from gradfuzz.store.known import KnownIssue
from gradfuzz.store.summary import Cell, OpSummary, Outcome
from gradfuzz.targets.messages import Request

_NOTES_KEPT = 8
# Two explanations that begin alike differ only in their sizes.
_TELLING_CHARACTERS = 40
_EXPLANATIONS = {
    "unsupported": "refused: {}",
    "not-emulated": "the emulator has no {} kernel",
    "fallback": "{} did not run on the target",
    "avoided": "cases were left out because of {}",
    "absent": "this target does not have the op",
    "out-of-memory": "out of memory: {}",
}


class Tally:
    def __init__(
        self, summary: OpSummary, now: Callable[[], float], *, has_gradients: bool
    ) -> None:
        self.summary, self._now, self._has_gradients = summary, now, has_gradients
        self.began: float | None = None
        self.outcomes: Counter[Outcome] = Counter()
        self.by_property: defaultdict[str, Counter[Outcome]] = defaultdict(Counter)
        self.generated: Counter[str] = Counter()
        # By issue id: how often it was met, and the first case that it was met in.
        self.known_hits: Counter[str] = Counter()
        self.known: dict[str, tuple[KnownIssue, Case, Failure, Request | None]] = {}
        # By dtype, private formats, outcome and the bug that the case failed by, if any.
        self._cases: Counter[tuple[str, frozenset[int], Outcome, Bug | None]] = Counter()
        self._asked: Counter[int] = Counter()
        self._obtained: Counter[int] = Counter()
        self._noted: set[tuple[str, str]] = set()

    @property
    def progress(self) -> tuple[int, float]:
        """The number of the case under way, and the seconds spent on the op."""
        under_way = 0.0 if self.began is None else self._now() - self.began
        return self.summary.cases + 1, self.summary.seconds + under_way

    def count(self, verdict: Verdict, bug: Bug | None) -> None:
        case, summary, outcome = verdict.case, self.summary, outcome_of(verdict)
        self.note_known(verdict)
        if outcome == "not-applicable":
            return
        self.by_property[case.claim][outcome] += 1
        if verdict.excuse is None and not verdict.out_of_memory:
            summary.cases += 1
            summary.largest = max(summary.largest, case.elements)
        detail = verdict.detail or verdict.reply.fallback or verdict.reply.detail
        if case.claim != GRADIENTS and self._has_gradients and not _checks_gradients(verdict):
            # The table of dtypes and formats is about gradients, and this says nothing of them.
            if verdict.excuse:
                self._explain(outcome, detail, f"{case.claim}: ")
            return
        self.note(case, outcome, detail, bug)
        if verdict.reply.results:
            for operand in case.operands:
                if operand.format in formats.PRIVATE:
                    self._asked[operand.format] += 1
                    self._obtained[operand.format] += operand.name not in verdict.reply.downgraded
        if outcome == "passed" and verdict.comparison:
            summary.worst = max(summary.worst, verdict.comparison.worst)
            errors = [e for name, e in verdict.comparison.detectable.items() if not is_output(name)]
            self.note_detectable(case.dtype, max(errors, default=1.0))

    def note_detectable(self, dtype: str, error: float) -> None:
        self.summary.detectable[dtype] = min(error, self.summary.detectable.get(dtype, 1.0))

    def note_known(self, verdict: Verdict) -> None:
        for failure, issue in verdict.known.items():
            self.known_hits[issue.id] += 1
            if issue.id not in self.known:
                request = verdict.request and replace(verdict.request, arrays={})
                self.known[issue.id] = issue, verdict.case, replace(failure, wrong=None), request

    def note(self, case: Case, outcome: Outcome, detail: str = "", bug: Bug | None = None) -> None:
        self.outcomes[outcome] += 1
        self._cases[case.dtype, frozenset(case.private_formats), outcome, bug] += 1
        self._explain(outcome, detail)

    def _explain(self, outcome: Outcome, detail: str, prefix: str = "") -> None:
        key = outcome, detail[:_TELLING_CHARACTERS]
        if outcome in _EXPLANATIONS and key not in self._noted and len(self._noted) < _NOTES_KEPT:
            self._noted.add(key)
            self.summary.notes.append(prefix + _EXPLANATIONS[outcome].format(detail))

    def snapshot(self) -> OpSummary:
        cells: defaultdict[tuple[str, int], Counter[Outcome]] = defaultdict(Counter)
        for (dtype, private, outcome, bug), count in self._cases.items():
            # A failure shows under the formats that it needs, not those that merely came along.
            needs = bug and bug.final.symptom.needs
            needed = private.intersection(needs.formats or ()) if needs else None
            for format in needed or private or (formats.BASE,):
                cells[dtype, format][outcome] += count
        update = {
            "seconds": self.progress[1],
            "outcomes": dict(self.outcomes),
            "cells": [Cell(dtype=d, format=f, outcomes=o) for (d, f), o in sorted(cells.items())],
            "properties": {name: dict(outcomes) for name, outcomes in self.by_property.items()},
            "generated": dict(self.generated),
            "asked": dict(self._asked),
            "obtained": dict(self._obtained),
        }
        return self.summary.model_copy(deep=True).model_copy(update=update)


def outcome_of(verdict: Verdict) -> Outcome:
    if verdict.excuse or verdict.out_of_memory:
        return verdict.excuse or "out-of-memory"
    if verdict.unexcused:
        return "failed"
    if verdict.reply.fallback:
        return "fallback"
    if verdict.reply.downgraded:
        return "downgraded"
    if verdict.failures:
        return "known"
    return "passed" if verdict.informative else "uninformative"


def _checks_gradients(verdict: Verdict) -> bool:
    names = verdict.reply.results if verdict.comparison else ()
    return any(name.endswith(".grad") for name in names)
