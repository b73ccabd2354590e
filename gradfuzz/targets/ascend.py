"""torch_npu, on a card or on the emulator. Past the import, nothing here tells them apart."""

import importlib.util
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

from gradfuzz.emulator.packages.package import loading_problems
from gradfuzz.model import formats
from gradfuzz.model.device_settings import DeviceSettings
from gradfuzz.model.dtypes import FLOATS
from gradfuzz.model.errors import TargetError
from gradfuzz.model.op import Op
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.targets.adapter import NO_FUSED_ADD_RELU, Adapter
from gradfuzz.targets.ascend_setup import (
    MEND,
    NO_CARD,
    SET_ENV,
    choose_launch,
    import_torch_npu,
    redirect_files,
    share_cores,
)
from gradfuzz.targets.cann_errors import CannError
from gradfuzz.targets.error_text import one_line
from gradfuzz.targets.fallbacks import Fallbacks, operator_in
from gradfuzz.targets.messages import Reply
from gradfuzz.targets.spec import COMPATIBLE_IMPL, FusedKernel, TargetInfo, TargetSpec

# SoC numbers. Names are ambiguous: a bare "Ascend910B" is a 910A.
_FIRST_A2, _FIRST_950 = 220, 260
_310B = range(240, 250)
# A failed aclop launch leaves its entry on a stack inside torch_npu. That has room for 32, and
# growing it can corrupt the process. The rest is left for launches that nest deeper than we count.
_LEAKED_ENTRIES_TOLERATED = 24
_ALWAYS_ACLOP = ("npu_softmax_cross_entropy_with_logits",)
_ACLOP_BEFORE_950 = ("npu_scaled_masked_softmax",)
_FUSED_ADD_RELU = FusedKernel("AddRelu", 2_000_000, ("float32", "float16"))
# A cast takes a millisecond unless it is compiled first.
_COMPILED_SECONDS, _ODD_SHAPES = 0.1, 1000

# Small calls on the aclop route, as (op, dtype, format). Any one that works shows it is alive.
_ACLOP_TRIALS = (("mul", "float32", 3), ("add", "float16", 29), ("mul", "float16", 4))


