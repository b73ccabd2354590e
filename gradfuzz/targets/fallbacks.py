"""Which cases torch_npu ran on the CPU. It says so only once per operator and process.

After the notice, a small kernel is put in front of that one operator, below autograd and any
dispatch mode. It sees every later call, whichever of our ops makes it, and others cost nothing.
"""

import re
import warnings
from functools import partial
from typing import Any

from gradfuzz.model.pytorch import Tensor, torch

# The dispatcher and the hand-written kernels each have their own wording.
_NOTICE = r".*(?:fall ?back to (?:run on the )?CPU|kernel is running on CPU)"
_OPERATOR = re.compile(r"(\w+::\w+(?:\.\w+)?)|kernel \[([\w.]+)\]|([\w.]+) is not supported by NPU")
_UNNAMED = "an operator"
# Forward mode makes a missing tangent with this. Zeros from the CPU take no work from the kernels.
_ZEROS = "aten::_efficientzerotensor"
# Every call passes this dispatch key just before its backend's, and few operators use it.
_WATCHED_KEY = "BackendSelect"
_NPU_KEY = "PrivateUse1"


def operator_in(text: str) -> str:
    named = _OPERATOR.search(text)
    if named is None:
        return _UNNAMED
    return named[1] or f"aten::{named[2] or named[3]}"


class Fallbacks:
    def __init__(self) -> None:
        # Some notices arrive as Python warnings, which the environment may filter out.
        warnings.filterwarnings("always", message=f"(?s){_NOTICE}")
        # Whether a forward or backward pass is under way, so that a call on the CPU is the op's.
        self.computing = False
        self._library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
        self._heard: set[str] = set()
        # The operators of which we can tell, call by call, whether they fell back. Any other
        # counts as falling back in every call, and so does the op that it was heard in.
        self._transparent: set[str] = set()
        self._heard_in: dict[str, set[str]] = {}
        self._in_this_case: list[str] = []

    def after_case(self, op: str, printed: str) -> str | None:
        """The first operator that fell back since the last call, given what was printed since."""
        notices = re.findall(f"^{_NOTICE}.*", printed, re.MULTILINE)
        announced = [each for each in dict.fromkeys(map(operator_in, notices)) if each != _ZEROS]
        for operator in announced:
            self._heard_in.setdefault(op, set()).add(operator)
            if operator not in self._heard:
                self._heard.add(operator)
                self._watch(operator)
            elif operator != _UNNAMED:
                # This one gives notice every time.
                self._transparent.add(operator)
        seen, self._in_this_case = self._in_this_case, []
        presumed = sorted(self._heard_in.get(op, set()) - self._transparent)
        return next(iter([*seen, *announced, *presumed]), None)

    def _watch(self, operator: str) -> None:
        overloads = _overloads_of(operator)
        named = [overload for overload in overloads if overload.name() == operator]
        if named and not _has_kernel(named[0], _NPU_KEY) and _can_be_watched(named[0]):
            # With no kernel of its own, it falls back whenever it is called.
            self._register(named[0], self._always)
            self._transparent.add(operator)
            return
        for overload in overloads:
            if _has_kernel(overload, _NPU_KEY) and _can_be_watched(overload):
                self._register(overload, self._sometimes, operator)

    def _register(self, overload: Any, kernel: Any, *operator: str) -> None:
        bound = partial(kernel, overload, *operator)
        self._library.impl(overload.name(), bound, _WATCHED_KEY, with_keyset=True)

    def _always(self, overload: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _is_on_npu(keys):
            self._in_this_case.append(overload.name())
        return _pass_on(overload, keys, args, kwargs)

    def _sometimes(
        self, overload: Any, operator: str, keys: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """A kernel that decides for itself gives itself away by taking tensors to the CPU."""
        if not self.computing:
            return _pass_on(overload, keys, args, kwargs)
        with _Downloads() as downloads:  # type: ignore[no-untyped-call]
            result = _pass_on(overload, keys, args, kwargs)
        if downloads.seen or not _is_on_npu(keys):
            self._transparent.add(operator)
            self._in_this_case.append(operator)
        elif operator not in self._transparent:
            self._in_this_case.append(operator)
        return result


class _Downloads(torch.utils._python_dispatch.TorchDispatchMode):  # type: ignore[no-untyped-call]
    seen = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.seen |= "npu" in _devices(args) and "cpu" in _devices(result)
        return result


def _devices(value: Any) -> set[str]:
    if isinstance(value, list | tuple):
        return set().union(*map(_devices, value))
    return {value.device.type} if isinstance(value, Tensor) else set()


def _overloads_of(operator: str) -> list[Any]:
    namespace, _, name = operator.partition(".")[0].partition("::")
    packet = getattr(torch.ops.aten, name, None) if namespace == "aten" else None
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    # Some overloads exist only in TorchScript.
    return [overload for overload in overloads if torch._C._dispatch_has_kernel(overload.name())]


def _has_kernel(overload: Any, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), key))


def _can_be_watched(overload: Any) -> bool:
    # A composite is taken apart by autograd, before it gets this far.
    return not any(_has_kernel(overload, k) for k in (_WATCHED_KEY, "CompositeImplicitAutograd"))


def _is_on_npu(keys: Any) -> bool:
    return bool(keys.has(getattr(torch._C.DispatchKey, _NPU_KEY)))


def _pass_on(overload: Any, keys: Any, args: Any, kwargs: Any) -> Any:
    below = keys.remove(getattr(torch._C.DispatchKey, _WATCHED_KEY))
    if any(isinstance(each, Tensor) for each in args):
        first = next(each for each in args if isinstance(each, Tensor))
        pairs = zip(args, overload._schema.arguments, strict=False)
        args = [_as_declared(each, str(declared.type), first) for each, declared in pairs]
    return overload.redispatch(below, *args, **kwargs)


def _as_declared(argument: Any, declared: str, beside: Tensor) -> Any:
    """The 2.5 of `copysign(x, 2.5)` reaches a kernel as a tensor, but one in Python as a number."""
    if declared != "Tensor" or not isinstance(argument, int | float):
        return argument
    dtype = torch.result_type(beside, argument)
    # Beside a float tensor with axes, one without them does not widen the result.
    keeps_every_digit = beside.ndim > 0 and beside.is_floating_point()
    return torch.tensor(argument, dtype=torch.float64 if keeps_every_digit else dtype)
