"""Generates the part of the shim that depends on the wheel and on the kernel registry.

Only what the wheel links, every aclnn kernel and the no-ops below are exported: the wheel
takes the presence of any other symbol as a feature of CANN.
"""

from collections.abc import Iterable, Mapping, Sequence

# Calls with nothing to do on a synchronous device that has no compiler and no profiler.
_NO_OPS = (
    "HcclSetConfig",
    "MsprofRegisterCallback",
    "aclAppLog",
    "aclFinalize",
    "aclInit",
    "aclSetCompileopt",
    "aclSetTensorDescName",
    "aclrtCtxSetSysParamOpt",
    "aclrtDestroyEvent",
    "aclrtDestroyStream",
    "aclrtDestroyStreamForce",
    "aclrtDeviceEnablePeerAccess",
    "aclrtRecordEvent",
    "aclrtResetDevice",
    "aclrtResetEvent",
    "aclrtSetDeviceSatMode",
    "aclrtSetOpExecuteTimeOut",
    "aclrtSetOpWaitTimeout",
    "aclrtSetStreamFailureMode",
    "aclrtSetStreamOverflowSwitch",
    "aclrtStreamWaitEvent",
    "aclrtSynchronizeDevice",
    "aclrtSynchronizeDeviceWithTimeout",
    "aclrtSynchronizeEvent",
    "aclrtSynchronizeStream",
    "aclrtSynchronizeStreamWithTimeout",
    # Only kernels that are not emulated have such attributes, and those fail by name at launch.
    "aclopSetAttrListBool",
    "aclopSetAttrListFloat",
    "aclopSetAttrListListInt",
)

_TENSOR = ("const Tensor *", "put_tensor")
_TENSOR_LIST = ("const TensorList *", "put_tensor_list")

# Each word of an aclnn signature: its C type, and the function that serialises it.
_PARAMETERS = {
    "tensor": _TENSOR,
    "out": _TENSOR,
    "out?": _TENSOR,
    "inout": _TENSOR,
    "inout?": _TENSOR,
    "tensors": _TENSOR_LIST,
    "outs": _TENSOR_LIST,
    "inouts": _TENSOR_LIST,
    "scalar": ("const Text *", "put_scalar"),
    "scalars": ("const Text *", "put_scalar"),
    "ints": ("const Integers *", "put_int_array"),
    "bools": ("const Integers *", "put_int_array"),
    "byte": ("int8_t", "put_integer"),
    "int32": ("int32_t", "put_integer"),
    "int": ("int64_t", "put_integer"),
    "reduction": ("int64_t", "put_integer"),
    "dtype": ("int", "put_integer"),
    "bool": ("bool", "put_bool"),
    "float": ("float", "put_real"),
    "double": ("double", "put_real"),
    "string": ("const char *", "put_string"),
}

_PROLOGUE = """\
#include "shim.h"

static int second_phase(void *workspace, uint64_t size, Text *executor, void *stream) {
    return execute_aclnn(executor);
}
"""


def generate(
    linked: Iterable[str], kernels: Iterable[str], signatures: Mapping[str, Sequence[str]]
) -> str:
    """C source for the `linked` runtime symbols and the aclnn `kernels`."""
    parts = [_PROLOGUE]
    parts += [f"int {name}(void) {{ return SUCCESS; }}" for name in _NO_OPS]
    # Weak, so that the hand-written definitions take precedence.
    parts += [
        f"__attribute__((weak)) {_failing(name, name, 'RUNTIME_FAILURE')}"
        for name in linked
        if name not in _NO_OPS
    ]
    for name in kernels:
        if name in signatures:
            parts.append(_first_phase(name, signatures[name]))
        else:
            # Leaving it out would silently divert the op to the aclop route.
            parts.append(_failing(f"{name}GetWorkspaceSize", name, "ACLNN_FAILURE"))
        parts.append(
            f'extern __typeof__(second_phase) {name} __attribute__((alias("second_phase")));'
        )
    return "\n".join(parts) + "\n"


def _failing(symbol: str, name: str, status: str) -> str:
    return f'int {symbol}(void) {{ return not_emulated({status}, "{name}"); }}'


def _first_phase(name: str, signature: Sequence[str]) -> str:
    kinds = [_PARAMETERS[word.removeprefix("_")] for word in signature]
    parameters = "".join(f"{c_type} a{i}, " for i, (c_type, _) in enumerate(kinds))
    body = "".join(f"    {put}(call, a{i});\n" for i, (_, put) in enumerate(kinds))
    return (
        f"int {name}GetWorkspaceSize({parameters}uint64_t *size, Text **executor) {{\n"
        f'    Text *call = begin_aclnn("{name}");\n'
        f"{body}"
        "    return end_aclnn(call, size, executor);\n"
        "}"
    )
