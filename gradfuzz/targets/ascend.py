"""torch_npu, on a card or on the emulator. Past the import, nothing here tells them apart."""

import importlib
import importlib.util
import os
import re
from functools import cache
from pathlib import Path
from typing import Any

from gradfuzz import emulator
from gradfuzz.model import formats
from gradfuzz.model.dtypes import FLOATS
from gradfuzz.model.errors import TargetError
from gradfuzz.model.op import Op
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.targets.adapter import NO_FUSED_ADD_RELU, Adapter
from gradfuzz.targets.messages import Reply
from gradfuzz.targets.spec import TargetInfo, TargetSpec

_SET_ENV = "source CANN's set_env.sh (usually /usr/local/Ascend/ascend-toolkit/set_env.sh)"
_NO_CARD = "Without a card, use --target emulator"
# SoC numbers. Names are ambiguous: a bare "Ascend910B" is a 910A.
_FIRST_A2, _FIRST_950 = 220, 260
_310B = range(240, 250)
# Each failed aclop launch leaks an entry of a stack whose growth corrupts the process.
_ACLOP_FAILURES_TOLERATED = 3

_CODE = re.compile(r"(?:error code is|error code:|errorcode[:=]|result =)\s*(\d{6})", re.IGNORECASE)
_FALLBACK = re.compile(r"^.*will fall back to run on the CPU", re.MULTILINE)
_VOLATILE = re.compile(
    r"\[PID: ?\d+\]|\(PID:[^)]*\)|\[?\d{4}-\d\d-\d\d[-\d:. ]+\]?|\S+\.(?:cpp|cc|h):\d+:?"
    r"|\[(?:FUNC|FILE|LINE|THREAD):[^\]]*\]|\[ERROR\]"
)


@cache
def import_torch_npu(kind: str, chip: str | None) -> Any:
    # Without this, an error surfaces at a later op, and ops after that are dropped silently.
    os.environ["ASCEND_LAUNCH_BLOCKING"] = "1"
    # The compact form has no error code.
    os.environ.pop("TORCH_NPU_COMPACT_ERROR_OUTPUT", None)
    if kind == "emulator":
        try:
            emulator.start(chip=chip or emulator.CHIPS[0])
        except emulator.EmulatorError as error:
            raise TargetError(f"the emulator cannot start: {error}") from None
    try:
        return importlib.import_module("torch_npu")
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200]
        if isinstance(error, ModuleNotFoundError) and error.name == "torch_npu":
            remedy = f"Install the torch_npu that matches torch {torch.__version__} and your CANN"
        elif "shared object" in cause:
            remedy = f"CANN is missing or not on the library path: {_SET_ENV}"
        else:
            remedy = "Check that torch (the CPU build), torch_npu and CANN are matching versions"
        raise TargetError(f"torch_npu cannot be imported: {cause}. {remedy}. {_NO_CARD}") from None


