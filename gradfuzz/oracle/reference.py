"""Running an op's reference, forward and backward, with its bound."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import product
from math import prod

import numpy as np

from gradfuzz.model.calling import call
from gradfuzz.model.case import OUTPUT, UPSTREAM, Case, gradient_of
from gradfuzz.model.errors import UsageError
from gradfuzz.model.op import Op
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.model.values import Arrays
from gradfuzz.oracle import branches
from gradfuzz.oracle.approx import Approx
from gradfuzz.oracle.branches import Branches
from gradfuzz.oracle.tracked import Contents, Tracked, UntrackableError, held, track

# A result is None where the reference gives no gradient.
Results = Mapping[str, Approx | None]
Window = tuple[slice, ...]

# Small enough for a piece and its temporaries to stay in cache.
_PIECE_ELEMENTS = 2**16


class Reference:
    """What the results of a case, or of a piece of one, should be."""

    def __init__(self, op: Op, case: Case, arrays: Arrays) -> None:
        self._op, self._case, self._arrays = op, case, arrays
        run = Branches()
        self.results = self._evaluate(run)
        self._compared = run.compared

    @cached_property
    def alternatives(self) -> list[Results]:
        """The results with the comparisons that rounding could flip decided each way."""
        if not self._compared:
            return []
        first = Branches(earlier=[])
        self._evaluate(first)
        if not first.doubtful:
            return []
        runs, results = [first], []
        for lean in (-1, 0, 1):
            runs.append(Branches(lean, [run.terms for run in runs]))
            results.append(self._evaluate(runs[-1]))
        return results

    def _evaluate(self, run: Branches) -> Results:
        token = branches.current.set(run)
        try:
            with np.errstate(all="ignore"), torch.enable_grad():
                return self._differentiate()
        except UntrackableError as error:
            raise UsageError(f"op {self._op.name!r}: {error}") from None
        except RuntimeError as error:
            raise UsageError(
                f"op {self._op.name!r}: the reference failed under error tracking: {error}. "
                "Write it in plain torch operations, without NumPy, .data or .tolist()"
            ) from error
        finally:
            branches.current.reset(token)

    def _differentiate(self) -> Results:
        case = self._case
        leaves = {o.name: self._tensor(o.name, o.dtype, o.requires_grad) for o in case.inputs}
        overwritten = self._op.overwritten(case.inputs[0].name, case.options)
        inputs = {name: t.clone() if name in overwritten else t for name, t in leaves.items()}
        output = call(self._op.reference, inputs, case.options)
        results: dict[str, Approx | None] = {OUTPUT: _contents(output, case.upstream.dtype)}
        wanted = [operand for operand in case.inputs if operand.requires_grad]
        gradients: tuple[Tensor | None, ...] = (None,) * len(wanted)
        if wanted and output.requires_grad:
            upstream = self._tensor(UPSTREAM, case.upstream.dtype, False)
            variables = [leaves[operand.name] for operand in wanted]
            gradients = torch.autograd.grad(output, variables, upstream, allow_unused=True)
        for operand, gradient in zip(wanted, gradients, strict=True):
            contents = None if gradient is None else _contents(gradient, operand.dtype)
            results[gradient_of(operand.name)] = contents
        return results

    def _tensor(self, name: str, dtype: str, requires_grad: bool) -> Tensor:
        array = self._arrays[name]
        if array.dtype.kind != "f":
            return torch.from_numpy(np.require(array, requirements="C"))
        exact = Approx(array.astype(np.float64))
        return track(Contents(exact, exact), getattr(torch, dtype), requires_grad=requires_grad)


def _contents(tensor: Tensor, dtype: str) -> Approx:
    if not isinstance(tensor, Tracked):
        return Approx(tensor.detach().double().numpy())
    if tensor.dtype == getattr(torch, dtype):
        return tensor.contents.result
    return held(tensor.contents.result, getattr(torch, dtype)).result


def windows(op: Op, case: Case) -> Iterator[Window]:
    """Pieces of a case that can be checked one by one; `()` is the whole."""
    shapes = {operand.shape for operand in case.operands}
    shape = max(shapes, key=prod)
    same_rank = all(len(other) == len(shape) for other in shapes)
    if op.coupled_axes is None or case.elements <= 2 * _PIECE_ELEMENTS or not same_rank:
        yield ()
        return
    named = [case.options[axis] if isinstance(axis, str) else axis for axis in op.coupled_axes]
    coupled = {axis % len(shape) for axis in named if isinstance(axis, int)}
    cuts, remaining = [], case.elements
    for axis, size in enumerate(shape):
        free = axis not in coupled and all(other[axis] == size for other in shapes)
        step = max(1, _PIECE_ELEMENTS * size // remaining) if free else size
        cuts.append([slice(at, at + step) for at in range(0, size, step)])
        remaining = remaining // size * min(step, size)
    yield from product(*cuts)
