"""How error passes through each aten op. Importing a module fills the table."""

from gradfuzz.oracle.rules import (  # noqa: F401
    activations,
    antialias,
    copies,
    ctc,
    dropout,
    embeddings,
    losses,
    norms,
    pooling,
    primitives,
    products,
    sampling,
    selection,
    smooth,
    special,
    totals,
)
from gradfuzz.oracle.rules.table import RULES

__all__ = ["RULES"]
