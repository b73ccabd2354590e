"""A case: the plain data that is drawn, run, printed, stored and replayed."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any

from gradfuzz.model import formats
from gradfuzz.model.dtypes import FLOAT_INFO
from gradfuzz.model.printing import PrintsBriefly
from gradfuzz.model.recipes import Recipe

if TYPE_CHECKING:
    import torch

Option = bool | int | float | str | tuple[int, ...] | None

# The name of the upstream gradient, which is an operand like any other.
UPSTREAM = "grad"
OUTPUT = "output"
# An op's later outputs are "output1", "output2"..., and their upstream gradients "grad1"...
_UPSTREAM_NAME = re.compile(rf"{UPSTREAM}([1-9]\d*)?")
# The property that every op has, and that a case belongs to unless it names another.
GRADIENTS = "gradients"
# Two more that the engine falls back on: for what needs an earlier call, and for a leak.
REPEATABLE, FREES_MEMORY = "repeatable", "frees_memory"


@dataclass(frozen=True)
class Strides:
    """How an operand is cut from a larger, dense tensor. Each field has one entry per axis."""

    # The axes from outermost to innermost in memory.
    order: tuple[int, ...]
    # Every n-th element is taken; 0 expands a single one.
    steps: tuple[int, ...]
    # Elements skipped at the start.
    starts: tuple[int, ...]

    @property
    def kinds(self) -> tuple[str, ...]:
        present = {
            "permuted": self.order != tuple(sorted(self.order)),
            "stepped": any(step > 1 for step in self.steps),
            "offset": any(self.starts),
            "expanded": 0 in self.steps,
        }
        return tuple(kind for kind, found in present.items() if found)

    def storage_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        sizes = [
            start + (size * step if step else 1)
            for size, step, start in zip(shape, self.steps, self.starts, strict=True)
        ]
        return tuple(sizes[axis] for axis in self.order)

    @property
    def permutation(self) -> tuple[int, ...]:
        """What brings the storage's axes into the operand's order."""
        return tuple(self.order.index(axis) for axis in range(len(self.order)))

    @property
    def window(self) -> tuple[slice, ...]:
        """The operand's elements within the permuted storage, before expansion."""
        return tuple(
            slice(start or None, None, step if step > 1 else None)
            for start, step in zip(self.starts, self.steps, strict=True)
        )


@dataclass(frozen=True)
class Repeat:
    """The operand's values are those of one that is `period` long on `axis`, over and over."""

    axis: int
    period: int


@dataclass(frozen=True)
class Operand(PrintsBriefly):
    name: str
    shape: tuple[int, ...]
    dtype: str
    # Exact values in row-major order, repeated if there are too few, or a recipe for them.
    values: tuple[float, ...] | Recipe
    format: int = formats.NO_CAST
    strides: Strides | None = None
    requires_grad: bool = False
    # An earlier input that is passed here too, as the very same tensor. All else then equals that
    # one's. Out of the repr, which stored cases' file names are hashed from.
    same_as: str | None = field(default=None, repr=False)
    # Only in a giant case. See giant.py.
    repeat: Repeat | None = field(default=None, repr=False)

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOAT_INFO

    @property
    def stride_kinds(self) -> tuple[str, ...]:
        return self.strides.kinds if self.strides else ()

    @property
    def expanded_axes(self) -> tuple[int, ...]:
        steps = self.strides.steps if self.strides else ()
        return tuple(axis for axis, step in enumerate(steps) if step == 0)

    @property
    def stored_elements(self) -> int:
        shape = self.strides.storage_shape(self.shape) if self.strides else self.shape
        return formats.stored_elements(shape, self.format)


@dataclass(frozen=True)
class Case(PrintsBriefly):
    op: str
    # The op's tensor arguments in order, then the upstream gradients, each shaped like its output.
    operands: tuple[Operand, ...]
    options: dict[str, Option]
    # The property to check, and the other arguments that were drawn for it.
    property_name: str = GRADIENTS
    extras: "dict[str, Option | Case]" = field(default_factory=dict)

    @cached_property
    def inputs(self) -> tuple[Operand, ...]:
        return self.operands[: -len(self.upstreams)]

    @cached_property
    def upstreams(self) -> dict[str, Operand]:
        """By the name of the output that each belongs to. An output may have none."""
        names = [operand.name for operand in self.operands]
        # Where there is a "grad" it comes first, so an input may still be called "grad1".
        first = names.index(UPSTREAM) if UPSTREAM in names else 0
        return {
            operand.name.replace(UPSTREAM, OUTPUT): operand
            for operand in self.operands[first:]
            if _UPSTREAM_NAME.fullmatch(operand.name)
        }

    @property
    def upstream(self) -> Operand:
        """The first upstream gradient, and for most ops the only one."""
        return self.operands[len(self.inputs)]

    @property
    def plain(self) -> "Case":
        """The same call, under the `gradients` property."""
        return (
            self if self.property_name == GRADIENTS else Case(self.op, self.operands, self.options)
        )

    @property
    def dtype(self) -> str:
        return next(operand.dtype for operand in self.operands if operand.is_float)

    @cached_property
    def elements(self) -> int:
        """The size of the largest tensor, results included."""
        return max(operand.elements for operand in self.operands)

    @cached_property
    def repeats(self) -> bool:
        return any(operand.repeat for operand in self.operands)

    def operand_like(self, result: str) -> Operand | None:
        """The operand that has the result's shape and dtype, if one has."""
        inputs = (operand for operand in self.inputs if gradient_of(operand.name) == result)
        return self.upstreams.get(result) or next(inputs, None)

    @property
    def has_empty(self) -> bool:
        return any(operand.elements == 0 for operand in self.operands)

    @property
    def private_formats(self) -> set[int]:
        return {operand.format for operand in self.operands if operand.format in formats.PRIVATE}

    @property
    def companions(self) -> list["Case"]:
        """The other calls that its property makes."""
        return [extra for extra in self.extras.values() if isinstance(extra, Case)]

    def tensors(self, device: "str | torch.device") -> "dict[str, torch.Tensor]":
        """The operands by name, upstream gradients included, built on `device` in this process.

        Each has its dtype, strides and `requires_grad`, and on an NPU its format.
        """
        # These import this module.
        from gradfuzz.catalog import find_op
        from gradfuzz.model.placing import tensors_on
        from gradfuzz.model.values import arrays_of

        return tensors_on(device, self, arrays_of(find_op(self.op), self))

    def with_operand(self, name: str, **changes: Any) -> "Case":
        operands = (replace(o, **changes) if o.name == name else o for o in self.operands)
        return replace(self, operands=tuple(operands))


def is_output(result: str) -> bool:
    return re.fullmatch(rf"{OUTPUT}\d*", result) is not None


def gradient_of(name: str) -> str:
    """The name of a result."""
    return f"{name}.grad"
