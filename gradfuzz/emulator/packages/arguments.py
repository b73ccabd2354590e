"""A call's arguments as shim/nnopbase.c sends them, made ready for the tiling and the kernel."""

from collections.abc import Sequence
from typing import Any

from gradfuzz.emulator import layouts
from gradfuzz.emulator.dtypes import Array
from gradfuzz.emulator.errors import NotEmulated, Refused, require
from gradfuzz.emulator.operands import Operand
from gradfuzz.emulator.packages.kernel import Buffer
from gradfuzz.emulator.packages.package import Kernel
from gradfuzz.emulator.packages.tiling_context import vector

_LIST_FORMATS = {"ints": "q", "floats": "f", "bools": "?"}


class Argument:
    """One tensor parameter of a kernel."""

    def __init__(self, name: str, operand: Operand | None) -> None:
        self.name = name
        self.operand = operand
        if operand is not None and operand.format not in layouts.BASE_FORMATS:
            raise Refused(f"{name} has format {operand.format}, and the kernel takes only ND")
        # The device's own memory.
        self.view: Array | None = None if operand is None else operand.elements()
        # What the kernel gets, which may be a copy.
        self.memory = self.view

    @property
    def is_strided(self) -> bool:
        return self.view is not None and not self.view.flags.c_contiguous

    @property
    def address(self) -> int:
        return 0 if self.memory is None else self.memory.ctypes.data

    def is_same_tensor(self, other: "Argument") -> bool:
        if self.view is None or other.view is None:
            return False
        return self.view.__array_interface__ == other.view.__array_interface__

    def buffer(self, *, is_output: bool) -> Buffer:
        """A kernel is told no strides, so all that lies between a view's ends is its to use."""
        extent = 0
        if self.memory is not None and self.memory.size:
            steps = zip(self.memory.shape, self.memory.strides, strict=True)
            extent = sum((size - 1) * step for size, step in steps) + self.memory.itemsize
        return Buffer(self.address, extent, self.name.encode(), is_output)


class Arguments:
    def __init__(self, kernel: Kernel, entries: Sequence[tuple[str, int, Any]]) -> None:
        inputs: dict[int, Operand | None] = {}
        outputs: dict[int, Operand | None] = {}
        attributes: dict[int, bytes] = {}
        taken_as_they_are: set[int] = set()
        copies_inputs = False
        for role, index, value in entries:
            if role == "lacking":
                raise NotEmulated(value)
            elif role == "copies inputs":
                copies_inputs = True
            elif role == "attribute":
                attributes[index] = bytes(value)
            elif role in _LIST_FORMATS:
                attributes[index] = vector(_LIST_FORMATS[role], value or [])
            elif role == "output":
                outputs[index] = value
            else:
                inputs[index] = value
                if role == "strided input":
                    taken_as_they_are.add(index)
        fits = len(inputs) <= len(kernel.inputs) and len(outputs) <= len(kernel.outputs)
        require(fits, "the call has more tensors than the package's config gives the kernel")
        self.inputs = [Argument(p.name, inputs.get(at)) for at, p in enumerate(kernel.inputs)]
        self.outputs = [Argument(p.name, outputs.get(at)) for at, p in enumerate(kernel.outputs)]
        self.attributes = [attributes.get(at, b"") for at in range(max(attributes, default=-1) + 1)]
        for at, argument in enumerate(self.inputs):
            if argument.is_strided and at not in taken_as_they_are:
                self._take_strided(argument, may_copy=copies_inputs)

    @property
    def tensors(self) -> list[Argument]:
        return self.inputs + self.outputs

    @property
    def has_only_empty_outputs(self) -> bool:
        sizes = [output.view.size for output in self.outputs if output.view is not None]
        return bool(sizes) and not any(sizes)

    def buffers(self) -> list[Buffer]:
        return [each.buffer(is_output=bool(self._outputs_like(each))) for each in self.tensors]

    def copy_back(self) -> None:
        for output in self.outputs:
            if output.view is not None and output.memory is not output.view:
                output.view[...] = output.memory

    def _outputs_like(self, argument: Argument) -> list[Argument]:
        return [output for output in self.outputs if output.is_same_tensor(argument)]

    def _take_strided(self, argument: Argument, *, may_copy: bool) -> None:
        """CANN copies it if the op allows that. Otherwise it takes only what is also an output."""
        assert argument.view is not None
        outputs = self._outputs_like(argument)
        if may_copy:
            copy = argument.view.copy()
            for each in (argument, *outputs):
                each.memory = copy
        elif not outputs:
            raise Refused(f"the input {argument.name} is not contiguous")
