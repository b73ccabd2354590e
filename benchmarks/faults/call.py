"""One call of an op, as a fault sees it."""

import inspect
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from gradfuzz.catalog import find_op
from gradfuzz.model.calling import call
from gradfuzz.model.op import Arguments, Function
from gradfuzz.model.pytorch import Tensor, torch


@dataclass(frozen=True)
class Call:
    """Its arguments, defaults included, read as attributes."""

    op: str
    kernel: Function
    arguments: Arguments

    def __getattr__(self, name: str) -> Any:
        try:
            return self.arguments[name]
        except KeyError:
            raise AttributeError(f"{self.op} has no argument {name!r}") from None

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.arguments.items() if isinstance(value, Tensor)}

    def changed(self, **changes: Any) -> "Call":
        return replace(self, arguments={**self.arguments, **changes})

    def run(self, **changes: Any) -> Tensor:
        changed = self.changed(**changes)
        tensors = changed.tensors
        options = {name: value for name, value in changed.arguments.items() if name not in tensors}
        output: Tensor = call(self.kernel, tensors, options)
        return output

    def on_cpu(self) -> "Call":
        """Cut off from autograd and safe from an in-place forward pass. CPU views stay views."""
        tensors = {name: tensor.detach().cpu() for name, tensor in self.tensors.items()}
        if self.arguments.get("inplace"):
            tensors = {"input": tensors["input"].clone(), "inplace": False}
        return replace(self.changed(**tensors), kernel=find_op(self.op).reference)

    def gradient(self, upstream: Tensor, of: str = "input", **changes: Any) -> Tensor:
        """What the correct backward pass gives with some arguments changed."""
        changed = self.changed(**changes)
        leaf = changed.arguments[of].detach().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(changed.run(**{of: leaf}), leaf, upstream)[0]


def bind(op: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
    bound = _signature(op).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


# Builtins have no signature to read.
_BUILTINS: dict[str, Function] = {
    "prelu": lambda input, weight: None,
    "softplus": lambda input, beta=1.0, threshold=20.0: None,
    "gelu": lambda input, approximate="none": None,
}


@cache
def _signature(op: str) -> inspect.Signature:
    return inspect.signature(_BUILTINS.get(op) or find_op(op).reference)
