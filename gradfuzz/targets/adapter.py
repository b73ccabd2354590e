"""The plain adapter: eager PyTorch on any torch device. The other targets extend it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gradfuzz.catalog import all_ops
from gradfuzz.model import formats
from gradfuzz.model.calling import call, resolve
from gradfuzz.model.case import Option
from gradfuzz.model.device_settings import DeviceSettings
from gradfuzz.model.dtypes import FLOATS
from gradfuzz.model.errors import TargetError, UsageError
from gradfuzz.model.op import Function, Op
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.model.steps import Place
from gradfuzz.targets.error_text import one_line, says_out_of_memory, says_unsupported
from gradfuzz.targets.messages import Reply
from gradfuzz.targets.spec import TargetInfo, TargetSpec

NO_FUSED_ADD_RELU = {"add_relu": "ran as relu(x + y); mx_driving's fused kernel was not tested"}
_EXACT_IN_FLOAT32 = 2**24


class Adapter(Place):
    def __init__(self, spec: TargetSpec, scratch: Path) -> None:
        super().__init__("cpu" if spec.kind in ("decomp", "inductor") else spec.name)
        # A folder of this worker's own. Its parent is shared by all the workers of a run.
        self.spec, self.scratch = spec, scratch
        self._health_checks = 0

    def start(self) -> TargetInfo:
        self.choose_algorithms()
        try:
            kind = torch.device(self.device).type
        except RuntimeError:
            raise UsageError(
                f"unknown target {self.spec.name!r}: use auto, npu, emulator, cpu, decomp, "
                "inductor or a torch device such as cuda:0"
            ) from None
        try:
            module = torch.get_device_module(kind)
            cards = module.device_count() if self.spec.has_cards else 1
            if self.spec.place:
                self.spec = self.spec.among(cards)
                self.device = self.spec.name
            self.check_health()
        except Exception as error:
            cause = self.describe(error)
            raise TargetError(
                f"this PyTorch cannot use {self.device}: {cause}. "
                "Install a build for that device, or choose another --target"
            ) from None
        return TargetInfo(
            self.spec.name,
            hardware=kind != "cpu",
            chip=module.get_device_name(self.device)
            if hasattr(module, "get_device_name")
            else None,
            devices=cards,
            dtypes=FLOATS,
            versions={"torch": str(torch.__version__)},
            caveats=NO_FUSED_ADD_RELU,
            absent=self.absent_ops(),
            cpu_capability=torch.backends.cpu.get_cpu_capability(),
        )

    def choose_algorithms(self) -> None:
        """Comes before the first op, since on CANN the first setting sticks."""
        if self.spec.deterministic:
            torch.use_deterministic_algorithms(True)

    def warm_up(self) -> None:
        """Pays one-off costs before any case's clock runs."""
        # The first backward pass with a given gradient imports half a second of modules.
        leaf = torch.ones(2).to(self.device).requires_grad_()
        torch.autograd.grad(leaf.clone(), leaf, torch.ones(2).to(self.device))

    def time_a_compilation(self) -> float:
        return 0.0

    def check_health(self) -> None:
        # They differ each time, or a copy that was dropped could find the last one's in its place.
        self._health_checks += 1
        known = [1.0, -2.0, float(self._health_checks % _EXACT_IN_FLOAT32)]
        returned = torch.tensor(known).to(self.device).clone().cpu().tolist()
        if returned != known:
            raise TargetError(f"{known} came back from the device as {returned}")

    @contextmanager
    def applying(self, settings: DeviceSettings) -> Iterator[None]:
        """Surrounds a request. The task queue is not set here, but by the choice of worker."""
        yield

    def implementation(self, op: Op) -> Function | None:
        """None where this target lacks a built-in op."""
        if self.spec.reference:
            return op.reference
        if self._lacks(op):
            return None
        try:
            return resolve(op.implementation)
        except (ImportError, AttributeError) as error:
            raise UsageError(f"op {op.name!r}: cannot load {op.implementation}: {error}") from None

    def absent_ops(self) -> tuple[str, ...]:
        return tuple(name for name, op in all_ops().items() if self._lacks(op))

    def _lacks(self, op: Op) -> bool:
        if self.spec.reference:
            return False
        if op.package:
            return not self.has_package(op.package)
        return op.is_torch_npus and not self.has_npu_op(op.name)

    def has_package(self, name: str) -> bool:
        return False

    def has_npu_op(self, name: str) -> bool:
        return False

    def upload(self, host: Tensor, format: int = formats.NO_CAST) -> Tensor:
        return host.to(self.device, copy=True)

    def synchronize(self) -> None:
        if self.device != "cpu":
            torch.get_device_module(torch.device(self.device).type).synchronize()

    def memory_in_use(self) -> int | None:
        """The bytes that tensors hold on the device. None where the allocator does not say."""
        if self.device == "cpu":
            return None
        module = torch.get_device_module(torch.device(self.device).type)
        query = getattr(module, "memory_allocated", None)
        return int(query(self.device)) if query else None

    def compute(self, work: Callable[[], Any]) -> Any:
        with self.computing():
            return work()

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
        text = str(error)
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or says_out_of_memory(text):
            reply.excuse, reply.refusal = "out-of-memory", None
        elif isinstance(error, NotImplementedError) or says_unsupported(text):
            reply.refusal = "stated"
        else:
            reply.refusal = None

    def describe(self, error: Exception) -> str:
        """The error in one line, without what changes from run to run."""
        return one_line(error, str(error).strip().partition("\n")[0])

    def is_worn_out(self) -> bool:
        """Whether the worker, which is still sound, must be replaced before its next case."""
        return False

    def fallback(self, op: Op, printed: str) -> str | None:
        """What ran elsewhere than on the target, given what the case printed."""
        return None
