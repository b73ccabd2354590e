"""Naming the op that used up the memory, when a small case ran out and then passed afresh."""

from collections.abc import Iterator
from dataclasses import replace

from gradfuzz.engine.bench import CHEAP_ELEMENTS, Bench
from gradfuzz.engine.bugs import Bug, Hit
from gradfuzz.model.case import FREES_MEMORY, Case
from gradfuzz.model.failure import Failure
from gradfuzz.store.symptom import Symptom

# A stored leak repeats one case this many times more often than its op had run, to be sure.
_MARGIN = 2
_FEWEST_REPEATS = 100


def trace_leak(bug: Bug, bench: Bench) -> None:
    """Turns the victim's finding into the culprit's, if running the same cases again finds one."""
    shared, victim = bench.shared, bug.first.case.plain
    by_op: dict[str, list[Case]] = {op: [] for op in bug.hoarders}
    # Neighbours on the card run the same ops, and will each have leaked about as much.
    card = shared.judge.workers.card
    for case in reversed(bug.history * (card.sharers if card else 1)):
        by_op.setdefault(case.op, []).append(case)
    leaks = [other for other in shared.bugs.found if other.hit.failure.kind == "leak"]
    if known := next((other for other in leaks if by_op.get(other.hit.case.op)), None):
        shared.bugs.refine(bug, known.hit, known.symptom)
        return
    shared.judge.workers.refresh()
    for cases in filter(None, by_op.values()):
        if any(shared.judge.check(case).out_of_memory for case in (*reversed(cases), victim)):
            _blame(bug, bench, cases, victim)
            return


def _blame(bug: Bug, bench: Bench, cases: list[Case], victim: Case) -> None:
    shared, repeats = bench.shared, max(_MARGIN * len(cases), _FEWEST_REPEATS)
    message = f"after {len(cases):,} of its cases, a small case of {victim.op} ran out of memory"
    failure, bug.needs = Failure("leak", "memory", message), []
    for case in _candidates(cases):
        case = replace(
            case, property_name=FREES_MEMORY, extras={"repeats": repeats, "then": victim}
        )
        symptom = Symptom.of(case, failure, shared.judge.references.extremes(case))
        if bug.hit.failure.kind != "leak":
            shared.bugs.refine(bug, Hit(case, failure, symptom, None, None))
        shared.judge.workers.refresh()
        verdict = shared.judge.check(case)
        if verdict.out_of_memory and verdict.request:
            request = replace(verdict.request, arrays={})
            bug.confirmed, bug.tries = True, 1
            shared.bugs.refine(bug, Hit(case, verdict.failures[0], symptom, None, request))
            break
    shared.judge.workers.refresh()


def _candidates(cases: list[Case]) -> Iterator[Case]:
    """A small one, in case any call leaks; then the largest of each dtype, in case size matters."""
    cheap = [case for case in cases if 0 < case.elements <= CHEAP_ELEMENTS] or cases
    cheap.sort(key=lambda case: (not case.private_formats, case.elements))
    yield min(cheap, key=lambda case: (bool(case.private_formats), case.elements))
    yield from {case.dtype: case for case in cheap}.values()
