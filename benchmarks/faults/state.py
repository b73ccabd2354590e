"""Kernels that keep something from one call, or one backward pass, to the next."""

import random

from benchmarks.faults.call import Call
from benchmarks.faults.fault import INVENTED, Cause, of_property, wrong_call, wrong_output
from gradfuzz.model.pytorch import Tensor, torch

_COMPILED: dict[object, float] = {}
_WORKSPACE: dict[object, Tensor] = {}
# A race does not repeat itself, so this one is left unseeded.
_RACE = random.Random()
_CORES, _LEAST_PER_CORE = 40, 64


@wrong_call(
    "softplus",
    Cause.STATE,
    "pytorch/pytorch PR 79873",
    needs=["an earlier call of the same shape and dtype", "with another beta"],
    elements=1,
    **of_property("repeatable"),
)
def softplus_caches_kernel_without_beta(call: Call) -> Tensor:
    return call.run(beta=_COMPILED.setdefault((call.input.shape, call.input.dtype), call.beta))


@wrong_call(
    "silu",
    Cause.STATE,
    INVENTED,
    needs=["an earlier call of the same shape and dtype", "whose output is still in use"],
    when=lambda call: not call.inplace,
    kinds=("violation",),
    elements=1,
    **of_property("repeatable"),
)
def silu_returns_its_workspace(call: Call) -> Tensor:
    output = call.run().clone(memory_format=torch.contiguous_format)
    key = output.shape, output.dtype
    if key not in _WORKSPACE:
        _WORKSPACE.clear()
    output.data = _WORKSPACE.setdefault(key, output.data).copy_(output.data)
    return output


@wrong_output(
    "mse_loss",
    Cause.MUTATION,
    INVENTED,
    needs=["reduction sum", "float32", "work for three cores", "comparing two runs bit for bit"],
    when=lambda call: (
        call.reduction == "sum" and call.input.dtype == call.target.dtype == torch.float32
    ),
    kinds=("violation",),
    elements=2 * _LEAST_PER_CORE + 1,
    size_gated=True,
    **of_property("repeatable"),
)
def mse_adds_atomically_in_deterministic_mode(call: Call, right: Tensor) -> Tensor:
    terms = call.run(reduction="none").flatten()
    per_core = max(_LEAST_PER_CORE, -(-len(terms) // _CORES))
    partial_sums = [part.sum() for part in terms.split(per_core)]
    _RACE.shuffle(partial_sums)
    return sum(partial_sums, torch.zeros(()))


@wrong_call(
    "cross_entropy",
    Cause.STATE,
    "Dao-AILab/quack PR 209",
    needs=["a second backward pass"],
    when=lambda call: call.input.requires_grad,
    kinds=("error",),
    elements=1,
    **of_property("backward_twice"),
)
def cross_entropy_backward_frees_what_it_saved(call: Call) -> Tensor:
    output, saved = call.run().clone(), ["log-probabilities"]

    def use_and_free(upstream: Tensor) -> None:
        if not saved:
            raise RuntimeError("the saved log-probabilities have been freed")
        saved.clear()

    output.register_hook(use_and_free)
    return output


@wrong_call(
    "softmax",
    Cause.MUTATION,
    INVENTED,
    needs=["reading the output after the backward pass"],
    when=lambda call: call.input.requires_grad,
    kinds=("violation",),
    elements=1,
    **of_property("backward_twice"),
)
def softmax_backward_uses_output_as_scratch(call: Call) -> Tensor:
    output = call.run().clone()
    memory = output.data

    def multiply_in_place(upstream: Tensor) -> None:
        memory.mul_(upstream.detach())

    output.register_hook(multiply_in_place)
    return output


@wrong_call(
    "huber_loss",
    Cause.STATE,
    INVENTED,
    needs=["a second backward pass", "upstream gradient other than 1"],
    when=lambda call: call.input.requires_grad,
    elements=1,
    **of_property("backward_twice"),
)
def huber_backward_scales_saved_slopes_in_place(call: Call) -> Tensor:
    output, earlier = call.run().clone(), []

    def scale_again(upstream: Tensor) -> Tensor:
        earlier.append(upstream * earlier[-1] if earlier else upstream)
        return earlier[-1]

    output.register_hook(scale_again)
    return output
