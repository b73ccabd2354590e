"""Declaring a fault. The three decorators differ in how much of the op the fault replaces."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any

from benchmarks.faults.call import Call, bind
from gradfuzz.catalog import find_op
from gradfuzz.model.failure import Kind
from gradfuzz.model.op import Arguments, Function
from gradfuzz.model.pytorch import Tensor, torch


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


@dataclass(frozen=True)
class Fault:
    name: str
    # What runs in place of the op on the calls that `when` picks.
    run: Callable[[Call], Tensor]
    op: str
    cause: Cause
    # The real bug that it is modelled on.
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

    def planted_in(self, kernel: Function) -> Function:
        @functools.wraps(find_op(self.op).reference)
        def faulty(*args: Any, **kwargs: Any) -> Tensor:
            call = Call(self.op, kernel, bind(self.op, *args, **kwargs))
            return self.run(call) if self.when(call) else call.run()

        return faulty


FAULTS: dict[str, Fault] = {}
Decorator = Callable[[Function], Function]


def select(names: Iterable[str]) -> list[Fault]:
    names = list(names)
    if unknown := [name for name in names if name not in FAULTS]:
        raise ValueError(f"unknown fault {unknown[0]!r}: choose from {', '.join(FAULTS)}")
    return [FAULTS[name] for name in names]


def wrong_call(op: str, cause: Cause, source: str, **fields: Any) -> Decorator:
    """For a function (call) that stands in for the whole op."""

    def declare(run: Function) -> Function:
        FAULTS[run.__name__] = Fault(run.__name__, run, op, cause, source, **fields)
        return run

    return declare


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
            host = call.on_cpu()
            upstreams: list[Tensor] = []

            def replace_gradient(right: Tensor) -> Tensor:
                copy = right.cpu().clone(memory_format=torch.contiguous_format)
                wrong: Tensor = spoil(host, upstreams[-1], copy)
                return wrong.to(right.dtype).to(right.device)

            call.arguments[of].register_hook(replace_gradient)
            output = call.run()
            output.register_hook(lambda upstream: upstreams.append(upstream.cpu()))
            return output

        return wrong_call(op, cause, source, **fields)(run)

    return declare
