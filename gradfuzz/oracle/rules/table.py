"""The table of rules. A rule gets an aten op's arguments, with float tensors as `Approx` and other
tensors as NumPy arrays, and returns the result with its fp32 error."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

RuleFunction = TypeVar("RuleFunction", bound=Callable[..., Any])


class Rule(NamedTuple):
    apply: Callable[..., Any]
    # False where the op only selects among its inputs, so that nothing is rounded.
    rounds: bool


RULES: dict[str, Rule] = {}


def rule(*names: str, rounds: bool = True) -> Callable[[RuleFunction], RuleFunction]:
    def register(function: RuleFunction) -> RuleFunction:
        RULES.update(dict.fromkeys(names, Rule(function, rounds)))
        return function

    return register
