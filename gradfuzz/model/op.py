"""Declaring and finding ops. The built-in ones and the user's go through the same function."""

import difflib
import importlib
import re
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from hypothesis.strategies import SearchStrategy, nothing

from gradfuzz.model import formats as storage_formats
from gradfuzz.model.dtypes import FLOATS, Array, dtype_name
from gradfuzz.model.errors import UsageError
from gradfuzz.model.operand import argument_name
from gradfuzz.model.torch_functions import TorchFunction, function_named

Function = Callable[..., Any]
Arguments = Mapping[str, Any]
Constraint = Callable[[dict[str, Array], Arguments], Mapping[str, Array]]

# The family of PyTorch's own functions, which need no declaration.
TORCH_FAMILY = "torch"
# The family of mx_driving's ops, which only an Ascend target with that package has.
DRIVING_FAMILY = "driving"


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    reference: Function
    implementation: Function | str
    arguments: SearchStrategy[Arguments]
    family: str = "custom"
    dtypes: tuple[str, ...] = FLOATS
    formats: tuple[int, ...] = storage_formats.PRIVATE
    strided: bool = True
    mixed_dtypes: bool = False
    overwrites: tuple[str, ...] = ()
    coupled_axes: tuple[int | str, ...] | None = None
    constrain: Constraint | None = None
    base_formats: bool = True
    fused: bool = False
    by_default: bool = True
    # The op file that declared it, if one did.
    source: Path | None = None
    built_in: bool = False

    @property
    def is_declared(self) -> bool:
        """An op that is not has no strategy. Its cases are calls that someone made, and edits."""
        return not isinstance(self.reference, TorchFunction)

    @property
    def is_random(self) -> bool:
        return isinstance(self.reference, TorchFunction) and self.reference.is_random

    @property
    def is_custom(self) -> bool:
        """Whether what runs is a kernel of its own, rather than the reference's very calls."""
        return self.implementation is not self.reference

    @property
    def is_torch_npus(self) -> bool:
        """Whether it is a built-in op that torch_npu adds to PyTorch, as `torch.ops.npu.NAME`."""
        return self.built_in and self.name.startswith("npu_")

    @property
    def package(self) -> str | None:
        """The custom-op package that a built-in op comes from."""
        return "mx_driving" if self.built_in and self.family == DRIVING_FAMILY else None

    @property
    def kernel(self) -> str:
        """The name of the reference if that is PyTorch's or ours, as under `implements`."""
        module = getattr(self.reference, "__module__", None) or ""
        known = module.startswith(("torch.", "gradfuzz."))
        return getattr(self.reference, "__name__", "").lstrip("_") if known else ""

    def axes_coupled_by(self, options: Arguments, rank: int) -> set[int]:
        """What `coupled_axes` comes to in one call."""
        coupled: set[int] = set()
        for given in self.coupled_axes or ():
            axes = options.get(given) if isinstance(given, str) else given
            # An option that is left out, as in `dim=None`, may stand for every axis.
            axes = (axes,) if isinstance(axes, int) else axes if isinstance(axes, tuple) else None
            coupled |= {axis % rank for axis in axes or range(rank)}
        return coupled

    def overwritten_among(self, inputs: Sequence[str], options: Arguments) -> tuple[str, ...]:
        """The inputs that a call may write to. A list's name stands for each of its members."""
        declared = {*self.overwrites, inputs[0]} if options.get("inplace") else {*self.overwrites}
        if isinstance(self.reference, TorchFunction):
            declared.update(self.reference.overwrites_with(options))
        return tuple(name for name in inputs if declared & {name, argument_name(name)})


# Every op by name. A user's op takes the place of a built-in one of the same name.
DECLARED: dict[str, Op] = {}
BUILT_IN: dict[str, Op] = {}
# By op: the modules that were being imported when it was declared, the innermost first.
IMPORTING: dict[str, list[ModuleType]] = {}
# The built-in ops declare themselves as a user's do. Their package is loaded like an op file, for
# those declarations alone, when an op is first looked up.
_BUILT_IN_OP_FILES = "gradfuzz.strategies.ops"


