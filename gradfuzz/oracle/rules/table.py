"""The table of rules. A rule gets an aten op's arguments, with float tensors as `Approx` and other
tensors as NumPy arrays, and returns the result with its fp32 error."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

RuleFunction = TypeVar("RuleFunction", bound=Callable[..., Any])


# How many roundings to a 16-bit dtype an op is allowed. One that only selects has none. Plain
# arithmetic has its one, doubled for safety. A fused kernel may keep some steps in that dtype.
EXACT, PLAIN, FUSED = 0, 2, 4


class Like(NamedTuple):
    """What an `Approx` does not say of an op's first tensor."""

    dtype: str
    is_contiguous: bool


class Rule(NamedTuple):
    apply: Callable[..., Any]
    roundings: int
    # The argument whose dtype the result has, for an op that does not promote.
    dtype_of: int | None
    # Whether float options describe a shape, and so arrive as they are.
    exact_options: bool
    # Whether it takes a `Like`, as the keyword `like`.
    wants_tensor: bool


RULES: dict[str, Rule] = {}


def rule(
    *names: str,
    roundings: int = FUSED,
    dtype_of: int | None = None,
    exact_options: bool = False,
    wants_tensor: bool = False,
) -> Callable[[RuleFunction], RuleFunction]:
    def register(function: RuleFunction) -> RuleFunction:
        RULES.update(
            dict.fromkeys(names, Rule(function, roundings, dtype_of, exact_options, wants_tensor))
        )
        return function

    return register