class AscendAdapter(Adapter):
    def __init__(self, spec: TargetSpec, scratch: Path) -> None:
        super().__init__(spec, scratch)
        self.device = f"npu:{spec.index or 0}"
        redirect_files(scratch.parent)
        share_cores(spec.host_workers)
        choose_launch(spec)
        self._torch_npu = import_torch_npu(spec.kind, spec.chip)
        self._npu = self._torch_npu.npu
        self._has_aclop, self._leaked_entries = True, 0
        self._fallbacks = Fallbacks()
        self._formats: tuple[int, ...] = ()
        self._options: dict[str, str] = {}
        self._internal_formats_are_optional = False

    def start(self) -> TargetInfo:
        self.choose_algorithms()
        count = self._npu.device_count()
        self.spec = self.spec.among(count)
        index = self.spec.index or 0
        self.device = f"npu:{index}"
        if index >= count:
            raise TargetError(
                f"{self.device} does not exist: torch_npu sees {count} devices. Check `npu-smi "
                f"info` and ASCEND_RT_VISIBLE_DEVICES. {NO_CARD}"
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
                f"Check `npu-smi info`, that the card is free, and {SET_ENV}"
            ) from None

    def _configure(self, soc: int) -> None:
        self._has_aclop = soc < _FIRST_950
        if self._has_aclop:
            self._internal_formats_are_optional = not self._allows_internal_formats()
            # While this is off, a cast to a private format succeeds and returns a base format.
            self._npu.config.allow_internal_format = True
            self._formats = formats.PRIVATE
        if soc < _FIRST_A2:
            # These chips would otherwise compute fp32 in fp16.
            self._options = {"ACL_PRECISION_MODE": "must_keep_origin_dtype"}
        else:
            # These would round the operands of an fp32 convolution to HF32, with fp16's precision.
            self._options = {"ALLOW_CONV_HF32": "disable"}
        if os.environ.get(COMPATIBLE_IMPL) == "1" and self._option(COMPATIBLE_IMPL) == "1":
            # It is on already. As an option it gets into the summary and into scripts.
            self._options[COMPATIBLE_IMPL] = "1"
        self._npu.set_option(self._options)
        # Asked only for a change, since the 950 has it locked and may refuse the call itself.
        if self.spec.jit is not None and self.spec.jit != self._jit_is_on():
            self._npu.set_compile_mode(jit_compile=self.spec.jit)
            if self.spec.jit != self._jit_is_on():
                flag = "--jit" if self.spec.jit else "--no-jit"
                raise TargetError(f"{flag} has no effect on this chip: leave it out")

    def _option(self, name: str) -> str:
        """Empty if it is not set, or if this wheel lacks it. torch_npu has no public getter."""
        value: bytes | None = self._torch_npu._C._npu_getOption(name)
        return (value or b"").decode()

    def _allows_internal_formats(self) -> bool:
        return self._option("ALLOW_INTERNAL_FORMAT") != "disable"

    def _jit_is_on(self) -> bool:
        return not self._npu.is_jit_compile_false()

    def _info(self, soc: int, devices: int) -> TargetInfo:
        versions = {"torch": str(torch.__version__), "torch_npu": str(self._torch_npu.__version__)}
        # Older wheels lack the query, and older CANN answers with nothing.
        query = getattr(self._torch_npu.utils, "get_cann_version", None)
        versions["CANN"] = (query("CANN") if query else "") or "unknown"
        has_bf16 = self._npu.is_bf16_supported() and soc not in _310B
        has_mx_driving = importlib.util.find_spec("mx_driving") is not None
        if has_mx_driving:
            versions["mx_driving"] = _version_of("mx_driving")
        return TargetInfo(
            self.spec.name,
            hardware=self.spec.kind == "npu",
            chip=self._npu.get_device_name(self.spec.index or 0),
            devices=devices,
            dtypes=tuple(dtype for dtype in FLOATS if has_bf16 or dtype != "bfloat16"),
            formats=self._formats,
            internal_formats_are_optional=self._internal_formats_are_optional,
            saturates=not self._npu.utils.is_support_inf_nan(),
            jit=self._jit_is_on(),
            options=self._options,
            versions=versions,
            caveats={} if has_mx_driving else NO_FUSED_ADD_RELU,
            fused_kernels={"add_relu": _FUSED_ADD_RELU} if has_mx_driving else {},
            absent=self.absent_ops(),
            always_aclop=_ALWAYS_ACLOP + (_ACLOP_BEFORE_950 if soc < _FIRST_950 else ()),
            cpu_capability=torch.backends.cpu.get_cpu_capability(),
        )

    def warm_up(self) -> None:
        super().warm_up()
        if not self._formats:
            return
        # A trial may be refused, which would end the task queue. This stream bypasses the queue.
        is_queued = self.spec.task_queue > 0
        with self._npu.stream(self._npu.SyncLaunchStream()) if is_queued else nullcontext():
            self._start_compiler()

    def _start_compiler(self) -> None:
        """It starts at the first aclop call, which can take minutes."""
        errors = []
        for op, dtype, format in _ACLOP_TRIALS:
            try:
                tiled = self.upload(torch.ones(2, 2, dtype=getattr(torch, dtype)), format)
                getattr(torch, op)(tiled, tiled).cpu()
                return
            except RuntimeError as error:
                reply = Reply()
                self.classify(error, reply)
                # A compiler that turns a call down in words is alive, and cases will show the rest.
                if reply.refusal == "stated" or "EZ1001" in str(error):
                    return
                errors.append(self.describe(error))
        # A card that another process has just brought down gets another try, and this raises then.
        self.check_health()
        raise TargetError(
            f"no call works on the aclop route, which private formats need: {errors[0]}. {MEND}"
        )

    def time_a_compilation(self) -> float:
        """One cast, in a shape that no cache is likely to hold. Only a run's first worker asks."""
        marker = self.scratch.parent / "compilation-timed"
        if not self._formats or marker.exists():
            return 0.0
        marker.parent.mkdir(mode=0o700, exist_ok=True)
        marker.touch()
        began = time.perf_counter()
        with suppress(RuntimeError):
            self.upload(torch.ones(3, 3 + os.getpid() % _ODD_SHAPES), self._formats[0])
        seconds = time.perf_counter() - began
        return seconds if seconds > _COMPILED_SECONDS else 0.0

    @contextmanager
    def applying(self, settings: DeviceSettings) -> Iterator[None]:
        with ExitStack() as stack:
            # What a preload has turned off stays off.
            if self._formats and not settings.internal_formats and self._allows_internal_formats():
                self._npu.config.allow_internal_format = False
                stack.callback(setattr, self._npu.config, "allow_internal_format", True)
            if settings.second_stream:
                stack.callback(self._npu.set_stream, self._npu.current_stream())
                self._npu.set_stream(self._second_stream)
            yield

    @cached_property
    def _second_stream(self) -> Any:
        """One for all cases, since the allocator keeps a pool of memory for each stream."""
        return self._npu.Stream()

    def has_package(self, name: str) -> bool:
        return importlib.util.find_spec(name) is not None

    def has_npu_op(self, name: str) -> bool:
        # A few of them lack the prefix there.
        return hasattr(torch.ops.npu, name) or hasattr(torch.ops.npu, name.removeprefix("npu_"))

    def upload(self, host: Tensor, format: int = formats.NO_CAST) -> Tensor:
        tensor = host.to(self.device)
        if format != formats.NO_CAST:
            tensor = self._torch_npu.npu_format_cast(tensor, format)
        return tensor

    def format_of(self, tensor: Tensor) -> int:
        on_device = tensor.device.type == "npu"
        return formats.canonical(int(self._torch_npu.get_npu_format(tensor)) if on_device else 0)

    def synchronize(self) -> None:
        self._npu.synchronize(self.spec.index or 0)

    @contextmanager
    def computing(self) -> Iterator[None]:
        self._fallbacks.computing = True
        try:
            yield
        finally:
            self._fallbacks.computing = False
        self.synchronize()

    def memory_in_use(self) -> int | None:
        # `memory_allocated` first flattens all the statistics, which is a tenth of a small case.
        statistics = self._npu.memory_stats_as_nested_dict(self.spec.index or 0)
        return int(statistics["allocated_bytes"]["all"]["current"]) if statistics else 0

    def classify(self, error: Exception, reply: Reply) -> None:
        super().classify(error, reply)
        said = CannError(str(error))
        if said.is_broken_installation:
            raise TargetError(f"the CANN installation is broken: {self.describe(error)}. {MEND}")
        if said.is_aclop_disabled and self._has_aclop:
            raise TargetError(
                "the aclop route, which private formats need, is switched off: "
                "unset ACL_OP_INIT_MODE, or set it to 0 or 1"
            )
        if said.is_missing_function:
            reply.notes += loading_problems()
        self._leaked_entries += said.leaked_entries
        reply.faulted |= said.is_device_fault
        reply.failed_in_queue |= said.is_late and self.spec.task_queue > 0
        reply.spoilt |= reply.faulted or said.is_late
        if said.kernel_fault:
            reply.excuse, reply.refusal = None, None
        elif said.is_device_fault or said.is_late:
            reply.refusal = None
        elif kernel := said.kernel_not_emulated:
            reply.excuse, reply.detail, reply.refusal = "not-emulated", kernel, None
        elif "CPU fallback is disabled" in said.text:
            reply.excuse, reply.detail, reply.refusal = "fallback", operator_in(said.text), None
        elif said.is_out_of_memory:
            reply.excuse, reply.spoilt, reply.refusal = "out-of-memory", True, None
        elif said.is_emulators_complaint:
            # It arrives under a refusal's code, but it means a bug in torch_npu or the emulator.
            reply.refusal = None
        elif not reply.excuse:
            reply.refusal = "stated" if isinstance(error, NotImplementedError) else said.refusal

    def describe(self, error: Exception) -> str:
        said = CannError(str(error))
        # A fault is kept whole, for its source position and its tiling data.
        return said.kernel_fault or one_line(error, said.summary)

    def is_worn_out(self) -> bool:
        return self._leaked_entries >= _LEAKED_ENTRIES_TOLERATED

    def fallback(self, op: Op, printed: str) -> str | None:
        return self._fallbacks.after_case(op.name, printed)


def _version_of(package: str) -> str:
    """Without importing it, which may patch torch."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "unknown"
