"""How error passes through each aten op. Importing a module fills the table."""

from gradfuzz.oracle.rules import (  # noqa: F401
    activations,
    antialias,
    copies,
    ctc,
    dropout,
    embeddings,
    factorising,
    losses,
    norms,
    pooling,
    primitives,
    products,
    sampling,
    selection,
    smooth,
    solving,
    special,
    totals,
)
from gradfuzz.oracle.rules.table import RULES

__all__ = ["RULES"]
