"""How error passes through each aten op. Importing a module fills the table."""

from gradfuzz.oracle.rules import activations, ctc, losses, primitives
from gradfuzz.oracle.rules.table import RULES, Rule

__all__ = ["RULES", "Rule", "activations", "ctc", "losses", "primitives"]
