"""Declaring a fault. The decorators differ in how much of the op the fault replaces."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from benchmarks.faults.call import Call, bind
from gradfuzz.catalog import all_ops, find_op
from gradfuzz.model.calling import resolve
from gradfuzz.model.case import GRADIENTS
from gradfuzz.model.failure import Kind
from gradfuzz.model.op import Arguments, Function
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.model.steps import Writable

# The faults that one forward and backward pass shows, on the inputs of the first release.
ORIGINAL = "original"
# The faults that need only a format, and a size that crosses or fills its tile.
TILES = "tiles"
# The source of a fault that no report was the model for.
INVENTED = "invented"


class Cause(Enum):
    DEGENERATE = "Empty, scalar or unbatched case"
    STRIDES = "Strides ignored or lost"
    ADDRESSING = "Label, index or row addressing"
    SHAPE = "Wrong result shape or broadcast"
    PROMOTION = "Dtype promotion"
    TILING = "Tile, block or buffer size"
    OPTION = "Option dropped or misread"
    INDEX_WIDTH = "Index overflow"
    FORMAT = "NPU storage format"
    SECONDARY = "Missing or broken secondary derivative"
    NON_FINITE = "NaN or infinity handling"
    OVERFLOW = "Overflow or cancellation"
    KINK = "Kink or boundary value"
    PRECISION = "Too little working precision"
    UPSTREAM = "Upstream gradient misused"
    FORMULA = "Wrong formula or normaliser"
    MUTATION = "Race or mutated input"
    STATE = "State kept from an earlier call or pass"
    BUFFER = "out= handling"
    VALIDATION = "Missing validation"
    ALIASING = "Operands assumed to be distinct"


@dataclass(frozen=True)
class Fault:
    name: str
    # What runs in place of the op on the calls that `when` picks, or else in place of `overload`.
    run: Function
    op: str
    cause: Cause
    # The real bug that it is modelled on, or `INVENTED`.
    source: str
    # The conditions that a failing case meets, all at once.
    needs: list[str]
    # The largest tensor of the smallest failing case, results included. An empty case counts as 1.
    elements: int
    # The arguments of such a case, with the upstream gradient as "grad" unless it is all ones.
    witness: Callable[[], Arguments] | None = None
    when: Callable[[Call], bool] = lambda call: True
    kinds: tuple[Kind, ...] = ("wrong-value",)
    target: str = "cpu"
    size_gated: bool = False
    # The property or kind of input that it is there to test.
    group: str = ORIGINAL
    # The property that it must be reported under.
    property_name: str = GRADIENTS
    overload: Any = None

    def plant(self) -> None:
        """For the rest of this process."""
        if self.overload is not None:
            _InOverload(self).__enter__()
            return
        # No torch mode would do here: a dispatch mode never sees composite ops such as l1_loss,
        # and under a function mode PyTorch drops l1_loss's weight.
        op = all_ops()[self.op]
        all_ops()[self.op] = replace(op, implementation=self.planted_in(resolve(op.implementation)))

    def planted_in(self, kernel: Function) -> Function:
        @functools.wraps(find_op(self.op).reference)
        def faulty(*args: Any, **kwargs: Any) -> Tensor:
            call = Call(self.op, kernel, bind(self.op, *args, **kwargs))
            return self.run(call) if self.when(call) else call.run()

        return faulty


class _InOverload(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self, fault: Fault) -> None:
        super().__init__()
        self._fault = fault

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not self._fault.overload:
            return func(*args, **(kwargs or {}))
        (name,) = (argument.name for argument in func._schema.arguments if argument.is_out)
        buffer = kwargs[name]
        self._fault.run(buffer, func(*args, **{**kwargs, name: buffer.new_empty(0)}))
        return buffer


FAULTS: dict[str, Fault] = {}
Decorator = Callable[[Function], Function]


def groups() -> list[str]:
    return list(dict.fromkeys(fault.group for fault in FAULTS.values()))


def select(names: Iterable[str]) -> list[Fault]:
    """Each name is that of a fault or of a group."""
    chosen: dict[str, Fault] = {}
    for name in names:
        named = {key: fault for key, fault in FAULTS.items() if name in (key, fault.group)}
        if not named:
            choices = ", ".join([*groups(), *FAULTS])
            raise ValueError(f"unknown fault or group {name!r}: choose from {choices}")
        chosen |= named
    return list(chosen.values())


def of_property(name: str) -> dict[str, str]:
    """The fields of a fault that only this property can show."""
    return {"group": name, "property_name": name}


def wrong_call(op: str, cause: Cause, source: str, **fields: Any) -> Decorator:
    """For a function (call) that stands in for the whole op."""

    def declare(run: Function) -> Function:
        FAULTS[run.__name__] = Fault(run.__name__, run, op, cause, source, **fields)
        return run

    return declare


def wrong_store(op: str, overload: Any, source: str, **fields: Any) -> Decorator:
    """For a function (buffer, right result) that fills the buffer of an `out=` overload."""
    fields |= {"kinds": ("violation", "wrong-value"), **of_property("out_variants")}
    return wrong_call(op, Cause.BUFFER, source, overload=overload, **fields)


def wrong_output(op: str, cause: Cause, source: str, **fields: Any) -> Decorator:
    """For a function (call, right output) that gives the output's values, all on the CPU."""

    def declare(spoil: Function) -> Function:
        @functools.wraps(spoil)
        def run(call: Call) -> Tensor:
            host, output = call.on_cpu(), call.run()
            values = spoil(host, output.detach().cpu().clone()).to(output.dtype)
            # The backward pass keeps reading the right output, unless the op is in place.
            output = output if call.arguments.get("inplace") else output.clone()
            output.data.copy_(values)
            return output

        return wrong_call(op, cause, source, **fields)(run)

    return declare


def wrong_gradient(
    op: str, cause: Cause, source: str, of: str = "input", **fields: Any
) -> Decorator:
    """For a function (call, upstream, right gradient) that gives a gradient, all on the CPU."""

    def declare(spoil: Function) -> Function:
        @functools.wraps(spoil)
        def run(call: Call) -> Tensor:
            if not call.arguments[of].requires_grad:
                return call.run()
            if sum(tensor is call.arguments[of] for tensor in call.tensors.values()) > 1:
                # The other operand's share of the gradient stays right.
                call = call.changed(**{of: Writable.apply(call.arguments[of])})
            host = call.on_cpu()
            upstreams: list[Tensor] = []

            def replace_gradient(right: Tensor) -> Tensor:
                if torch.is_grad_enabled():
                    # What comes by next is a second derivative, which is not this fault's.
                    hook.remove()
                with torch.no_grad():
                    copy = right.cpu().clone(memory_format=torch.contiguous_format)
                    wrong: Tensor = spoil(host, upstreams[-1].detach(), copy)
                gradient = right.clone(memory_format=torch.contiguous_format)
                gradient.data.copy_(wrong.to(right.dtype))
                return gradient

            hook = call.arguments[of].register_hook(replace_gradient)
            output = call.run()
            output.register_hook(lambda upstream: upstreams.append(upstream.cpu()))
            return output

        return wrong_call(op, cause, source, **fields)(run)

    return declare
