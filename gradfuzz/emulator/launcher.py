"""Receives each kernel call from the shim, runs it and reports the outcome as CANN would."""

import ctypes
import json
import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gradfuzz.emulator import argument_checks, dtypes, halves, kernels, refusals
from gradfuzz.emulator.chips import Chip
from gradfuzz.emulator.errors import (
    CheckedMistake,
    InconsistentCall,
    KernelFault,
    NotEmulated,
    Refused,
    UnsupportedDtype,
    require,
)
from gradfuzz.emulator.operands import Operand
from gradfuzz.emulator.registry import Kernel, Kind

_SUCCESS = 0
_ACLNN_INVALID_PARAMETER = 161002
_OUT_OF_MEMORY = 207001
_UNDEFINED_DTYPE = -1
_REDUCTIONS = {0: "none", 1: "mean", 2: "sum", 3: "batchmean"}
_ONLY_WRITTEN = ("out", "out?", "outs")
_WRITTEN = (*_ONLY_WRITTEN, "inout", "inout?", "inouts")
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int))

# C holds the only other reference to a callback.
_installed: list[object] = []


def aclnn_signatures() -> dict[str, tuple[str, ...]]:
    return {name: kernel.signature for name, kernel in kernels.ACLNN.items()}


def install(shim: ctypes.CDLL, chip: Chip, devices: int) -> None:
    kernels.predicted.install(chip.family)
    callback = _Callback(Launcher(shim, chip).launch)
    _installed.append(callback)
    halves.use(shim)
    shim.gradfuzz_set_hardware(chip.name.encode(), devices, int(chip.jit_by_default))
    shim.gradfuzz_set_launcher(callback)


