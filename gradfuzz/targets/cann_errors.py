"""Reading the errors of torch_npu and CANN, which are all RuntimeErrors told apart by text."""

import re
from typing import Literal

from gradfuzz.targets.error_text import says_unsupported

# How a failure begins if the emulator has stopped a package's Ascend C kernel.
KERNEL_FAULT = "kernel fault: "

_CODE = re.compile(
    r"(?:error code is|error code:|errorcode[:=]|result =|failed,)\s*(\d{6})\b", re.IGNORECASE
)
_COMPILER_CANNOT_START = 500001
_ACLOP_FAILED = 500002
# A bad argument, a failed aclop launch, no tiling for the shape, and no kernel for the dtype.
_REFUSAL_CODES = {161002, _ACLOP_FAILED, 561002, 561003}
_OUT_OF_MEMORY_CODES = {207001, 207018}
# The first three digits of the runtime's codes: a core exception, a timeout, a lost device.
_FAULT_FAMILIES = ("107", "507")

_NO_SUCH_KERNEL = ("EZ3002", "not in libopapi.so", "Acl op is disabled")

# These prepare the operands of another launch, which is abandoned along with them.
_PREPARING_KERNELS = ("AsStrided", "BroadcastTo", "Cast", "Identity", "Slice", "Transpose")

# CANN tags each of its own lines, as in EZ1001, E40021 and E89999.
_TAG = re.compile(r"\bE[A-Z\d]\d{4}\b|gradfuzz-emulator")
# A tagged line that says nothing, and leaves the cause to the lines after it.
_BARE = re.compile(r"E[A-Z\d]\d{4}\W*(?:Inner Error\W*)?(?:Please contact.*)?", re.IGNORECASE)
_HEADING = re.compile(r"TraceBack \(most recent call last\):?", re.IGNORECASE)
_VOLATILE = re.compile(
    r"\[PID: ?\d+\]|\(PID:[^)]*\)|\[?\d{4}-\d\d-\d\d[-\d:. ]+\]?"
    r"|[^\s:]+\.(?:cpp|cc|h|hpp|ts):\d+:?|\[(?:FUNC|FILE|LINE|THREAD):[^\]]*\]|\[ERROR\]"
)
# torch_npu's legend for a code, and CANN's advice, are the same whatever the cause.
_STOCK_ADVICE = re.compile(
    r"^\s*(?:\[Error\]:|Solution:|Possible Cause:|Rectify the fault).*", re.MULTILINE
)


class CannError:
    def __init__(self, text: str) -> None:
        self.text = text
        self._codes = set(map(int, _CODE.findall(text)))

    @property
    def is_broken_installation(self) -> bool:
        return _COMPILER_CANNOT_START in self._codes or "cannot open shared object" in self.text

    @property
    def is_aclop_disabled(self) -> bool:
        return "ACL_OP_INIT_MODE" in self.text

    @property
    def is_missing_function(self) -> bool:
        return "not in libopapi.so" in self.text

    @property
    def is_device_fault(self) -> bool:
        return any(str(code).startswith(_FAULT_FAMILIES) for code in self._codes)

    @property
    def is_late(self) -> bool:
        """An earlier launch failed in the task queue, which from now on drops ops silently."""
        return "Inner error is reported" in self.text

    @property
    def is_out_of_memory(self) -> bool:
        return bool(self._codes & _OUT_OF_MEMORY_CODES) or "EL0004" in self.text

    @property
    def leaked_entries(self) -> int:
        """How many aclop launches were under way, and so stay on torch_npu's stack."""
        kernel = re.search(r"OPS function error: *(\w*)", self.text)
        if kernel is None:
            return 2 if _ACLOP_FAILED in self._codes else 0
        return 2 if kernel[1] in _PREPARING_KERNELS else 1

    @property
    def kernel_not_emulated(self) -> str | None:
        kernel = re.search(r"not emulated: (\w+)", self.text)
        return kernel[1] if kernel else None

    @property
    def kernel_fault(self) -> str | None:
        """What the emulator saw a package's Ascend C kernel do wrong."""
        fault = re.search(f"gradfuzz-emulator: ({KERNEL_FAULT}.*)", self.text)
        return fault[1] if fault else None

    @property
    def is_emulators_complaint(self) -> bool:
        return "gradfuzz-emulator:" in self.text

    @property
    def refusal(self) -> Literal["stated", "implied"] | None:
        cause = _STOCK_ADVICE.sub("", self.text)
        if says_unsupported(cause) or any(words in cause for words in _NO_SUCH_KERNEL):
            return "stated"
        return "implied" if self._codes & _REFUSAL_CODES or "EZ1001" in cause else None

    @property
    def summary(self) -> str:
        """The first line and the cause, without times, process ids and source positions."""
        lines = [" ".join(_VOLATILE.sub("", line).split()) for line in self.text.splitlines()]
        lines = [line for line in lines if line and not _HEADING.fullmatch(line)]
        tagged = next((index for index, line in enumerate(lines) if _TAG.search(line)), None)
        if tagged is None:
            return " ".join(lines[:1])
        last = tagged
        while last + 1 < len(lines) and _ends_bare(lines[last]):
            last += 1
        return " ".join(dict.fromkeys([lines[0], lines[tagged], lines[last]]))


def _ends_bare(line: str) -> bool:
    tag = _TAG.search(line)
    return tag is not None and _BARE.fullmatch(line, tag.start()) is not None
