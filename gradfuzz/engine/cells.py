"""Telling a refusal from a bug.

A cell (op, dtype, format) is unsupported only if every one of its plain probe cases is refused in
the cast or the forward pass. An error anywhere else is a finding.
"""

from functools import cached_property
from itertools import islice

from gradfuzz.engine.drawing import Drawer, Origin
from gradfuzz.engine.judge import Judge, Verdict
from gradfuzz.engine.sample import Sample
from gradfuzz.model import formats
from gradfuzz.model.case import Case
from gradfuzz.model.dtypes import FLOAT_INFO
from gradfuzz.strategies.styles import Style

Cell = tuple[str, int]
_PROBES = 12


def cells_of(case: Case) -> list[Cell]:
    """Base formats first, so that a dtype's refusal is not put down to a format."""
    floats = {(operand.dtype, formats.BASE) for operand in case.operands if operand.is_float}
    private = {(o.dtype, o.format) for o in case.operands if o.format in formats.PRIVATE}
    return sorted(floats) + sorted(private)


class Cells:
    def __init__(self, drawer: Drawer, judge: Judge) -> None:
        self._drawer, self._judge = drawer, judge
        # The refusal's text, or None for a cell that works.
        self._refusals: dict[Cell, str | None] = {}

    def known_refusal(self, case: Case) -> str | None:
        if not any(self._refusals.values()):
            return None
        return next(filter(None, map(self._refusals.get, cells_of(case))), None)

    def check(self, case: Case, *, timeout: float | None = None) -> Verdict:
        """Judges a case, and excuses it as unsupported if it met a cell's refusal."""
        verdict = self._judge.check(case, timeout=timeout)
        if verdict.passed and verdict.informative:
            first = case.inputs[0]
            self._refusals.setdefault((first.dtype, formats.canonical(first.format)), None)
        raised = any(failure.kind == "error" for failure in verdict.failures)
        if raised and (refusal := next(filter(None, map(self._refusal, cells_of(case))), None)):
            verdict.reply.excuse, verdict.reply.detail = "unsupported", refusal
            return Verdict(case, verdict.reply)
        return verdict

    def _refusal(self, cell: Cell) -> str | None:
        if cell not in self._refusals:
            self._refusals[cell] = self._probe(*cell)
        return self._refusals[cell]

    def _probe(self, dtype: str, format: int) -> str | None:
        refusal = None
        for sample in islice(self._probes(dtype, format), _PROBES):
            reply = self._judge.check(sample.case).reply
            refused = [f for f in reply.failures if f.result in ("cast", "forward")]
            if reply.faulted or not refused or reply.excuse not in (None, "unsupported"):
                return None
            refusal = refusal or refused[0].message
        return refusal

    def _probes(self, dtype: str, format: int) -> list[Sample]:
        op_dtypes = self._drawer.op.dtypes
        probes = []
        for plain in self._plain:
            sample = plain.in_dtype(dtype if dtype in FLOAT_INFO else op_dtypes[0])
            names = [operand.name for operand in sample.case.inputs if operand.dtype == dtype]
            sample = sample.changing(names, format=format)
            if any((o.dtype, o.format) == (dtype, format) for o in sample.case.inputs):
                probes.append(sample)
        return probes

    @cached_property
    def _plain(self) -> list[Sample]:
        calls = {origin: self._drawer.draw(origin) for origin in map(Origin, range(80))}
        samples = [Sample(call, Style("float32", {}), at) for at, call in calls.items() if call]
        samples = [sample for sample in samples if 0 < sample.call.input_elements <= 2**16]
        return sorted(samples, key=lambda sample: sample.call.input_elements > 1024)
