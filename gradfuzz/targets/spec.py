"""Naming a target, and what it says about itself once started."""

import glob
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from gradfuzz import emulator
from gradfuzz.model.errors import TargetError, UsageError

ASCEND = ("npu", "emulator")
EMULATED_CARDS = 8
# A variable and an option of torch_npu. At "1" it picks other kernels for gelu and a few more ops.
COMPATIBLE_IMPL = "TORCH_NPU_USE_COMPATIBLE_IMPL"
_DRIVER_SIGNS = ("/dev/davinci*", "/usr/local/Ascend/*", "/etc/ascend_install.info")
_CANN_VARIABLES = ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME", "ASCEND_OPP_PATH")
_INTERPRETED = (
    "not NPU hardware: Triton's interpreter tests a kernel's source and tiling, "
    "not Ascend's compiler or arithmetic"
)


@dataclass(frozen=True)
class TargetSpec:
    name: str = "auto"
    chip: str | None = None
    # None leaves Ascend's JIT compile mode at the chip's default.
    jit: bool | None = None
    preload: tuple[Path, ...] = ()
    op_files: tuple[Path, ...] = ()
    # Runs each op's reference in place of its implementation.
    reference: bool = False
    # Why `auto` did not pick something better, or that the emulator's torch_npu is untried.
    remark: str | None = None
    # Runs under torch.use_deterministic_algorithms(True).
    deterministic: bool = False
    # The level of torch_npu's task queue, or 0 for blocking launch.
    task_queue: int = 0
    # How many of the run's parallel workers share this host's cores.
    host_workers: int = 1
    # How many cards past the named one it is, going round. Only a worker can count them.
    place: int = 0

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]

    @property
    def index(self) -> int | None:
        index = self.name.partition(":")[2]
        return int(index) if index else None

    @property
    def has_cards(self) -> bool:
        return self.kind not in ("cpu", "decomp", "inductor")

    @property
    def default_timeout(self) -> float:
        """On a card a case may include a graph compilation; on inductor it nearly always does."""
        return {"npu": 600.0, "inductor": 300.0}.get(self.kind, 20.0)

    def resolved(self) -> "TargetSpec":
        """The concrete target that this means on this machine."""
        kind, colon, index = self.name.partition(":")
        if not kind.isidentifier() or (colon and not index.isdecimal()):
            raise UsageError(f"--target {self.name!r}: expected a name such as npu, npu:1 or cpu")
        if self.chip is not None and self.chip not in emulator.CHIPS:
            raise UsageError(f"--chip {self.chip!r}: choose from {', '.join(emulator.CHIPS)}")
        spec = self._automatic() if kind == "auto" else self
        if spec.chip and spec.kind != "emulator":
            raise UsageError(f"--chip applies to the emulator, and the target is {spec.name}")
        if spec.jit and spec.kind not in ASCEND:
            raise UsageError(f"--jit applies to npu and emulator, and the target is {spec.name}")
        if spec.kind != "emulator":
            return spec
        if reason := emulator.unavailable_reason():
            raise TargetError(f"the emulator cannot start: {reason}")
        return replace(spec, remark=emulator.untried_remark())

    def on_card(self, index: int) -> "TargetSpec":
        """The target for a host's `index`-th parallel worker."""
        if not self.has_cards:
            return self
        return replace(self, name=f"{self.kind}:{self.index or 0}", place=index)

    def among(self, cards: int) -> "TargetSpec":
        """With the card that its `place` comes to, once it is known how many there are."""
        first = self.index or 0
        if not self.place or first >= cards:
            return self
        return replace(self, name=f"{self.kind}:{first + self.place % (cards - first)}", place=0)

    def _automatic(self) -> "TargetSpec":
        if is_ascend_host():
            return replace(self, name="npu")
        if reason := emulator.unavailable_reason():
            remark = f"No NPU here, and the emulator cannot start: {reason}"
            return replace(self, name="decomp", remark=remark)
        return replace(self, name="emulator")


def visible_cards() -> int:
    """How many cards the user has narrowed CANN to; 0 if they have not."""
    return len(os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "").replace(",", " ").split())


def is_ascend_host() -> bool:
    return any(map(os.environ.get, _CANN_VARIABLES)) or any(map(glob.glob, _DRIVER_SIGNS))


@dataclass(frozen=True)
class FusedKernel:
    """An Ascend C kernel that an op launches only from this many elements on."""

    name: str
    elements: int
    dtypes: tuple[str, ...]


@dataclass(frozen=True)
class TargetInfo:
    name: str
    hardware: bool
    chip: str | None = None
    devices: int = 1
    dtypes: tuple[str, ...] = ()
    # The private formats to ask for. Empty where formats do not apply or the chip has none.
    formats: tuple[int, ...] = ()
    # Whether the chip has them, and torch_npu leaves them off unless it is told otherwise.
    internal_formats_are_optional: bool = False
    # Whether overflow gives the largest finite value, and NaN zero.
    saturates: bool = False
    jit: bool = False
    # What was passed to torch.npu.set_option.
    options: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    # By op: limits on what a pass means, and the kernel that its small cases do not reach.
    caveats: dict[str, str] = field(default_factory=dict)
    fused_kernels: dict[str, FusedKernel] = field(default_factory=dict)
    # The built-in npu_* ops that this target lacks.
    absent: tuple[str, ...] = ()
    # The ops that take the aclop route on this chip even in base formats.
    always_aclop: tuple[str, ...] = ()
    # How long one aclop kernel takes to compile for a new shape, if it does.
    compile_seconds: float = 0.0
    # Whether Triton's interpreter runs the user's kernels, on the CPU whatever the device.
    interpreted: bool = False
    # Whether a preload has entered a dispatch mode, under which PyTorch takes other paths.
    dispatch_mode: bool = False
    # The vector instructions that PyTorch's CPU kernels use here, such as AVX2.
    cpu_capability: str = ""

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]

    @property
    def label(self) -> str:
        """The name, which never lets anything else pass for hardware."""
        details = [f"posing as {self.chip}" if self.kind == "emulator" else self.chip]
        details += ["JIT" if self.jit else None, None if self.kind == "npu" else "not NPU hardware"]
        details = [_INTERPRETED] if self.interpreted else details
        return f"{self.name} ({', '.join(filter(None, details))})" if any(details) else self.name
