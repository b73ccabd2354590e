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
from gradfuzz.model.dtypes import FLOATS
from gradfuzz.model.failure import Failure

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

    def meet(self, case: Case) -> Excuse | None:
        """Counts the case against the refusal that it comes under, and says why to skip it."""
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
        private_pairs = _private_pairs(verdict.case)
        for pair in (*private_pairs, *_base_pairs(verdict.case)):
            dtypes_that_work = {other.dtype for other in private_pairs if other in self._taken}
            if pair.format == formats.BASE and pair.dtype in dtypes_that_work:
                # The case's own route takes this dtype, whatever the other route refuses.
                continue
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
        revoked = []
        for disproved in (pair, pair._replace(op=_EVERY_OP)):
            self._taken.add(disproved)
            if disproved in self._refused:
                revoked.append(self._refused[disproved].evidence)
                del self._refused[disproved]
        return revoked

    def _refusal_of(self, pair: Pair) -> _Refusal | None:
        return self._refused.get(pair) or self._refused.get(pair._replace(op=_EVERY_OP))

    def _gather_evidence(self, pair: Pair, verdict: Verdict) -> None:
        # A spoilt worker repeats an error's code for every case. It does not put into words that
        # a dtype is unsupported, so words spare a card the many seconds of a restart.
        if self._workers.restarts_are_cheap or verdict.reply.refusal != "stated":
            self._workers.refresh()
        probes = self._probe(pair)
        if not probes:
            # There is no evidence either way.
            return
        is_stated = all(probe.reply.refusal == "stated" for probe in probes)
        # A code alone may mean anything, unless the op works somewhere else.
        if not _was_refused(probes[-1]) or not (is_stated or self._works_elsewhere(pair)):
            self._taken.add(pair)
            return
        for_every_op = pair._replace(op=_EVERY_OP)
        is_the_cast = all(_error_of(probe).result == "cast" for probe in probes)
        if is_the_cast and for_every_op not in self._taken:
            pair = for_every_op
        evidence = replace(probes[-1].without_arrays(), excuses={})
        self._refused[pair] = _Refusal(Excuse("unsupported", _error_of(evidence).message), evidence)

    def _probe(self, pair: Pair) -> list[Verdict]:
        """The verdicts of the pair's plain cases, up to the first that is not refused."""
        verdicts = []
        for draft in self._source_of(pair.op).plain(pair.dtype, pair.format):
            if pair.dtype in FLOATS:
                # CANN documents no cast of a vector, such as a weight, so that would tell nothing.
                vectors = [o.name for o in draft.case.operands[1:] if len(o.shape) < 2]
                draft = draft.changing(vectors, format=formats.NO_CAST)
            verdict = self._check(draft.case, PROBE, draft=draft)
            if _has_another_reason(verdict):
                continue
            verdicts.append(verdict)
            if not _was_refused(verdict):
                break
        return verdicts

    def _works_elsewhere(self, pair: Pair) -> bool:
        if pair.op in self._ops_that_work:
            return True
        dtypes = self._source_of(pair.op).support.dtypes
        others = [Pair(pair.op, dtype, formats.BASE) for dtype in dtypes]
        return any(
            probe.passed for other in others if other != pair for probe in self._probe(other)
        )


def _was_refused(verdict: Verdict) -> bool:
    error = verdict.error
    return bool(error and verdict.reply.refusal and error.result in ("cast", "forward"))


def _has_another_reason(verdict: Verdict) -> bool:
    """Whether a probe was not run, or was refused for a documented limit or a known issue."""
    if not _was_refused(verdict):
        return verdict.skipped is not None
    error = _error_of(verdict)
    return verdict.excuses.get(error) != Excuse("unsupported", error.message)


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
