"""Declaring a fault in one of PyTorch's CPU kernels, for ops that gradfuzz has no declaration of.

The fault takes the kernel's place in the dispatcher, as a vendor's kernel does. So it does not
depend on what gradfuzz calls the op, and every function that reaches the kernel shows it.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks.faults.call import Call
from benchmarks.faults.fault import Cause, Decorator
from gradfuzz.model.op import Function
from gradfuzz.model.pytorch import torch

# A registration ends with its library, so the planted ones are kept here.
_PLANTED: list[torch.library.Library] = []


class KernelCall(Call):
    """Its arguments have the names of aten's schema, but `self` is `input`."""

    def run(self, **changes: Any) -> Any:
        return self.kernel(self.changed(**changes).arguments)


@dataclass(frozen=True)
class KernelFault:
    name: str
    # What runs in place of the kernel, on the calls that `when` picks.
    run: Function
    # The overloads that share the kernel, such as `aten.mm.default`.
    overloads: Sequence[Any]
    cause: Cause
    # The public report that it is modelled on.
    source: str
    # The model in benchmarks/models that calls the kernel.
    model: str
    # The conditions that a failing case meets, all at once.
    needs: list[str]
    # Makes a call that meets them, and returns a result that the fault changes.
    witness: Callable[[], Any]
    when: Callable[[KernelCall], bool] = lambda call: True

    def plant(self) -> None:
        """For the rest of this process."""
        _PLANTED.append(self.library())

    def library(self) -> torch.library.Library:
        """The fault is in place for as long as the result is alive."""
        library = torch.library.Library("aten", "IMPL")
        for overload in self.overloads:
            original = torch.library.get_kernel(overload, "CPU")
            faulty = partial(self._dispatch, overload._schema.arguments, original)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                library.impl(overload, faulty, "CPU", with_keyset=True)
        return library

    def _dispatch(self, schema: Any, original: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        names = ["input" if argument.name == "self" else argument.name for argument in schema]
        defaults = {name: each.default_value for name, each in zip(names, schema, strict=True)}
        by_keyword = {argument.name for argument in schema if argument.kwarg_only}

        def kernel(arguments: dict[str, Any]) -> Any:
            positional = [arguments[name] for name in names if name not in by_keyword]
            keywords = {name: arguments[name] for name in by_keyword}
            return original.call_boxed(keys, *positional, **keywords)

        call = KernelCall(
            self.name, kernel, defaults | dict(zip(names, args, strict=False)) | kwargs
        )
        return self.run(call) if self.when(call) else call.run()


KERNEL_FAULTS: dict[str, KernelFault] = {}


def wrong_kernel(overloads: Sequence[Any], cause: Cause, source: str, **fields: Any) -> Decorator:
    """For a function (call) that stands in for the kernel."""

    def declare(run: Function) -> Function:
        name = run.__name__
        KERNEL_FAULTS[name] = KernelFault(name, run, overloads, cause, source, **fields)
        return run

    return declare
