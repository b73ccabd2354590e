"""The ledger of a run's bugs. A failure enters it at once, and leaves only to join its like."""

from collections.abc import Callable
from dataclasses import dataclass, field

from gradfuzz.engine.sample import Sample
from gradfuzz.model.case import Case
from gradfuzz.model.failure import FATAL, Failure
from gradfuzz.store.symptom import Symptom
from gradfuzz.targets.messages import Request

# After this many examinations that led back to the same bugs, their like counts as a repeat.
_MOST_FALSE_LEADS = 18


@dataclass(frozen=True, eq=False)
class Hit:
    """One failure of one case."""

    case: Case
    failure: Failure
    symptom: Symptom
    # What can be varied and shrunk. None for a case that only came from a file.
    sample: Sample | None
    # The run that failed, for the script.
    request: Request | None
    # The case's other failures that no known issue excuses.
    others: tuple[Failure, ...] = ()
    # Whether the worker had to be replaced, and whether that was for want of memory.
    spoilt: bool = False
    out_of_memory: bool = False


@dataclass(eq=False)
class Bug:
    # As it was first met, and at its smallest.
    first: Hit
    hit: Hit
    symptom: Symptom
    # What its worker had run before, the latest last, and the ops by the memory that they kept.
    history: tuple[Case, ...] = ()
    hoarders: tuple[str, ...] = ()
    pending: bool = True
    confirmed: bool = False
    # How many passes it takes to call it fixed. More than 1 means that it is flaky.
    tries: int = 1
    needs: list[str] = field(default_factory=list)
    hits: int = 1
    false_leads: int = 0
    after_cases: int = 0
    after_seconds: float = 0.0
    # The bug that it turned out to be.
    merged_into: "Bug | None" = None

    @property
    def is_costly(self) -> bool:
        """Whether meeting it costs a worker."""
        return self.hit.spoilt or self.hit.failure.kind in (*FATAL, "leak")

    @property
    def final(self) -> "Bug":
        return self.merged_into.final if self.merged_into else self

    def looks_like(self, symptom: Symptom) -> bool:
        return self.symptom.looks_like(symptom) or self.first.symptom.looks_like(symptom)


class Bugs:
    def __init__(self, on_change: Callable[[set[str]], None]) -> None:
        """`on_change` gets the ops whose findings are no longer what was last reported."""
        self.found: list[Bug] = []
        self._on_change = on_change

    def of_op(self, op: str) -> list[Bug]:
        return [bug for bug in self.found if bug.hit.case.op == op]

    def explaining(self, hit: Hit) -> Bug | None:
        alike = [bug for bug in self.found if bug.looks_like(hit.symptom)]
        if sum(bug.false_leads for bug in alike) > _MOST_FALSE_LEADS:
            return alike[0]
        return next((bug for bug in alike if not bug.symptom.unmet_by(hit.symptom)), None)

    def open(self, bug: Bug) -> Bug:
        self.found.append(bug)
        self._on_change({bug.hit.case.op})
        return bug

    def refine(self, bug: Bug, hit: Hit, symptom: Symptom | None = None) -> None:
        ops = {bug.hit.case.op, hit.case.op}
        bug.hit, bug.symptom = hit, symptom or hit.symptom
        self._on_change(ops)

    def settle(self, bug: Bug) -> None:
        """Once examined, a bug may be one that is known already. The better report stays."""
        bug.pending, bug.history, ops = False, (), {bug.hit.case.op}
        for other in [b for b in self.found if b is not bug and b.symptom.is_same_bug(bug.symptom)]:
            bug, dropped = sorted((other, bug), key=lambda b: (not b.confirmed, b.symptom.rank))
            if dropped.hit.failure.kind == "wrong-value" != bug.hit.failure.kind:
                # Even unconfirmed, a wrong value must not give way to what may be a warning.
                bug, dropped = dropped, bug
            self._absorb(bug, dropped)
            ops.add(dropped.hit.case.op)
        self._on_change(ops | {bug.hit.case.op})

    def _absorb(self, kept: Bug, dropped: Bug) -> None:
        needs = kept.symptom.needs
        for symptom in (dropped.first.symptom, dropped.symptom):
            if needs and kept.symptom.looks_like(symptom):
                needs = needs.widened(symptom.outline, lambda s=symptom: s.extremes)  # type: ignore[misc]
        also = sorted({*kept.symptom.also, dropped.symptom.result} - {kept.symptom.result})
        kept.symptom = kept.symptom.model_copy(update={"needs": needs, "also": also})
        kept.hits += dropped.hits
        kept.false_leads += dropped.false_leads + 1
        kept.after_cases = min(kept.after_cases, dropped.after_cases)
        kept.after_seconds = min(kept.after_seconds, dropped.after_seconds)
        dropped.merged_into = kept
        self.found.remove(dropped)
