"""A case: the plain data that is drawn, run, printed, stored and replayed."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from gradfuzz.model import formats
from gradfuzz.model.device_settings import BASELINE, DeviceSettings
from gradfuzz.model.operand import UPSTREAM, CallData, Operand, Option, Repeat, Strides

if TYPE_CHECKING:
    import torch

__all__ = [
    "FREES_MEMORY",
    "GRADIENTS",
    "OUTPUT",
    "REPEATABLE",
    "UPSTREAM",
    "Case",
    "Operand",
    "Option",
    "Repeat",
    "Strides",
    "gradient_of",
    "is_output",
]

OUTPUT = "output"
# An op's later outputs are "output1", "output2"..., and their upstream gradients "grad1"...
_UPSTREAM_NAME = re.compile(rf"{UPSTREAM}([1-9]\d*)?")
# The property that every op has, and that a case belongs to unless it names another.
GRADIENTS = "gradients"
# Two more that the engine falls back on: for what needs an earlier call, and for a leak.
REPEATABLE, FREES_MEMORY = "repeatable", "frees_memory"
# And one that it asks of a finding.
KERNEL_AT_FAULT = "kernel_at_fault"
# PyTorch's formulas for these results call an op's backward kernel, with other upstream gradients.
FROM_BACKWARD_KERNELS = (".grad2", ".tangent")
# Up to this size a case takes milliseconds, and may be run many times.
CHEAP_ELEMENTS = 2**16
# Kernels switch code paths above this size. Such cases are costly, so the engine schedules them.
LARGE = 2**21


@dataclass(frozen=True)
class Case(CallData):
    # The property to check, and the other arguments that were drawn for it.
    property_name: str = GRADIENTS
    extras: "dict[str, Option | Case]" = field(default_factory=dict)
    # They hold for every call that the property makes.
    settings: DeviceSettings = BASELINE
    # For a model's own call, the modules that made it. They are for the report alone.
    made_in: tuple[str, ...] = field(default=(), compare=False, repr=False)

    @cached_property
    def inputs(self) -> tuple[Operand, ...]:
        return self.operands[: -len(self.upstreams)]

    @property
    def input_names(self) -> list[str]:
        return [operand.name for operand in self.inputs]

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
        if self.property_name == GRADIENTS:
            return self
        return Case(self.op, self.operands, self.options, settings=self.settings)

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
        # It is imported here, so that summaries can be read and merged without torch.
        from gradfuzz.model.placing import tensors_on

        return tensors_on(device, self)

    def with_settings(self, settings: DeviceSettings) -> "Case":
        """Internal formats stay on where a tensor is in one, since the cast would do nothing."""
        if any(call.private_formats for call in (self, *self.companions)):
            settings = replace(settings, internal_formats=True)
        return self if settings == self.settings else replace(self, settings=settings)

    def with_operand(self, name: str, **changes: Any) -> "Case":
        operands = (replace(o, **changes) if o.name == name else o for o in self.operands)
        return replace(self, operands=tuple(operands))


def is_output(result: str) -> bool:
    return re.fullmatch(rf"{OUTPUT}\d*", result) is not None


def gradient_of(name: str) -> str:
    """The name of a result."""
    return f"{name}.grad"
