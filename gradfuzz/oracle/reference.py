"""Running steps on an op's reference, which gives each result with its bound."""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import product
from math import prod
from typing import Any

import numpy as np

from gradfuzz.model.calling import call
from gradfuzz.model.case import OUTPUT, Case
from gradfuzz.model.dtypes import Array, dtype_name
from gradfuzz.model.errors import UsageError
from gradfuzz.model.failure import Failure
from gradfuzz.model.op import Op
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.model.steps import BoundCall, Named, Place, Steps, forward_and_backward
from gradfuzz.model.values import Arrays
from gradfuzz.oracle import branches, mode
from gradfuzz.oracle.approx import Approx
from gradfuzz.oracle.branches import Branches
from gradfuzz.oracle.draws import Recovery
from gradfuzz.oracle.lossy import lossy_mode
from gradfuzz.oracle.mode import Mode
from gradfuzz.oracle.tracked import (
    Contents,
    MadeFromNothingError,
    Tracked,
    TrackingAll,
    UntrackableError,
    held,
    plain_array,
    track,
)
from gradfuzz.oracle.whole_calls import written_out

# A result is None where the reference gives no gradient.
Results = Mapping[str, Approx | None]
Window = tuple[slice, ...]

OUTPUT_NAME = re.compile(rf"{OUTPUT}\d*")
TANGENT = ".tangent"
# Small enough for a piece and its temporaries to stay in cache.
_PIECE_ELEMENTS = 2**16


class NoReferenceError(Exception):
    """PyTorch has no such derivative for this call, or the bound cannot follow it."""


class _Tracking(Place):
    """The place whose float tensors carry their error with them."""

    def upload(self, host: Tensor, format: int = -1) -> Tensor:
        return _tracked(plain_array(host), host.dtype) if host.is_floating_point() else host.clone()

    def writable(self, leaf: Tensor) -> Tensor:
        return leaf.clone()

    def compute(self, work: Callable[[], Any]) -> Any:
        if torch.autograd.forward_ad._current_level < 0:
            return work()
        with _DenseZeros():  # type: ignore[no-untyped-call]
            return work()


_PLACE = _Tracking("cpu")


