"""Whether a giant case fits in memory, told before anything of its size is allocated."""

import contextlib
import math
import warnings
from typing import Any

from gradfuzz.catalog import find_op
from gradfuzz.model.calling import call
from gradfuzz.model.case import Case, Operand
from gradfuzz.model.domains import check_domains
from gradfuzz.model.errors import UsageError
from gradfuzz.model.giant import can_repeat, independent_axes, is_giant, length_of, period_of
from gradfuzz.model.memory import available_bytes
from gradfuzz.model.op import Op
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.model.steps import BoundCall, Place
from gradfuzz.model.values import arrays_of
from gradfuzz.targets.spec import TargetInfo

# For each element: the reference of a whole case holds a few dozen float64 copies.
_REFERENCE_BYTES = 300
# For each stored element of a case that repeats nothing: float32 copies on both sides of the
# socket, the target's own tensors, and the results on their way back.
_TRANSFER_BYTES = 28
# A card's tensors pass through the host one at a time, with a copy for a change of format.
_COPIES_ON_A_HOST = 2
# Decompositions, compiled code and the emulator's kernels widen their steps to 32 or 64 bits.
_COPIES_WHEN_WIDENED = 6
# Of its operands, for a call whose use of memory could not be watched.
_COPIES_IF_UNKNOWN = 4
# A 16-bit input and its gradient.
_LEAST_BYTES = 4
_NO_AXIS = ", as it has no independent axis to repeat a small case along"
# For a new worker, and for what the estimate misses.
_SPARE_BYTES = 2**29
_WeakRef: Any = torch.multiprocessing.reductions.StorageWeakRef


def why_no_room(case: Case, info: TargetInfo, workers: int = 1) -> str | None:
    """The size and the limit, if the case cannot run. That many workers share the memory."""
    if not is_giant(case.elements):
        return None
    needed, available = bytes_needed(case, info), available_bytes() // workers
    if needed <= available:
        return None
    shape = "x".join(map(str, case.inputs[0].shape))
    whole = "" if case.repeats else _NO_AXIS
    each = f" to each of {workers} workers" if workers > 1 else ""
    return (
        f"{shape} in {case.dtype} has {case.elements:,} elements and needs about "
        f"{needed / 1e9:,.1f} GB{whole}; {available / 1e9:,.1f} GB is available{each}"
    )


def bytes_needed(case: Case, info: TargetInfo) -> int:
    """On this host, by all of our processes together."""
    period = period_of(case)
    in_pieces = not case.repeats and _is_checked_in_pieces(case)
    ours = _SPARE_BYTES + (0 if in_pieces else _REFERENCE_BYTES * period.elements)
    if not case.repeats:
        return ours + _TRANSFER_BYTES * sum(operand.stored_elements for operand in case.operands)
    if info.hardware:
        return ours + _COPIES_ON_A_HOST * max(map(_bytes, case.operands))
    operands = sum(_bytes(operand) for operand in case.operands if not operand.same_as)
    # A kernel may first make a dense copy of each view.
    views = sum(o.elements * _itemsize(o) for o in case.operands if o.strides)
    # Watching builds the period, so it is only for one that is small.
    working = None if is_giant(period.elements) else _working_bytes(period)
    working = (
        working * case.elements // period.elements if working else _COPIES_IF_UNKNOWN * operands
    )
    return ours + operands + views + working * (1 if info.kind == "cpu" else _COPIES_WHEN_WIDENED)


def why_never_room(op: Op, elements: int) -> str | None:
    """The same from the size alone, as even drawing a call of an absurd size can take minutes."""
    needed = elements * (_LEAST_BYTES if can_repeat(op) else _REFERENCE_BYTES)
    if needed <= (available := available_bytes()):
        return None
    whole = "" if can_repeat(op) else _NO_AXIS
    return (
        f"a tensor of {elements:,} elements needs at least {needed / 1e9:,.1f} GB{whole}; "
        f"{available / 1e9:,.1f} GB is available"
    )


def _is_checked_in_pieces(case: Case) -> bool:
    op, ranks = find_op(case.op), {len(operand.shape) for operand in case.operands}
    if op.coupled_axes is None or len(ranks) > 1:
        return False
    lengths = (length_of(case, axes) for axes in independent_axes(op, case))
    return not is_giant(case.elements // math.prod(lengths))


def _itemsize(operand: Operand) -> int:
    return int(getattr(torch, operand.dtype).itemsize)


def _bytes(operand: Operand) -> int:
    return operand.stored_elements * _itemsize(operand)


class _Watch(torch.utils._python_dispatch.TorchDispatchMode):
    """Finds the most bytes that the tensors made under it hold at one time."""

    def __init__(self, given: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sizes = {_WeakRef(tensor.untyped_storage()): 0 for tensor in given}
        self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._sizes = {ref: size for ref, size in self._sizes.items() if not ref.expired()}
        made = [t for t in (result if type(result) is tuple else [result]) if isinstance(t, Tensor)]
        for storage in (tensor.untyped_storage() for tensor in made):
            self._sizes.setdefault(_WeakRef(storage), storage.nbytes())
        # A kernel that gives a total may hold its terms first, unseen.
        terms = max((arg.nbytes for arg in args if isinstance(arg, Tensor)), default=0)
        unseen = terms if made and all(tensor.dim() == 0 for tensor in made) else 0
        self.peak = max(self.peak, sum(self._sizes.values()) + unseen)
        return result


def _working_bytes(case: Case) -> int | None:
    """What the reference takes on the CPU beside its operands, forward and backward."""
    op = find_op(case.op)
    with contextlib.suppress(RuntimeError, ValueError, IndexError, UsageError), torch.enable_grad():
        check_domains(op, case)
        arrays, tensors = arrays_of(op, case), {}
        for o in case.operands:
            tensor = torch.tensor(arrays[o.name], dtype=getattr(torch, o.dtype))
            tensors[o.name] = tensor.requires_grad_(o.requires_grad)
        bound = BoundCall(
            lambda given: call(op.reference, given, case.options),
            {operand.name: tensors[operand.name] for operand in case.inputs},
            {name: tensors[operand.name] for name, operand in case.upstreams.items()},
            Place("cpu"),
            op.overwritten_among(case.input_names, case.options),
        )
        with warnings.catch_warnings(), _Watch(list(tensors.values())) as watch:
            warnings.simplefilter("ignore")
            bound.results()
        return max(watch.peak, 1)
    return None
