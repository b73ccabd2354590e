"""Counting what became of an op's cases."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

import numpy as np

from gradfuzz.engine.bugs import Bug
from gradfuzz.engine.verdict import Verdict
from gradfuzz.model import formats
from gradfuzz.model.case import GRADIENTS, Case, is_output
from gradfuzz.model.dtypes import FLOAT_INFO
from gradfuzz.model.failure import Failure
from gradfuzz.reports.wording import EXPLANATIONS
from gradfuzz.store.known import KnownIssue
from gradfuzz.store.summary import Cell, OpSummary, Outcome
from gradfuzz.targets.messages import Request

_NOTES_KEPT = 8
# Two explanations that begin alike differ only in their sizes.
_TELLING_CHARACTERS = 40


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
        # By dtype and gradient: the smallest relative error that some case would have shown.
        self._detectable: defaultdict[str, dict[str, float]] = defaultdict(dict)
        self._noted: set[tuple[str, str]] = set()

    @property
    def progress(self) -> tuple[int, float]:
        """The number of the case under way, and the seconds spent on the op."""
        under_way = 0.0 if self.began is None else self._now() - self.began
        return self.summary.cases + 1, self.summary.seconds + under_way

    def count(self, verdict: Verdict, bug: Bug | None) -> None:
        case, summary, outcome = verdict.case, self.summary, outcome_of(verdict)
        self.note_known(verdict)
        self.by_property[case.property_name][outcome] += 1
        if outcome == "not-applicable":
            return
        if verdict.excuse is None and not verdict.out_of_memory:
            summary.cases += 1
            summary.largest = max(summary.largest, case.elements)
        detail = verdict.detail or verdict.reply.fallback or verdict.reply.detail
        if (
            case.property_name != GRADIENTS
            and self._has_gradients
            and not _checks_gradients(verdict)
        ):
            # The table of dtypes and formats is about gradients, and this says nothing of them.
            if verdict.excuse:
                self._explain(outcome, detail, f"{case.property_name}: ")
            return
        self.note(case, outcome, detail, bug)
        if verdict.reply.results:
            for operand in case.operands:
                if operand.format in formats.PRIVATE:
                    self._asked[operand.format] += 1
                    self._obtained[operand.format] += operand.name not in verdict.reply.downgraded
        if outcome == "passed" and verdict.comparison:
            summary.worst = max(summary.worst, verdict.comparison.worst)
            # Other properties may run other kernels, such as those with `out=`.
            if case.property_name == GRADIENTS or not self._has_gradients:
                self._note_detectable(verdict, verdict.comparison.detectable)

    def _note_detectable(self, verdict: Verdict, errors: dict[str, float]) -> None:
        dtype = verdict.case.dtype
        # An op without gradients, such as a backward kernel, is measured by its outputs.
        has_leaves = any(operand.requires_grad for operand in verdict.case.inputs)
        for name, result in verdict.reply.results.items():
            is_measured = name.endswith(".grad") if has_leaves else is_output(name)
            if is_measured and name in errors and result and result[0] == dtype:
                # No relative error changes a gradient that is zero, as threshold_backward has one.
                if errors[name] == math.inf and not (np.abs(result[1]) > 0).any():
                    continue
                best = self._detectable[dtype]
                # Even where the bound is exact, an error below one rounding leaves no trace.
                best[name] = min(max(errors[name], FLOAT_INFO[dtype].roundoff), best.get(name, 1.0))

    def note_properties(self, chosen: Iterable[str], declined: Collection[str]) -> None:
        """Gives each a place. One that has no outcome at all was not reached."""
        for name in chosen:
            outcomes = self.by_property[name]
            if name in declined and not outcomes:
                outcomes["not-applicable"] = 1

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
        if outcome in EXPLANATIONS and key not in self._noted and len(self._noted) < _NOTES_KEPT:
            self._noted.add(key)
            self.summary.notes.append(prefix + EXPLANATIONS[outcome].format(detail))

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
            # A fault may lie in any one gradient, so the least sensitive one counts.
            "detectable": {dtype: max(best.values()) for dtype, best in self._detectable.items()},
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
