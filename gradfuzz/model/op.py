"""Declaring ops. The built-in ones and the user's go through the same function."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hypothesis.strategies import SearchStrategy

from gradfuzz.model import formats as storage_formats
from gradfuzz.model.dtypes import FLOATS, Array, dtype_name
from gradfuzz.model.errors import UsageError

Function = Callable[..., Any]
Arguments = Mapping[str, Any]
Constraint = Callable[[dict[str, Array], Arguments], Mapping[str, Array]]


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    reference: Function
    implementation: Function | str
    arguments: SearchStrategy[Arguments]
    family: str
    dtypes: tuple[str, ...]
    formats: tuple[int, ...]
    strided: bool
    mixed_dtypes: bool
    overwrites: tuple[str, ...]
    coupled_axes: tuple[int | str, ...] | None
    constrain: Constraint | None
    # The op file that declared it; None for a built-in op.
    source: Path | None = None

    def overwritten(self, first_input: str, options: Arguments) -> tuple[str, ...]:
        """The inputs that a call may write to."""
        return (*self.overwrites, first_input) if options.get("inplace") else self.overwrites


DECLARED: dict[str, Op] = {}


def define(
    name: str,
    *,
    reference: Function,
    arguments: SearchStrategy[Arguments],
    implementation: Function | str | None = None,
    family: str = "custom",
    dtypes: Collection[object] = FLOATS,
    formats: Collection[int] = storage_formats.PRIVATE,
    strided: bool = True,
    mixed_dtypes: bool = False,
    overwrites: Collection[str] = (),
    coupled_axes: Collection[int | str] | None = None,
    constrain: Constraint | None = None,
) -> None:
    """Declare an op to fuzz.

    Args:
        name: what `--ops` and the reports call it.
        reference: the op in plain torch, returning one tensor.
        arguments: a strategy for dicts of arguments: `strategies.tensor(...)` for each tensor,
            plain values for options.
        implementation: what runs on the target, or "module:function" where only the target can
            import it. By default the reference itself.
        family: a group for `--ops family:NAME`.
        dtypes: the float dtypes that it supports.
        formats: the private Ascend formats that it supports.
        strided: whether it takes tensors that are not contiguous.
        mixed_dtypes: whether its operands may differ in float dtype.
        overwrites: the inputs that it is documented to write to.
        coupled_axes: the axes along which elements affect each other, as numbers or option
            names; `()` for an elementwise op. Large cases are then checked in pieces.
        constrain: mends generated values that must agree across operands. Takes the NumPy arrays
            and the options, and returns the arrays to replace. Must leave valid values alone.
    """
    if not callable(reference):
        raise UsageError(f"op {name!r}: reference={reference!r} must be a function")
    if not isinstance(arguments, SearchStrategy):
        raise UsageError(
            f"op {name!r}: arguments={arguments!r} must be a Hypothesis strategy for dicts; "
            "if it is a @composite function, call it"
        )
    op = Op(
        name,
        reference,
        reference if implementation is None else implementation,
        arguments,
        family,
        tuple(map(dtype_name, dtypes)),
        tuple(formats),
        strided,
        mixed_dtypes,
        tuple(overwrites),
        None if coupled_axes is None else tuple(coupled_axes),
        constrain,
    )
    register(op)


def register(op: Op) -> None:
    # The name goes into file names and shell commands.
    if not isinstance(op.name, str) or not re.fullmatch(r"[A-Za-z_]\w{0,63}", op.name, re.ASCII):
        raise UsageError(f"op name {op.name!r} must be letters, digits and underscores")
    if op.name in DECLARED:
        raise UsageError(f"op {op.name!r} is declared already; choose another name")
    lazy = isinstance(op.implementation, str) and re.fullmatch(r"[\w.]+:[\w.]+", op.implementation)
    if not (lazy or callable(op.implementation)):
        raise UsageError(
            f"op {op.name!r}: implementation={op.implementation!r} must be a function "
            'or "module:function"'
        )
    if not op.dtypes or not set(op.dtypes) <= set(FLOATS):
        raise UsageError(f"op {op.name!r}: dtypes={op.dtypes} must be among {', '.join(FLOATS)}")
    if not set(op.formats) <= set(storage_formats.ALL):
        raise UsageError(f"op {op.name!r}: formats={op.formats} must be among 3, 4 and 29")
    DECLARED[op.name] = op
