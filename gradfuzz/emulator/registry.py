"""The tables of emulated kernels, filled by the rows and decorators in the `kernels` package."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


class Kind(enum.Enum):
    # Takes arrays and returns its outputs, under the chip's dtype and saturation rules.
    COMPUTE = enum.auto()
    # The same, but only rearranges values, so the chip's rules do not apply.
    MOVE = enum.auto()
    # Takes Operands, outputs included, and accesses their memory itself.
    RAW = enum.auto()


@dataclass(frozen=True)
class Kernel:
    function: Callable[..., Any]
    kind: Kind
    signature: tuple[str, ...] = ()
    # Only the kernel knows the shape of its result; the output is an upper bound.
    sets_shape: bool = False
    # The function also takes `dtype`, that of its first output, which arrays do not show.
    takes_dtype: bool = False


ACLNN: dict[str, Kernel] = {}
ACLOP: dict[str, Kernel] = {}


def aclnn(
    name: str,
    signature: str,
    kind: Kind = Kind.COMPUTE,
    *,
    inplace: bool = False,
    sets_shape: bool = False,
) -> Callable[[Function], Function]:
    """Register aclnn`name`, which receives its arguments by position, less the `out` ones.

    `signature` has a word for each argument of the host's call (see `shim.exports`). The function
    does not receive one whose word starts with an underscore.
    `inplace` also registers aclnnInplace`name`, whose first argument replaces the output.
    """
    words = tuple(signature.split())

    def register(function: Function) -> Function:
        ACLNN[f"aclnn{name}"] = Kernel(function, kind, words, sets_shape)
        if inplace:
            others = (word for word in words[1:] if word != "out")
            ACLNN[f"aclnnInplace{name}"] = Kernel(function, kind, ("inout", *others))
        return function

    return register


def aclop(
    name: str, kind: Kind = Kind.COMPUTE, *, sets_shape: bool = False, takes_dtype: bool = False
) -> Callable[[Function], Function]:
    """Register an aclop kernel, which receives inputs by position and attributes by name."""

    def register(function: Function) -> Function:
        ACLOP[name] = Kernel(function, kind, sets_shape=sets_shape, takes_dtype=takes_dtype)
        return function

    return register
