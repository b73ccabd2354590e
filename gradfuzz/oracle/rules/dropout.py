"""The mask of every kind of dropout. PyTorch writes the rest as plain arithmetic."""

from typing import Any

from gradfuzz.oracle import draws
from gradfuzz.oracle.approx import Approx
from gradfuzz.oracle.rules.table import EXACT, rule


@rule("bernoulli", roundings=EXACT, exact_options=True)
def _bernoulli(like: Approx, p: Any = None, generator: Any = None) -> Approx:
    if not isinstance(p, int | float):
        raise NotImplementedError("with a probability for each element")
    return draws.draw(like.shape, p)
