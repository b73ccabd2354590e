"""One call of a package's op, from its arguments to its kernel's end."""

import importlib
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gradfuzz.emulator.chips import Chip
from gradfuzz.emulator.errors import KernelFault, NotEmulated, require
from gradfuzz.emulator.packages import kernel as kernels
from gradfuzz.emulator.packages.arguments import Arguments
from gradfuzz.emulator.packages.launches import Launch, Problem, watcher
from gradfuzz.emulator.packages.package import package_of
from gradfuzz.emulator.packages.tiling import tiling_library
from gradfuzz.emulator.packages.tiling_context import TensorFacts
from gradfuzz.emulator.task_queue import wait_for_task_queue

_LONGEST_TILING_TEXT = 900
_ELEMENTS_SHOWN = 8


def call(chip: Chip, name: str, library: str, *entries: tuple[str, int, Any]) -> None:
    """`library` is the path of the package's aclnn library, which has made the call."""
    try:
        _call(chip, name, library, entries)
    except NotEmulated as lack:
        watcher().could_not_launch(str(lack))
        raise


def _call(chip: Chip, name: str, library: str, entries: Sequence[tuple[str, int, Any]]) -> None:
    if chip.family != "A2":
        raise NotEmulated(f"the {chip.name} as its chip")
    package = package_of(library)
    kernel = package.kernel(name)
    # This is aclnn's first phase, which does not wait its turn behind the launches before it.
    wait_for_task_queue()
    arguments = Arguments(kernel, entries)
    operands = [each.operand for each in arguments.tensors]
    types = kernel.types_for([operand.dtype_code if operand else None for operand in operands])
    if arguments.has_only_empty_outputs:
        return

    facts = [
        TensorFacts(type.code, each.operand.shape if each.operand else None, each.address)
        for each, type in zip(arguments.tensors, types, strict=True)
    ]
    functions = tiling_library(package.tiling_library)
    tiling = functions.tile(
        name,
        facts[: len(kernel.inputs)],
        facts[len(kernel.inputs) :],
        arguments.attributes,
        deterministic=importlib.import_module("torch").are_deterministic_algorithms_enabled(),
    )
    require(tiling.blocks > 0, "its tiling function asks for no blocks")

    problems = kernels.run(kernel, types, functions.structs_of(name), tiling, arguments.buffers())
    if problems.gaps and not problems.faults:
        raise NotEmulated(problems.gaps[0])
    launch = Launch(
        name,
        package.label,
        tiling.key,
        kernel.keys,
        tiling.blocks,
        tiling.struct.read(tiling.data) if tiling.struct else {},
        tuple(problems.warnings),
    )
    suspicions = tuple(_report(problem, launch) for problem in problems.suspicions)
    watcher().launched(replace(launch, suspicions=suspicions))
    if problems.faults:
        raise KernelFault(_report(problems.faults[0], launch))
    arguments.copy_back()


def _report(fault: Problem, launch: Launch) -> str:
    """What changes as a case shrinks is in brackets, which a failure's signature leaves out."""
    fields = " ".join(f"{name}={_value(value)}" for name, value in launch.tiling.items())
    tiling = textwrap.shorten(fields, _LONGEST_TILING_TEXT, placeholder=" ...")
    whose = f"{launch.kernel} of {launch.package}, emulated"
    where = f"core {fault.core} of {launch.blocks}; tiling key {launch.key}"
    return f"{fault} ({whose}) [{where}; {tiling}]" if tiling else f"{fault} ({whose}) [{where}]"


def _value(value: float | list[float]) -> str:
    if not isinstance(value, list):
        return f"{value:g}" if isinstance(value, float) else str(value)
    rest = ",..." if len(value) > _ELEMENTS_SHOWN else ""
    return "{" + ",".join(map(_value, value[:_ELEMENTS_SHOWN])) + rest + "}"
