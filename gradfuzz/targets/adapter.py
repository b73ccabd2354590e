"""The plain adapter: eager PyTorch on any torch device. The other targets extend it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gradfuzz.model.calling import call, resolve
from gradfuzz.model.case import Option
from gradfuzz.model.dtypes import FLOATS
from gradfuzz.model.errors import TargetError, UsageError
from gradfuzz.model.op import Function, Op
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.targets.messages import Reply
from gradfuzz.targets.spec import TargetInfo, TargetSpec

NO_FUSED_ADD_RELU = {"add_relu": "ran as relu(x + y); mx_driving's fused kernel was not tested"}
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory", re.IGNORECASE)


class Adapter:
    def __init__(self, spec: TargetSpec, scratch: Path) -> None:
        self.spec, self.scratch = spec, scratch
        self.device = "cpu" if spec.kind in ("decomp", "inductor") else spec.name

    def start(self) -> TargetInfo:
        try:
            kind = torch.device(self.device).type
        except RuntimeError:
            raise UsageError(
                f"unknown target {self.spec.name!r}: use auto, npu, emulator, cpu, decomp, "
                "inductor or a torch device such as cuda:0"
            ) from None
        try:
            self.check_health()
        except Exception as error:
            cause = str(error).partition("\n")[0][:200]
            raise TargetError(
                f"this PyTorch cannot use {self.device}: {cause}. "
                "Install a build for that device, or choose another --target"
            ) from None
        module = torch.get_device_module(kind)
        return TargetInfo(
            self.spec.name,
            hardware=kind != "cpu",
            chip=module.get_device_name(self.device)
            if hasattr(module, "get_device_name")
            else None,
            dtypes=FLOATS,
            versions={"torch": str(torch.__version__)},
            caveats=NO_FUSED_ADD_RELU,
        )

    def warm_up(self) -> None:
        """Pays one-off costs before any case's clock runs."""
        # The first backward pass with a given gradient imports half a second of modules.
        leaf = torch.ones(2).to(self.device).requires_grad_()
        torch.autograd.grad(leaf.clone(), leaf, torch.ones(2).to(self.device))

    def check_health(self) -> None:
        known = [1.0, -2.0, 3.0]
        returned = torch.tensor(known).to(self.device).clone().cpu().tolist()
        if returned != known:
            raise TargetError(f"{known} came back from the device as {returned}")

    def implementation(self, op: Op) -> Function | None:
        """None where this target lacks a built-in op."""
        if self.spec.reference:
            return op.reference
        if op.source is None and op.name.startswith("npu_") and not self.has_npu_op(op.name):
            return None
        try:
            return resolve(op.implementation)
        except (ImportError, AttributeError) as error:
            raise UsageError(f"op {op.name!r}: cannot load {op.implementation}: {error}") from None

    def has_npu_op(self, name: str) -> bool:
        return False

    def upload(self, host: Tensor, format: int) -> Tensor:
        return host.to(self.device, copy=True)

    def has_format(self, tensor: Tensor, format: int) -> bool:
        return True

    def synchronize(self) -> None:
        if self.device != "cpu":
            torch.get_device_module(torch.device(self.device).type).synchronize()

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Surrounds the forward and the backward pass."""
        yield
        self.synchronize()

    def forward(
        self, function: Function, tensors: Mapping[str, Tensor], options: Mapping[str, Option]
    ) -> Any:
        return call(function, tensors, options)

    def classify(self, error: Exception, reply: Reply) -> None:
        """Notes in `reply` what an exception means beyond being an error."""
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(
            str(error)
        ):
            reply.excuse = "out-of-memory"

    def describe(self, error: Exception) -> str:
        """The error in one line, without what changes from run to run."""
        first_line = str(error).strip().partition("\n")[0]
        return f"{type(error).__name__}: {first_line}"[:400]

    def fallback(self, op: Op, printed: str) -> str | None:
        """What ran elsewhere than on the target, given what the case printed."""
        return None
