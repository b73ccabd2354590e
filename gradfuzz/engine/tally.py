"""Counting what became of an op's cases."""

from collections import Counter, defaultdict

from gradfuzz.engine.judge import Verdict
from gradfuzz.model import formats
from gradfuzz.model.case import Case
from gradfuzz.store.summary import Cell, OpSummary, Outcome

_NOTES_KEPT = 8
_EXPLANATIONS = {
    "unsupported": "refused: {}",
    "not-emulated": "the emulator has no {} kernel",
    "fallback": "{} did not run on the target",
    "avoided": "cases were left out because of {}",
    "absent": "this target does not have the op",
    "out-of-memory": "out of memory: {}",
}


class Tally:
    def __init__(self, op: str) -> None:
        self.summary = OpSummary(op=op)
        self._outcomes: Counter[Outcome] = Counter()
        self._cells: defaultdict[tuple[str, int], Counter[Outcome]] = defaultdict(Counter)
        self._asked: Counter[int] = Counter()
        self._obtained: Counter[int] = Counter()
        self._noted: set[tuple[str, str]] = set()

    def count(self, verdict: Verdict, *, new_failure: bool) -> None:
        case, reply, summary = verdict.case, verdict.reply, self.summary
        if reply.excuse is not None:
            self.note(case, reply.excuse, reply.detail)
            return
        summary.cases += 1
        summary.largest = max(summary.largest, case.elements)
        if reply.results:
            for operand in case.operands:
                if operand.format in formats.PRIVATE:
                    self._asked[operand.format] += 1
                    self._obtained[operand.format] += operand.name not in reply.downgraded
        if new_failure:
            self.note(case, "failed")
        elif reply.fallback:
            self.note(case, "fallback", reply.fallback)
        elif reply.downgraded:
            self.note(case, "downgraded")
        elif verdict.failures:
            self.note(case, "known")
        else:
            summary.worst = max(summary.worst, verdict.worst)
            self.note(case, "passed" if verdict.informative else "uninformative")

    def note(self, case: Case, outcome: Outcome, detail: str = "") -> None:
        self._outcomes[outcome] += 1
        for format in case.private_formats or (formats.BASE,):
            self._cells[case.dtype, format][outcome] += 1
        key = outcome, detail[:40]
        if outcome in _EXPLANATIONS and key not in self._noted and len(self._noted) < _NOTES_KEPT:
            self._noted.add(key)
            self.summary.notes.append(_EXPLANATIONS[outcome].format(detail))

    def snapshot(self) -> OpSummary:
        cells = [
            Cell(dtype=dtype, format=format, outcomes=outcomes)
            for (dtype, format), outcomes in sorted(self._cells.items())
        ]
        counts = {"asked": dict(self._asked), "obtained": dict(self._obtained)}
        update = {**counts, "outcomes": dict(self._outcomes), "cells": cells}
        return self.summary.model_copy(update=update, deep=True)
