"""A call's operands: all that it takes to build its tensors."""

from dataclasses import dataclass, replace
from math import prod

from gradfuzz.model import formats
from gradfuzz.model.dtypes import FLOAT_INFO
from gradfuzz.model.printing import PrintsBriefly
from gradfuzz.model.recipes import Recipe

Option = bool | int | float | str | tuple[int, ...] | None

# The name of the upstream gradient, which is an operand like any other.
UPSTREAM = "grad"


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
    # one's.
    same_as: str | None = None
    # Only in a giant case. See giant.py.
    repeat: Repeat | None = None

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
class CallData(PrintsBriefly):
    """The part of a case that its tensors are built from, whatever property it is for."""

    op: str
    # The op's tensor arguments in order, then the upstream gradients, each shaped like its output.
    operands: tuple[Operand, ...]
    options: dict[str, Option]


def argument_name(operand_name: str) -> str:
    """The argument that an operand is, or is a member of."""
    return operand_name.partition("[")[0]


def shortened(operand: Operand, length: int | None = None) -> Operand:
    """The operand that is repeated, or one of another length along that axis."""
    if operand.repeat is None:
        return operand
    shape = list(operand.shape)
    shape[operand.repeat.axis] = length or operand.repeat.period
    return replace(operand, shape=tuple(shape), repeat=None)
