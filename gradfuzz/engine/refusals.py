"""Telling a target's refusal of a dtype and a format from a bug.

One refused case is no evidence. A pair is unsupported only if each of a few plain cases is refused
too, before the backward pass and in a fresh worker. A case that passes in the pair revokes that.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from gradfuzz.engine.purposes import PROBE, Check
from gradfuzz.engine.sources import Source
from gradfuzz.engine.verdict import Excuse, Verdict
from gradfuzz.engine.workers import Workers
from gradfuzz.model import formats
from gradfuzz.model.case import Case
from gradfuzz.model.failure import Failure
from gradfuzz.targets.limits import documented_limit

# Of the cases in a refused pair, one in this many is run all the same, in case it passes by now.
_RETRY_ONE_IN = 64
# A cast knows nothing of the op that follows it, so its refusal is filed under this name.
_EVERY_OP = ""


class Pair(NamedTuple):
    op: str
    dtype: str
    format: int


@dataclass
class _Refusal:
    excuse: Excuse
    # One of the plain cases that were refused. It becomes a finding if the refusal is revoked.
    evidence: Verdict
    cases_met: int = 0


class Refusals:
    def __init__(self, check: Check, workers: Workers, source_of: Callable[[str], Source]) -> None:
        self._check = check
        self._workers = workers
        self._source_of = source_of
        self._refused: dict[Pair, _Refusal] = {}
        # The pairs that are known not to be refused as a whole.
        self._taken: set[Pair] = set()
        self._ops_that_work: set[str] = set()

    def why_to_skip(self, case: Case) -> Excuse | None:
        if not self._refused:
            return None
        # The two routes have kernels of their own, and one may have what the other refuses.
        for pair in _private_pairs(case) or _base_pairs(case):
            if refusal := self._refusal_of(pair):
                refusal.cases_met += 1
                return None if refusal.cases_met % _RETRY_ONE_IN == 0 else refusal.excuse
        return None

    def excuse_for(self, verdict: Verdict) -> Excuse | None:
        """For a case whose error reads like a refusal."""
        for pair in (*_private_pairs(verdict.case), *_base_pairs(verdict.case)):
            if pair not in self._taken and not self._refusal_of(pair):
                self._gather_evidence(pair, verdict)
            if refusal := self._refusal_of(pair):
                return refusal.excuse
        return None

    def note_pass(self, verdict: Verdict) -> list[Verdict]:
        """Revokes the refusals that the pass disproves, and returns the verdicts behind them."""
        self._ops_that_work.add(verdict.case.op)
        pair = _only_pair(verdict.case)
        if pair is None or verdict.outcome != "passed":
            return []
        disproved = [pair, pair._replace(op=_EVERY_OP)]
        self._taken.update(disproved)
        return [self._refused.pop(each).evidence for each in disproved if each in self._refused]

    def _refusal_of(self, pair: Pair) -> _Refusal | None:
        return self._refused.get(pair) or self._refused.get(pair._replace(op=_EVERY_OP))

    def _gather_evidence(self, pair: Pair, verdict: Verdict) -> None:
        # A spoilt worker repeats an error's code for every case. It does not put into words that
        # a dtype is unsupported, so words spare a card the many seconds of a restart.
        if self._workers.restarts_are_cheap or verdict.reply.refusal != "stated":
            self._workers.refresh()
        refused = self._refused_probes(pair)
        is_stated = all(probe.reply.refusal == "stated" for probe in refused)
        # A code alone may mean anything, unless the op works somewhere else.
        if not refused or not (is_stated or self._works_elsewhere(pair)):
            self._taken.add(pair)
            return
        for_every_op = pair._replace(op=_EVERY_OP)
        if all(map(self._is_refused_cast, refused)) and for_every_op not in self._taken:
            pair = for_every_op
        evidence = replace(refused[-1].without_arrays(), excuses={})
        self._refused[pair] = _Refusal(Excuse("unsupported", _error_of(evidence).message), evidence)

    def _refused_probes(self, pair: Pair) -> list[Verdict]:
        """The verdicts of the pair's plain cases if each was refused, and otherwise none."""
        verdicts = []
        for draft in self._source_of(pair.op).plain(pair.dtype, pair.format):
            verdict = self._check(draft.case, PROBE, draft=draft)
            error = verdict.error
            if not (error and verdict.reply.refusal and error.result in ("cast", "forward")):
                return []
            verdicts.append(verdict)
        return verdicts

    def _is_refused_cast(self, verdict: Verdict) -> bool:
        """A cast that breaks a documented limit says nothing of other ops' tensors."""
        if _error_of(verdict).result != "cast":
            return False
        return documented_limit(verdict.case, self._workers.info, "cast") is None

    def _works_elsewhere(self, pair: Pair) -> bool:
        source = self._source_of(pair.op)
        others = [Pair(pair.op, dtype, formats.BASE) for dtype in source.support.dtypes]
        for other in others:
            if other != pair and pair.op not in self._ops_that_work:
                # A probe that passes comes back through `note_pass`.
                self._refused_probes(other)
        return pair.op in self._ops_that_work


def _error_of(verdict: Verdict) -> Failure:
    assert verdict.error is not None
    return verdict.error


def _base_pairs(case: Case) -> list[Pair]:
    dtypes = {operand.dtype for operand in case.operands if operand.is_float}
    return [Pair(case.op, dtype, formats.BASE) for dtype in sorted(dtypes)]


def _private_pairs(case: Case) -> list[Pair]:
    """One private operand sends the whole call down another route, in each of its dtypes."""
    pairs = {
        Pair(case.op, operand.dtype, format)
        for operand in case.operands
        for format in case.private_formats
        if operand.is_float or operand.format == format
    }
    return sorted(pairs)


def _only_pair(case: Case) -> Pair | None:
    """The pair that every float operand is in, as far as its shape allows, if there is one."""
    format = formats.canonical(case.inputs[0].format)
    if case.has_empty or not case.private_formats <= {format}:
        return None
    for operand in case.operands:
        could_be_in_it = operand.is_float and formats.can_hold(format, operand.shape)
        if could_be_in_it and formats.canonical(operand.format) != format:
            return None
        if operand.is_float and operand.dtype != case.dtype:
            return None
    return Pair(case.op, case.dtype, format)
