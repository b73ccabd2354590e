"""What follows from a case's values alone, and so serves every layout of it."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

from gradfuzz.model.case import Case
from gradfuzz.model.dtypes import Array
from gradfuzz.model.op import Op
from gradfuzz.model.values import Arrays, arrays_of
from gradfuzz.oracle.compare import Comparison, Observed, compare
from gradfuzz.oracle.reference import Reference, Window, windows

Results = Mapping[str, tuple[str, Array] | None]

# NumPy releases the interpreter lock, and the worker's core is idle once it has answered.
_POOL = ThreadPoolExecutor(2, "gradfuzz-reference")
# Enough to fill the wait for the target. A finished piece holds about 2 MB.
_PIECES_AHEAD = 192


class Expectation:
    def __init__(self, op: Op, case: Case, pulse: Callable[[], None]) -> None:
        self.key = self.key_of(case)
        self._op, self._case, self._pulse = op, case, pulse
        self.arrays: Arrays = arrays_of(self._op, case)
        self._windows = list(windows(self._op, case))
        self._whole: Reference | None = None
        self._ahead: deque[Future[Reference]] = deque()
        self._agreed: tuple[Results, Comparison] | None = None

    @staticmethod
    def key_of(case: Case) -> object:
        operands = [
            (o.name, o.shape, o.dtype, o.values, o.expanded_axes, o.requires_grad)
            for o in case.operands
        ]
        return case.op, case.options, operands

    @property
    def is_prepared(self) -> bool:
        return self._whole is not None

    def prepare(self) -> None:
        """Does what can be done before the target answers."""
        if self._windows == [()]:
            self._whole = self._whole or Reference(self._op, self._case, self.arrays)
        elif self._agreed is None:
            self._start_pieces()

    def compare(self, results: Results, *, saturates: bool) -> Comparison:
        if self._agreed and _same(self._agreed[0], results):
            return self._agreed[1]
        observed = {name: result and Observed(*result) for name, result in results.items()}
        pieces = [((), self._whole)] if self._whole else self._pieces()
        comparison = compare(self._case, observed, pieces, saturates=saturates)
        if not comparison.failures:
            self._agreed = results, comparison
        return comparison

    def _start_pieces(self) -> None:
        if not self._ahead:
            self._ahead.extend(map(self._start_piece, self._windows[:_PIECES_AHEAD]))

    def _start_piece(self, window: Window) -> Future[Reference]:
        piece = {name: array[window] for name, array in self.arrays.items()}
        return _POOL.submit(Reference, self._op, self._case, piece)

    def _pieces(self) -> Iterator[tuple[Window, Reference]]:
        self._start_pieces()
        ahead, self._ahead = self._ahead, deque()
        later = iter(self._windows[_PIECES_AHEAD:])
        for window in self._windows:
            self._pulse()
            yield window, ahead.popleft().result()
            if len(ahead) < 4:
                ahead.extend(map(self._start_piece, islice(later, 1)))


def _same(a: Results, b: Results) -> bool:
    return a.keys() == b.keys() and all(
        x is y or (x and y and x[0] == y[0] and x[1].shape == y[1].shape and (x[1] == y[1]).all())
        for x, y in zip(a.values(), b.values(), strict=True)
    )
