"""Naming the op that used up the memory, when a small case ran out and then passed afresh.

No other work may have a turn meanwhile, since that would use memory too.
"""

from collections.abc import Iterator
from dataclasses import replace

from gradfuzz.engine.check import Checker
from gradfuzz.engine.findings import Finding
from gradfuzz.engine.purposes import EVIDENCE
from gradfuzz.engine.verdict import Verdict
from gradfuzz.model.case import CHEAP_ELEMENTS, FREES_MEMORY, Case, Option
from gradfuzz.model.failure import Failure

# A stored leak repeats one case this many times more often than its op had run, to be sure.
_MARGIN = 2
_FEWEST_REPEATS = 100


def trace_leak(checker: Checker, finding: Finding, end: float) -> None:
    """Turns the victim's finding into the culprit's, if running the same cases again finds one."""
    workers = checker.workers
    victim = finding.case.plain
    # The other processes on the card run the same ops, and will each have leaked about as much.
    earlier = finding.earlier_cases * workers.card.sharers
    by_op: dict[str, list[Case]] = {op: [] for op in finding.memory_keepers}
    for case in reversed(earlier):
        by_op.setdefault(case.op, []).append(case)
    for other in checker.findings.new:
        if other.failure.kind == "leak" and by_op.get(other.case.op):
            checker.findings.refine(finding, other.verdict, other.failure)
            return
    workers.refresh(victim)
    for cases in filter(None, by_op.values()):
        for case in (*reversed(cases), victim):
            if workers.clock.now() > end:
                return
            if checker.check(case, EVIDENCE).out_of_memory:
                _blame(checker, finding, cases, victim)
                return


def _blame(checker: Checker, finding: Finding, cases: list[Case], victim: Case) -> None:
    """Looks among an op's `cases` for one that uses up the memory all by itself."""
    repeats = max(_MARGIN * len(cases), _FEWEST_REPEATS)
    extras: dict[str, Option | Case] = {"repeats": repeats, "then": victim}
    leaks = [replace(case, property_name=FREES_MEMORY, extras=extras) for case in _likely(cases)]
    message = f"after {len(cases):,} of its cases, a small case of {victim.op} ran out of memory"
    failure = Failure("leak", "memory", message)
    finding.needs_in_words = []
    checker.findings.refine(finding, Verdict(leaks[0], failures=(failure,)), failure)
    for case in leaks:
        checker.workers.refresh(victim)
        verdict = checker.check(case, EVIDENCE)
        if verdict.out_of_memory and verdict.failures:
            finding.is_confirmed = True
            finding.tries = 1
            checker.findings.refine(finding, verdict, verdict.failures[0])
            break
    checker.workers.refresh(victim)


def _likely(cases: list[Case]) -> Iterator[Case]:
    """A small one, in case any call leaks. Then the largest of each dtype, in case size matters."""
    cheap = [case for case in cases if 0 < case.elements <= CHEAP_ELEMENTS] or cases
    yield min(cheap, key=lambda case: (bool(case.private_formats), case.elements))
    for dtype in dict.fromkeys(case.dtype for case in cheap):
        in_dtype = [case for case in cheap if case.dtype == dtype]
        yield max(in_dtype, key=lambda case: (not case.private_formats, case.elements))