class _DenseZeros(torch.utils._python_dispatch.TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Makes a missing tangent real zeros, as torch_npu does. On the CPU it is a symbolic zero,
    which even Inf times is 0. The bound leaves 0 times Inf open, so both ways pass."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Nothing is compiled here, and hiding from the compiler would take seconds to import it.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._efficientzerotensor.default:
            func = torch.ops.aten.zeros.default
        return func(*args, **(kwargs or {}))


class _OneNode(BoundCall):
    """A custom kernel's backward gets zeros for an output without an upstream gradient, where plain
    torch skips that branch. The bound leaves 0 times Inf open, so both ways pass."""

    filled = False

    def differentiate(
        self, results: Named, variables: Mapping[str, Tensor], weights: Named, **options: bool
    ) -> Named:
        zeros = {
            name: torch.zeros_like(output)
            for name, output in results.items()
            if name not in weights and output is not None and output.requires_grad
        }
        self.filled |= bool(zeros)
        return super().differentiate(results, variables, {**weights, **zeros}, **options)


class Reference:
    """What the results of a case, or of a piece of one, should be."""

    def __init__(
        self,
        op: Op,
        case: Case,
        arrays: Arrays,
        steps: Steps = forward_and_backward,
        *,
        how: Mode = mode.ORDINARY,
        offers: Sequence[Array] = (),
        mask: Approx | None = None,
    ) -> None:
        self._op, self._case, self._arrays, self.steps = op, case, arrays, steps
        self._mode = how._replace(fused=True) if op.fused else how
        self._offers, self._mask = offers, mask
        self.dtypes: dict[str, str] = {}
        # Whether zeros stood in for an upstream gradient, so that a zero gradient may be None.
        self.filled_upstream = False
        self._run = Branches(mask=mask)
        generator_state = None if op.is_declared else torch.get_rng_state()
        self.results = self._evaluate(self._run)
        if generator_state is not None and not generator_state.equal(torch.get_rng_state()):
            cause = "the bound cannot follow random numbers that the output does not show"
            raise self._explained(UntrackableError(cause))
        self._recovery = self._recovery_of_mask() if mask is None else None

    def in_mode(self, how: Mode) -> "Reference":
        """The same results from kernels that round in another way."""
        return self._again(how, self._offers, self._mask)

    @cached_property
    def lossy(self) -> "Reference":
        """The same results, with the wider bound if there is one."""
        try:
            return self.in_mode(lossy_mode(operand.dtype for operand in self._case.operands))
        except (UsageError, NoReferenceError):
            # Lossy steps may, for one, make a matrix singular. That explains no failure.
            return self

    def following(self, indices: Sequence[Array]) -> "Reference":
        """The results with each tie settled as in the target's `indices`, where those are valid."""
        if not (indices and self._run.selected):
            return self
        return self._again(self._mode, indices, self._mask)

    @property
    def is_random(self) -> bool:
        return self._run.draw is not None or self.is_noise

    @property
    def is_noise(self) -> bool:
        """Whether the output is a random fill, of which no one element has a right value."""
        return self._run.noise is not None

    def drawn_as(self, results: Mapping[str, Array]) -> "Reference":
        """The results of a random op, with the mask that the target's `results` show. So too of a
        factorisation, with the signs that they show."""
        if self._run.has_open_signs:
            outputs = [array for name, array in results.items() if OUTPUT_NAME.fullmatch(name)]
            return self._again(self._mode, outputs, self._mask)
        if self._recovery is None:
            return self
        with np.errstate(all="ignore"):
            return self._again(self._mode, self._offers, self._recovery.mask_behind(results))

    def impossible_draws(self, results: Mapping[str, Array]) -> list[Failure]:
        if self.is_noise and OUTPUT in results:
            return list(self._run.noise.ruled_out(results[OUTPUT]))
        return self._recovery.ruled_out(results) if self._recovery else []

    def _again(self, how: Mode, offers: Sequence[Array], mask: Approx | None) -> "Reference":
        return type(self)(
            self._op, self._case, self._arrays, self.steps, how=how, offers=offers, mask=mask
        )

    def _recovery_of_mask(self) -> Recovery | None:
        if self._run.draw is None:
            return None
        recovery = Recovery(
            self._run.draw, self.results, lambda mask: self._evaluate(Branches(mask=mask))
        )
        if not recovery.is_possible:
            cause = "the bound cannot follow a random mask that the output does not show"
            raise self._explained(UntrackableError(cause))
        return recovery

    @cached_property
    def alternatives(self) -> list[Results]:
        """The results with the comparisons that rounding could flip decided each way."""
        if not self._run.compared:
            return []
        first = Branches(earlier=[], mask=self._mask)
        self._evaluate(first)
        if not first.doubtful:
            return []
        runs, results = [first], []
        for lean in (-1, 0, 1):
            runs.append(Branches(lean, [run.terms for run in runs], mask=self._mask))
            results.append(self._evaluate(runs[-1]))
        return results

    def _evaluate(self, run: Branches) -> Results:
        run.offers = list(self._offers)
        branches_token, mode_token = branches.current.set(run), mode.current.set(self._mode)
        try:
            with np.errstate(all="ignore"), torch.enable_grad(), self._quietly():
                try:
                    return self._follow_steps()
                except MadeFromNothingError:
                    run.offers, run.draw = list(self._offers), None
                    with TrackingAll():  # type: ignore[no-untyped-call]
                        return self._follow_steps()
        except (UntrackableError, RuntimeError) as error:
            raise self._explained(error) from error
        finally:
            branches.current.reset(branches_token)
            mode.current.reset(mode_token)

    @contextmanager
    def _quietly(self) -> Iterator[None]:
        """PyTorch would warn anew at each case, as that a function is deprecated. Only declared ops
        run in other threads, where the filters cannot be changed safely."""
        if self._op.is_declared:
            yield
            return
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield

    def _explained(self, error: Exception) -> Exception:
        name = f"op {self._op.name!r}"
        if self.steps is not forward_and_backward:
            return NoReferenceError(f"{name}: {error}")
        if isinstance(error, UntrackableError | NotImplementedError):
            return UsageError(f"{name}: {error}")
        return UsageError(
            f"{name}: the reference failed under error tracking: {error}. "
            "Write it in plain torch operations, without NumPy, .data or .tolist()"
        )

    def _follow_steps(self) -> Results:
        return self._results_for(self._case, self._arrays)

    def _results_for(self, case: Case, arrays: Arrays) -> Results:
        op = self._op

        def reference(given: Mapping[str, Tensor]) -> Any:
            given = _apart(given) if op.fused else given
            return call(written_out(op.reference), given, case.options)

        tensors: dict[str, Tensor] = {}
        for operand in case.operands:
            array = arrays[operand.name]
            if operand.same_as is not None:
                tensors[operand.name] = tensors[operand.same_as]
            elif operand.is_float:
                dtype = getattr(torch, operand.dtype)
                tensors[operand.name] = _tracked(array, dtype, operand.requires_grad)
            else:
                tensors[operand.name] = torch.from_numpy(np.require(array, requirements="C"))
        bound = (_OneNode if op.is_custom else BoundCall)(
            reference,
            {operand.name: tensors[operand.name] for operand in case.inputs},
            {name: tensors[operand.name] for name, operand in case.upstreams.items()},
            _PLACE,
            op.overwritten_among(case.input_names, case.options),
        )
        results: dict[str, Approx | None] = {}
        for named in self.steps(bound):
            for name, tensor in named.items():
                results[name] = None if tensor is None else self._read(name, tensor, bound)
        self.filled_upstream = isinstance(bound, _OneNode) and bound.filled
        return results

    def _read(self, name: str, tensor: Tensor, bound: BoundCall) -> Approx:
        like = bound.upstream.get(name, tensor)
        if like is not tensor and like.shape != tensor.shape:
            raise UsageError(
                f"op {self._op.name!r}: the reference's {name} has shape {tuple(tensor.shape)}, "
                f"but its upstream gradient has {tuple(like.shape)}"
            )
        self.dtypes[name] = dtype_name(like.dtype)
        if not isinstance(tensor, Tracked):
            return Approx(plain_array(tensor).copy())
        result = tensor.contents.result
        storage = bound.upstream.get(name.removesuffix(TANGENT), tensor).dtype
        if tensor.dtype != storage or (self._mode.fused and result.error is not None):
            return held(result, storage).result
        return result


def _apart(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A kernel writes a gradient for each place that one tensor is passed in, and rounds each.
    Autograd adds them afterwards."""
    identities = [id(tensor) for tensor in inputs.values()]
    apart = dict(inputs)
    for name, tensor in inputs.items():
        if tensor.requires_grad and identities.count(id(tensor)) > 1:
            apart[name] = tensor.view_as(tensor)
            apart[name].register_hook(as_written)  # type: ignore[no-untyped-call]
    return apart


def as_written(gradient: Tensor | None) -> Tensor | None:
    """A hook for a gradient that a kernel stores. Within a fused op only a cast is rounded."""
    return None if gradient is None else gradient.float().to(gradient.dtype)


def _tracked(array: Array, dtype: torch.dtype, requires_grad: bool = False) -> Tensor:
    exact = Approx(array.astype(np.float64))
    return track(Contents(exact, exact), dtype, requires_grad=requires_grad)


def windows(op: Op, case: Case) -> Iterator[Window]:
    """Pieces of a case that can be checked one by one; `()` is the whole."""
    shapes = {operand.shape for operand in case.operands}
    shape = max(shapes, key=prod)
    same_rank = all(len(other) == len(shape) for other in shapes)
    is_small = case.elements <= 2 * _PIECE_ELEMENTS or case.repeats
    if op.coupled_axes is None or is_small or not same_rank:
        yield ()
        return
    coupled = op.axes_coupled_by(case.options, len(shape))
    cuts, remaining = [], case.elements
    for axis, size in enumerate(shape):
        free = axis not in coupled and all(other[axis] == size for other in shapes)
        step = max(1, _PIECE_ELEMENTS * size // remaining) if free else size
        cuts.append([slice(at, at + step) for at in range(0, size, step)])
        remaining = remaining // size * min(step, size)
    yield from product(*cuts)