class AscendAdapter(Adapter):
    def __init__(self, spec: TargetSpec, scratch: Path) -> None:
        super().__init__(spec, scratch)
        self.device = f"npu:{spec.index or 0}"
        self._torch_npu = import_torch_npu(spec.kind, spec.chip)
        self._npu = self._torch_npu.npu
        self._aclop_failures = 0
        self._fallbacks: dict[str, str] = {}
        self._formats: tuple[int, ...] = ()
        self._options: dict[str, str] = {}

    def start(self) -> TargetInfo:
        index, count = self.spec.index or 0, self._npu.device_count()
        if index >= count:
            raise TargetError(
                f"{self.device} does not exist: torch_npu sees {count} devices. Check `npu-smi "
                f"info` and ASCEND_RT_VISIBLE_DEVICES, and use one worker per card. {_NO_CARD}"
            )
        try:
            self._npu.set_device(index)
            soc = self._npu.utils.get_soc_version()
            self._configure(soc)
            self.check_health()
            return self._info(soc, count)
        except RuntimeError as error:
            self.classify(error, Reply())
            raise TargetError(
                f"{self.device} did not start: {self.describe(error)}. "
                f"Check `npu-smi info`, that the card is free, and {_SET_ENV}"
            ) from None

    def _configure(self, soc: int) -> None:
        if soc < _FIRST_950:
            # While this is off, a cast to a private format succeeds and returns a base format.
            self._npu.config.allow_internal_format = True
            self._formats = formats.PRIVATE
        if soc < _FIRST_A2:
            # These chips would otherwise compute fp32 in fp16.
            self._options = {"ACL_PRECISION_MODE": "must_keep_origin_dtype"}
            self._npu.set_option(self._options)
        if self.spec.jit:
            self._npu.set_compile_mode(jit_compile=True)

    def _info(self, soc: int, devices: int) -> TargetInfo:
        versions = {"torch": str(torch.__version__), "torch_npu": str(self._torch_npu.__version__)}
        # Older wheels lack the query, and older CANN answers with nothing.
        query = getattr(self._torch_npu.utils, "get_cann_version", None)
        versions["CANN"] = (query("CANN") if query else "") or "unknown"
        has_bf16 = self._npu.is_bf16_supported() and soc not in _310B
        return TargetInfo(
            self.spec.name,
            hardware=self.spec.kind == "npu",
            chip=self._npu.get_device_name(self.spec.index or 0),
            devices=devices,
            dtypes=tuple(dtype for dtype in FLOATS if has_bf16 or dtype != "bfloat16"),
            formats=self._formats,
            saturates=not self._npu.utils.is_support_inf_nan(),
            jit=not self._npu.is_jit_compile_false(),
            options=self._options,
            versions=versions,
            caveats={} if importlib.util.find_spec("mx_driving") else NO_FUSED_ADD_RELU,
        )

    def warm_up(self) -> None:
        super().warm_up()
        if not self._formats:
            return
        # The graph compiler starts at the first aclop call, which can take minutes.
        try:
            tiled = self.upload(torch.ones(2, 2), self._formats[0])
            (tiled * tiled).cpu()
        except RuntimeError as error:
            # Only a broken installation ends the run here; cases will show any other refusal.
            self.classify(error, Reply())

    def has_npu_op(self, name: str) -> bool:
        return hasattr(torch.ops.npu, name)

    def upload(self, host: Tensor, format: int) -> Tensor:
        tensor = host.to(self.device)
        if format != formats.NO_CAST:
            tensor = self._torch_npu.npu_format_cast(tensor, format)
        return tensor

    def has_format(self, tensor: Tensor, format: int) -> bool:
        obtained = int(self._torch_npu.get_npu_format(tensor))
        return format == formats.NO_CAST or formats.canonical(obtained) == formats.canonical(format)

    def synchronize(self) -> None:
        self._npu.synchronize()

    def classify(self, error: Exception, reply: Reply) -> None:
        super().classify(error, reply)
        text = str(error)
        codes = set(map(int, _CODE.findall(text)))
        if 500001 in codes or "cannot open shared object" in text:
            raise TargetError(
                f"the CANN installation is broken: {self.describe(error)}. Install CANN's Python "
                f"dependencies (decorator, attrs, scipy, psutil) in this environment and {_SET_ENV}"
            )
        if kernel := re.search(r"not emulated: (\w+)", text):
            reply.excuse, reply.detail = "not-emulated", kernel[1]
        elif "CPU fallback is disabled" in text:
            reply.excuse, reply.detail = "fallback", _operator_in(text)
        elif "not in libopapi.so" in text:
            reply.excuse = "unsupported"
        elif codes & {207001, 207018} or "EL0004" in text:
            reply.excuse, reply.spoilt = "out-of-memory", True
        if "OPS function error" in text or 500002 in codes:
            self._aclop_failures += 1
        reply.faulted |= any(code // 1000 in (107, 507) for code in codes)
        reply.spoilt |= (
            reply.faulted
            or re.search(r"Inner error is reported|E[ZE]9999", text) is not None
            or self._aclop_failures >= _ACLOP_FAILURES_TOLERATED
        )

    def describe(self, error: Exception) -> str:
        lines = [" ".join(_VOLATILE.sub("", line).split()) for line in str(error).splitlines()]
        lines = [line for line in lines if line]
        # CANN's own tagged line says why; the rest is boilerplate.
        reasons = [line for line in lines[1:] if re.search(r"\bE[A-Z]\d{4}|gradfuzz-emu", line)]
        return f"{type(error).__name__}: {' '.join(lines[:1] + reasons[:1])}"[:400]

    def fallback(self, op: Op, printed: str) -> str | None:
        # The notice comes once per process, on native stderr, so it holds for the op's later cases.
        if notice := _FALLBACK.search(printed):
            self._fallbacks[op.name] = _operator_in(notice[0])
        return self._fallbacks.get(op.name)


def _operator_in(text: str) -> str:
    quoted = re.search(r"'(\w+::[\w.]+)'", text) or re.search(r"(aten::[\w.]+)", text)
    return quoted[1] if quoted else "an operator"
