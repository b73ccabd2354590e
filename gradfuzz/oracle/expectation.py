"""What follows from a case's values alone, and so serves every layout of it."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import numpy as np

from gradfuzz.model.case import Case
from gradfuzz.model.chips import Family
from gradfuzz.model.dtypes import Array
from gradfuzz.model.failure import Failure
from gradfuzz.model.op import Op
from gradfuzz.model.steps import Steps, forward_and_backward
from gradfuzz.model.values import Arrays, arrays_of
from gradfuzz.oracle.compare import Comparison, Observed, compare
from gradfuzz.oracle.form import base_name, operands_by_result, source_of, wrong_form
from gradfuzz.oracle.lean import NARROW, Trials, leaning
from gradfuzz.oracle.reference import Reference, Window, windows

Results = Mapping[str, tuple[str, Array] | None]

# NumPy releases the interpreter lock, and the worker's core is idle once it has answered.
_POOL = ThreadPoolExecutor(2, "gradfuzz-reference")
# Enough to fill the wait for the target. A finished piece holds about 2 MB.
_PIECES_AHEAD = 192


class Expectation:
    def __init__(
        self,
        op: Op,
        case: Case,
        pulse: Callable[[], None],
        steps: Steps = forward_and_backward,
        *,
        arrays: Arrays | None = None,
    ) -> None:
        self.key = self.key_of(case)
        self._op, self._case, self._pulse, self._steps = op, case, pulse, steps
        self.arrays: Arrays = arrays_of(op, case) if arrays is None else arrays
        # Other steps may make tensors of their own, which would differ from piece to piece.
        self._windows = list(windows(op, case)) if steps is forward_and_backward else [()]
        self._whole: Reference | None = None
        self._ahead: deque[Future[Reference]] = deque()
        self._agreed: tuple[Results, Comparison] | None = None

    @staticmethod
    def key_of(case: Case) -> object:
        operands = [
            (o.name, o.shape, o.dtype, o.values, o.expanded_axes, o.requires_grad, o.same_as)
            for o in case.operands
        ]
        return case.op, case.options, operands, case.repeats and [o.repeat for o in case.operands]

    @property
    def dtypes(self) -> Mapping[str, str]:
        return self._reference().dtypes

    def prepare(self) -> None:
        """Does what can be done before the target answers. May raise `NoReferenceError`."""
        if self._windows == [()]:
            self._reference()
        elif self._agreed is None:
            self._start_pieces()

    def compare(
        self, results: Results, *, saturates: bool = False, family: Family | None = None
    ) -> Comparison:
        if self._agreed and _same(self._agreed[0], results):
            return self._agreed[1]
        observed = {name: result and Observed(*result) for name, result in results.items()}
        pieces = self._pieces() if self._in_pieces(results) else [((), self._reference())]
        comparison = compare(self._case, observed, pieces, saturates=saturates, family=family)
        if not comparison.failures:
            self._agreed = results, comparison
        return comparison

    def leans(self, results: Results) -> list[Failure] | None:
        """The results whose errors lean one way. None if no result has enough elements to tell."""
        window = self._windows[0] if self._in_pieces(results) else ()
        reference = self._piece(window) if window else self._reference()
        indices = [r[1] for r in results.values() if r and r[1].dtype.kind in "iu"]
        shown = {name: r[1][window[: r[1].ndim]] for name, r in results.items() if r}
        reference = reference.drawn_as(shown).following(indices)
        trials = {dtype: Trials(reference, dtype, self._pulse) for dtype in NARROW}
        narrow = {operand.dtype for operand in self._case.operands} & trials.keys()
        verdicts = []
        for name, result in results.items():
            if result is None or result[0] not in trials:
                continue
            observed = Observed(*result)
            if not wrong_form(name, observed, self._case, reference, is_piece=bool(window)):
                source = source_of(name, reference)
                got, own = observed.array[window], trials[observed.dtype]
                others = [trials[dtype] for dtype in narrow - {observed.dtype}]
                with np.errstate(all="ignore"):
                    verdicts.append(leaning(name, got, source, own, others))
        told = [verdict for verdict in verdicts if verdict is not None]
        return [failure for verdict in told for failure in verdict] if told else None

    def _reference(self) -> Reference:
        self._whole = self._whole or Reference(self._op, self._case, self.arrays, self._steps)
        return self._whole

    def _in_pieces(self, results: Results) -> bool:
        """An output without an upstream gradient has no operand to say how it is cut."""
        if self._windows == [()]:
            return False
        return set(map(base_name, results)) <= operands_by_result(self._case).keys()

    def _start_pieces(self) -> None:
        if not self._ahead:
            self._ahead.extend(map(self._start_piece, self._windows[:_PIECES_AHEAD]))

    def _start_piece(self, window: Window) -> Future[Reference]:
        return _POOL.submit(self._piece, window)

    def _piece(self, window: Window) -> Reference:
        arrays = {name: array[window] for name, array in self.arrays.items()}
        return Reference(self._op, self._case, arrays)

    def _pieces(self) -> Iterator[tuple[Window, Reference]]:
        self._start_pieces()
        ahead, self._ahead = self._ahead, deque()
        later = iter(self._windows[_PIECES_AHEAD:])
        for window in self._windows:
            self._pulse()
            yield window, ahead.popleft().result()
            if len(ahead) < 4:
                ahead.extend(map(self._start_piece, islice(later, 1)))


def _same_values(a: Array, b: Array) -> bool:
    return np.array_equal(a, b) or np.array_equal(a, b, equal_nan=True)


def _same(a: Results, b: Results) -> bool:
    return a.keys() == b.keys() and all(
        x is y or (x and y and x[0] == y[0] and _same_values(x[1], y[1]))
        for x, y in zip(a.values(), b.values(), strict=True)
    )
