"""For `fake_tensors`: repeats a call on tensors that have no data, as `torch.compile` does.

Standalone scripts embed these definitions, so they use nothing but torch.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.model.steps import BoundCall, Named

FAKE_PASS = "fake tensors"


@contextlib.contextmanager
def faking() -> Iterator[None]:
    from torch._functorch import config
    from torch._subclasses import FakeTensorMode

    # Otherwise a kernel that asks for an address, as Triton's do, is launched on a null pointer.
    no_addresses = config.patch(fake_tensor_allow_unsafe_data_ptr_access=False)
    # A fallback would run the real kernel in place of a missing meta kernel, and always agree.
    with no_addresses, FakeTensorMode(allow_fallback_kernels=False, allow_non_fake_inputs=True):
        yield


def fake_like(real: Tensor) -> Tensor:
    """To be called while `faking`."""
    fake = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device=real.device)
    return fake.requires_grad_(real.requires_grad)


def compare_forms(call: BoundCall, name: str, real: Any, fake: Any, which: str = "it") -> None:
    if not isinstance(real, Tensor):
        return
    if not isinstance(fake, Tensor):
        call.complain(name, f"fake tensors give no such result: {which} is missing")
    elif fake.shape != real.shape:
        evidence = f"{which} is {tuple(fake.shape)} there, but really {tuple(real.shape)}"
        call.complain(name, f"fake tensors give another shape: {evidence}")
    elif fake.dtype != real.dtype:
        evidence = f"{which} is {fake.dtype} there, but really {real.dtype}"
        call.complain(name, f"fake tensors give another dtype: {evidence}")


class BesideMetaKernels(torch.utils._python_dispatch.TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Compares gradients as their kernels give them. Autograd goes on to cast and sum each one to
    fit its leaf, which hides a wrong meta kernel from all but the compiler."""

    def __init__(self, call: BoundCall) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.call = call

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.namespace == "aten" and "backward" not in func.name():
            return result
        trees = torch.utils._pytree
        try:
            with faking():
                fake_args, fake_kwargs = trees.tree_map_only(Tensor, fake_like, (args, kwargs))
                fake_result = func(*fake_args, **(fake_kwargs or {}))
        except Exception:
            # The whole call is made on fake tensors next, and its error is the one to report.
            return result
        pairs = zip(trees.tree_leaves(result), trees.tree_leaves(fake_result), strict=False)
        for index, (real, fake) in enumerate(pairs):
            # A meta kernel leaves out a gradient that was not asked for; a real one need not.
            if fake is not None:
                compare_forms(self.call, func.name(), real, fake, f"result {index}")
        return result


def fake_twin(call: BoundCall) -> BoundCall:
    """To be called while `faking`."""
    twin = copy.copy(call)
    twin.inputs = call.mapped_inputs(fake_like)
    twin.upstream = {name: fake_like(grad) for name, grad in call.upstream.items()}
    return twin


def only_fake(call: BoundCall) -> Iterator[Named]:
    with faking():
        fake_twin(call).results()
    yield {}


def real_then_fake(call: BoundCall, compiled: bool) -> Iterator[Named]:
    """The real call comes first, so that whatever the op caches is made of real tensors."""
    outputs = call.forward()
    yield outputs
    with contextlib.nullcontext() if compiled else BesideMetaKernels(call):
        gradients = call.backward(outputs)
    yield gradients
    call.stage = FAKE_PASS
    # Compiled code cannot take fake tensors, so they go through the function that it came from.
    uncompiled = torch.compiler.set_stance("force_eager") if compiled else contextlib.nullcontext()
    with uncompiled, faking():
        twin = fake_twin(call)
        fake_outputs = twin.forward()
        for name, output in outputs.items():
            compare_forms(call, name, output, fake_outputs.get(name))
        if call.complaints:
            # What follows from a wrong result would only be wrong in more ways.
            return
        fake_gradients = twin.backward(fake_outputs)
        for name, gradient in gradients.items():
            compare_forms(call, name, gradient, fake_gradients.get(name))
