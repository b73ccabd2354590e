"""Telling a refusal from a bug.

A cell (op, dtype, format) is unsupported only if each of a few plain cases is refused in the
forward pass, with an error that says so. A refusal's code alone counts only if the op works
somewhere else.
"""

from collections.abc import Callable

from gradfuzz.engine.sample import Sample
from gradfuzz.engine.sampler import Sampler
from gradfuzz.engine.verdict import Verdict
from gradfuzz.model import formats
from gradfuzz.model.case import Case, Operand
from gradfuzz.model.dtypes import FLOAT_INFO

Cell = tuple[str, int]
# A cast knows nothing of the op, so all ops share these: the refusal's text, by what was cast.
CastRefusals = dict[object, str]


class Cells:
    def __init__(
        self, sampler: Sampler, probe: Callable[[Sample], Verdict], casts: CastRefusals
    ) -> None:
        self._sampler, self._probe, self._casts = sampler, probe, casts
        # The refusal's text, or None for a cell that is not refused.
        self._refusals: dict[Cell, str | None] = {}
        self._works_somewhere = False

    def note_pass(self, case: Case) -> None:
        self._works_somewhere = True
        first = case.inputs[0]
        if case.private_formats <= {first.format}:
            self._refusals.setdefault((first.dtype, formats.canonical(first.format)), None)

    def known_refusal(self, case: Case) -> str | None:
        if not self._casts and not any(self._refusals.values()):
            return None
        # The two routes have kernels of their own, and one may have what the other refuses.
        cells = _private_cells(case) or _base_cells(case)
        refusals = (self._casts.get(_casts_of(case)), *map(self._refusals.get, cells))
        return next(filter(None, refusals), None)

    def refusal(self, verdict: Verdict) -> str | None:
        """Why the case's error is the target's refusal of a whole cell, if it is."""
        case, error = verdict.case, next(f for f in verdict.failures if f.kind == "error")
        if error.result == "cast" and case.private_formats:
            return self._casts.setdefault(_casts_of(case), error.message)
        cells = [*_private_cells(case), *_base_cells(case)]
        return next(filter(None, map(self._refusal, cells)), None)

    def _refusal(self, cell: Cell) -> str | None:
        if cell not in self._refusals:
            text, is_stated = self._refused_probes(cell)
            if text and not (is_stated or self._works_somewhere):
                others = ((dtype, formats.BASE) for dtype in self._sampler.support.dtypes)
                any(self._refused_probes(other)[0] is None for other in others if other != cell)
            self._refusals[cell] = text if is_stated or self._works_somewhere else None
        return self._refusals[cell]

    def _refused_probes(self, cell: Cell) -> tuple[str | None, bool]:
        """The text if all are refused, and whether each said so in words."""
        text, is_stated = None, True
        for sample in self._probes(*cell):
            verdict = self._probe(sample)
            refused = [f for f in verdict.reply.failures if f.result in ("cast", "forward")]
            if not (refused and verdict.reply.refusal):
                return None, False
            text, is_stated = refused[0].message, is_stated and verdict.reply.refusal == "stated"
        return text, is_stated

    def _probes(self, dtype: str, format: int) -> list[Sample]:
        if dtype in FLOAT_INFO:
            return self._sampler.plain(dtype, format)
        probes = [
            sample.changing([o.name for o in sample.case.inputs if o.dtype == dtype], format=format)
            for sample in self._sampler.plain(self._sampler.support.dtypes[0], formats.BASE)
        ]
        return [sample for sample in probes if sample.case.private_formats]


def _tiled(case: Case) -> list[Operand]:
    return [operand for operand in case.operands if operand.format in formats.PRIVATE]


def _base_cells(case: Case) -> list[Cell]:
    return sorted({(operand.dtype, formats.BASE) for operand in case.operands if operand.is_float})


def _private_cells(case: Case) -> list[Cell]:
    floats = {(dtype, format) for dtype, _ in _base_cells(case) for format in case.private_formats}
    return sorted(floats | {(operand.dtype, operand.format) for operand in _tiled(case)})


def _casts_of(case: Case) -> object:
    return frozenset((o.dtype, o.format, len(o.shape), o.elements == 0) for o in _tiled(case))
