"""The reference of a giant case, from its period alone."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gradfuzz.model.case import Case, is_output
from gradfuzz.model.dtypes import Array
from gradfuzz.model.failure import Failure
from gradfuzz.model.giant import LOSSES_WITH_IGNORED_LABELS, axes_of, length_of, period_of
from gradfuzz.model.op import Op
from gradfuzz.model.values import Arrays, arrays_of, extended
from gradfuzz.oracle import mode
from gradfuzz.oracle.approx import Approx
from gradfuzz.oracle.expectation import Expectation
from gradfuzz.oracle.reference import Reference, Results

_DEFAULT_IGNORE_INDEX = -100


class GiantExpectation(Expectation):
    """`arrays` are the period's. A result that repeats comes as its lowest and highest repeats."""

    def __init__(self, op: Op, case: Case, pulse: Callable[[], None]) -> None:
        super().__init__(op, case, pulse, arrays=arrays_of(op, period_of(case)))

    def leans(self, results: object) -> list[Failure] | None:
        return None

    def _reference(self) -> Reference:
        self._whole = self._whole or _GiantReference(self._op, self._case, self.arrays)
        return self._whole


class _Part(NamedTuple):
    """Some leading slices of the case, and how often the whole holds them."""

    length: int
    times: int
    arrays: Arrays


class _GiantReference(Reference):
    """The case is so many periods, and a last one that is longer by what is left over."""

    def following(self, indices: Sequence[Array]) -> Reference:
        return super().following([lowest for lowest, _ in (i for i in indices if i.ndim > 1)])

    def _follow_steps(self) -> Results:
        first, last = parts = self._parts()
        counts = [self._divisor(part) for part in parts]
        total = sum((count or 0) * part.times for count, part in zip(counts, parts, strict=True))
        # The part of a mean that each stands for. A mean of nothing is NaN in every part too.
        shares = [count / total if count and np.isfinite(total) else 1.0 for count in counts]
        ours = self._results_of(first, shares[0])
        totals = [n for n, result in ours.items() if result and self._is_total(n, result, first)]
        others = self._results_of(last, shares[1]) if totals else {}
        results = {
            name: result and result.expand((2, *result.shape)) for name, result in ours.items()
        }
        for name in totals:
            # A gradient has had its share already, through the upstream gradient.
            scales = (shares[0], shares[1]) if is_output(name) else (1.0, 1.0)
            results[name] = _added(ours[name], first.times * scales[0], others[name], scales[1])
        return results

    def _parts(self) -> tuple[_Part, _Part]:
        case, axes = self._case, axes_of(self._case)
        period = next(operand.repeat.period for operand in case.operands if operand.repeat)
        times, rest = divmod(length_of(case, axes), period)
        longer = {
            name: extended(array, axes[name], period + rest) if name in axes else array
            for name, array in self._arrays.items()
        }
        return _Part(period, times - 1, self._arrays), _Part(period + rest, 1, longer)

    def _divisor(self, part: _Part) -> float | None:
        """In proportion to what the loss of a part is divided by. None if it is no mean."""
        case, reduction = self._case, self._case.options.get("reduction", "mean")
        if case.upstream.repeat or reduction == "sum":
            return None
        if reduction == "batchmean" and axes_of(case).get(case.inputs[0].name) != 0:
            return None
        labels = part.arrays.get("target")
        if self._op.kernel not in LOSSES_WITH_IGNORED_LABELS or labels is None:
            return part.length
        if labels.dtype.kind == "f":
            return part.length
        labels = labels.astype(np.int64)
        labels = labels[labels != case.options.get("ignore_index", _DEFAULT_IGNORE_INDEX)]
        weight = part.arrays.get("weight")
        return labels.size if weight is None else float(weight[labels].sum(dtype=np.float64))

    def _results_of(self, part: _Part, share: float) -> Results:
        """With the upstream gradient scaled, each step of a mean's backward has its real size."""
        case, arrays = self._case, dict(part.arrays)
        if share != 1:
            arrays[case.upstream.name] = np.asarray(
                arrays[case.upstream.name].astype(np.float64) * share
            )
        repeats = mode.Repeats(part.length, -(-length_of(case, axes_of(case)) // part.length))
        token = mode.current.set(self._mode._replace(repeats=repeats))
        try:
            return self._results_for(period_of(case, part.length), arrays)
        finally:
            mode.current.reset(token)

    def _is_total(self, name: str, result: Approx, part: _Part) -> bool:
        if (like := self._case.operand_like(name)) is not None:
            return like.repeat is None
        axis = next(iter(axes_of(self._case).values()))
        return result.shape[axis : axis + 1] != (part.length,)


def _added(a: Approx | None, a_times: float, b: Approx | None, b_times: float) -> Approx:
    """Without a rounding of its own: the errors of both are those of a sum of the whole length."""
    assert a is not None
    assert b is not None
    value = np.asarray(a.value * a_times + b.value * b_times)
    return Approx(value, np.asarray(a.errors * a_times + b.errors * b_times))