def all_ops() -> dict[str, Op]:
    if _BUILT_IN_OP_FILES not in sys.modules:
        importlib.import_module(_BUILT_IN_OP_FILES)
    return DECLARED


def op_named(name: str) -> Op | None:
    """A declaration wins over PyTorch's function of that name: it knows the kinks and options."""
    if name in all_ops():
        return all_ops()[name]
    function = function_named(name)
    if function is None:
        return None
    # torch.softmax is the declared softmax too, but torch.masked.softmax is not.
    own_name = function.last_name if function.namespace == "torch" else function.name
    return all_ops().get(own_name) or undeclared_op(function)


@cache
def undeclared_op(function: TorchFunction) -> Op:
    return Op(
        function.name,
        reference=function,
        implementation=function,
        arguments=nothing(),
        family=TORCH_FAMILY,
        mixed_dtypes=True,
        overwrites=function.overwrites,
        by_default=False,
        built_in=True,
    )


def find_op(name: str) -> Op:
    if op := op_named(name):
        return op
    ops = all_ops()
    close = difflib.get_close_matches(name, ops, n=1)
    hint = f"did you mean {close[0]!r}? " if close else ""
    raise UsageError(f"unknown op {name!r}: {hint}`gradfuzz ops` lists them; --op-file adds yours")


@contextmanager
def declaring_built_ins() -> Iterator[None]:
    users = dict(DECLARED)
    DECLARED.clear()
    try:
        yield
    finally:
        BUILT_IN.update({name: replace(op, built_in=True) for name, op in DECLARED.items()})
        DECLARED.update(BUILT_IN | users)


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
    base_formats: bool = True,
    fused: bool = False,
    by_default: bool = True,
) -> None:
    """Declare an op to fuzz.

    Args:
        name: what `--ops` and the reports call it.
        reference: the op in plain torch, returning a tensor or a tuple of them.
        arguments: a strategy for dicts of arguments: `strategies.tensor(...)` for each tensor,
            a list of them for a list, and plain values for options.
        implementation: what runs on the target, or "module:function" where only the target can
            import it. By default the reference itself.
        family: a group for `--ops family:NAME`.
        dtypes: the float dtypes that it supports.
        formats: the private Ascend formats that it supports.
        strided: whether it takes tensors that are not contiguous.
        mixed_dtypes: whether its operands may differ in float dtype.
        overwrites: the inputs that it is documented to write to; a list by its name.
        coupled_axes: the axes along which elements affect each other, as numbers or option
            names; `()` for an elementwise op. Large cases are then checked in pieces.
        constrain: mends generated values that must agree across operands. Takes the NumPy arrays
            and the options, and returns the arrays to replace. Must leave valid values alone.
        base_formats: False for an op that takes nothing but its private `formats`.
        fused: whether it is one kernel, which keeps every step in fp32 and rounds only its results.
        by_default: False for an op that runs only when `--ops` names it or its family.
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
        base_formats,
        fused,
        by_default,
    )
    register(op)


def register(op: Op) -> None:
    # The name goes into file names and shell commands.
    if not isinstance(op.name, str) or not re.fullmatch(r"[A-Za-z_]\w{0,63}", op.name, re.ASCII):
        raise UsageError(f"op name {op.name!r} must be letters, digits and underscores")
    earlier, modules = DECLARED.get(op.name), _modules_being_imported()
    # pytest may import a file that is loaded as an op file already.
    if earlier and earlier.source in [Path(module.__file__ or "").resolve() for module in modules]:
        return
    if earlier and not earlier.built_in:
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
    if not op.base_formats and not set(op.formats) & set(storage_formats.PRIVATE):
        raise UsageError(f"op {op.name!r}: base_formats=False needs formats among 3, 4 and 29")
    DECLARED[op.name], IMPORTING[op.name] = op, modules


def _modules_being_imported() -> list[ModuleType]:
    """Not the main script, which would start its work again if a worker imported it."""
    frames = [
        frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "<module>"
    ]
    names = [frame.f_globals.get("__name__") for frame in frames]
    return [sys.modules[name] for name in names if name in sys.modules and name != "__main__"]
