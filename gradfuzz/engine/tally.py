"""Counting what became of each op's cases."""

import math
from collections import Counter, defaultdict

import numpy as np

from gradfuzz.emulator.packages.launches import Launch
from gradfuzz.engine.findings import Finding
from gradfuzz.engine.verdict import Verdict
from gradfuzz.model import formats
from gradfuzz.model.case import GRADIENTS, is_output
from gradfuzz.model.device_settings import setting_in_words
from gradfuzz.model.dtypes import FLOAT_INFO
from gradfuzz.reports.wording import EXPLANATIONS
from gradfuzz.store.summary import COMPARED, Cell, KernelSummary, OpSummary, Outcome
from gradfuzz.strategies.describing import describe

_NOTES_KEPT = 8
# Two explanations that begin alike differ only in their sizes.
_TELLING_CHARACTERS = 40


class Tally:
    def __init__(self, op: str) -> None:
        self.summary = OpSummary(op=op)
        # Where `gradients` is not searched, the other properties' cases fill the table instead.
        self.has_gradients = True
        self.has_changed = False
        self.outcomes: Counter[Outcome] = Counter()
        self.by_property: defaultdict[str, Counter[Outcome]] = defaultdict(Counter)
        # The properties whose `where` has turned a case down.
        self.declined: set[str] = set()
        self._generated: Counter[str] = Counter()
        self._settings: Counter[str] = Counter()
        # By dtype, private formats, outcome and the new finding that the case ran into, if any.
        self._cases: Counter[tuple[str, frozenset[int], Outcome, Finding | None]] = Counter()
        self._asked: Counter[int] = Counter()
        self._obtained: Counter[int] = Counter()
        # By dtype and gradient: the smallest relative error that some case would have shown.
        self._detectable: defaultdict[str, dict[str, float]] = defaultdict(dict)
        self._explained: set[tuple[str, str]] = set()

    def count(self, verdict: Verdict, findings: list[Finding]) -> None:
        case = verdict.case
        outcome = verdict.outcome
        self.has_changed = True
        self.by_property[case.property_name][outcome] += 1
        self._count_launches(verdict.reply.launches)
        for note in verdict.reply.notes:
            self.note(note)
        if outcome == "not-applicable":
            return
        if verdict.gap is None:
            self._generated.update(describe(case))
        if verdict.gap is None and not verdict.out_of_memory:
            self.summary.cases += 1
            self.summary.largest = max(self.summary.largest, case.elements)
        stands_for_gradients = case.property_name == GRADIENTS or not self.has_gradients
        # What another property could not do is no gap in a dtype or a format.
        adds_to_gradients = verdict.gap is None and _has_compared_gradients(verdict)
        if not (stands_for_gradients or adds_to_gradients):
            # The table of dtypes and formats is about gradients, and this says nothing of them.
            if verdict.gap:
                self._explain(verdict, prefix=f"{case.property_name}: ")
            return
        new = next((finding for finding in findings if not finding.issue), None)
        self.outcomes[outcome] += 1
        self._cases[case.dtype, frozenset(case.private_formats), outcome, new] += 1
        if outcome in COMPARED:
            self._settings.update(setting_in_words(*each) for each in case.settings.changed.items())
        self._explain(verdict)
        self._count_casts(verdict)
        if outcome == "passed" and verdict.comparison:
            self.summary.worst = max(self.summary.worst, verdict.comparison.worst)
            # Other properties may run other kernels, such as those with `out=`.
            if stands_for_gradients:
                self._note_detectable(verdict, verdict.comparison.detectable)

    def count_rerun(self, verdict: Verdict) -> None:
        """For a case that was run on behalf of a failure or a known issue."""
        self.has_changed = True
        if verdict.request is not None:
            self.summary.reruns += 1

    def note(self, text: str) -> None:
        if text not in self.summary.notes:
            self.summary.notes.append(text)

    def kernel(self, name: str) -> KernelSummary:
        """One that is named here and never launched is reported as a gap."""
        for kernel in self.summary.kernels:
            if kernel.name == name:
                return kernel
        self.summary.kernels.append(KernelSummary(name=name))
        return self.summary.kernels[-1]

    def snapshot(self) -> OpSummary:
        properties = {name: dict(outcomes) for name, outcomes in self.by_property.items()}
        for name in self.declined:
            # A property that has no outcome at all would read as one that was not reached.
            properties[name] = properties.get(name) or {"not-applicable": 1}
        update = {
            "outcomes": dict(self.outcomes),
            "cells": self._cells(),
            "properties": properties,
            # A fault may lie in any one gradient, so the least sensitive one counts.
            "detectable": {dtype: max(best.values()) for dtype, best in self._detectable.items()},
            "generated": dict(self._generated),
            "settings": dict(self._settings),
            "asked": dict(self._asked),
            "obtained": dict(self._obtained),
        }
        return self.summary.model_copy(deep=True, update=update)

    def _cells(self) -> list[Cell]:
        outcomes: defaultdict[tuple[str, int], Counter[Outcome]] = defaultdict(Counter)
        for (dtype, private, outcome, finding), count in self._cases.items():
            # A failure shows under the formats that it needs, not those that merely came along.
            needs = finding.final.symptom.needs if finding else None
            needed = private.intersection(needs.formats or ()) if needs else None
            for format in needed or private or (formats.BASE,):
                outcomes[dtype, format][outcome] += count
        return [
            Cell(dtype=dtype, format=format, outcomes=outcomes[dtype, format])
            for dtype, format in sorted(outcomes)
        ]

    def _count_launches(self, launches: list[Launch]) -> None:
        for name, key in dict.fromkeys((launch.kernel, launch.key) for launch in launches):
            reached = self.kernel(name).reached
            reached[key] = reached.get(key, 0) + 1
        for launch in launches:
            kernel = self.kernel(launch.kernel)
            kernel.package, kernel.keys = launch.package, list(launch.keys)
            for warning in launch.warnings:
                kernel.warnings.setdefault(f"{warning.kind} at {warning.place}", str(warning))

    def _count_casts(self, verdict: Verdict) -> None:
        if not verdict.reply.results:
            return
        for operand in verdict.case.operands:
            if operand.format in formats.PRIVATE:
                self._asked[operand.format] += 1
                if operand.name not in verdict.reply.downgraded:
                    self._obtained[operand.format] += 1

    def _note_detectable(self, verdict: Verdict, errors: dict[str, float]) -> None:
        case = verdict.case
        # An op without gradients, such as a backward kernel, is measured by its outputs.
        has_leaves = any(operand.requires_grad for operand in case.inputs)
        for name, result in verdict.reply.results.items():
            is_measured = name.endswith(".grad") if has_leaves else is_output(name)
            if not is_measured or name not in errors or result is None:
                continue
            dtype, values = result
            # No relative error changes a gradient that is zero, as threshold_backward has one.
            is_zero = errors[name] == math.inf and not (np.abs(values) > 0).any()
            if dtype == case.dtype and not is_zero:
                # Even where the bound is exact, an error below one rounding leaves no trace.
                error = max(errors[name], FLOAT_INFO[dtype].roundoff, verdict.leeway)
                best = self._detectable[dtype]
                best[name] = min(error, best.get(name, 1.0))

    def _explain(self, verdict: Verdict, prefix: str = "") -> None:
        outcome = verdict.outcome
        if outcome not in EXPLANATIONS or len(self._explained) >= _NOTES_KEPT:
            return
        key = outcome, verdict.detail[:_TELLING_CHARACTERS]
        if key not in self._explained:
            self._explained.add(key)
            self.note(prefix + EXPLANATIONS[outcome].format(verdict.detail))


class Tallies(dict[str, Tally]):
    """By op."""

    def __missing__(self, op: str) -> Tally:
        self[op] = Tally(op)
        return self[op]


def _has_compared_gradients(verdict: Verdict) -> bool:
    has_gradients = any(name.endswith(".grad") for name in verdict.reply.results)
    return has_gradients and verdict.comparison is not None
