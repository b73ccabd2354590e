"""The oracle as one assertion, for a hand-written test."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


def assert_gradients_match(
    implementation: Callable[..., Any],
    *args: Any,
    reference: Callable[..., Any] | None = None,
    grad: "Tensor | Sequence[Tensor | None] | None" = None,
    fused: bool = False,
    **kwargs: Any,
) -> None:
    """Assert that `implementation(*args, **kwargs)` and its gradients are right, to every element.

    It runs in this process, on the tensors as they are: device, dtype, format and strides. The
    gradients checked are those of the tensors that require one or, if none does, of all the float
    tensors that the reference differentiates. No tensor's `.grad` is touched.

    Tensors may be nested in lists, tuples and dicts, and one may be passed twice. The result may be
    a tuple, with integer tensors among its members.

    Args:
        reference: the same op in plain torch. By default `implementation` itself, on the CPU.
        grad: the upstream gradient, or a tensor or None for each output. By default fixed
            pseudo-random values, for each output that has a gradient.
        fused: whether it is one kernel, which keeps every step in fp32 and rounds only its results.

    Raises:
        AssertionError: naming each wrong result and its first wrong element.
        UsageError: if the reference cannot be run, or its error cannot be bounded.
    """
    __tracebackhide__ = True
    # Imported late, so that importing this function does not import torch.
    from gradfuzz.by_hand.direct import check_directly

    failures = check_directly(
        implementation, reference or implementation, args, kwargs, grad=grad, fused=fused
    )
    if failures:
        raise AssertionError("\n".join(f"{f.kind} in {f.result}: {f.message}" for f in failures))