class Launcher:
    def __init__(self, shim: ctypes.CDLL, chip: Chip) -> None:
        self._shim = shim
        self._chip = chip
        self._decoder = json.JSONDecoder(object_hook=_decode_object)

    def launch(self, call: bytes, status: Any) -> None:
        """`status` points to the route's general failure code, to be overwritten on success."""
        route, name = "", "a kernel"
        try:
            route, name, *arguments = self._decoder.decode(call.decode())
            with np.errstate(all="ignore"):
                if route == "aclnn":
                    self.launch_aclnn(name, *arguments)
                elif route == "ascend_c":
                    self.launch_ascend_c(name, *arguments)
                else:
                    self.launch_aclop(name, *arguments)
        except UnsupportedDtype as dtype:
            if route != "aclop":
                status[0] = _ACLNN_INVALID_PARAMETER
                message = f"EZ1001: {name} not implemented for {dtype}"
            else:
                message = f"EZ3002: op type {name} does not support data type {dtype}"
            message += f" (emulated {self._chip.name})"
        except Refused as reason:
            status[0] = _ACLNN_INVALID_PARAMETER
            message = f"EZ1001: {reason} (emulated {self._chip.name})"
        except NotEmulated as feature:
            message = f"gradfuzz-emulator: not emulated: {name}"
            message += f" with {feature}" if feature.args else ""
        except CheckedMistake as problem:
            # It keeps the emulator's name, so that it is never taken for a limit of the chip.
            status[0] = _ACLNN_INVALID_PARAMETER
            message = f"gradfuzz-emulator: aclnn refuses this inconsistent call: {name}: {problem}"
        except InconsistentCall as problem:
            message = f"gradfuzz-emulator: inconsistent call: {name}: {problem}"
        except KernelFault as fault:
            message = f"gradfuzz-emulator: kernel fault: {fault}"
        except MemoryError:
            status[0] = _OUT_OF_MEMORY
            message = f"EL0004: failed to allocate memory for {name} (emulated)"
        except Exception as error:
            message = f"gradfuzz-emulator: internal error: {name}: {type(error).__name__}: {error}"
        else:
            status[0] = _SUCCESS
            return
        self._shim.gradfuzz_set_error(message.encode())

    def launch_aclnn(self, name: str, arguments: list[Any]) -> None:
        kernel = kernels.ACLNN[name]
        inputs, outputs = [], []
        for word, argument in zip(kernel.signature, arguments, strict=True):
            if word in _WRITTEN:
                require(argument is not None or word.endswith("?"), "an output is null")
                outputs.append(argument)
            if word not in _ONLY_WRITTEN and not word.startswith("_"):
                inputs.append(_interpreted(word, argument))
        if name in refusals.CHECKS:
            refusals.CHECKS[name](self._chip, *inputs, *outputs)
        try:
            self.run(kernel, inputs, outputs, {})
        except InconsistentCall as problem:
            if argument_checks.refuses(name, inputs):
                raise CheckedMistake(problem) from None
            raise

    def launch_aclop(
        self, name: str, inputs: list[Any], outputs: list[Operand], attributes: dict[str, Any]
    ) -> None:
        if name not in kernels.ACLOP:
            raise NotEmulated
        # A leading underscore marks a hint to CANN's compiler, such as which engine to use.
        attributes = {key: value for key, value in attributes.items() if not key.startswith("_")}
        inputs = [None if _is_placeholder(operand) else operand for operand in inputs]
        self.run(kernels.ACLOP[name], inputs, outputs, attributes)

    def launch_ascend_c(self, name: str, *arguments: Any) -> None:
        # Only a process that uses a package pays for the import.
        from gradfuzz.emulator.packages import calls

        calls.call(self._chip, name, *arguments)

    def run(
        self,
        kernel: Kernel,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        attributes: dict[str, Any],
    ) -> None:
        for argument in inputs:
            if isinstance(argument, NotEmulated):
                raise argument
        if kernel.kind is Kind.RAW:
            for output in outputs:
                output.saturates = self._chip.saturates
            kernel.function(*inputs, *outputs, **attributes)
            return
        if kernel.kind is Kind.COMPUTE and not self._chip.has_bfloat16:
            for operand in _operands([*inputs, *outputs]):
                if operand.dtype is dtypes.BFLOAT16:
                    raise UnsupportedDtype(operand.dtype.name)

        if kernel.takes_dtype:
            attributes = {**attributes, "dtype": outputs[0].dtype}
        results = kernel.function(*map(_read, inputs), **attributes)
        if not isinstance(results, tuple):
            results = (results,)
        for output, result in zip(outputs, results, strict=True):
            self._write(kernel, output, result)

    def _write(self, kernel: Kernel, output: Any, result: Any) -> None:
        if result is None or output is None:
            return
        if isinstance(output, list):
            require(len(result) == len(output), f"{len(output)} outputs for {len(result)} results")
            for operand, values in zip(output, result, strict=True):
                self._write(kernel, operand, values)
            return
        values = np.asarray(result)
        if kernel.kind is Kind.COMPUTE and self._chip.saturates:
            values = dtypes.saturate(values, output.dtype)
        if kernel.sets_shape:
            values = self._announce_shape(output, values)
        output.write(values)

    def _announce_shape(self, output: Operand, values: dtypes.Array) -> dtypes.Array:
        """Tell the host the values' shape, and pad them to the size that it allocated."""
        spare = math.prod(output.shape) - values.size
        require(spare >= 0, "the output is too short")
        sizes = (ctypes.c_int64 * values.ndim)(*values.shape)
        handle = ctypes.c_void_p(output.handle)
        self._shim.gradfuzz_set_shape(handle, sizes, ctypes.c_size_t(values.ndim))
        return np.pad(values.ravel(), (0, spare)).reshape(output.shape)


def _decode_object(members: dict[str, Any]) -> Any:
    if "handle" in members:
        return Operand(**members)
    if "real_bits" in members:
        return struct.unpack("<d", members["real_bits"].to_bytes(8, "little"))[0]
    if "scalar_dtype" in members:
        # Raised later, once the kernel's name is known.
        return NotEmulated(f"a scalar of dtype {members['scalar_dtype']}")
    return members


def _interpreted(word: str, argument: Any) -> Any:
    """The value of an aclnn argument that the shim passes as numbers."""
    if word == "reduction":
        require(argument in _REDUCTIONS, f"{argument} is not a reduction")
        return _REDUCTIONS[argument]
    if word == "bools" and argument is not None:
        return list(map(bool, argument))
    return argument


def _is_placeholder(operand: Operand | None) -> bool:
    """On the aclop route, an optional input that is left out has a desc with no dtype."""
    return operand is not None and operand.dtype_code == _UNDEFINED_DTYPE


def _operands(arguments: list[Any]) -> Iterator[Operand]:
    for argument in arguments:
        if isinstance(argument, list):
            yield from _operands(argument)
        elif isinstance(argument, Operand):
            yield argument


def _read(argument: Any) -> Any:
    if isinstance(argument, list):
        return [_read(item) for item in argument]
    return argument.read() if isinstance(argument, Operand) else argument
