"""Sharing an op's cases among its properties."""

from collections import Counter
from dataclasses import replace

from gradfuzz.engine.bench import CHEAP_ELEMENTS
from gradfuzz.engine.sample import Sample
from gradfuzz.engine.sampler import Sampler
from gradfuzz.engine.verdict import Verdict
from gradfuzz.model.case import GRADIENTS
from gradfuzz.model.errors import UsageError
from gradfuzz.model.giant import is_giant
from gradfuzz.model.property import Property

# A property that had nothing to say of this many cases in a row is asked this much more rarely.
_PATIENCE, _RARER = 8, 10


class Rota:
    """Each case goes to the property that is furthest behind its share, of those that take it."""

    def __init__(self, properties: list[Property], sampler: Sampler) -> None:
        self._properties, self._sampler = properties, sampler
        self.has_gradients = any(claim.name == GRADIENTS for claim in properties)
        # Cases had, each counted as the inverse of the property's share.
        self._had = {claim.name: 1 / claim.share for claim in properties}
        self._in_vain: Counter[str] = Counter()
        # Those whose `where` has turned a case down.
        self.declined: set[str] = set()

    @property
    def names(self) -> list[str]:
        return list(self._had)

    def assign(self, sample: Sample) -> Sample | None:
        """None if no property takes it."""
        if is_giant(sample.case.elements):
            self.declined.update(name for name in self.names if name != GRADIENTS)
            return sample if self.has_gradients else None
        # Large cases are few, and they are there for the code paths of the plain call.
        if self.has_gradients and sample.case.elements > CHEAP_ELEMENTS:
            return sample
        for claim in sorted(self._properties, key=lambda claim: self._had[claim.name]):
            if _takes(claim, sample):
                rarer = _RARER if self._in_vain[claim.name] >= _PATIENCE else 1
                self._had[claim.name] += rarer / claim.share
                if claim.name == GRADIENTS:
                    return sample
                extras = {k: self._sampler.draw_extra(drawn) for k, drawn in claim.extras.items()}
                return replace(sample, property_name=claim.name, extras=extras)
            self.declined.add(claim.name)
        return None

    def note(self, claim: str, verdict: Verdict) -> None:
        self._in_vain[claim] = self._in_vain[claim] + 1 if verdict.excuse else 0
        if verdict.excuse == "not-applicable" and self._in_vain[claim] < _PATIENCE:
            # It keeps its turn.
            self._had[claim] -= 1 / next(c.share for c in self._properties if c.name == claim)


def _takes(claim: Property, sample: Sample) -> bool:
    try:
        return claim.where(sample.case)
    except Exception as error:
        if claim.built_in:
            raise
        raise UsageError(f"property {claim.name!r}: its `where` raised {error!r}") from error
