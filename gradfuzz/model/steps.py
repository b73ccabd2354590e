"""The one executor. Steps say what to do with a call, in plain torch.

The same steps run on the target, on the oracle's tensors and in a standalone script. Scripts embed
the source of these definitions, so they use nothing but torch and each other.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gradfuzz.model.pytorch import Tensor, torch

# Tensors by result name. None stands for a gradient that autograd did not give.
Named = Mapping[str, Tensor | None]
# A generator that takes a `BoundCall`. Each result is read at the moment when it is yielded.
Steps = Callable[..., Iterator[Named]]
# The stage in which steps make another case's call, before their own.
EARLIER_CALL = "the earlier call"


class Writable(torch.autograd.Function):
    """The same memory, strides and format as its input, but no leaf. A clone would lose strides."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class Place:
    """Where a call's tensors live. Targets and the oracle extend it."""

    def __init__(self, device: str) -> None:
        self.device = device

    def upload(self, host: Tensor, format: int = -1) -> Tensor:
        """A copy of a CPU tensor, in an Ascend storage format if one is given."""
        tensor = host.to(self.device, copy=True)
        cast = format >= 0 and tensor.device.type == "npu"
        return torch.ops.npu.npu_format_cast(tensor, format) if cast else tensor

    def format_of(self, tensor: Tensor) -> int:
        """3, 4 or 29 for a tiled tensor, and 0 for plain memory under any label."""
        format = int(torch.ops.npu.get_npu_format(tensor)) if tensor.device.type == "npu" else 0
        return 0 if format in (0, 1, 2, 30, 47) else format

    def writable(self, leaf: Tensor) -> Tensor:
        """What an in-place op gets in place of a leaf, which autograd would not let it change."""
        if leaf.requires_grad:
            writable: Tensor = Writable.apply(leaf)  # type: ignore[no-untyped-call]
            return writable
        dual = torch.autograd.forward_ad.unpack_dual(leaf)  # type: ignore[no-untyped-call]
        if dual.tangent is not None:
            # To detach it would drop its tangent.
            return leaf
        # Writing a tensor that needs a gradient into it would make the input need one too.
        return leaf.detach()

    def compute(self, work: Callable[[], Any]) -> Any:
        """Runs one forward or backward pass."""
        return work()


class BoundCall:
    """An op with its options, and its tensors in place."""

    def __init__(
        self,
        function: Callable[[dict[str, Tensor]], Any],
        inputs: dict[str, Tensor],
        upstream: dict[str, Tensor],
        place: Place,
        overwritten: tuple[str, ...] = (),
    ) -> None:
        self._function, self._overwritten = function, overwritten
        self.inputs, self.place = inputs, place
        # By the name of the output that each belongs to.
        self.upstream = upstream
        # The pass under way or last begun, which is what an error is put down to.
        self.stage = "forward"
        # (result, message) for each violation that the steps found.
        self.complaints: list[tuple[str, str]] = []

    @property
    def leaves(self) -> dict[str, Tensor]:
        """The inputs whose gradients are wanted. A tensor passed twice has its first name."""
        names = {id(tensor): name for name, tensor in reversed(self.inputs.items())}
        return {n: t for n, t in self.inputs.items() if t.requires_grad and names[id(t)] == n}

    def mapped_inputs(self, change: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """What `change` makes of each input. A tensor passed twice is still one tensor."""
        changed = {id(tensor): change(tensor) for tensor in self.inputs.values()}
        return {name: changed[id(tensor)] for name, tensor in self.inputs.items()}

    def forward(self, inputs: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """The outputs, named "output", "output1" and so on. `inputs` replace the call's own."""
        self.stage = "forward"
        given = {**self.inputs, **(inputs or {})}
        given |= {n: self.place.writable(given[n]) for n in self._overwritten if n in given}
        returned = self.place.compute(lambda: self._function(given))
        outputs = returned if isinstance(returned, (tuple, list)) else [returned]
        for output in outputs:
            if not isinstance(output, Tensor):
                raise TypeError(f"the op returned {type(output).__name__}, not a tensor")
        return {f"output{index or ''}": output for index, output in enumerate(outputs)}

    def backward(self, outputs: Mapping[str, Tensor], **options: bool) -> Named:
        """The gradients, named "input.grad" and so on. `options` go to `torch.autograd.grad`."""
        self.stage = "backward"
        if any(n not in outputs or outputs[n].shape != g.shape for n, g in self.upstream.items()):
            # The output's shape is the failure to report, and no gradient follows from it.
            return {}
        gradients = self.differentiate(outputs, self.leaves, self.upstream, **options)
        return {f"{name}.grad": gradient for name, gradient in gradients.items()}

    def results(self) -> dict[str, Tensor]:
        """The outputs and gradients of one forward and one backward pass."""
        outputs = self.forward()
        gradients = self.backward(outputs)
        return outputs | {name: each for name, each in gradients.items() if each is not None}

    def differentiate(
        self, results: Named, variables: Mapping[str, Tensor], weights: Named, **options: bool
    ) -> Named:
        """By variable: the gradient of the sum of each result times the weight of the same name."""
        pairs = [(results[name], weight) for name, weight in weights.items()]
        live: list[Any] = [pair for pair in pairs if pair[0] is not None and pair[0].requires_grad]
        if not live or not variables:
            return dict.fromkeys(variables)
        roots, seeds = zip(*live, strict=True)
        wanted = list(variables.values())
        gradients = self.place.compute(
            lambda: torch.autograd.grad(roots, wanted, seeds, allow_unused=True, **options)
        )
        return dict(zip(variables, gradients, strict=True))

    def pattern(self, like: Tensor, start: int = 0) -> Tensor:
        """Odd eighths of both signs, which every dtype holds exactly: a tangent, or a weight."""
        eighths = (torch.arange(start, start + like.numel()) * 7 % 11) * 2 - 9
        return self.place.upload((eighths / 8).reshape(like.shape).to(like.dtype))

    def complain(self, result: str, message: str) -> None:
        """Reports a violation that only the steps can see, and lets them go on."""
        self.complaints.append((result, message))


def labelled(results: Named, label: str) -> Named:
    """For results that come more than once. Each is still held against the same reference."""
    return {f"{name}@{label}": result for name, result in results.items()}


def same_bits(a: Tensor, b: Tensor) -> bool:
    """Whether two results are the same, with any NaN equal to any other."""
    a, b = a.detach().cpu(), b.detach().cpu()
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())


def forward_and_backward(call: BoundCall) -> Iterator[Named]:
    outputs = call.forward()
    yield outputs
    yield call.backward(outputs)
